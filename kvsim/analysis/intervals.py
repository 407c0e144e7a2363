"""Paired 95% intervals for one policy against another. docs/statistics.md gives the reasoning.

An interval is the figure on the trace as given, plus and minus t times the *spread* of that figure over
redrawn traces. It is never the standard error of their mean, which more draws would shrink to nothing.

No draw repeats a session, since a policy could learn a repeated one by heart. What other sessions would have changed
is read from two halves of the trace that share none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import Lineup, PolicyResult, compare
from kvsim.analysis.criteria import (
    BLOCK_HIT_RATE,
    COMPUTED_TOKENS,
    OF_A_REPLAY,
    P99_COMPUTED_TOKENS,
    RECOMPUTE_COST,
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

TIME_BLOCKS = 20
_TIME_DRAWS = 1000
FEWEST_SESSIONS = 10
_NEXT_TO_NOTHING = 1e-6
BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"


def seed_of(seed: int, draw: int) -> int:
    return int(np.random.SeedSequence([seed, draw]).generate_state(1)[0])


@dataclass(frozen=True)
class PairedRatio:
    """One measure, as a multiple of the baseline's. There is no ratio to a baseline of 0."""

    value: float | None
    baseline_value: float | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    share_of_draws_better: float
    share_of_draws_worse: float
    verdict: str


def paired_ratio(
    criterion: Criterion,
    value: float,
    baseline: float,
    drawn: np.ndarray,
    baseline_drawn: np.ndarray,
    freedom: int,
    smoothing: float = _NEXT_TO_NOTHING,
) -> PairedRatio:
    """Return `value / baseline` with its interval and verdict.

    `drawn` and `baseline_drawn` have a figure for each draw, or a row of three: the whole draw's and its two halves'.
    `smoothing` is added to both sides, so that a draw in which the baseline comes to 0 still has a ratio.
    """
    # Ratios above 1 have a long tail, which the logarithm tames. Below 1, those that may reach 0 stay linear.
    linear_below = 0 if criterion.unit in ("seconds", "an hour", "times") else 1

    def straightened(ratio: float | np.ndarray) -> np.ndarray:
        return np.where(ratio > linear_below, np.log(np.maximum(ratio, 1e-300)), ratio - 1)

    def restored(straight: float) -> float:
        return max(straight + 1, 0.0) if linear_below and straight <= 0 else math.exp(min(straight, 700))

    ratio = value / baseline if baseline else 1 + value / smoothing
    centre = float(straightened(ratio if linear_below else max(ratio, smoothing)))
    ratios = (drawn + smoothing) / (baseline_drawn + smoothing)
    spread = _margin_of_draws(straightened(ratios), freedom)
    gains = _wholes(drawn - baseline_drawn) * (1 if criterion.higher_is_better else -1)
    verdict = BETTER if (centre > 0) == criterion.higher_is_better else WORSE
    figures = (
        value,
        baseline,
        *((ratio, restored(centre - spread), restored(centre + spread)) if baseline else [math.nan] * 3),
    )
    own, other, middle, low, high = (None if math.isnan(figure) else figure for figure in figures)
    shares = float(np.mean(gains > 0)), float(np.mean(gains < 0))
    return PairedRatio(own, other, middle, low, high, *shares, verdict if 0 < spread < abs(centre) else UNDECIDED)


def _wholes(drawn: np.ndarray) -> np.ndarray:
    return drawn if drawn.ndim == 1 else drawn[:, 0]


def _margin_of_draws(drawn: np.ndarray, freedom: int) -> float:
    """Return half the width of the interval of a figure, from its values in the draws.

    Two halves that share no session are independent samples, so half their difference varies as much as the figure
    of a whole new trace would. The wholes differ only by order and seed, which makes their spread a lower limit.
    """
    of_wholes = margin(_wholes(drawn), freedom)
    if drawn.ndim == 1:
        return of_wholes
    half_differences = (drawn[:, 1] - drawn[:, 2]) / 2
    # A half in which nothing was measured gives NaN, which `maximum` passes on, so that there is no verdict.
    return float(np.maximum(of_wholes, margin(half_differences, freedom)))


def draws_sessions(trace: Trace) -> bool:
    return trace.starts.rule != "recorded" and trace.sessions >= FEWEST_SESSIONS


def replay_count(trace: Trace, draws: int = IntervalOptions.draws) -> int:
    """How often `Bootstrap.of` makes each policy replay each capacity, the trace itself included."""
    return 1 + draws * draws_sessions(trace)


@dataclass(frozen=True)
class PairedIntervals:
    """A policy against a baseline. The verdict is that of the cost ratio."""

    cost_ratio: float | None
    cost_ratio_low: float | None
    cost_ratio_high: float | None
    hit_rate_gain: float
    hit_rate_gain_low: float
    hit_rate_gain_high: float
    share_of_draws_better: float
    share_of_draws_worse: float
    verdict: str


