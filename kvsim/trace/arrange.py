"""Chooses a trace's sessions, and gives them start times."""

import heapq
from dataclasses import replace

import numpy as np

from kvsim.errors import KvsimError
from kvsim.trace.chains import Chains, Nodes
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.table import SECOND, AnyTrace, RequestTable, Starts

DEFAULT_STAGGER = 60.0


def arrange(
    trace: AnyTrace,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    seed: int = 0,
) -> AnyTrace:
    """Return the first `sessions` of a trace, started by whichever one of the three rules is given.

    With no rule, recorded times are kept. Sessions that share no clock are then staggered.
    """
    options = {"stagger": stagger, "window": window, "concurrency": concurrency}
    rules = {rule: value for rule, value in options.items() if value is not None}
    if len(rules) > 1:
        flags = " and ".join(f"--{rule}" for rule in rules)
        raise KvsimError(f"choose one of {flags}: each sets start times")
    for name, value in (*rules.items(), ("sessions", sessions), ("seed", seed)):
        least = 1 if name in ("sessions", "concurrency") else 0
        if value is not None and not least <= value <= MAX_SECONDS:
            raise KvsimError(f"--{name} must be from {least} to {MAX_SECONDS:,}, not {value:g}")

    if sessions is not None and sessions < trace.sessions:
        trace = select(trace, np.arange(sessions))
    if rules:
        rule, value = rules.popitem()
        return start_sessions(trace, Starts(rule, value, seed))
    if trace.origin.own_clock and trace.starts.rule == "recorded":
        return start_sessions(trace, Starts("stagger", DEFAULT_STAGGER))
    return trace


def start_sessions(trace: AnyTrace, starts: Starts) -> AnyTrace:
    """Return the trace with each session moved, as a whole, to the start time that the rule gives it."""
    new_start = _start_times(trace, starts).astype(np.int64)
    arrival = trace.arrival + (new_start - trace.session_start)[trace.session]
    return replace(trace, arrival=arrival, session_start=new_start, starts=starts).in_replay_order()


def _start_times(trace: RequestTable, starts: Starts) -> np.ndarray:
    """Return each session's start under a rule, in microseconds."""
    if starts.rule == "stagger":
        if trace.sessions * starts.value > 10 * MAX_SECONDS:
            raise KvsimError(f"--stagger {starts.value:g} spreads the sessions over too long a time")
        return np.arange(trace.sessions) * round(starts.value * SECOND)
    if starts.rule == "window":
        return np.rint(np.random.default_rng(starts.seed).random(trace.sessions) * starts.value * SECOND)
    last_end = trace.session_start.copy()
    np.maximum.at(last_end, trace.session, trace.end)
    return _start_when_a_seat_is_free(last_end - trace.session_start, seats=int(starts.value))


def _start_when_a_seat_is_free(durations: np.ndarray, seats: int) -> np.ndarray:
    """Return when sessions start, if each in turn takes the seat that is free first."""
    free_at = [0] * min(seats, len(durations))
    return np.array([heapq.heapreplace(free_at, free_at[0] + duration) for duration in durations.tolist()])


def select(trace: AnyTrace, chosen: np.ndarray) -> AnyTrace:
    """Return a trace of the chosen sessions, numbered in that order.

    A session that is chosen again becomes a new one. It shares with the original only the prefix that most sessions
    start with. The second copies of sessions share among themselves what the originals do, and so do the third.
    """
    rows_by_session = np.argsort(trace.session, kind="stable")
    sizes = np.bincount(trace.session, minlength=trace.sessions)
    chosen_sizes = sizes[chosen]
    if not chosen_sizes.any():
        raise KvsimError(f"the chosen sessions of {trace.origin.name} hold no request")

    # These arrays are by request of the result, session by session.
    new_session = np.repeat(np.arange(len(chosen), dtype=np.int32), chosen_sizes)
    place_in_session = np.arange(len(new_session)) - _offsets(chosen_sizes)[new_session]
    rows = rows_by_session[_offsets(sizes)[chosen][new_session] + place_in_session]
    copy_number = _count_earlier_repeats(chosen)[new_session]
    chains = _copied_chains(trace, rows, copy_number) if copy_number.any() else trace.chains.take(rows).balanced()
    return trace.take(
        rows,
        chains=chains,
        session=new_session,
        agent=(trace.agent[rows] + copy_number * (trace.agent.max() + 1)).astype(np.int32),
        session_names=[trace.session_names[session] for session in chosen] if trace.session_names else [],
        session_start=trace.session_start[chosen],
    ).in_replay_order()


