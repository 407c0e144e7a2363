"""Finds the best constant cap on live sessions. Anyone can set such a cap today, so an admission rule must beat it."""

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
_COARSE_FACTOR = 1.5
_COARSE_STEPS_PAST_THE_BEST = 2
_FINE_STEPS = 7


def best_cap(simulator: Simulator, workload: Workload, setup: Setup, criterion: Criterion) -> PolicyFactory:
    """Return the `session-cap` rule with the best mean score over a few seeds of its own.

    The cap is raised in coarse steps until it is well past the best, and then tried in fine steps around that.
    """
    # Without agents, every seed would play the same requests.
    num_seeds = SEEDS if setup.agents else 1
    seeds = [seed_of(simulator.work.seed, _FIRST_DRAW + index) for index in range(num_seeds)]
    score_of_cap: dict[int, float] = {}

    def best_after_trying(*caps: int) -> int:
        new_caps = sorted(set(caps) - score_of_cap.keys())
        setups = [replace(setup, admission=_session_cap(cap)) for cap in new_caps]
        results = simulator.run([simulator.scenario(workload, capped, seed) for capped in setups for seed in seeds])
        values = [criterion.of(result.row.measures) for result in results]
        means = np.reshape(values, (len(new_caps), len(seeds))).mean(axis=1)
        scores = np.nan_to_num(means if criterion.higher_is_better else -means, nan=-math.inf)
        score_of_cap.update(zip(new_caps, scores.tolist(), strict=True))
        return max(sorted(score_of_cap), key=score_of_cap.__getitem__)

    coarse_caps = [1]
    best = best_after_trying(1)
    while len(coarse_caps) - coarse_caps.index(best) <= _COARSE_STEPS_PAST_THE_BEST:
        coarse_caps.append(math.ceil(coarse_caps[-1] * _COARSE_FACTOR))
        best = best_after_trying(coarse_caps[-1])
    fine_caps = np.geomspace(best / _COARSE_FACTOR, best * _COARSE_FACTOR, _FINE_STEPS)
    return _session_cap(best_after_trying(*map(round, fine_caps)))


def _session_cap(sessions: int) -> PolicyFactory:
    return builtin(f"session-cap:sessions={sessions}", ADMISSION)