@dataclass(frozen=True)
class Bootstrap:
    """`drawn[factory, capacity][criterion]` holds a measure's figures in the draws, as `paired_ratio` takes them."""

    drawn: dict[tuple[PolicyFactory, int], dict[Criterion, np.ndarray]]
    freedom: int
    method: str
    block_size: int

    @classmethod
    def of(
        cls,
        scenario: ReplayScenario,
        lineup: Lineup,
        results: Sequence[PolicyResult],
        draws: int = IntervalOptions.draws,
        seed: int = 0,
        jobs: int | None = 1,
        pool: Trace | None = None,
    ) -> "Bootstrap":
        """Replay `draws` redrawn traces, or resample blocks of time if the trace's sessions cannot be moved.

        With a `pool`, sessions are drawn from it with replacement. That suits only policies which are known not to
        recognise a session.
        """
        trace = scenario.schedule.trace
        if not draws_sessions(trace):
            return cls._of_time(scenario, results, max(draws, _TIME_DRAWS), seed)
        capacities = list(dict.fromkeys(result.capacity for result in results))
        curve = LruCurve.of(scenario.schedule)

        def figures(own: ReplayScenario, sizes: list[int], own_seed: int) -> np.ndarray:
            """Return a row for each policy at each size, with a column for each measure."""
            replays = compare(own, lineup, sizes, own_seed)
            return np.array([[each.of(played.row.measures) for each in OF_A_REPLAY.values()] for played in replays])

        def play(draw: int) -> np.ndarray:
            own_seed = seed_of(seed, draw)
            if pool is not None:
                return figures(scenario.on(redraw(trace, own_seed, pool)), capacities, own_seed)
            halves = [scenario.on(half) for half in reshuffled(trace, own_seed, parts=2)]
            curves = [LruCurve.of(half.schedule) for half in halves]
            sizes = [capacity_for_halves(capacity, curve, curves) for capacity in capacities]
            first, second = (figures(half, sizes, seed_of(own_seed, number)) for number, half in enumerate(halves))
            return np.stack([(first + second) / 2, first, second], axis=-1)

        played = np.array(parallel_map(play, range(draws), jobs, "drawing sessions"))
        keys = [(factory, capacity) for capacity in capacities for factory in lineup.everyone]
        drawn = {
            key: {criterion: played[:, row, column] for column, criterion in enumerate(OF_A_REPLAY.values())}
            for row, key in enumerate(keys)
        }
        method = f"{draws} draws of {trace.sessions:,} sessions and their start times"
        return cls(drawn, min(draws, trace.sessions) - 1, method, trace.block_size)

    @classmethod
    def _of_time(cls, scenario: ReplayScenario, results: Sequence[PolicyResult], draws: int, seed: int) -> "Bootstrap":
        """The replay stays whole, so no block of time starts with a cold cache; its results are resampled."""
        requests = len(scenario.input_tokens)
        count = min(TIME_BLOCKS, requests)
        block = np.repeat(np.arange(count), np.diff(np.arange(count + 1) * requests // count))
        weights = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), draws)
        drawn = {
            (result.factory, result.capacity): _weighted_measures(scenario, result.hit_blocks, block, weights)
            for result in results
        }
        return cls(drawn, count - 1, f"{draws:,} draws of {count} blocks of time", scenario.schedule.trace.block_size)

    def judged(self, criterion: Criterion, result: PolicyResult, baseline: PolicyResult) -> PairedRatio:
        values = criterion.of(result.row.measures), criterion.of(baseline.row.measures)
        drawn = self._figures(criterion, result), self._figures(criterion, baseline)
        smoothing = self.block_size if criterion.unit == "tokens" else _NEXT_TO_NOTHING
        return paired_ratio(criterion, *values, *drawn, self.freedom, smoothing)

    def against(self, result: PolicyResult, baseline: PolicyResult) -> PairedIntervals:
        cost = self.judged(RECOMPUTE_COST, result, baseline)
        gain = BLOCK_HIT_RATE.of(result.row.measures) - BLOCK_HIT_RATE.of(baseline.row.measures)
        drawn_gains = self._figures(BLOCK_HIT_RATE, result) - self._figures(BLOCK_HIT_RATE, baseline)
        gain_spread = _margin_of_draws(drawn_gains, self.freedom)
        return PairedIntervals(
            cost_ratio=cost.ratio,
            cost_ratio_low=cost.ratio_low,
            cost_ratio_high=cost.ratio_high,
            hit_rate_gain=gain,
            hit_rate_gain_low=gain - gain_spread,
            hit_rate_gain_high=gain + gain_spread,
            share_of_draws_better=cost.share_of_draws_better,
            share_of_draws_worse=cost.share_of_draws_worse,
            verdict=cost.verdict,
        )

    def _figures(self, criterion: Criterion, result: PolicyResult) -> np.ndarray:
        return self.drawn[result.factory, result.capacity][criterion]


def _weighted_measures(
    scenario: ReplayScenario, hit_blocks: np.ndarray, group: np.ndarray, weights: np.ndarray
) -> dict[Criterion, np.ndarray]:
    """Return every measure of a replay for each row of `weights`, which says how often each group of requests counts.

    `group` has an entry for each request after the warm-up.
    """
    groups = weights.shape[1]

    def total(per_request: np.ndarray) -> np.ndarray:
        return np.asarray(weights @ np.bincount(group, per_request, groups))

    computed = scenario.input_tokens - scenario.hit_tokens(hit_blocks)
    blocks = np.maximum(total(scenario.schedule.chains.length[scenario.skip :]), 1)
    return {
        RECOMPUTE_COST: total(scenario.recompute_costs(hit_blocks)),
        BLOCK_HIT_RATE: total(hit_blocks[scenario.skip :]) / blocks,
        COMPUTED_TOKENS: total(computed),
        P99_COMPUTED_TOKENS: drawn_p99([computed[group == each] for each in range(groups)], weights),
    }


def drawn_p99(blocks: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """The nearest rank among whole numbers, for each row of `weights`, which says how often each block is taken."""
    ordered = [np.sort(block) for block in blocks]
    rank = np.ceil(0.99 * (weights @ [len(block) for block in blocks]))
    low, high = np.zeros(len(weights), np.int64), np.full(len(weights), max(block.max(initial=0) for block in ordered))
    while (low < high).any():
        middle = (low + high) // 2
        within = np.column_stack([np.searchsorted(block, middle, "right") for block in ordered])
        enough = (weights * within).sum(axis=1) >= rank
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return low
