"""Makes each provider's bill: what the log says was spent and on what, and what each cache plan would have cost."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim import text
from kvsim.billing.cache_plans import billed_providers, plans_on_offer, replayed_hit_tokens
from kvsim.billing.changes import NO_CACHING, BillChange, bill_changes
from kvsim.billing.misses import MissCause, missed_tokens_by_cause
from kvsim.billing.prices import PricePlan, Prices
from kvsim.billing.rates import Multiplier, Rates
from kvsim.billing.spending import Breakdown, Spending
from kvsim.billing.usage import LoggedUsage
from kvsim.plain import INLINE
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.stats import ratio, total
from kvsim.trace.trace import UNKNOWN, Provider, Region, ServiceTier, Trace


@dataclass(frozen=True, kw_only=True)
class ReportedRates:
    """The token hit rate that the log reports, and a replay's over the same requests."""

    reported_token_hit_rate: float | None
    replayed_token_hit_rate: float | None


@dataclass(frozen=True, kw_only=True)
class PlanCost:
    """What the input costs under one cache plan, in a replay that writes every prompt and misses only by expiry."""

    plan: str
    lifetime_seconds: float
    token_hit_rate: float | None
    cost: float
    cost_vs_uncached: float | None
    expiry_cost: float
    """The part of `cost` that a cache which never expires would save."""
    dollars: float | None


@dataclass(frozen=True, kw_only=True)
class Bill:
    """One provider's part of a trace. `rates.py` explains the unit of the costs.

    `plans` come from replays alone. The fields from `spending` on start from the log's own counts of cache hits, and
    are empty if it has none.
    """

    provider: str
    requests: int
    input_tokens: int
    prices_as_of: str
    requests_by_listed_model: dict[str, int]
    unlisted_requests: int
    long_prompt_requests: int
    multipliers: list[Multiplier]
    plans: list[PlanCost]
    cheapest: str
    """The name of a plan, or "no caching"."""
    spending: Spending = field(metadata=INLINE)
    assumed_written_tokens: int = 0
    """Missed tokens that are charged as writes, although the log does not say that they were written."""
    breakdown: Breakdown = field(default_factory=Breakdown, metadata=INLINE)
    changes: list[BillChange] = field(default_factory=list)
    misses: list[MissCause] = field(default_factory=list)
    reported: ReportedRates | None = field(default=None, metadata=INLINE)

    @property
    def seconds_worth_buying(self) -> int | None:
        """Return the lifetime of the cheapest plan, or None if no caching, or what the log used, is as cheap."""
        for change in self.changes:
            if change.change == self.cheapest and (change.saved_dollars or change.saved_cost) <= 0:
                return None
        return next((round(plan.lifetime_seconds) for plan in self.plans if plan.plan == self.cheapest), None)


@dataclass(frozen=True, kw_only=True)
class SourceBills:
    """The bills of one of the sources that were read together, as if it had been read alone."""

    source: str
    bills: list[Bill]


@dataclass(frozen=True, kw_only=True)
class BillFindings:
    """Everything that `kvsim bill` reports."""

    meta: Provenance
    bills: list[Bill]
    by_source: list[SourceBills]


def bills(scenario: ReplayScenario, prices: Prices, input_price: float | None = None) -> list[Bill]:
    """Return a bill for each provider in the trace. An `input_price` replaces every model's base price."""
    trace = scenario.schedule.trace
    providers = billed_providers(trace, prices)
    return [
        _bill(scenario.on(trace.take(providers == provider)), Provider(provider), prices, input_price)
        for provider in np.unique(providers).tolist()
    ]


def bills_by_source(scenario: ReplayScenario, prices: Prices, input_price: float | None = None) -> list[SourceBills]:
    """Return each source's bills, or nothing if the trace has only one source."""
    trace = scenario.schedule.trace
    sources = np.unique(trace.source).tolist()
    if len(sources) == 1:
        return []
    return [
        SourceBills(
            source=trace.source_names[source],
            bills=bills(scenario.on(trace.take(trace.source == source)), prices, input_price),
        )
        for source in sources
    ]


def requests_that_gain_by(seconds: int, trace: Trace, prices: Prices, bills: Iterable[Bill]) -> np.ndarray:
    """Return a mask of the requests whose provider's bill is lowest with a cache lifetime of this many seconds."""
    providers = [Provider[bill.provider.upper()] for bill in bills if bill.seconds_worth_buying == seconds]
    return np.isin(billed_providers(trace, prices), providers)


def price_warnings(bills: Iterable[Bill]) -> list[str]:
    """Return a warning for each service tier or region that a bill could only count at the standard price."""
    return [
        f"The bill may be wrong: {text.count(multiplier.requests, 'request')} used {multiplier.words} with no listed "
        f"price for it, and the standard one is counted. multipliers.{multiplier.option} in --prices FILE sets it."
        for bill in bills
        for multiplier in bill.multipliers
        if multiplier.multiplier is None
    ]


def cost_on_an_api(scenario: ReplayScenario, prices: Prices, model: str) -> tuple[PlanCost, float]:
    """Return the input's cost under the cheapest plan and the output's dollars, had a listed model served the trace."""
    trace = scenario.schedule.trace
    values = {"model": 0, "reported_hit_tokens": UNKNOWN, "service_tier": ServiceTier.STANDARD, "region": Region.GLOBAL}
    columns = {name: np.full_like(getattr(trace, name), value) for name, value in values.items()}
    (bill,) = bills(scenario.on(trace.take(slice(None), model_names=[model], **columns)), prices)
    return min(bill.plans, key=lambda plan: plan.cost), bill.spending.output_dollars or 0.0


