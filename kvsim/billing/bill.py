"""What a log says was spent on input, why, and what each cache lifetime on offer would have cost."""

from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.billing.misses import missed_tokens
from kvsim.billing.prices import PricePlan, Prices
from kvsim.ingest.formats.calls import provider_of
from kvsim.plain import INLINE
from kvsim.policy.contract import Policy
from kvsim.policy.loader import find_policy
from kvsim.policy.views import Request
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED
from kvsim.stats import ratio, total
from kvsim.trace.trace import UNKNOWN, Provider, Trace

NO_CACHING = "no caching"
# Providers cache no shorter prompt.
_SHORTEST_CACHED = 1024


@dataclass(frozen=True)
class ReportedRates:
    """The log's own token hit rate and ours, over the requests for which it has one."""

    reported_token_hit_rate: float | None
    replayed_token_hit_rate: float | None


@dataclass(frozen=True)
class PlanCost:
    plan: str
    lifetime_seconds: float
    token_hit_rate: float | None
    cost: float
    cost_vs_uncached: float | None
    expiry_cost: float
    dollars: float | None


@dataclass(frozen=True)
class BillChange:
    """The log's own bill, had every request used this plan. A saving under 0 is a loss."""

    change: str
    token_hit_rate: float | None
    cost: float
    saved_cost: float
    dollars: float | None
    saved_dollars: float | None


@dataclass(frozen=True)
class MissCause:
    """`extra_cost` is what its tokens cost beyond a read from the cache."""

    cause: str
    tokens: int
    extra_cost: float
    extra_dollars: float | None


@dataclass(frozen=True)
class Spending:
    """Of the requests whose hits the log reports. `assumed_written_tokens` are writes that it does not confirm."""

    spent_dollars: float | None = None
    spent_cost: float | None = None
    reported_requests: int = 0
    read_tokens: int = 0
    written_tokens: int = 0
    uncached_tokens: int = 0
    assumed_written_tokens: int = 0
    changes: list[BillChange] = field(default_factory=list)
    misses: list[MissCause] = field(default_factory=list)


@dataclass(frozen=True)
class Bill:
    """`plans` are replays of a cache that only ever misses by expiry; `spending` starts from the log's own counts."""

    provider: str
    requests: int
    spending: Spending = field(metadata=INLINE)
    prices_as_of: str
    requests_by_listed_model: dict[str, int]
    unlisted_requests: int
    long_prompt_requests: int
    input_tokens: int
    plans: list[PlanCost]
    cheapest: str
    reported: ReportedRates | None = field(metadata=INLINE)


class _Rates:
    """What each request's tokens cost, by its model and the length of its prompt."""

    def __init__(self, trace: Trace, prices: Prices, input_price: float | None) -> None:
        self.model_read = np.full(len(trace), prices.unlisted_read)
        self.surcharge, list_price = np.ones(len(trace)), np.full(len(trace), np.nan)
        self.models: dict[str, int] = {}
        for number in np.unique(trace.model):
            if name := prices.listed_name(trace.model_names[number]):
                model, own = prices.models[name], trace.model == number
                self.model_read[own], list_price[own] = model.read, model.input
                self.models[name] = self.models.get(name, 0) + total(own)
                if model.long:
                    self.surcharge[own & (trace.input_tokens > model.long.over)] = model.long.input / model.input
        self.price = np.full(len(trace), input_price) if input_price else list_price

    def read(self, plan: PricePlan) -> np.ndarray:
        return self.model_read if plan.read is None else np.full(len(self.model_read), plan.read)

    def amounts(self, tokens: np.ndarray, counted: np.ndarray) -> tuple[float, float | None]:
        """In base-price tokens, and in dollars if every model has a price. `tokens` are weighted by their use."""
        costs = tokens * self.surcharge * counted
        return float(costs.sum()), None if np.isnan(self.price).any() else float((costs * self.price).sum()) / 1e6


