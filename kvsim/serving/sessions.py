"""Measures what a simulation was like for each session: its wait to start, the waits of its turns, and its slowdown.

With `--agents`, each play of a trace's session counts as a session of its own. A wait or a session that is not over
when the measured period ends counts as it stands then.
"""

from dataclasses import dataclass, replace

import numpy as np

from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.config import DEFAULT_ROUTER
from kvsim.serving.engine.serve import Served, serve
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.load import Load
from kvsim.stats import nearest_rank, ratio
from kvsim.trace.trace import SECOND, Trace

STALL_SECONDS = 300
# To meet an idle engine, sessions start evenly over this many microseconds, which is thousands of years.
_IDLE_PERIOD_US = 2**60


@dataclass(frozen=True, kw_only=True)
class SessionMeasures:
    """The waits and slowdowns of a simulation's sessions.

    A session *starts* when its first request is admitted. All its other requests are *turns*, including those of its
    subagents. It has *stalled* if a turn waited for more than `STALL_SECONDS`.
    """

    mean_start_wait_seconds: float | None
    p90_start_wait_seconds: float | None
    mean_turn_wait_seconds: float | None
    p99_turn_wait_seconds: float | None
    max_turn_wait_seconds: float | None
    stalled_session_share: float | None
    mean_session_slowdown: float | None
    p90_session_slowdown: float | None


def measure_sessions(served: Served, idle: np.ndarray | None) -> SessionMeasures:
    """Return the sessions' measures. Slowdowns need `idle`, the result of `idle_engine_times`."""
    start_us, end_us = served.measured_us
    accepted = served.taken
    session = served.jobs["session"][accepted]
    arrival = served.jobs["arrival"][accepted]
    scheduled = served.jobs["scheduled"][accepted]
    admitted = np.where(scheduled >= 0, scheduled, end_us)

    # For each request: when its session first arrived, and when that session started.
    session_arrival = _min_by_group(session, arrival)[session]
    session_start = _min_by_group(session, admitted)[session]
    is_start = _first_of_each_session(session, admitted == session_start)

    # A turn that arrived before its session started has only waited for that, which the start's wait already counts.
    waiting_since = np.where(is_start, session_arrival, np.maximum(arrival, session_start))
    waits = (admitted - waiting_since) / SECOND
    is_measured = admitted >= start_us
    is_turn = is_measured & ~is_start & (session_start < end_us)
    start_waits = np.sort(waits[is_measured & is_start])
    turn_waits = np.sort(waits[is_turn])
    stalled_sessions = session[is_turn & (waits > STALL_SECONDS)]

    slowdowns = np.zeros(0) if idle is None else _sorted_slowdowns(served, idle)
    return SessionMeasures(
        mean_start_wait_seconds=ratio(float(start_waits.sum()), len(start_waits)),
        p90_start_wait_seconds=nearest_rank(start_waits, 90),
        mean_turn_wait_seconds=ratio(float(turn_waits.sum()), len(turn_waits)),
        p99_turn_wait_seconds=nearest_rank(turn_waits, 99),
        max_turn_wait_seconds=nearest_rank(turn_waits, 100),
        stalled_session_share=ratio(_count_distinct(stalled_sessions), _count_distinct(session[is_turn])),
        mean_session_slowdown=ratio(float(slowdowns.sum()), len(slowdowns)),
        p90_session_slowdown=nearest_rank(slowdowns, 90),
    )


