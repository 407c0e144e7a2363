"""The best constant cap on live sessions: what anyone can set today, and so what an admission rule must beat."""

import math
from dataclasses import replace

import numpy as np

from kvsim.analysis.criteria import Criterion
from kvsim.analysis.intervals import seed_of
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload

SEEDS = 3
# No interval takes this many draws, so a cap is never chosen on the work that it is judged on.
_FIRST_DRAW = 10**6
_STEP, _STEPS_PAST_THE_BEST, _FINER_STEPS = 1.5, 2, 7


def best_cap(simulator: Simulator, workload: Workload, setup: Setup, criterion: Criterion) -> PolicyFactory:
    """By the mean over seeds of its own: up a coarse ladder until it is well past the best, and then around that."""
    # Without seats, a seed draws no work.
    seeds = [seed_of(simulator.work.seed, _FIRST_DRAW + each) for each in range(SEEDS if setup.agents else 1)]
    scores: dict[int, float] = {}

    def best_with(*caps: int) -> int:
        new = sorted(set(caps) - scores.keys())
        setups = [replace(setup, admission=_cap(cap)) for cap in new]
        rows = simulator.run([simulator.scenario(workload, each, seed) for each in setups for seed in seeds])
        means = np.reshape([criterion.of(each.row.measures) for each in rows], (len(new), len(seeds))).mean(axis=1)
        gains = np.nan_to_num(means if criterion.higher_is_better else -means, nan=-math.inf)
        scores.update(zip(new, gains.tolist(), strict=True))
        return max(sorted(scores), key=scores.__getitem__)

    ladder = [1]
    while len(ladder) - ladder.index(best := best_with(ladder[-1])) <= _STEPS_PAST_THE_BEST:
        ladder.append(math.ceil(ladder[-1] * _STEP))
    return _cap(best_with(*(round(each) for each in np.geomspace(best / _STEP, best * _STEP, _FINER_STEPS))))


def _cap(sessions: int) -> PolicyFactory:
    return builtin(f"session-cap:sessions={sessions}", ADMISSION)
