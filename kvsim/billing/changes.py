"""Works out what a log's own bill would have been under each of its provider's cache plans, and with no caching."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kvsim.billing.prices import PricePlan
from kvsim.billing.rates import Rates
from kvsim.billing.usage import LoggedUsage
from kvsim.stats import ratio, total

NO_CACHING = "no caching"
# Providers cache no shorter prompt.
_MIN_CACHED_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class BillChange:
    """The bill for the log's input, had every request used one plan. A saving under 0 is a loss."""

    change: str
    token_hit_rate: float | None
    cost: float
    saved_cost: float
    dollars: float | None
    saved_dollars: float | None


def bill_changes(
    usage: LoggedUsage,
    rates: Rates,
    requests: np.ndarray,
    *,
    plans: Mapping[str, PricePlan],
    hits_by_plan: Mapping[str, np.ndarray],
    hits_as_logged: np.ndarray,
) -> list[BillChange]:
    """Return the bill of the requests with these indexes under each plan, and then with no caching.

    `hits_by_plan` come from a replay under each plan, and `hits_as_logged` from one with the log's own lifetimes.
    """
    prompt = usage.input_tokens

    def change_to(name: str, read_tokens: np.ndarray, weighted_input: np.ndarray) -> BillChange:
        bill = rates.input_amount(weighted_input, requests)
        saved = rates.input_amount(usage.weighted_input - weighted_input, requests)
        return BillChange(
            change=name,
            token_hit_rate=ratio(total(read_tokens[requests]), total(prompt[requests])),
            cost=bill.cost,
            saved_cost=saved.cost,
            dollars=bill.dollars,
            saved_dollars=saved.dollars,
        )

    changes = []
    for name, plan in plans.items():
        read, written = _reads_and_writes_under_plan(usage, hits_by_plan[name], hits_as_logged)
        uncached = prompt - read - written
        changes.append(change_to(name, read, read * rates.read_price(plan) + written * plan.write + uncached))
    changes.append(change_to(NO_CACHING, np.zeros_like(prompt), prompt))
    return changes


def _reads_and_writes_under_plan(
    usage: LoggedUsage, hits_under_plan: np.ndarray, hits_as_logged: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens that each request would have read and written under another plan.

    The log's own reads stand, except where the plan's lifetime wins or loses a hit in the replay. So the misses that no
    lifetime explains are paid for under every plan.
    """
    read = np.select(
        [hits_under_plan > hits_as_logged, hits_under_plan < hits_as_logged],
        [np.maximum(usage.read_tokens, hits_under_plan), np.minimum(usage.read_tokens, hits_under_plan)],
        usage.read_tokens,
    )
    # A prompt's end that was left out of the cache stays out, but a request that did not use the cache now does.
    prompt = usage.input_tokens
    skipped_the_cache = (usage.uncached_tokens == prompt) & (prompt >= _MIN_CACHED_TOKENS)
    cached = np.where(skipped_the_cache, prompt, prompt - usage.uncached_tokens)
    read = np.where(skipped_the_cache, hits_under_plan, np.minimum(read, cached))
    return read, cached - read
