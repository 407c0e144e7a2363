"""The one test of "does this set-up keep the target?", for `fit`, `diagnose` and `plan`.

A set-up that passes should keep the target on at least nine fresh seeds in ten. One simulation cannot show that: near
the cliff, a set-up that is comfortable on one seed collapses on the next. So it is simulated on further seeds, which no
search has used, until the evidence settles the question:

- Long simulations differ little, and their latencies are close to log-normal. A few are enough if their spread puts
  the target well out of reach.
- Short simulations have a heavy tail that a few seeds do not show. There, misses are counted over many seeds.

Every simulation of the test has its steps slowed by the allowance for bias, which `allowance.py` works out.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvsim.analysis import targets
from kvsim.analysis.runner import AS_SIMULATED, Runner, Trial
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow

FIRST_FRESH_SEED = 101
# The evidence is weighed after each of these numbers of seeds. The first is only there to refuse cheaply.
_SEEDS_BY_ROUND = (2, 5, 10, 20, 60)
# A set-up that misses on one seed in ten has a chance of 1.4% of missing at most once in sixty.
_MISSES_ALLOWED_IN_THE_LAST_ROUND = 1
# By the number of seeds: with 95% confidence, 95% of a normal population is under the sample's mean plus this many of
# its standard deviations. These are the usual one-sided tolerance factors.
_TOLERANCE_FACTORS = {5: 4.203, 10: 2.911, 20: 2.396}
# The seeds must have this many requests between them before their spread is trusted to show the tail.
_REQUESTS_TO_TRUST_THE_SPREAD = 25_000
# A set-up that is still too close to call after ten seeds and this many requests is refused.
_MAX_REQUESTS = 200_000


@dataclass(frozen=True, kw_only=True)
class SeedOutcome:
    """What the test needs to know of one simulation."""

    requests: int
    latencies_over_target: Mapping[str, float]
    """Each latency that has a target, as a multiple of it."""

    @property
    def misses(self) -> bool:
        return max(self.latencies_over_target.values()) > 1


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    """The result of the test. It has no fresh seeds if the set-up missed the target on the command's own seed."""

    keeps_target: bool
    fresh_seeds: list[int]
    """As `--seed` takes them."""
    fresh_trials: list[Trial]
    fresh_rows: list[SimulationRow]
    missed_seeds: int
    worst_row: SimulationRow


def confirm(runner: Runner, setup: Setup, time_factors: tuple[float, float] | None = None) -> Confirmation:
    """Test whether a set-up keeps the runner's target, on the command's own seed and then on fresh ones.

    `time_factors` take the place of the allowance for bias, as in `Trial`.
    """
    trial = Trial(setup, time_factors=time_factors)
    own_row = runner.row(trial)
    fresh_trials: list[Trial] = []
    fresh_rows: list[SimulationRow] = []

    def outcome_of(row: SimulationRow) -> SeedOutcome:
        latencies = targets.latencies_over_target(runner.target, row.measures)
        return SeedOutcome(requests=row.measures.requests, latencies_over_target=latencies)

    def simulate_fresh_seeds(count: int) -> list[SeedOutcome]:
        fresh_trials[:] = [replace(trial, seed_offset=FIRST_FRESH_SEED + number) for number in range(count)]
        fresh_rows[:] = runner.rows(fresh_trials)
        return [outcome_of(row) for row in fresh_rows]

    scenario = runner.scenario(setup)
    keeps_target = not scenario.rejected and not outcome_of(own_row).misses and passes(simulate_fresh_seeds)
    return Confirmation(
        keeps_target=keeps_target,
        fresh_seeds=[scenario.seed + fresh.seed_offset for fresh in fresh_trials],
        fresh_trials=fresh_trials,
        fresh_rows=fresh_rows,
        missed_seeds=sum(outcome_of(row).misses for row in fresh_rows),
        worst_row=max([own_row, *fresh_rows], key=lambda row: targets.latency_over_target(runner.target, row.measures)),
    )


def rows_as_simulated(runner: Runner, confirmation: Confirmation) -> list[SimulationRow]:
    """Return what `kvsim simulate` gives on a confirmation's fresh seeds, which is without the allowance for bias.

    Only as many seeds are simulated as make `_MAX_REQUESTS` requests, since more would hardly change the means.
    """
    trials = confirmation.fresh_trials
    if trials:
        trials = trials[: math.ceil(_MAX_REQUESTS / max(confirmation.fresh_rows[0].measures.requests, 1))]
    return runner.rows(replace(trial, time_factors=AS_SIMULATED) for trial in trials)


def passes(simulate_fresh_seeds: Callable[[int], Sequence[SeedOutcome]]) -> bool:
    """Return whether the evidence shows that the target is kept. The argument gives the first N seeds' outcomes."""
    *early_rounds, last_round = _SEEDS_BY_ROUND
    for seeds in early_rounds:
        outcomes = simulate_fresh_seeds(seeds)
        misses = sum(outcome.misses for outcome in outcomes)
        requests = sum(outcome.requests for outcome in outcomes)
        # Where all the seeds are cheap, the answer must not depend on whether a lone miss comes early or late.
        can_count_all_seeds = requests / seeds * last_round <= _MAX_REQUESTS
        if misses > (_MISSES_ALLOWED_IN_THE_LAST_ROUND if can_count_all_seeds else 0):
            return False
        if misses or seeds not in _TOLERANCE_FACTORS:
            continue
        # Recorded arrivals under rules that draw no random numbers give every seed the same simulation.
        if all(outcome == outcomes[0] for outcome in outcomes):
            return True
        if requests >= _REQUESTS_TO_TRUST_THE_SPREAD and _tolerance_limit(outcomes) <= 1:
            return True
        if seeds >= 10 and requests >= _MAX_REQUESTS:
            return False
    misses = sum(outcome.misses for outcome in simulate_fresh_seeds(last_round))
    return misses <= _MISSES_ALLOWED_IN_THE_LAST_ROUND


def _tolerance_limit(outcomes: Sequence[SeedOutcome]) -> float:
    """Return the multiple of its target that the worst latency stays under on 95% of seeds.

    Each latency is taken by itself, since a steady TPOT would hide the spread of a TTFT that is usually below it.
    """
    limits = []
    for name in outcomes[0].latencies_over_target:
        logarithms = [math.log(max(outcome.latencies_over_target[name], 1e-9)) for outcome in outcomes]
        margin = _TOLERANCE_FACTORS[len(outcomes)] * statistics.stdev(logarithms)
        limits.append(math.exp(statistics.fmean(logarithms) + margin))
    return max(limits)
