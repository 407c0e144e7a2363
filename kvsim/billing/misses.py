"""Finds a cause for every input token that a provider says it did not read from its cache."""

from dataclasses import dataclass

import numpy as np

from kvsim.billing.rates import Rates
from kvsim.billing.usage import LoggedUsage
from kvsim.stats import total
from kvsim.trace.trace import UNKNOWN, Follows, Provider, ServiceTier, Trace


@dataclass(frozen=True, kw_only=True)
class MissCause:
    """The tokens that were missed for one reason, and what they cost beyond a read from the cache."""

    cause: str
    tokens: int
    extra_cost: float
    extra_dollars: float | None

    @classmethod
    def of(cls, cause: str, tokens: np.ndarray, usage: LoggedUsage, rates: Rates, requests: np.ndarray) -> "MissCause":
        """Add up the requests with these indexes. `tokens` has what every request missed for this reason."""
        extra = rates.input_amount(tokens * usage.miss_premium, requests)
        return cls(cause=cause, tokens=total(tokens[requests]), extra_cost=extra.cost, extra_dollars=extra.dollars)


def missed_tokens_by_cause(
    trace: Trace, provider: Provider, usage: LoggedUsage, *, sent_before: np.ndarray, unexpired: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, for each cause, the tokens that each request missed because of it. The causes sum to the misses.

    `sent_before` is how much of each prompt some earlier prompt held, and `unexpired` how much of it a replay hits.
    """
    previous = trace.turns[0]
    has_previous = previous >= 0
    previous_prompt = np.where(has_previous, trace.input_tokens[previous], 0)
    # A chain leaves out its part-filled last block, which is no sign of a rewrite.
    was_rewritten = sent_before < previous_prompt // trace.block_size * trace.block_size
    if_never_rewritten = np.where(was_rewritten, previous_prompt, sent_before)
    # A request that can hit no more than its agent's previous prompt depends on how much of that was cached.
    depends_on_previous = has_previous & (trace.reported_hit_tokens[previous] != UNKNOWN)
    depends_on_previous &= unexpired <= previous_prompt
    in_the_cache = np.where(depends_on_previous, (usage.read_tokens + usage.written_tokens)[previous], unexpired)

    # Each cause is one step down from the whole prompt to what was read. No step may go up, or below what was read.
    steps = [trace.input_tokens, if_never_rewritten, sent_before, unexpired, in_the_cache, usage.read_tokens]
    levels = np.maximum(np.minimum.accumulate(steps), usage.read_tokens)
    new, rewritten, expired, never_written, lost = -np.diff(levels, axis=0)

    # Anthropic keeps a prompt for its whole lifetime and matches it exactly, so there a loss can be traced further.
    is_traceable = has_previous & (provider == Provider.ANTHROPIC)
    is_fast = trace.service_tier == ServiceTier.FAST
    changed_speed = is_traceable & (is_fast != is_fast[previous])
    edited_history = is_traceable & ~changed_speed & _read_only_the_opening(trace, usage)
    return {
        "new": new,
        "expiry": expired,
        "compaction": np.where(trace.follows == Follows.COMPACTION, rewritten, 0),
        "changed_model": np.where(trace.follows == Follows.MODEL_CHANGE, rewritten, 0),
        "changed_prefix": np.where(trace.follows == Follows.NOTHING, rewritten, 0),
        "changed_speed": np.where(changed_speed, lost, 0),
        "edited_history": np.where(edited_history, lost, 0),
        "never_written": never_written,
        "unexplained": np.where(changed_speed | edited_history, 0, lost),
    }


def _read_only_the_opening(trace: Trace, usage: LoggedUsage) -> np.ndarray:
    """Return whether each request read something, but less than the shortest prompt that its agent ever sent.

    What it read is then the tools and the system prompt, and none of the conversation that follows them.
    """
    shortest_prompt = np.full(trace.agent.max() + 1, trace.input_tokens.max())
    np.minimum.at(shortest_prompt, trace.agent, trace.input_tokens)
    return np.asarray((usage.read_tokens > 0) & (usage.read_tokens < shortest_prompt[trace.agent]))