def _first_of_each_session(session: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return a mask of the requests that keeps only the first candidate of each session."""
    candidates = np.flatnonzero(is_candidate)
    _, first_positions = np.unique(session[candidates], return_index=True)
    is_first = np.zeros(len(session), bool)
    is_first[candidates[first_positions]] = True
    return is_first


def _sorted_slowdowns(served: Served, idle: np.ndarray) -> np.ndarray:
    """Return the slowdown of each session that reached the measured period.

    A slowdown is 1 plus the session's delay divided by its whole length on an idle engine. The delay compares only the
    requests that it sent, so a session that is cut off by the end of the simulation still has one.
    """
    start_us, end_us = served.measured_us
    accepted = served.taken
    session = served.jobs["session"][accepted]
    finish = served.jobs["finish"][accepted]
    idle_arrival, idle_finish, idle_session_end = idle[:, served.jobs["row"][accepted]]

    # These are indexed by session.
    first_arrival = _min_by_group(session, served.jobs["arrival"][accepted])
    last_finish = _max_by_group(session, np.where(finish >= 0, finish, end_us))
    idle_first_arrival = _min_by_group(session, idle_arrival)
    idle_last_finish = _max_by_group(session, idle_finish)
    idle_length = _max_by_group(session, idle_session_end) - idle_first_arrival

    measured = np.flatnonzero(last_finish >= start_us)
    delay = (last_finish - first_arrival)[measured] - (idle_last_finish - idle_first_arrival)[measured]
    return np.sort(1 + np.maximum(delay, 0) / np.maximum(idle_length[measured], 1))


def _count_distinct(sessions: np.ndarray) -> int:
    """Return the number of distinct ids. A plain `np.unique` would import numpy.ma, which slows every command."""
    return int(np.count_nonzero(np.bincount(sessions)))


def idle_engine_times(scenario: Scenario, served: Served) -> np.ndarray | None:
    """Simulate each session that was played again, alone on one replica with LRU, as the baseline for slowdowns.

    Return three arrays, indexed by row of the trace: the request's arrival, its finish, and its session's last finish.
    Return None for recorded arrivals, where a slow answer does not delay the rest of its session.
    """
    if not served.load.closed:
        return None
    trace = scenario.workload.trace
    # Round-robin would scatter a session over a replica's ranks or over the prefill workers.
    has_several_caches = scenario.engine.ranks > 1 or scenario.engine.prefill
    engine = replace(
        scenario.engine,
        setup=replace(scenario.engine.setup, replicas=1),
        policy=builtin("lru"),
        host_policy=None,
        disk_policy=None,
        pool_policy=None,
        router=builtin("sticky" if has_several_caches else DEFAULT_ROUTER, ROUTING),
        admission=builtin("fcfs", ADMISSION),
    )
    load = Load(closed=True, max_gap=served.load.max_gap, arrivals=_arrivals_far_apart(trace, served))
    jobs = serve(scenario.workload, engine, load, scenario.seed).jobs

    times = np.zeros((3, len(trace)), np.int64)
    arrival, finish, session_end = times
    arrival[jobs["row"]] = jobs["arrival"]
    finish[jobs["row"]] = jobs["finish"]
    session_end[:] = _max_by_group(trace.session, finish)[trace.session]
    return times


def _arrivals_far_apart(trace: Trace, served: Served) -> np.ndarray:
    """Return arrival times at which no two sessions overlap, and at which those that were not played never arrive."""
    load = served.load
    offset_in_session = trace.arrival - _min_by_group(trace.session, trace.arrival)[trace.session]
    if load.agents and load.max_gap is not None:
        max_offset = min(load.max_gap * SECOND, _IDLE_PERIOD_US)
        offset_in_session = np.minimum(offset_in_session, max_offset).astype(np.int64)
    played_sessions = np.unique(trace.session[served.jobs["row"]])
    session_starts = np.full(trace.session.max() + 1, Load.NEVER)
    session_starts[played_sessions] = np.arange(len(played_sessions)) * (_IDLE_PERIOD_US // len(played_sessions))
    return session_starts[trace.session] + offset_in_session


def _min_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the smallest value of each group, indexed by group. An empty group gets `Load.NEVER`."""
    return -_max_by_group(groups, -values, if_empty=-Load.NEVER)


def _max_by_group(groups: np.ndarray, values: np.ndarray, if_empty: int = -1) -> np.ndarray:
    """Return the largest value of each group, indexed by group."""
    maxima = np.full(groups.max(initial=0) + 1, if_empty, np.int64)
    # The engine's times are C's `long long`. Unless they are cast to numpy's own int64, `at` takes 20 times as long.
    np.maximum.at(maxima, groups, values.astype(np.int64))
    return maxima
