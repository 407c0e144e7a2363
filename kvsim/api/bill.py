"""`bill`: where the money for a log's API calls went, and what each change to caching would have saved."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import BillArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.billing.bill import BillFindings, bills, bills_by_source, price_warnings
from kvsim.billing.prices import load_prices
from kvsim.plain import to_dict
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import flags_for

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources
    from kvsim.api.bill_frame import BillFrame


def answer_bill(trace: Sources, arguments: BillArguments) -> Answer[BillFindings]:
    """Price the trace under each provider's cache options."""
    prices = load_prices(arguments.prices)
    scenario = ReplayScenario.of(as_trace(trace, arguments.loading)).at_a_provider()
    flags = arguments.costs.given() | flags_for(prices=arguments.prices)
    all_bills = bills(scenario, prices, arguments.costs.input_price)
    findings = BillFindings(
        meta=scenario.provenance(arguments.loading.seed, price_warnings(all_bills), flags),
        bills=all_bills,
        by_source=bills_by_source(scenario, prices, arguments.costs.input_price),
    )
    return Answer(result=findings, document=to_dict(findings), warnings=findings.meta.warnings)


@public_function(BillArguments)
def bill(trace: Sources = None, *, arguments: BillArguments) -> BillFrame:
    """Return a DataFrame with a row for each provider and cache option, beside what the log really spent.

    Costs are counted in input tokens at the base price, and also in dollars where the price is known. The table has
    `spending()`, `by_session()`, `by_model()`, `by_context()`, `by_source()` and `misses()`, and its `attrs` hold the
    `bills` of `kvsim bill --json`.
    """
    from kvsim.api.bill_frame import BillFrame

    return BillFrame.of(deliver(answer_bill(trace, arguments)))
