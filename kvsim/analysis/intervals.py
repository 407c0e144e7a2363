"""Paired 95% intervals for one policy against another. docs/statistics.md gives the reasoning.

An interval is the measure on the trace as given, plus and minus Student's t times the standard deviation of that
measure over redrawn traces. It is not the standard error of their mean, which more draws would shrink to nothing.

No draw repeats a session, since a policy could memorise it. How much other sessions would have changed the result is
estimated from two halves of the trace that have no session in common.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import PolicyResult, PolicySet, compare
from kvsim.analysis.criteria import (
    BLOCK_HIT_RATE,
    COMPUTED_TOKENS,
    P99_COMPUTED_TOKENS,
    RECOMPUTE_COST,
    REPLAY_CRITERIA,
    Criterion,
)
from kvsim.analysis.halves import capacity_for_halves, reshuffled
from kvsim.analysis.stack import LruCurve
from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import IntervalOptions
from kvsim.stats import margin
from kvsim.trace.arrange import redraw
from kvsim.trace.trace import Trace

# With fewer sessions than this, periods of time are resampled instead of sessions.
FEWEST_SESSIONS = 10
# The number of periods that a trace is then cut into, and the least number of draws from them.
NUM_PERIODS = 20
_MIN_TIME_DRAWS = 1000
_DEFAULT_SMOOTHING = 1e-6
# These keep `log` and `exp` within the range of a float.
_SMALLEST_RATIO = 1e-300
_LARGEST_EXPONENT = 700

BETTER = "better"
WORSE = "worse"
UNDECIDED = "not distinguishable"


def seed_of(seed: int, draw: int) -> int:
    """Return an independent seed for one draw, derived from the command's seed."""
    return int(np.random.SeedSequence([seed, draw]).generate_state(1)[0])


@dataclass(frozen=True, kw_only=True)
class PairedRatio:
    """A candidate's measure as a multiple of the baseline's, with its 95% interval."""

    value: float | None
    baseline_value: float | None
    ratio: float | None
    """None, like its bounds, if the baseline's value is 0 or either value could not be measured."""
    ratio_low: float | None
    ratio_high: float | None
    share_of_draws_better: float
    share_of_draws_worse: float
    verdict: str
    """BETTER or WORSE if the interval excludes 1, and otherwise UNDECIDED."""


def paired_ratio(
    criterion: Criterion,
    value: float,
    baseline: float,
    drawn: np.ndarray,
    baseline_drawn: np.ndarray,
    degrees_of_freedom: int,
    smoothing: float = _DEFAULT_SMOOTHING,
) -> PairedRatio:
    """Return `value / baseline` with its interval and verdict.

    `drawn` and `baseline_drawn` hold the measure in each draw: either one value, or a row of three, for the whole draw
    and for each of its halves. `degrees_of_freedom` is for Student's t. `smoothing` is added to numerator
    and denominator, so that a draw in which the baseline comes to 0 still has a ratio.
    """
    # The interval is symmetric on a logarithmic scale, because ratios above 1 have a long tail. A count of tokens or
    # a hit rate can really be 0, which has no logarithm, so for those the scale is linear below 1.
    can_be_zero = criterion.unit in ("tokens", "share")

    def to_scale(ratio: float | np.ndarray) -> np.ndarray:
        is_logarithmic = ratio > (1 if can_be_zero else 0)
        return np.where(is_logarithmic, np.log(np.maximum(ratio, _SMALLEST_RATIO)), ratio - 1)

    def from_scale(point: float) -> float:
        if can_be_zero and point <= 0:
            return max(point + 1, 0.0)
        return math.exp(min(point, _LARGEST_EXPONENT))

    ratio = value / baseline if baseline else 1 + value / smoothing
    centre = float(to_scale(ratio if can_be_zero else max(ratio, smoothing)))
    drawn_ratios = (drawn + smoothing) / (baseline_drawn + smoothing)
    half_width = _margin_of_draws(to_scale(drawn_ratios), degrees_of_freedom)

    verdict = UNDECIDED
    if 0 < half_width < abs(centre):
        is_higher = centre > 0
        verdict = BETTER if is_higher == criterion.higher_is_better else WORSE

    differences = _whole_draws(drawn - baseline_drawn)
    gains = differences if criterion.higher_is_better else -differences
    return PairedRatio(
        value=_none_if_nan(value),
        baseline_value=_none_if_nan(baseline),
        ratio=_none_if_nan(ratio) if baseline else None,
        ratio_low=_none_if_nan(from_scale(centre - half_width)) if baseline else None,
        ratio_high=_none_if_nan(from_scale(centre + half_width)) if baseline else None,
        share_of_draws_better=float(np.mean(gains > 0)),
        share_of_draws_worse=float(np.mean(gains < 0)),
        verdict=verdict,
    )


def _none_if_nan(value: float) -> float | None:
    return None if math.isnan(value) else value


def _whole_draws(drawn: np.ndarray) -> np.ndarray:
    """Return one value for each draw, leaving out the values of its halves if it has any."""
    return drawn if drawn.ndim == 1 else drawn[:, 0]


