"""Splits each prompt into the tokens that the log says were read from the cache, written to it, and left uncached."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kvsim.billing.prices import PricePlan
from kvsim.billing.rates import Rates
from kvsim.trace.trace import UNKNOWN, Trace


@dataclass(frozen=True, eq=False, kw_only=True)
class LoggedUsage:
    """What the provider charged each request for. Prices are multiples of an uncached input token's."""

    read_tokens: np.ndarray
    written_tokens: np.ndarray
    uncached_tokens: np.ndarray
    output_tokens: np.ndarray
    read_price: np.ndarray
    weighted_writes: np.ndarray
    """The written tokens times their price. One request may write for two lifetimes, at two prices."""
    is_write_assumed: np.ndarray
    """Whether a request's misses are charged as writes, although the log does not say that they were written."""

    @classmethod
    def of(cls, trace: Trace, plans: Collection[PricePlan], rates: Rates) -> Self:
        """Price a trace's counts. A request is on the plan that has its lifetime, or else on the first of `plans`."""
        default_plan, *_ = plans
        is_on_plan = [trace.lifetime == plan.seconds for plan in plans]
        read_price = np.select(is_on_plan, [rates.read_price(plan) for plan in plans], rates.read_price(default_plan))
        write_price = np.select(is_on_plan, [plan.write for plan in plans], default_plan.write)

        read = np.clip(trace.reported_hit_tokens, 0, trace.input_tokens)
        missed = trace.input_tokens - read
        # Where a write costs nothing extra it is automatic, and the 0 that some gateways log for it means nothing.
        has_write_count = (trace.written_tokens != UNKNOWN) & (default_plan.write != 1)
        written = np.where(has_write_count, np.minimum(trace.written_tokens, missed), missed)
        written_for_5m = np.clip(trace.written_5m_tokens, 0, written)
        return cls(
            read_tokens=read,
            written_tokens=written,
            uncached_tokens=missed - written,
            output_tokens=trace.output_tokens,
            read_price=read_price,
            weighted_writes=written_for_5m * default_plan.write + (written - written_for_5m) * write_price,
            is_write_assumed=~has_write_count & (write_price != 1),
        )

    @property
    def input_tokens(self) -> np.ndarray:
        """Return the length of each prompt."""
        return np.asarray(self.read_tokens + self.written_tokens + self.uncached_tokens)

    @cached_property
    def weighted_reads(self) -> np.ndarray:
        """Return each request's read tokens times their price."""
        return np.asarray(self.read_tokens * self.read_price)

    @cached_property
    def weighted_input(self) -> np.ndarray:
        """Return each request's input tokens times their prices."""
        return np.asarray(self.weighted_reads + self.weighted_writes + self.uncached_tokens)

    @property
    def miss_premium(self) -> np.ndarray:
        """Return how much more each request paid for a token that it missed than for one that it read."""
        missed_tokens = np.maximum(self.written_tokens + self.uncached_tokens, 1)
        return np.asarray((self.weighted_writes + self.uncached_tokens) / missed_tokens - self.read_price)
