"""Adds up what a log says was spent: in all, and by session, by model and by the length of the context."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from kvsim.billing.prices import Prices
from kvsim.billing.rates import Rates
from kvsim.billing.usage import LoggedUsage
from kvsim.plain import INLINE
from kvsim.stats import total
from kvsim.trace.trace import Trace

# Requests are grouped by whether their prompt has more than so many tokens.
CONTEXT_EDGES = (50_000, 100_000, 200_000, 400_000)
NUM_DEAREST_SESSIONS = 20


@dataclass(frozen=True, kw_only=True)
class Spending:
    """What some requests were charged. A `_cost` is in base-price tokens, and `_dollars` are None without a price."""

    reported_requests: int = 0
    """The requests for which the log has a count of cache hits. The other fields cover only those.

    If there are none, only the output is known, and that covers all the requests.
    """
    read_tokens: int = 0
    written_tokens: int = 0
    uncached_tokens: int = 0
    output_tokens: int = 0
    read_cost: float | None = None
    written_cost: float | None = None
    uncached_cost: float | None = None
    spent_cost: float | None = None
    """The sum of the three kinds of input."""
    read_dollars: float | None = None
    written_dollars: float | None = None
    uncached_dollars: float | None = None
    spent_dollars: float | None = None
    """The sum of the three kinds of input."""
    output_dollars: float | None = None
    total_dollars: float | None = None
    """The sum of input and output."""

    @classmethod
    def of(cls, usage: LoggedUsage, rates: Rates, requests: np.ndarray) -> Self:
        """Return what the requests with these indexes were charged."""
        read = rates.input_amount(usage.weighted_reads, requests)
        written = rates.input_amount(usage.weighted_writes, requests)
        uncached = rates.input_amount(usage.uncached_tokens, requests)
        spent = rates.input_amount(usage.weighted_input, requests)
        output_dollars = rates.output_dollars(usage.output_tokens, requests)
        return cls(
            reported_requests=len(requests),
            read_tokens=total(usage.read_tokens[requests]),
            written_tokens=total(usage.written_tokens[requests]),
            uncached_tokens=total(usage.uncached_tokens[requests]),
            output_tokens=total(usage.output_tokens[requests]),
            read_cost=read.cost,
            written_cost=written.cost,
            uncached_cost=uncached.cost,
            spent_cost=spent.cost,
            read_dollars=read.dollars,
            written_dollars=written.dollars,
            uncached_dollars=uncached.dollars,
            spent_dollars=spent.dollars,
            output_dollars=output_dollars,
            total_dollars=None if spent.dollars is None or output_dollars is None else spent.dollars + output_dollars,
        )


@dataclass(frozen=True, kw_only=True)
class NamedSpending:
    """What one session or one model was charged."""

    name: str
    spending: Spending = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class ContextSpending:
    """What the requests were charged whose prompts have more than `over_tokens`, and at most `up_to_tokens`."""

    over_tokens: int
    up_to_tokens: int | None
    spending: Spending = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where the money went. Sessions and models are listed from the dearest down."""

    by_session: list[NamedSpending] = field(default_factory=list)
    """Only the dearest sessions."""
    by_model: list[NamedSpending] = field(default_factory=list)
    by_context: list[ContextSpending] = field(default_factory=list)

    @classmethod
    def of(cls, trace: Trace, usage: LoggedUsage, rates: Rates, prices: Prices, requests: np.ndarray) -> Self:
        """Break down what the requests with these indexes were charged."""
        expense = _comparable_expense(usage, rates, requests)

        def dearest_first(group: np.ndarray) -> list[int]:
            groups = np.unique(group)
            return list(groups[np.argsort(-np.bincount(group, expense)[groups], kind="stable")])

        def spending_of(is_member: np.ndarray) -> Spending:
            return Spending.of(usage, rates, requests[is_member])

        session = trace.session[requests]
        by_session = [
            NamedSpending(name=_session_name(trace.session_names, number), spending=spending_of(session == number))
            for number in dearest_first(session)[:NUM_DEAREST_SESSIONS]
        ]

        # A log may spell one model in several ways.
        spellings = [prices.listed_name(name) or name for name in trace.model_names]
        model_names, model_of_spelling = np.unique(spellings, return_inverse=True)
        model = model_of_spelling[trace.model[requests]]
        by_model = [
            NamedSpending(name=str(model_names[number]), spending=spending_of(model == number))
            for number in dearest_first(model)
        ]

        band = np.searchsorted(CONTEXT_EDGES, trace.input_tokens[requests])
        by_context = [
            ContextSpending(over_tokens=over or 0, up_to_tokens=up_to, spending=spending_of(band == number))
            for number, (over, up_to) in enumerate(pairwise([None, *CONTEXT_EDGES, None]))
            if number in band
        ]
        return cls(by_session=by_session, by_model=by_model, by_context=by_context)


def _comparable_expense(usage: LoggedUsage, rates: Rates, requests: np.ndarray) -> np.ndarray:
    """Return what each of some requests cost, as fully as that is known for all of them."""
    costs: np.ndarray = (usage.weighted_input * rates.input_rate)[requests]
    output_costs = (usage.output_tokens * rates.output_rate)[requests]
    if not np.isnan(output_costs).any():
        costs = costs + output_costs
    base_price = rates.base_price[requests]
    return costs if np.isnan(base_price).any() else costs * base_price


def _session_name(names: Sequence[str], number: int) -> str:
    return (names[number] if names else "") or f"session {number}"