def _margin_of_draws(drawn: np.ndarray, degrees_of_freedom: int) -> float:
    """Return half the width of a measure's interval, from its values in the draws.

    Two halves that share no session are independent samples, so half their difference varies as much as the measure
    would on a whole new trace. Whole draws differ only by order and seed, so their spread is a lower limit.
    """
    margin_of_wholes = margin(_whole_draws(drawn), degrees_of_freedom)
    if drawn.ndim == 1:
        return margin_of_wholes
    half_differences = (drawn[:, 1] - drawn[:, 2]) / 2
    # A half in which nothing was measured gives NaN, which `maximum` passes on, so that there is no verdict.
    return float(np.maximum(margin_of_wholes, margin(half_differences, degrees_of_freedom)))


def draws_sessions(trace: Trace) -> bool:
    """Return whether intervals can come from redrawing sessions: there are enough, and their start times may move."""
    return trace.starts.rule != "recorded" and trace.sessions >= FEWEST_SESSIONS


def replay_count(trace: Trace, draws: int = IntervalOptions.draws) -> int:
    """Return how many times a policy replays the trace at each capacity, for its result and its interval."""
    return 1 + draws if draws_sessions(trace) else 1


@dataclass(frozen=True, kw_only=True)
class PairedIntervals:
    """A policy's recompute cost and block hit rate against a baseline's, each with its 95% interval.

    The shares of draws and the verdict are about the recompute cost.
    """

    cost_ratio: float | None
    cost_ratio_low: float | None
    cost_ratio_high: float | None
    hit_rate_gain: float
    """The policy's block hit rate minus the baseline's."""
    hit_rate_gain_low: float
    hit_rate_gain_high: float
    share_of_draws_better: float
    share_of_draws_worse: float
    verdict: str


@dataclass(frozen=True, kw_only=True)
class Bootstrap:
    """Every policy's measures on the same random variations of a trace, from which any two can be compared."""

    drawn: dict[tuple[PolicyFactory, int], dict[Criterion, np.ndarray]]
    """By policy and capacity, and then by measure: the values in the draws, shaped as `paired_ratio` takes them."""
    degrees_of_freedom: int
    """For Student's t."""
    method: str
    """How the draws were made, in words for a report."""
    block_size: int

    @classmethod
    def of(
        cls,
        scenario: ReplayScenario,
        policy_set: PolicySet,
        results: Sequence[PolicyResult],
        draws: int = IntervalOptions.draws,
        seed: int = 0,
        jobs: int | None = 1,
        pool: Trace | None = None,
    ) -> "Bootstrap":
        """Replay `draws` redrawn traces, or resample periods of time if the trace's sessions cannot be redrawn.

        `results` are those of `compare` on the trace as given. With a `pool`, sessions are drawn from it with
        replacement, which suits only policies that are known not to recognise a repeated session.
        """
        trace = scenario.schedule.trace
        if not draws_sessions(trace):
            return cls._of_periods(scenario, results, max(draws, _MIN_TIME_DRAWS), seed)
        capacities = list(dict.fromkeys(result.capacity for result in results))
        criteria = list(REPLAY_CRITERIA.values())
        whole_curve = LruCurve.of(scenario.schedule)

        def measure(redrawn: ReplayScenario, sizes: list[int], replay_seed: int) -> np.ndarray:
            """Return a row for each policy at each size, with a column for each measure."""
            rows = [result.row for result in compare(redrawn, policy_set, sizes, replay_seed)]
            return np.array([[criterion.of(row.measures) for criterion in criteria] for row in rows])

        def measure_draw(draw: int) -> np.ndarray:
            draw_seed = seed_of(seed, draw)
            if pool is not None:
                return measure(scenario.on(redraw(trace, draw_seed, pool)), capacities, draw_seed)
            halves = [scenario.on(half) for half in reshuffled(trace, draw_seed, parts=2)]
            half_curves = [LruCurve.of(half.schedule) for half in halves]
            sizes = [capacity_for_halves(capacity, whole_curve, half_curves) for capacity in capacities]
            first = measure(halves[0], sizes, seed_of(draw_seed, 0))
            second = measure(halves[1], sizes, seed_of(draw_seed, 1))
            return np.stack([(first + second) / 2, first, second], axis=-1)

        values = np.array(parallel_map(measure_draw, range(draws), jobs, "drawing sessions"))
        keys = [(factory, capacity) for capacity in capacities for factory in policy_set.all_policies]
        drawn = {}
        for row, key in enumerate(keys):
            drawn[key] = {criterion: values[:, row, column] for column, criterion in enumerate(criteria)}
        return cls(
            drawn=drawn,
            degrees_of_freedom=min(draws, trace.sessions) - 1,
            method=f"{draws} draws of {trace.sessions:,} sessions and their start times",
            block_size=trace.block_size,
        )

    @classmethod
    def _of_periods(
        cls, scenario: ReplayScenario, results: Sequence[PolicyResult], draws: int, seed: int
    ) -> "Bootstrap":
        """Cut the results into periods with equal numbers of requests, and draw periods with replacement.

        Nothing is replayed again, so no period starts with a cold cache.
        """
        num_requests = len(scenario.input_tokens)
        num_periods = min(NUM_PERIODS, num_requests)
        period_edges = np.arange(num_periods + 1) * num_requests // num_periods
        period_of_request = np.repeat(np.arange(num_periods), np.diff(period_edges))
        weights = np.random.default_rng(seed).multinomial(num_periods, np.full(num_periods, 1 / num_periods), draws)
        drawn = {}
        for result in results:
            measures = _weighted_measures(scenario, result.hit_blocks, period_of_request, weights)
            drawn[result.factory, result.capacity] = measures
        return cls(
            drawn=drawn,
            degrees_of_freedom=num_periods - 1,
            method=f"{draws:,} draws of {num_periods} blocks of time",
            block_size=scenario.schedule.trace.block_size,
        )

    def paired_ratio(self, criterion: Criterion, result: PolicyResult, baseline: PolicyResult) -> PairedRatio:
        """Compare a policy with a baseline on one measure."""
        return paired_ratio(
            criterion,
            value=criterion.of(result.row.measures),
            baseline=criterion.of(baseline.row.measures),
            drawn=self._drawn_values(criterion, result),
            baseline_drawn=self._drawn_values(criterion, baseline),
            degrees_of_freedom=self.degrees_of_freedom,
            smoothing=self.block_size if criterion.unit == "tokens" else _DEFAULT_SMOOTHING,
        )

    def against(self, result: PolicyResult, baseline: PolicyResult) -> PairedIntervals:
        """Compare a policy with a baseline on recompute cost and on block hit rate."""
        cost = self.paired_ratio(RECOMPUTE_COST, result, baseline)
        gain = BLOCK_HIT_RATE.of(result.row.measures) - BLOCK_HIT_RATE.of(baseline.row.measures)
        drawn_gains = self._drawn_values(BLOCK_HIT_RATE, result) - self._drawn_values(BLOCK_HIT_RATE, baseline)
        gain_margin = _margin_of_draws(drawn_gains, self.degrees_of_freedom)
        return PairedIntervals(
            cost_ratio=cost.ratio,
            cost_ratio_low=cost.ratio_low,
            cost_ratio_high=cost.ratio_high,
            hit_rate_gain=gain,
            hit_rate_gain_low=gain - gain_margin,
            hit_rate_gain_high=gain + gain_margin,
            share_of_draws_better=cost.share_of_draws_better,
            share_of_draws_worse=cost.share_of_draws_worse,
            verdict=cost.verdict,
        )

    def _drawn_values(self, criterion: Criterion, result: PolicyResult) -> np.ndarray:
        return self.drawn[result.factory, result.capacity][criterion]