class _ProviderCache(Policy):
    """Unlimited room and a timer. `seconds` has each request's lifetime."""

    def __init__(self, plan: PricePlan, seconds: np.ndarray) -> None:
        self.plan, self.seconds = plan, seconds
        self.written = np.zeros(len(seconds))

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        if start == 0:
            self.written[request.index] = self.written[earlier.index]

    def on_arrival(self, request: Request) -> None:
        if not request.hit_blocks:
            self.written[request.index] = request.arrival

    def lifetime(self, request: Request) -> float:
        seconds, renewal = self.seconds[request.index], self.plan.renewal_seconds
        deadline = (request.arrival if self.plan.from_start else request.end) + seconds
        if renewal is not None:
            # Nothing can be hit once the prompt's first block is gone, so that block's clock is the one that counts.
            deadline = max(self.written[request.index] + seconds, request.arrival + renewal)
        return max(float(deadline) - request.end, 0.0)


def bills(scenario: ReplayScenario, prices: Prices, input_price: float | None = None) -> list[Bill]:
    """One for each provider in the trace. Costs are input tokens at their model's base price. Output is left out."""
    trace = scenario.schedule.trace
    is_listed = np.array([bool(prices.listed_name(name)) for name in trace.model_names])[trace.model]
    # A listed model of another maker comes after the providers that the trace knows.
    names = [*(each.name.lower() for each in Provider), "other"]
    provider = np.where(is_listed & (trace.provider == Provider.UNKNOWN), len(Provider), trace.provider)
    parts = {names[each]: trace.take(provider == each) for each in np.unique(provider)}
    return [_bill(scenario.on(part), name, prices, input_price) for name, part in parts.items()]


def cost_on_an_api(scenario: ReplayScenario, prices: Prices, model: str) -> tuple[PlanCost, float]:
    """Had every request gone to that listed model: the input under its cheapest plan, and the output's dollars."""
    trace, price = scenario.schedule.trace, prices.models[model]
    columns = {"model": 1, "provider": provider_of(model), "reported_hit_tokens": UNKNOWN}
    same = {name: np.full_like(getattr(trace, name), value) for name, value in columns.items()}
    (bill,) = bills(scenario.on(trace.take(slice(None), model_names=("", model), **same)), prices)
    long = price.long
    rate = np.where(trace.input_tokens > long.over, long.output, price.output) if long else price.output
    return min(bill.plans, key=lambda plan: plan.cost), float((trace.output_tokens * rate).sum()) / 1e6


def _hit_tokens(scenario: ReplayScenario, plan: PricePlan, seconds: np.ndarray | float) -> np.ndarray:
    """Of every request, the warm-up included."""
    trace = scenario.schedule.trace
    cache = find_policy(_ProviderCache(plan, np.full(len(trace), seconds)))
    return replace(scenario, skip=0).hit_tokens(replay(scenario.schedule, cache, UNLIMITED).hit_blocks)


def _bill(scenario: ReplayScenario, provider: str, prices: Prices, input_price: float | None) -> Bill:
    trace, input_tokens = scenario.schedule.trace, total(scenario.input_tokens)
    rates, counted = _Rates(trace, prices, input_price), np.arange(len(trace)) >= scenario.skip
    offered = {name: plan for name, plan in prices.plans.items() if plan.provider == provider}
    offered = offered or {name: plan for name, plan in prices.plans.items() if plan.provider != "other"}
    hits = {name: _hit_tokens(scenario, plan, plan.seconds) for name, plan in offered.items()}
    ceiling, uncached = replace(scenario, skip=0).ceiling_tokens, rates.amounts(trace.input_tokens, counted)

    def priced(name: str, plan: PricePlan) -> PlanCost:
        read, read_price = hits[name], rates.read(plan)
        cost, dollars = rates.amounts(read * read_price + (trace.input_tokens - read) * plan.write, counted)
        expiry = rates.amounts((ceiling - read) * (plan.write - read_price), counted)[0]
        against_uncached = ratio(dollars or cost, uncached[1] or uncached[0])
        hit_rate = ratio(total(read[counted]), input_tokens)
        return PlanCost(name, plan.seconds, hit_rate, cost, against_uncached, expiry, dollars)

    plans, reported, spending = [priced(name, plan) for name, plan in offered.items()], None, Spending()
    best = min(plans, key=lambda plan: plan.dollars or plan.cost)
    cheapest = best.plan if (best.cost_vs_uncached or 0) <= 1 else NO_CACHING
    if provider != "unknown" and (trace.reported_hit_tokens[counted] != UNKNOWN).any():
        default = next(iter(offered.values()))
        own_hits = _hit_tokens(scenario, default, np.where(trace.lifetime > 0, trace.lifetime, default.seconds))
        reported = reported_beside(scenario, own_hits[counted])
        spending = _spending(scenario, offered, hits, own_hits, rates)
        cheapest = min(spending.changes, key=lambda change: change.dollars or change.cost).change
    return Bill(
        provider,
        total(counted),
        spending,
        prices.as_of,
        rates.models,
        len(trace) - sum(rates.models.values()),
        total(rates.surcharge != 1),
        input_tokens,
        plans,
        cheapest,
        reported,
    )


