"""Simulates a service under lighter and heavier loads, to show how far today's is from the most it can carry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvsim.analysis.load import LoadPoint, busy_agents, find_cliff, throughput_rises
from kvsim.diagnosis.service.trials import TrialResult, Variations
from kvsim.serving.config import MAX_AGENTS, Setup

# How many times the range of loads may be extended, and how many times the loads next to the cliff are bisected.
_MAX_WIDENINGS = 4
_REFINEMENTS_WITH_AGENTS = 2
_REFINEMENTS_WITH_RECORDED_ARRIVALS = 1


@dataclass(frozen=True, kw_only=True)
class LoadCurve:
    """A service's throughput and latency at several loads."""

    unit: Literal["agents", "speedup"]
    """Whether a load is a number of agents, or a factor by which the recorded arrivals are sped up."""
    today: float
    cliff: float | None
    """The load beyond which throughput stops rising, or None if it still rose at the highest load."""
    collapses: bool
    """True if throughput falls past the cliff, and False if it only levels off."""
    points: list[LoadPoint]


def load_curve(variations: Variations, setup: Setup, baseline: TrialResult, effort: float) -> LoadCurve:
    """Double and halve the load until the cliff lies within the range, and then close in on the cliff.

    `baseline` is the result of `setup` itself, and `effort` is the most to spend on any other load.
    """
    has_recorded_arrivals = not setup.agents and setup.arrivals != "closed"
    points: dict[float, LoadPoint] = {}

    def rounded(load: float) -> float:
        return float(f"{load:.3g}") if has_recorded_arrivals else min(max(round(load), 1), MAX_AGENTS)

    def setups_at(loads: Sequence[float]) -> list[Setup]:
        if has_recorded_arrivals:
            return [replace(setup, speedup=load) for load in loads]
        return variations.shortened([replace(setup, agents=int(load)) for load in loads], effort)

    def add_points(loads: Sequence[float]) -> list[LoadPoint]:
        """Simulate the loads that are new, and return the whole curve so far."""
        new_loads = sorted({rounded(load) for load in loads} - set(points), reverse=True)
        results = variations.results(setups_at(new_loads), "finding the cliff")
        for load, result in zip(new_loads, results, strict=True):
            points[load] = LoadPoint.of(load, result.row)
        return [points[load] for load in sorted(points)]

    if has_recorded_arrivals or setup.agents:
        today = setup.agents or setup.speedup or 1.0
        points[today] = LoadPoint.of(today, baseline.row)
    else:
        today = busy_agents(variations.runner.workload.trace, setup.max_gap)
    curve = add_points([today / 4, today / 2, today, today * 2])

    for _ in range(_MAX_WIDENINGS):
        wider_loads = []
        if not throughput_rises(curve[0], curve[1]):
            wider_loads += [curve[0].load / 2, curve[0].load / 4]
        cliff, _collapses = find_cliff(curve)
        if cliff is None:
            wider_loads += [curve[-1].load * 2, curve[-1].load * 4]
        curve = add_points(wider_loads)

    refinements = _REFINEMENTS_WITH_RECORDED_ARRIVALS if has_recorded_arrivals else _REFINEMENTS_WITH_AGENTS
    cliff, collapses = find_cliff(curve)
    for _ in range(refinements):
        if cliff:
            index = [point.load for point in curve].index(cliff)
            neighbours = curve[max(index - 1, 0) : index + 2]
            curve = add_points([math.sqrt(cliff * point.load) for point in neighbours])
            cliff, collapses = find_cliff(curve)
    return LoadCurve(
        unit="speedup" if has_recorded_arrivals else "agents",
        today=today,
        cliff=cliff,
        collapses=collapses,
        points=curve,
    )
