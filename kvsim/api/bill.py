"""`kvsim.bill`."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import pandas

from kvsim.api.command import command
from kvsim.api.frames import frame_of, warn
from kvsim.api.load import Sources, as_trace
from kvsim.billing.bill import Bill, MissCause, bills
from kvsim.billing.prices import load_prices
from kvsim.groups import InputPrice
from kvsim.plain import to_dict
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import LoadOptions, flags_for

_AMOUNTS = ["token_hit_rate", "cost", "dollars", "spent_cost", "spent_dollars", "saved_cost", "saved_dollars"]


class BillFrame(pandas.DataFrame):
    """The rows of `kvsim bill`. What is derived from it is a plain DataFrame."""

    def misses(self) -> pandas.DataFrame:
        """The tokens that each provider says it missed, by cause."""
        rows = ({"provider": each["provider"], **miss} for each in self.attrs["bills"] for miss in each["misses"])
        return frame_of(rows, {}).reindex(columns=["provider", *(each.name for each in fields(MissCause))])


def _rows(found: Bill) -> Iterator[dict[str, object]]:
    spending = found.spending
    shared = {"provider": found.provider, "spent_cost": spending.spent_cost, "spent_dollars": spending.spent_dollars}
    yield from ({**shared, "plan": each.change, **to_dict(each)} for each in spending.changes)
    yield from ({**shared, **to_dict(each)} for each in found.plans if not spending.changes)


@command
def bill(
    trace: Sources = None, *, prices: str | Path | None = None, price: InputPrice, loading: LoadOptions
) -> BillFrame:
    """`kvsim bill` as a DataFrame with `misses()`: a row for each provider and plan, beside what the log spent.

    Costs are in base-price input tokens; `input_price` replaces the list price. `attrs` has the JSON's `bills`.
    """
    price_list, scenario = load_prices(prices), ReplayScenario.of(as_trace(trace, loading))
    found, meta = (
        bills(scenario, price_list, price.input_price),
        scenario.provenance(loading.seed, flags=price.given() | flags_for(prices=prices)),
    )
    warn(meta.warnings)
    rows = frame_of((row for each in found for row in _rows(each)), {})
    frame = BillFrame(rows.reindex(columns=["provider", "plan", *_AMOUNTS]))
    frame.attrs.update(to_dict(meta), bills=list(map(to_dict, found)))
    return frame