def _spending(
    scenario: ReplayScenario,
    offered: dict[str, PricePlan],
    hits: dict[str, np.ndarray],
    own_hits: np.ndarray,
    rates: _Rates,
) -> Spending:
    """`hits` are replayed under each plan, and `own_hits` with the log's own lifetimes."""
    trace, default = scenario.schedule.trace, next(iter(offered.values()))
    counted = (trace.reported_hit_tokens != UNKNOWN) & (np.arange(len(trace)) >= scenario.skip)
    prompt = trace.input_tokens
    read = np.clip(trace.reported_hit_tokens, 0, prompt)
    # Where writing is free it is automatic, and the 0 that some gateways log for it means nothing.
    confirmed = (trace.written_tokens != UNKNOWN) & (default.write != 1)
    written = np.where(confirmed, np.minimum(trace.written_tokens, prompt - read), prompt - read)
    uncached, short = prompt - read - written, np.clip(trace.written_5m_tokens, 0, written)
    lasts = [trace.lifetime == plan.seconds for plan in offered.values()]
    read_price = np.select(lasts, [rates.read(plan) for plan in offered.values()], rates.read(default))
    write_price = np.select(lasts, [plan.write for plan in offered.values()], default.write)
    missed_cost = uncached + short * default.write + (written - short) * write_price
    spent, input_tokens = read * read_price + missed_cost, total(prompt[counted])

    def change(name: str, new_read: np.ndarray, costs: np.ndarray) -> BillChange:
        (cost, dollars), (saved, saved_dollars) = rates.amounts(costs, counted), rates.amounts(spent - costs, counted)
        return BillChange(name, ratio(total(new_read[counted]), input_tokens), cost, saved, dollars, saved_dollars)

    def under(name: str, plan: PricePlan) -> BillChange:
        # The log's hits stand, but for those that the other lifetime wins or loses. So do its unexplained misses.
        won, lost = hits[name] > own_hits, hits[name] < own_hits
        new_read = np.select([won, lost], [np.maximum(read, hits[name]), np.minimum(read, hits[name])], read)
        # A tail that was left out of the cache stays out, but a request that did not use the cache now does.
        unused = (uncached == prompt) & (prompt >= _SHORTEST_CACHED)
        cached = np.where(unused, prompt, prompt - uncached)
        new_read = np.where(unused, hits[name], np.minimum(new_read, cached))
        costs = new_read * rates.read(plan) + (cached - new_read) * plan.write + prompt - cached
        return change(name, new_read, costs)

    extra_price = missed_cost / np.maximum(prompt - read, 1) - read_price
    misses = []
    for cause, tokens in missed_tokens(trace, replace(scenario, skip=0).ceiling_tokens, own_hits, written).items():
        misses.append(MissCause(cause, total(tokens[counted]), *rates.amounts(tokens * extra_price, counted)))
    spent_cost, spent_dollars = rates.amounts(spent, counted)
    return Spending(
        spent_dollars,
        spent_cost,
        total(counted),
        read_tokens=total(read[counted]),
        written_tokens=total(written[counted]),
        uncached_tokens=total(uncached[counted]),
        assumed_written_tokens=total(written[counted & ~confirmed & (write_price != 1)]),
        changes=[*(under(name, plan) for name, plan in offered.items()), change(NO_CACHING, 0 * read, prompt)],
        misses=misses,
    )


def reported_beside(scenario: ReplayScenario, hit_tokens: np.ndarray) -> ReportedRates | None:
    reported = scenario.schedule.trace.reported_hit_tokens[scenario.skip :]
    has = reported != UNKNOWN
    rates = (ratio(total(each[has]), total(scenario.input_tokens[has])) for each in (reported, hit_tokens))
    return ReportedRates(*rates) if has.any() else None
