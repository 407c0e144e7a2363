"""Today's load, and how far it is from the most that the set-up can carry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvsim.analysis.load import LoadPoint, busy_agents, find_cliff, throughput_rises
from kvsim.diagnosis.service.trials import TrialResult, Variations
from kvsim.serving.config import MOST_AGENTS, Setup

_MOST_WIDENINGS = 4
_REFINEMENTS = 2


@dataclass(frozen=True)
class LoadCurve:
    """`cliff` is None where throughput still grew at the largest load. `collapses` if it falls past the cliff."""

    unit: Literal["agents", "speedup"]
    today: float
    cliff: float | None
    collapses: bool
    points: list[LoadPoint]


def load_curve(variations: Variations, setup: Setup, base: TrialResult, effort: float) -> LoadCurve:
    """Doubles and halves the load until both sides of the cliff are seen, and then closes in on it."""
    recorded = not setup.agents and setup.arrivals != "closed"
    points: dict[float, LoadPoint] = {}

    def at(loads: Sequence[float]) -> list[Setup]:
        if recorded:
            return [replace(setup, speedup=load) for load in loads]
        return variations.shortened([replace(setup, agents=int(load)) for load in loads], effort)

    def simulate(*loads: float) -> list[LoadPoint]:
        whole = (float(f"{load:.3g}") if recorded else min(max(round(load), 1), MOST_AGENTS) for load in loads)
        new = sorted(set(whole) - set(points), reverse=True)
        for load, result in zip(new, variations.results(at(new), "finding the cliff"), strict=True):
            points[load] = LoadPoint.of(load, result.row)
        return [points[load] for load in sorted(points)]

    if recorded or setup.agents:
        today = setup.agents or setup.speedup or 1.0
        points[today] = LoadPoint.of(today, base.row)
    else:
        today = busy_agents(variations.runner.workload.trace, setup.max_gap)
    curve = simulate(today / 4, today / 2, today, today * 2)
    for _ in range(_MOST_WIDENINGS):
        low, high = curve[0].load, curve[-1].load
        below = [] if throughput_rises(curve[0], curve[1]) else [low / 2, low / 4]
        curve = simulate(*below, *([high * 2, high * 4] if find_cliff(curve)[0] is None else []))
    for _ in range(1 if recorded else _REFINEMENTS):
        if cliff := find_cliff(curve)[0]:
            place = [point.load for point in curve].index(cliff)
            curve = simulate(*(math.sqrt(cliff * point.load) for point in curve[max(place - 1, 0) : place + 2]))
    return LoadCurve("speedup" if recorded else "agents", today, *find_cliff(curve), curve)