def _weighted_measures(
    scenario: ReplayScenario, hit_blocks: np.ndarray, period_of_request: np.ndarray, weights: np.ndarray
) -> dict[Criterion, np.ndarray]:
    """Return every measure of a replay in each draw. `weights[draw, period]` is how often that period was drawn.

    `period_of_request` covers the requests after the warm-up, and `hit_blocks` covers all of them.
    """
    num_periods = weights.shape[1]

    def total_by_draw(per_request: np.ndarray) -> np.ndarray:
        return np.asarray(weights @ np.bincount(period_of_request, per_request, num_periods))

    computed_tokens = scenario.input_tokens - scenario.hit_tokens(hit_blocks)
    computed_by_period = [computed_tokens[period_of_request == period] for period in range(num_periods)]
    blocks = np.maximum(total_by_draw(scenario.schedule.chains.length[scenario.skip :]), 1)
    return {
        RECOMPUTE_COST: total_by_draw(scenario.recompute_costs(hit_blocks)),
        BLOCK_HIT_RATE: total_by_draw(hit_blocks[scenario.skip :]) / blocks,
        COMPUTED_TOKENS: total_by_draw(computed_tokens),
        P99_COMPUTED_TOKENS: drawn_p99(computed_by_period, weights),
    }


def drawn_p99(periods: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return the nearest-rank p99 in each draw, where a period's values are counted `weights[draw, period]` times.

    The values are whole numbers, so all the draws can be bisected at once without building any of them.
    """
    sorted_periods = [np.sort(values) for values in periods]
    rank = np.ceil(0.99 * (weights @ [len(values) for values in periods]))
    low = np.zeros(len(weights), np.int64)
    high = np.full(len(weights), max(values.max(initial=0) for values in periods))
    while (low < high).any():
        middle = (low + high) // 2
        counts_up_to_middle = np.column_stack([np.searchsorted(values, middle, "right") for values in sorted_periods])
        reaches_rank = (weights * counts_up_to_middle).sum(axis=1) >= rank
        low = np.where(reaches_rank, low, middle + 1)
        high = np.where(reaches_rank, middle, high)
    return low
