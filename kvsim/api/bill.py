"""`bill`: what a log's input tokens cost on a provider's API, and what each change would have saved."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import BillArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.billing.bill import Bill, bills
from kvsim.billing.prices import load_prices
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import flags_for

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources
    from kvsim.api.bill_frame import BillFrame


def answer_bill(trace: Sources, arguments: BillArguments) -> Answer[tuple[Provenance, list[Bill]]]:
    """Price the trace under each provider's cache options."""
    prices = load_prices(arguments.prices)
    scenario = ReplayScenario.of(as_trace(trace, arguments.loading))
    provider_bills = bills(scenario, prices, arguments.costs.input_price)
    flags = arguments.costs.given() | flags_for(prices=arguments.prices)
    meta = scenario.provenance(arguments.loading.seed, flags=flags)
    return Answer(
        result=(meta, provider_bills), document={"meta": meta, "bills": provider_bills}, warnings=meta.warnings
    )


@public_function(BillArguments)
def bill(trace: Sources = None, *, arguments: BillArguments) -> BillFrame:
    """Return a DataFrame with a row for each provider and cache option, beside what the log really spent.

    Costs are counted in input tokens at the base price, and also in dollars where the price is known. The table has
    `misses()`, and its `attrs` hold the `bills` of `kvsim bill --json`.
    """
    from kvsim.api.bill_frame import BillFrame

    meta, provider_bills = deliver(answer_bill(trace, arguments))
    return BillFrame.of(meta, provider_bills)
