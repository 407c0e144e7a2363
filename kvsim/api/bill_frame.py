"""The DataFrame that `kvsim.bill` returns."""

from dataclasses import fields
from typing import Self

import pandas

from kvsim.api.frames import frame_of
from kvsim.billing.bill import Bill, BillFindings
from kvsim.billing.misses import MissCause
from kvsim.billing.spending import Spending
from kvsim.plain import to_dict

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
_SPENDING_COLUMNS = [field.name for field in fields(Spending)]


class BillFrame(pandas.DataFrame):
    """The rows of `kvsim bill`. A filtered or copied table is a plain DataFrame, without the methods below."""

    @classmethod
    def of(cls, findings: BillFindings) -> Self:
        """Return the table of some providers' bills."""
        rows = [row for bill in findings.bills for row in _rows_of(bill)]
        frame = cls(frame_of(rows, {}).reindex(columns=_COLUMNS))
        document = to_dict(findings)
        frame.attrs.update(document.pop("meta"), **document)
        return frame

    def spending(self) -> pandas.DataFrame:
        """Return what each provider charged for cache reads, cache writes, uncached input and output."""
        return frame_of(self.attrs["bills"], {}).reindex(columns=["provider", *_SPENDING_COLUMNS])

    def by_session(self) -> pandas.DataFrame:
        """Return the spending of each provider's dearest sessions."""
        return self._listed_in_each_bill("by_session", ["name", *_SPENDING_COLUMNS])

    def by_model(self) -> pandas.DataFrame:
        """Return each model's spending."""
        return self._listed_in_each_bill("by_model", ["name", *_SPENDING_COLUMNS])

    def by_context(self) -> pandas.DataFrame:
        """Return each provider's spending by the length of the prompt."""
        return self._listed_in_each_bill("by_context", ["over_tokens", "up_to_tokens", *_SPENDING_COLUMNS])

    def by_source(self) -> pandas.DataFrame:
        """Return each source's spending with each provider. It is empty if the trace has only one source."""
        rows = [{"source": part["source"], **bill} for part in self.attrs["by_source"] for bill in part["bills"]]
        return frame_of(rows, {}).reindex(columns=["source", "provider", "requests", "cheapest", *_SPENDING_COLUMNS])

    def misses(self) -> pandas.DataFrame:
        """Return the tokens that each provider reported as cache misses, by cause."""
        return self._listed_in_each_bill("misses", [field.name for field in fields(MissCause)])

    def _listed_in_each_bill(self, key: str, columns: list[str]) -> pandas.DataFrame:
        rows = [{"provider": bill["provider"], **row} for bill in self.attrs["bills"] for row in bill[key]]
        return frame_of(rows, {}).reindex(columns=["provider", *columns])


def _rows_of(bill: Bill) -> list[dict[str, object]]:
    """Return a row for each change to what the log spent or, if there are none, for each of the provider's options."""
    spending = bill.spending
    shared = {"provider": bill.provider, "spent_cost": spending.spent_cost, "spent_dollars": spending.spent_dollars}
    if bill.changes:
        return [{**shared, "plan": saving.change, **to_dict(saving)} for saving in bill.changes]
    return [{**shared, **to_dict(cache_option)} for cache_option in bill.plans]
