"""The cache plans that each request's provider sells, and what a replay of its cache hits under one."""

from dataclasses import replace

import numpy as np

from kvsim.billing.prices import PricePlan, Prices
from kvsim.ingest.formats.calls import provider_of
from kvsim.policy.contract import Policy
from kvsim.policy.loader import find_policy
from kvsim.policy.views import Request
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED
from kvsim.trace.trace import Provider, Trace


def billed_providers(trace: Trace, prices: Prices) -> np.ndarray:
    """Return the `Provider` that bills each request: the maker of its model if that is listed, or else the log's."""
    providers = trace.provider.copy()
    for model_number in np.unique(trace.model):
        if name := prices.listed_name(trace.model_names[model_number]):
            providers[trace.model == model_number] = provider_of(name) or Provider.OTHER
    return providers


def plans_on_offer(provider: Provider, prices: Prices) -> dict[str, PricePlan]:
    """Return a provider's cache plans by name, with its default first.

    If the provider is unknown, return Anthropic's and OpenAI's, to show what the traffic would cost there.
    """
    if provider == Provider.UNKNOWN:
        return {name: plan for name, plan in prices.plans.items() if plan.provider != "other"}
    return {name: plan for name, plan in prices.plans.items() if plan.provider == provider.name.lower()}


def lifetimes_on_sale(trace: Trace, prices: Prices) -> dict[int, np.ndarray]:
    """Return the seconds of each cache lifetime that can be bought, with a mask of the requests that can buy it."""
    providers = billed_providers(trace, prices)
    can_buy: dict[int, np.ndarray] = {}
    for plan in sorted(prices.plans.values(), key=lambda plan: plan.seconds):
        is_customer = providers == Provider[plan.provider.upper()]
        if is_customer.any():
            seconds = round(plan.seconds)
            can_buy[seconds] = is_customer | can_buy.get(seconds, False)
    return can_buy


def replayed_hit_tokens(scenario: ReplayScenario, plan: PricePlan, lifetimes: np.ndarray | None = None) -> np.ndarray:
    """Return the tokens that each request would read from the provider's cache, the warm-up's too.

    `lifetimes` has the seconds for which each request asks to be cached, if they are not all the plan's.
    """
    schedule = scenario.schedule
    if lifetimes is None:
        lifetimes = np.full(len(schedule.trace), plan.seconds)
    hit_blocks = replay(schedule, find_policy(_ProviderCache(plan, lifetimes)), UNLIMITED).hit_blocks
    return replace(scenario, skip=0).hit_tokens(hit_blocks)


class _ProviderCache(Policy):
    """Expires each prompt when a provider would. It is replayed with unlimited room, so it never evicts."""

    def __init__(self, plan: PricePlan, lifetimes: np.ndarray) -> None:
        self.plan = plan
        self.lifetimes = lifetimes
        # By request: when the first block of its prompt was written to the cache.
        self.written_at = np.zeros(len(lifetimes))

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        if start == 0:
            self.written_at[request.index] = self.written_at[earlier.index]

    def on_arrival(self, request: Request) -> None:
        if not request.hit_blocks:
            self.written_at[request.index] = request.arrival

    def lifetime(self, request: Request) -> float:
        seconds = self.lifetimes[request.index]
        if self.plan.renewal_seconds is not None:
            # Nothing can be hit once the prompt's first block is gone, so that block's clock is the one that counts.
            expires_at = max(self.written_at[request.index] + seconds, request.arrival + self.plan.renewal_seconds)
        elif self.plan.from_start:
            expires_at = request.arrival + seconds
        else:
            expires_at = request.end + seconds
        return max(float(expires_at) - request.end, 0.0)