def split(trace: AnyTrace, share: float, seed: int) -> tuple[AnyTrace, AnyTrace]:
    """Return a trace of a random `share` of the sessions, and a trace of the others."""
    shuffled = np.random.default_rng(seed).permutation(np.unique(trace.session))
    count = round(share * len(shuffled)) if 0 < share < 1 else 0
    if not 0 < count < len(shuffled):
        raise KvsimError(f"a share of {share:g} of {len(shuffled):,} sessions leaves one part of the split empty")
    first = select(trace, np.sort(shuffled[:count]))
    second = select(trace, np.sort(shuffled[count:]))
    if trace.starts.rule == "recorded":
        return first, second
    return start_sessions(first, trace.starts), start_sessions(second, trace.starts)


def redraw(trace: AnyTrace, seed: int, pool: AnyTrace | None = None) -> AnyTrace:
    """Return a bootstrap sample: as many sessions, drawn with replacement from `pool` or the trace, at new times."""
    if pool is None:
        pool = trace
    random = np.random.default_rng(seed)
    sample = select(pool, random.choice(np.unique(pool.session), trace.sessions))
    starts = trace.starts
    if starts.rule != "concurrency":
        window = starts.value * trace.sessions if starts.rule == "stagger" else starts.value
        starts = Starts("window", window, int(random.integers(2**31)))
    return start_sessions(sample, starts)


def _offsets(sizes: np.ndarray) -> np.ndarray:
    """Return where each group starts, if groups of these sizes follow one another."""
    offsets: np.ndarray = np.cumsum(sizes) - sizes
    return offsets


def _count_earlier_repeats(values: np.ndarray) -> np.ndarray:
    """Return, for each value, how often it has occurred before."""
    order = np.argsort(values, kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return repeats


def _is_common_prefix(nodes: Nodes, session: np.ndarray) -> np.ndarray:
    """Return, by node, whether most sessions start with it, as they do with a system prompt."""
    is_shared = ~nodes.private_to(session)
    first_requests = np.unique(session, return_index=True)[1]
    deepest_shared_node = nodes.nearest(is_shared)[nodes.of_chain[first_requests]]
    sessions_through = np.bincount(deepest_shared_node, minlength=len(is_shared))
    # Children come after their parents, and the root has no parent.
    for node in reversed(np.flatnonzero(is_shared)[1:].tolist()):
        sessions_through[nodes.parent[node]] += sessions_through[node]
    is_common: np.ndarray = 2 * sessions_through > len(first_requests)
    return is_common


def _copied_chains(trace: RequestTable, rows: np.ndarray, copy_number: np.ndarray) -> Chains:
    """Return the chains of these rows, each in its own copy of the tree. All copies share the common prefix."""
    nodes = trace.chains.nodes()
    is_common = _is_common_prefix(nodes, trace.session)
    num_nodes = len(is_common)
    num_copies = int(copy_number.max()) + 1

    def in_copy(node: np.ndarray, number: np.ndarray) -> np.ndarray:
        return np.where(is_common[node], node, node + number * num_nodes).astype(np.int32)

    parent = in_copy(np.tile(np.maximum(nodes.parent, 0), num_copies), np.repeat(np.arange(num_copies), num_nodes))
    return Nodes(parent, np.tile(nodes.depth, num_copies), in_copy(nodes.of_chain[rows], copy_number)).chains()
