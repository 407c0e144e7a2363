"""Chooses a trace's sessions and gives them start times."""

import heapq
from dataclasses import replace

import numpy as np

from kvsim.errors import KvsimError
from kvsim.trace.chains import Chains, Nodes
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, Starts, Trace

DEFAULT_STAGGER = 60.0


def arrange(
    trace: Trace,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    seed: int = 0,
) -> Trace:
    """Take the first `sessions` and start them by one rule. A recorded clock stays unless a rule is given."""
    rules = {"stagger": stagger, "window": window, "concurrency": concurrency}
    given = {rule: value for rule, value in rules.items() if value is not None}
    if len(given) > 1:
        raise KvsimError(f"choose one of {' and '.join(f'--{rule}' for rule in given)}: each sets start times")
    for name, value in (*given.items(), ("sessions", sessions), ("seed", seed)):
        least = 1 if name in ("sessions", "concurrency") else 0
        if value is not None and not least <= value <= MAX_SECONDS:
            raise KvsimError(f"--{name} must be from {least} to {MAX_SECONDS:,}, not {value:g}")
    if sessions is not None and sessions < trace.sessions:
        trace = select(trace, np.arange(sessions))
    if given:
        return start_sessions(trace, Starts(*given.popitem(), seed))
    if trace.origin.own_clock and trace.starts.rule == "recorded":
        return start_sessions(trace, Starts("stagger", DEFAULT_STAGGER))
    return trace


def start_sessions(trace: Trace, starts: Starts) -> Trace:
    """Move each session as a whole. One with a recorded clock is measured from its first request."""
    origin = trace.session_start
    if starts.rule == "stagger":
        if trace.sessions * starts.value > 10 * MAX_SECONDS:
            raise KvsimError(f"--stagger {starts.value:g} spreads the sessions over too long a time")
        start = np.arange(trace.sessions) * round(starts.value * SECOND)
    elif starts.rule == "window":
        start = np.rint(np.random.default_rng(starts.seed).random(trace.sessions) * starts.value * SECOND)
    else:
        last_end = origin.copy()
        np.maximum.at(last_end, trace.session, trace.end)
        start = _fill_slots(last_end - origin, int(starts.value))
    start = start.astype(np.int64)
    arrival = trace.arrival + (start - origin)[trace.session]
    return replace(trace, arrival=arrival, session_start=start, starts=starts).in_replay_order()


def _fill_slots(spans: np.ndarray, slots: int) -> np.ndarray:
    free_at = [0] * min(slots, len(spans))
    return np.array([heapq.heapreplace(free_at, free_at[0] + span) for span in spans.tolist()])


def select(trace: Trace, chosen: np.ndarray) -> Trace:
    """The chosen sessions, numbered in that order.

    A repeat is a new session, which shares with its earlier self only what most sessions start with. The second
    repeats share among themselves what the first ones do, and so on.
    """
    by_session = np.argsort(trace.session, kind="stable")
    counts = np.bincount(trace.session, minlength=trace.sessions)
    sizes = counts[chosen]
    if not sizes.any():
        raise KvsimError(f"the chosen sessions of {trace.origin.name} hold no request")
    session = np.repeat(np.arange(len(chosen), dtype=np.int32), sizes)
    first_of_session = (np.cumsum(counts) - counts)[chosen] - (np.cumsum(sizes) - sizes)
    requests = by_session[first_of_session[session] + np.arange(len(session))]
    copy = _earlier_repeats(chosen)[session]
    return trace.take(
        requests,
        chains=_copied_chains(trace, requests, copy) if copy.any() else trace.chains.take(requests).balanced(),
        session=session,
        agent=(trace.agent[requests] + copy * (trace.agent.max() + 1)).astype(np.int32),
        session_names=[trace.session_names[index] for index in chosen] if trace.session_names else [],
        session_start=trace.session_start[chosen],
    ).in_replay_order()


def split(trace: Trace, share: float, seed: int) -> tuple[Trace, Trace]:
    drawn = np.random.default_rng(seed).permutation(np.unique(trace.session))
    count = round(share * len(drawn)) if 0 < share < 1 else 0
    if not 0 < count < len(drawn):
        raise KvsimError(f"a share of {share:g} of {len(drawn):,} sessions leaves one part of the split empty")
    first, second = (select(trace, np.sort(part)) for part in (drawn[:count], drawn[count:]))
    if trace.starts.rule == "recorded":
        return first, second
    return start_sessions(first, trace.starts), start_sessions(second, trace.starts)


def _earlier_repeats(values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return repeats


def _common(nodes: Nodes, session: np.ndarray) -> np.ndarray:
    """For each node, whether most sessions start with it, as with a system prompt."""
    shared = ~nodes.private_to(session)
    openings = nodes.of_chain[np.unique(session, return_index=True)[1]]
    starters = np.bincount(nodes.nearest(shared)[openings], minlength=len(shared))
    for node in np.flatnonzero(shared)[:0:-1].tolist():
        starters[nodes.parent[node]] += starters[node]
    common: np.ndarray = 2 * starters > len(openings)
    return common


def _copied_chains(trace: Trace, requests: np.ndarray, copy: np.ndarray) -> Chains:
    nodes = trace.chains.nodes()
    private = ~_common(nodes, trace.session)
    count, copies = len(private), int(copy.max()) + 1

    def in_copy(node: np.ndarray, number: np.ndarray) -> np.ndarray:
        return (node + private[node] * number * count).astype(np.int32)

    parent = in_copy(np.tile(np.maximum(nodes.parent, 0), copies), np.repeat(np.arange(copies), count))
    return Nodes(parent, np.tile(nodes.depth, copies), in_copy(nodes.of_chain[requests], copy)).chains()


def redraw(trace: Trace, seed: int, pool: Trace | None = None) -> Trace:
    """A trace like this one: as many sessions, drawn with replacement from `pool`, at new start times."""
    pool = trace if pool is None else pool
    random = np.random.default_rng(seed)
    occupied = np.unique(pool.session)
    drawn = select(pool, random.choice(occupied, trace.sessions))
    starts = trace.starts
    if starts.rule != "concurrency":
        window = starts.value * (trace.sessions if starts.rule == "stagger" else 1)
        starts = Starts("window", window, int(random.integers(2**31)))
    return start_sessions(drawn, starts)
