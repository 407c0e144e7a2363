"""The load to plan for: from agents, from developers, or from the log."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvsim.analysis.load import with_load
from kvsim.errors import KvsimError
from kvsim.planning.habits import BREAK_HOURS, find_habits, mean_requests_per_hour
from kvsim.serving.config import MAX_AGENTS, Setup
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.serving.workload.workload import Workload
from kvsim.settings import PlanOptions

HOURS_A_MONTH = 730
WORKING_DAYS_A_MONTH = 22
USUAL_WORKING_HOURS = 8.0


class Headroom(NamedTuple):
    """What `--headroom` asks for: a share by which the load may grow, and a replica that may be lost."""

    growth: float = 0
    spare_replica: bool = False

    @classmethod
    def parse(cls, given: float | str | None) -> "Headroom":
        headroom = cls()
        for word in str(given).replace(" ", "").split(",") if given else ():
            if word == "replica":
                headroom = headroom._replace(spare_replica=True)
            elif re.fullmatch(r"\d{1,4}(\.\d+)?%|0(\.\d+)?|\.\d+", word):
                headroom = headroom._replace(growth=float(word.rstrip("%")) / (100 if "%" in word else 1))
            else:
                raise KvsimError(f"--headroom is a share to grow by, like 25%; or replica; or 25%,replica. Not {given}")
        return headroom


@dataclass(frozen=True, kw_only=True)
class Demand:
    """The load that a plan must carry, and how it was worked out. Chat has no developers and no agents."""

    developers: int | None
    """The team. Unless it was given, the largest one that makes no more than `agents`."""
    developers_given: bool
    agents: int | None
    """The sessions at work at the busy hour."""
    agents_given: bool
    planned_agents: int | None
    """The agents with the headroom added."""
    planned_agents_low: int | None
    planned_agents_high: int | None
    """The same at each end of the share's range. They differ only where the agents follow from `--developers`."""
    at_work_share: float
    """The share of the time that an open session is at work, breaks left out."""
    at_work_share_low: float
    at_work_share_high: float
    """Its range, given how few sessions the log has, and that a break could be defined otherwise."""
    break_hours: float
    """A longer pause is a break in work."""
    working_hours: float
    """A day's traffic, in busy hours."""
    hours_from_the_log: bool
    requests_per_month: float
    growth: float
    spare_replica: bool

    def agents_for(self, developers: int) -> int:
        """Return the agents to plan for, with headroom, for a team of another size."""
        assert self.agents and self.developers
        return _with_growth(self.agents * developers / self.developers, self.growth)


def find_demand(workload: Workload, setup: Setup, options: PlanOptions) -> tuple[Demand, Setup, list[str]]:
    """Return the load to plan for, the set-up with that load, and notes of what was assumed."""
    trace = workload.trace
    headroom = Headroom.parse(options.headroom)
    developers = options.developers
    if developers and (setup.arrivals == "recorded" or setup.speedup):
        raise KvsimError("--developers is a closed loop of agents, so it takes no recorded arrivals and no --speedup")
    max_gap = DEFAULT_MAX_GAP if setup.max_gap is None else setup.max_gap
    habits = find_habits(trace, max_gap)
    working_hours = options.working_hours or habits.working_hours or USUAL_WORKING_HOURS

    agents_given = bool(setup.agents)
    if developers and not agents_given:
        setup = replace(setup, agents=_within_the_limit(_round_up(developers * habits.at_work_share)))
    if setup.arrivals == "closed":
        # A closed loop of the log's own sessions cannot be scaled, so its agents are counted instead.
        setup = replace(setup, arrivals=None, max_gap=max_gap)
    setup, assumed = with_load(trace, setup)

    agents = setup.agents
    if agents:
        requests_per_month = agents * habits.requests_per_hour_at_work * working_hours * WORKING_DAYS_A_MONTH
        setup = replace(setup, agents=_within_the_limit(_with_growth(agents, headroom.growth)))
    else:
        speedup = setup.speedup or 1
        requests_per_month = mean_requests_per_hour(trace) * speedup * HOURS_A_MONTH
        if headroom.growth:
            setup = replace(setup, speedup=round(speedup * (1 + headroom.growth), 6))

    fewest_agents = most_agents = setup.agents
    if developers and not agents_given:
        fewest_agents = _with_growth(_round_up(developers * habits.at_work_share_low), headroom.growth)
        most_agents = _with_growth(_round_up(developers * habits.at_work_share_high), headroom.growth)
    if agents and not developers:
        developers = math.floor(round(agents / habits.at_work_share, 6))

    demand = Demand(
        developers=developers,
        developers_given=bool(options.developers),
        agents=agents,
        agents_given=agents_given,
        planned_agents=setup.agents,
        planned_agents_low=fewest_agents,
        planned_agents_high=most_agents,
        at_work_share=habits.at_work_share,
        at_work_share_low=habits.at_work_share_low,
        at_work_share_high=habits.at_work_share_high,
        break_hours=BREAK_HOURS,
        working_hours=working_hours,
        hours_from_the_log=not options.working_hours and habits.working_hours is not None,
        requests_per_month=requests_per_month,
        growth=headroom.growth,
        spare_replica=headroom.spare_replica,
    )
    return demand, setup, assumed


def _within_the_limit(agents: int) -> int:
    if agents > MAX_AGENTS:
        raise KvsimError(f"that is {agents:,} agents, and the most is {MAX_AGENTS:,}: plan a part, and multiply")
    return agents


def _with_growth(agents: float, growth: float) -> int:
    return _round_up(agents * (1 + growth))


def _round_up(agents: float) -> int:
    """Round up to whole agents, but not for a float's error: 200 times 0.3 is 60."""
    return max(math.ceil(round(agents, 6)), 1)
