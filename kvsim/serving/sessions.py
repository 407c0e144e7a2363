"""What a simulation was like for each session: its wait to start, the waits of its turns, and its slowdown.

A session, here, is one playing of it. What is not over when the measured time ends counts as it stands then.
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
from kvsim.trace.trace import SECOND

STALL_SECONDS = 300
_COLUMNS = "session", "arrival", "scheduled", "finish"
# Sessions that are to meet an idle engine start evenly over this many microseconds, which is thousands of years.
_AGES = 2**60


@dataclass(frozen=True)
class SessionMeasures:
    """A session *starts* with its first admission. Its other requests are *turns*, subagents' too."""

    mean_start_wait_seconds: float | None
    p90_start_wait_seconds: float | None
    mean_turn_wait_seconds: float | None
    p99_turn_wait_seconds: float | None
    max_turn_wait_seconds: float | None
    stalled_session_share: float | None
    mean_session_slowdown: float | None
    p90_session_slowdown: float | None


def measure_sessions(served: Served, idle: np.ndarray | None) -> SessionMeasures:
    """`idle` is what `on_an_idle_engine` gives. Without it there is no slowdown."""
    (start, end), taken = served.measured_us, served.taken
    session, arrival, scheduled, finish = (served.jobs[name][taken] for name in _COLUMNS)
    admitted = np.where(scheduled >= 0, scheduled, end)
    came, began = _least(session, arrival), _least(session, admitted)
    earliest = np.flatnonzero(admitted == began[session])
    is_start = np.zeros(len(session), bool)
    is_start[earliest[np.unique(session[earliest], return_index=True)[1]]] = True

    # A turn that came before its session started has only waited for that, which the start's wait covers.
    waits = (admitted - np.where(is_start, came[session], np.maximum(arrival, began[session]))) / SECOND
    counted = admitted >= start
    is_turn = counted & ~is_start & (began[session] < end)
    starts, turns = np.sort(waits[counted & is_start]), np.sort(waits[is_turn])
    stalled = session[is_turn & (waits > STALL_SECONDS)]

    slowdowns = np.zeros(0)
    if idle is not None:
        idle_arrival, idle_finish, idle_end = idle[:, served.jobs["row"][taken]]
        idle_came, left = _least(session, idle_arrival), _most(session, np.where(finish >= 0, finish, end))
        seen = np.flatnonzero(left >= start)
        delay = (left - came)[seen] - (_most(session, idle_finish) - idle_came)[seen]
        slowdowns = np.sort(1 + np.maximum(delay, 0) / np.maximum((_most(session, idle_end) - idle_came)[seen], 1))
    return SessionMeasures(
        mean_start_wait_seconds=ratio(float(starts.sum()), len(starts)),
        p90_start_wait_seconds=nearest_rank(starts, 90),
        mean_turn_wait_seconds=ratio(float(turns.sum()), len(turns)),
        p99_turn_wait_seconds=nearest_rank(turns, 99),
        max_turn_wait_seconds=nearest_rank(turns, 100),
        stalled_session_share=ratio(_distinct(stalled), _distinct(session[is_turn])),
        mean_session_slowdown=ratio(float(slowdowns.sum()), len(slowdowns)),
        p90_session_slowdown=nearest_rank(slowdowns, 90),
    )


def _distinct(sessions: np.ndarray) -> int:
    """Not by `np.unique`, which would import numpy.ma in every command."""
    return int(np.count_nonzero(np.bincount(sessions)))


def on_an_idle_engine(scenario: Scenario, served: Served) -> np.ndarray | None:
    """For each request of the sessions that were played: its arrival, its finish and its session's end, where one
    replica serves that session alone, with LRU. None for recorded arrivals, which no slow answer can delay."""
    trace, load = scenario.workload.trace, served.load
    if not load.closed:
        return None
    offset = trace.arrival - _least(trace.session, trace.arrival)[trace.session]
    if load.agents and load.max_gap is not None:
        offset = np.minimum(offset, min(load.max_gap * SECOND, _AGES)).astype(np.int64)
    played = np.unique(trace.session[served.jobs["row"]])
    starts = np.full(trace.session.max() + 1, Load.NEVER)
    starts[played] = np.arange(len(played)) * (_AGES // len(played))
    engine = replace(
        scenario.engine,
        setup=replace(scenario.engine.setup, replicas=1),
        policy=builtin("lru"),
        # Ranks and prefill workers would otherwise scatter the session.
        router=builtin("sticky" if scenario.engine.ranks > 1 or scenario.engine.prefill else DEFAULT_ROUTER, ROUTING),
        admission=builtin("fcfs", ADMISSION),
    )
    apart = Load(closed=True, max_gap=load.max_gap, arrivals=starts[trace.session] + offset)
    jobs = serve(scenario.workload, engine, apart, scenario.seed).jobs
    times = np.zeros((3, len(trace)), np.int64)
    times[:2, jobs["row"]] = jobs["arrival"], jobs["finish"]
    times[2] = _most(trace.session, times[1])[trace.session]
    return times


def _least(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return -_most(groups, -values, -Load.NEVER)


def _most(groups: np.ndarray, values: np.ndarray, of_none: int = -1) -> np.ndarray:
    most = np.full(groups.max(initial=0) + 1, of_none, np.int64)
    np.maximum.at(most, groups, values)
    return most
