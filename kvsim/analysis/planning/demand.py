"""The load to plan for: from agents, from developers, or from the log."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvsim.analysis.diagnosis.service.load import with_load
from kvsim.analysis.search import boundary
from kvsim.errors import KvsimError
from kvsim.serving.config import MOST_AGENTS, Setup
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.serving.workload.workload import Workload
from kvsim.settings import PlanOptions
from kvsim.trace.trace import SECOND, Trace

HOURS_A_MONTH, WORKING_DAYS_A_MONTH, USUAL_WORKING_HOURS = 730, 22, 8.0
_HOUR = 3600 * SECOND
_DAYS_TO_SHOW_HOURS = 3


class Headroom(NamedTuple):
    growth: float = 0
    spare_replica: bool = False

    @classmethod
    def parse(cls, given: float | str | None) -> "Headroom":
        found = cls()
        for word in str(given).replace(" ", "").split(",") if given else ():
            if word == "replica":
                found = found._replace(spare_replica=True)
            elif re.fullmatch(r"\d{1,4}(\.\d+)?%|0(\.\d+)?|\.\d+", word):
                found = found._replace(growth=float(word.rstrip("%")) / (100 if "%" in word else 1))
            else:
                raise KvsimError(f"--headroom is a share to grow by, like 25%; or replica; or 25%,replica. Not {given}")
        return found


@dataclass(frozen=True)
class Demand:
    """`agents` are at work at the busy hour, and `planned_agents` include the headroom. Chat has neither.

    `at_work_share` is of the time that a session is open. Unless `developers_given`, they follow from the agents.
    """

    developers: int | None
    developers_given: bool
    agents: int | None
    agents_given: bool
    planned_agents: int | None
    at_work_share: float
    working_hours: float
    hours_from_the_log: bool
    requests_per_month: float
    growth: float
    spare_replica: bool

    def agents_for(self, developers: int) -> int:
        assert self.agents and self.developers
        return max(math.ceil(round(self.agents * developers / self.developers * (1 + self.growth), 6)), 1)


class _Habits(NamedTuple):
    at_work_share: float
    requests_an_hour_at_work: float
    working_hours: float | None


def _habits(trace: Trace, max_gap: float) -> _Habits:
    """A session is open from its first request to its last, and at work but for what its pauses exceed `max_gap`."""
    order = np.lexsort((trace.arrival, trace.session))
    start, end = trace.arrival[order].astype(float), trace.end[order].astype(float)
    opens = np.flatnonzero(np.diff(trace.session[order], prepend=-1))
    busy_until = np.concatenate([np.maximum.accumulate(own) for own in np.split(end, opens[1:])])
    following = np.roll(start, -1)
    following[opens - 1] = busy_until[opens - 1]
    at_work = np.minimum(following, busy_until + max_gap * SECOND)
    working, open_ = (_by_hour_of_day(start, stop) for stop in (at_work, following))
    rate = len(trace) * _HOUR / max(working.sum(), 1)
    if trace.starts.rule != "recorded" or np.ptp(start) < _DAYS_TO_SHOW_HOURS * 24 * _HOUR or not working.any():
        return _Habits(float(working.sum() / open_.sum()) if working.any() else 1, rate, None)
    busy = working.argmax()
    return _Habits(float(working[busy] / open_[busy]), rate, float(working.sum() / working[busy]))


def _by_hour_of_day(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """The time that these spans cover in each."""

    def so_far(moments: np.ndarray, hour: int) -> float:
        days, rest = np.divmod(moments, 24 * _HOUR)
        return float((days * _HOUR + np.clip(rest - hour * _HOUR, 0, _HOUR)).sum())

    return np.array([so_far(stop, hour) - so_far(start, hour) for hour in range(24)])


def find_demand(workload: Workload, setup: Setup, options: PlanOptions) -> tuple[Demand, Setup, list[str]]:
    """And the set-up with that load and a fixed duration, and what was assumed."""
    trace, headroom, developers = workload.trace, Headroom.parse(options.headroom), options.developers
    habits = _habits(trace, min(DEFAULT_MAX_GAP if setup.max_gap is None else setup.max_gap, 1e9))
    share, agents_given = habits.at_work_share, bool(setup.agents)
    hours = options.working_hours or habits.working_hours or USUAL_WORKING_HOURS
    if developers and (setup.arrivals == "recorded" or setup.speedup):
        raise KvsimError("--developers is a closed loop of agents, so it takes no recorded arrivals and no --speedup")
    if developers and not setup.agents:
        setup = replace(setup, agents=math.ceil(developers * share))
    # A closed loop of the log's own sessions cannot be scaled, so its agents are counted instead.
    steady = replace(setup, arrivals=None, max_gap=DEFAULT_MAX_GAP if setup.max_gap is None else setup.max_gap)
    setup, assumed = with_load(trace, steady if setup.arrivals == "closed" else setup)
    if agents := setup.agents:
        developers = developers or max(boundary(lambda n: math.ceil(n * share) <= agents, 10**9)[0], 1)
        monthly = agents * habits.requests_an_hour_at_work * hours * WORKING_DAYS_A_MONTH
        if (planned := math.ceil(round(agents * (1 + headroom.growth), 6))) > MOST_AGENTS:
            raise KvsimError(f"that is {planned:,} agents, and the most is {MOST_AGENTS:,}: plan a part, and multiply")
        duration = setup.duration or round(workload.steady(planned, setup.max_gap).duration)
        setup = replace(setup, agents=planned, duration=duration)
    else:
        monthly = len(trace) * (setup.speedup or 1) / max(trace.span_seconds, 1) * 3600 * HOURS_A_MONTH
        speedup = round((setup.speedup or 1) * (1 + headroom.growth), 6)
        setup = replace(setup, speedup=speedup) if headroom.growth else setup
    from_the_log = not options.working_hours and habits.working_hours is not None
    given = bool(options.developers)
    demand = Demand(
        developers, given, agents, agents_given, setup.agents, share, hours, from_the_log, monthly, *headroom
    )
    return demand, setup, assumed