def reported_beside(scenario: ReplayScenario, hit_tokens: np.ndarray) -> ReportedRates | None:
    """Compare a replay's hits after the warm-up with those that the log reports. Return None if it reports none."""
    reported_hit_tokens = scenario.schedule.trace.reported_hit_tokens[scenario.skip :]
    is_reported = reported_hit_tokens != UNKNOWN
    if not is_reported.any():
        return None
    input_tokens = total(scenario.input_tokens[is_reported])
    return ReportedRates(
        reported_token_hit_rate=ratio(total(reported_hit_tokens[is_reported]), input_tokens),
        replayed_token_hit_rate=ratio(total(hit_tokens[is_reported]), input_tokens),
    )


def _bill(scenario: ReplayScenario, provider: Provider, prices: Prices, input_price: float | None) -> Bill:
    """Return the bill of a scenario in which all requests have the same provider."""
    trace = scenario.schedule.trace
    measured = np.arange(scenario.skip, len(trace))
    rates = Rates.of(trace, prices, input_price)
    plans = plans_on_offer(provider, prices)
    hits_by_plan = {name: replayed_hit_tokens(scenario, plan) for name, plan in plans.items()}
    plan_costs = [_plan_cost(scenario, rates, name, plan, hits_by_plan[name]) for name, plan in plans.items()]
    cheapest_plan = min(plan_costs, key=lambda plan: plan.dollars or plan.cost)
    requests_by_listed_model = _requests_by_listed_model(trace, prices)
    bill = Bill(
        provider=provider.name.lower(),
        requests=len(measured),
        input_tokens=total(scenario.input_tokens),
        prices_as_of=prices.as_of,
        requests_by_listed_model=requests_by_listed_model,
        unlisted_requests=len(trace) - sum(requests_by_listed_model.values()),
        long_prompt_requests=total(rates.is_long_prompt),
        multipliers=rates.multipliers,
        plans=plan_costs,
        cheapest=NO_CACHING if (cheapest_plan.cost_vs_uncached or 0) > 1 else cheapest_plan.plan,
        # The output's price does not depend on the cache, so it is known even if the log reports no hits.
        spending=Spending(
            output_tokens=total(trace.output_tokens[measured]),
            output_dollars=rates.output_dollars(trace.output_tokens, measured),
        ),
    )
    reported = measured[trace.reported_hit_tokens[measured] != UNKNOWN]
    if provider == Provider.UNKNOWN or not len(reported):
        return bill

    default_plan, *_ = plans.values()
    logged_lifetimes = np.where(trace.lifetime > 0, trace.lifetime, default_plan.seconds)
    hits_as_logged = replayed_hit_tokens(scenario, default_plan, logged_lifetimes)
    usage = LoggedUsage.of(trace, plans.values(), rates)
    changes = bill_changes(
        usage, rates, reported, plans=plans, hits_by_plan=hits_by_plan, hits_as_logged=hits_as_logged
    )
    missed = missed_tokens_by_cause(
        trace, provider, usage, sent_before=_tokens_sent_before(scenario), unexpired=hits_as_logged
    )
    return replace(
        bill,
        cheapest=min(changes, key=lambda change: change.dollars or change.cost).change,
        spending=Spending.of(usage, rates, reported),
        assumed_written_tokens=total(np.where(usage.is_write_assumed, usage.written_tokens, 0)[reported]),
        breakdown=Breakdown.of(trace, usage, rates, prices, reported),
        changes=changes,
        misses=[MissCause.of(cause, tokens, usage, rates, reported) for cause, tokens in missed.items()],
        reported=reported_beside(scenario, hits_as_logged[measured]),
    )


def _plan_cost(scenario: ReplayScenario, rates: Rates, name: str, plan: PricePlan, read_tokens: np.ndarray) -> PlanCost:
    """Return the cost of the requests after the warm-up, if they read `read_tokens` and write all their others."""
    prompt = scenario.schedule.trace.input_tokens
    measured = np.arange(scenario.skip, len(prompt))
    read_price = rates.read_price(plan)
    with_cache = rates.input_amount(read_tokens * read_price + (prompt - read_tokens) * plan.write, measured)
    without_cache = rates.input_amount(prompt, measured)
    expired_tokens = _tokens_sent_before(scenario) - read_tokens
    return PlanCost(
        plan=name,
        lifetime_seconds=plan.seconds,
        token_hit_rate=ratio(total(read_tokens[measured]), total(prompt[measured])),
        cost=with_cache.cost,
        cost_vs_uncached=ratio(with_cache.dollars or with_cache.cost, without_cache.dollars or without_cache.cost),
        expiry_cost=rates.input_amount(expired_tokens * (plan.write - read_price), measured).cost,
        dollars=with_cache.dollars,
    )


def _tokens_sent_before(scenario: ReplayScenario) -> np.ndarray:
    """Return how much of each prompt, the warm-up's too, a cache that never expires would hit."""
    return replace(scenario, skip=0).ceiling_tokens


def _requests_by_listed_model(trace: Trace, prices: Prices) -> dict[str, int]:
    """Return the number of requests to each model that has a list price."""
    requests: Counter[str] = Counter()
    for model_number, count in zip(*np.unique(trace.model, return_counts=True), strict=True):
        if name := prices.listed_name(trace.model_names[model_number]):
            requests[name] += int(count)
    return dict(requests)
