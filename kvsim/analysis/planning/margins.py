"""What stands beside a plan: its room, how sure its size is, and what other sizes and rules would give.

These are estimates, from runs a quarter as long. Each is scaled by how such a run of the plan compares with full ones.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from kvsim.analysis import targets
from kvsim.analysis.diagnosis.service.load import LoadPoint, find_cliff
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.in_engine import Change
from kvsim.analysis.planning.designs import Design, Space
from kvsim.analysis.planning.runs import MEDIUM, SHORT, Run, with_more_load
from kvsim.analysis.planning.search import FRESH_SEEDS
from kvsim.analysis.search import boundary
from kvsim.hardware.evidence import CALIBRATED_ERROR, step_time_factors
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow

_LOADS = (0.5, 1, 1.1, 1.25, 1.5, 2, 3, 4)
_SIZES = (0.5, 0.75, 1, 1.5, 2)
_MOST_GROWTH = 4


@dataclass(frozen=True)
class Room:
    """As multiples of the planned load: the most that keeps the target, and the cliff, None if it is past 4."""

    most_load: float
    cliff_load: float | None


@dataclass(frozen=True)
class SizeRange:
    """The designs that would do if steps were as much quicker, or slower, as they have been measured to be."""

    factors: tuple[float, float]
    low: Design
    high: Design | None
    weaker_phase: Literal["prefill", "decode"]


@dataclass(frozen=True)
class RuleGain:
    words: str
    flags: list[str]
    strain_ratio: float
    design: Design


@dataclass(frozen=True)
class Margins:
    space: Space
    design: Design

    @cached_property
    def _setup(self) -> Setup:
        return self.space.setup(self.design)

    def _limit(self, length: float) -> float:
        """The strain of a shorter run at which full ones would just keep the target."""
        runs = self.space.runs
        full = statistics.fmean(runs.strains(Run(self._setup, seed=seed) for seed in FRESH_SEEDS))
        own = runs.strain(Run(self._setup, length))
        return max(min(max(own / full, 0.7), 1.5), own)

    def _gpus(self, design: Design) -> int:
        return self.space.scenario(design).gpus or 0

    def resized(self, workers: int) -> Design | None:
        least = 2 if self.design.prefill_share else 1
        design = self.space.with_memory(replace(self.design, workers=max(workers, least)), self.design.memory)
        return design if self.space.build(design) else None

    def room(self) -> Room:
        runs, limit = self.space.runs, self._limit(MEDIUM)
        rows = runs.rows(Run(with_more_load(self._setup, load), MEDIUM) for load in _LOADS)
        planned = self._setup.agents
        at = {(row.agents or 0) / planned if planned else load: row for load, row in zip(_LOADS, rows, strict=True)}
        missed = (load for load, row in at.items() if load > 1 and targets.strain(runs.target, row.measures) > limit)
        first_miss = min(missed, default=math.inf)
        most = max(load for load in at if load < first_miss)
        cliff = find_cliff([LoadPoint.of(load, row) for load, row in at.items()])[0]
        return Room(most, cliff and max(cliff, most))

    def _fewest(self, run: Callable[[Setup], Run], most: int) -> Design | None:
        def misses(workers: int) -> bool:
            if not (design := self.resized(workers)):
                return True
            trial = run(self.space.setup(design))
            return self.space.runs.strain(trial) > self._limit(trial.length)

        enough = boundary(misses, most, self.design.workers)[1]
        return self.resized(enough) if enough <= most else None

    def size_range(self, smaller: Sequence[Design]) -> SizeRange:
        """`smaller` are other layouts that missed the target, the fewest GPUs first."""
        deployment, workers = self.space.scenario(self.design).hardware.deployment, self.design.workers
        assert deployment
        quick, slow = CALIBRATED_ERROR if self._setup.timing else step_time_factors(deployment.placement)
        low = self._fewest(lambda setup: Run(setup, MEDIUM, 0, quick, quick), workers) or self.design
        fewer = [each for each in smaller if self._gpus(each) < self._gpus(low)]
        strains = self.space.runs.strains(Run(self.space.setup(each), MEDIUM, 0, quick, quick) for each in fewer)
        low = next((each for each, strain in zip(fewer, strains, strict=True) if strain <= self._limit(MEDIUM)), low)
        high = self._fewest(lambda setup: Run(setup, MEDIUM, 0, slow, slow), _MOST_GROWTH * workers)
        high = high and max(high, self.design, key=lambda each: each.workers)
        prefill, decode = self.space.runs.strains(Run(self._setup, MEDIUM, 0, *each) for each in ((slow, 1), (1, slow)))
        return SizeRange((quick, slow), low, high, "prefill" if prefill >= decode else "decode")

    def sizes(self, smaller: Sequence[Design]) -> dict[Design, SimulationRow]:
        own = self.design.workers
        counts = sorted({own - 1, own + 1, *(math.ceil(own * share) for share in _SIZES)})
        designs = list(dict.fromkeys(filter(None, map(self.resized, counts))))
        designs = [each for each in smaller if self._gpus(each) < self._gpus(designs[0])] + designs
        return dict(zip(designs, self.space.runs.rows(Run(self.space.setup(d), MEDIUM) for d in designs), strict=True))

    def own_rules(self) -> list[RuleGain]:
        """Those that no engine has. They run in Python, so their runs are short."""
        scenario, runs, found = self.space.scenario(self.design), self.space.runs, []
        levers = filter(self.space.is_free, ("better_policy", "admission"))
        changes = [
            each for name in levers for each in LEVERS[name].changes(scenario) if each.kvsim_only and each.settings
        ]
        own, *strains = runs.strains(
            Run(self._setup.changed(each), SHORT) for each in ({}, *(c.settings for c in changes))
        )
        for change, strain in zip(changes, strains, strict=True):
            fewest = self._fewest(partial(_with_rule, change), self.design.workers) or self.design
            found.append(RuleGain(change.words, Setup().changed(change.settings).flags(), strain / own, fewest))
        return found


def _with_rule(rule: Change, setup: Setup) -> Run:
    return Run(setup.changed(rule.settings), SHORT)
