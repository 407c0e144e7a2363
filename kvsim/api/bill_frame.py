"""The DataFrame that `kvsim.bill` returns."""

from dataclasses import fields
from typing import Self

import pandas

from kvsim.api.frames import frame_of
from kvsim.billing.bill import Bill, MissCause
from kvsim.plain import to_dict
from kvsim.provenance import Provenance

_COLUMNS = [
    "provider",
    "plan",
    "token_hit_rate",
    "cost",
    "dollars",
    "spent_cost",
    "spent_dollars",
    "saved_cost",
    "saved_dollars",
]


class BillFrame(pandas.DataFrame):
    """The rows of `kvsim bill`. A filtered or copied table is a plain DataFrame, without `misses`."""

    @classmethod
    def of(cls, meta: Provenance, bills: list[Bill]) -> Self:
        """Return the table of some providers' bills."""
        rows = [row for bill in bills for row in _rows_of(bill)]
        frame = cls(frame_of(rows, {}).reindex(columns=_COLUMNS))
        frame.attrs.update(to_dict(meta), bills=[to_dict(bill) for bill in bills])
        return frame

    def misses(self) -> pandas.DataFrame:
        """Return the tokens that each provider reported as cache misses, by cause."""
        rows = [{"provider": bill["provider"], **miss} for bill in self.attrs["bills"] for miss in bill["misses"]]
        columns = ["provider", *(field.name for field in fields(MissCause))]
        return frame_of(rows, {}).reindex(columns=columns)


def _rows_of(bill: Bill) -> list[dict[str, object]]:
    """Return a row for each change to what the log spent or, if there are none, for each of the provider's options."""
    spending = bill.spending
    shared = {"provider": bill.provider, "spent_cost": spending.spent_cost, "spent_dollars": spending.spent_dollars}
    if spending.changes:
        return [{**shared, "plan": saving.change, **to_dict(saving)} for saving in spending.changes]
    return [{**shared, **to_dict(cache_option)} for cache_option in bill.plans]
