"""Paired 95% intervals for one policy against another. docs/statistics.md gives the reasoning.

An interval is the figure on the trace as given, plus and minus t times the *spread* of that figure over
redrawn traces. It is never the standard error of their mean, which more draws would shrink to nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import Lineup, PolicyResult, compare
from kvsim.analysis.criteria import BLOCK_HIT_RATE, P99_COMPUTED_TOKENS, RECOMPUTE_COST, Criterion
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
    """`smoothing` is added to both sides, so that a draw in which the baseline comes to 0 still has a ratio."""
    # Ratios above 1 have a long tail, which the logarithm tames. Below 1, those that may reach 0 stay linear.
    linear_below = 0 if criterion.unit in ("seconds", "an hour", "times") else 1

    def straightened(ratio: float | np.ndarray) -> np.ndarray:
        return np.where(ratio > linear_below, np.log(np.maximum(ratio, 1e-300)), ratio - 1)

    def restored(straight: float) -> float:
        return max(straight + 1, 0.0) if linear_below and straight <= 0 else math.exp(min(straight, 700))

    ratio = value / baseline if baseline else 1 + value / smoothing
    centre = float(straightened(ratio if linear_below else max(ratio, smoothing)))
    spread = margin(straightened((drawn + smoothing) / (baseline_drawn + smoothing)), freedom)
    gains = (drawn - baseline_drawn) * (1 if criterion.higher_is_better else -1)
    verdict = BETTER if (centre > 0) == criterion.higher_is_better else WORSE
    figures = (
        value,
        baseline,
        *((ratio, restored(centre - spread), restored(centre + spread)) if baseline else [math.nan] * 3),
    )
    own, other, middle, low, high = (None if math.isnan(figure) else figure for figure in figures)
    shares = float(np.mean(gains > 0)), float(np.mean(gains < 0))
    return PairedRatio(own, other, middle, low, high, *shares, verdict if 0 < spread < abs(centre) else UNDECIDED)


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
    """`totals[factory, capacity]` has a row for each draw: recompute cost, block hit rate, and `criterion`."""

    totals: dict[tuple[PolicyFactory, int], np.ndarray]
    freedom: int
    method: str
    block_size: int
    criterion: Criterion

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
        criterion: Criterion = RECOMPUTE_COST,
    ) -> "Bootstrap":
        trace = scenario.schedule.trace
        if not draws_sessions(trace):
            return cls._of_time(scenario, results, max(draws, _TIME_DRAWS), seed, criterion)
        capacities = list(dict.fromkeys(result.capacity for result in results))

        def play(draw: int) -> list[list[float]]:
            own_seed = seed_of(seed, draw)
            own = scenario.on(redraw(trace, own_seed, pool))
            measures = [result.row.measures for result in compare(own, lineup, capacities, own_seed)]
            return [[column.of(each) for column in (RECOMPUTE_COST, BLOCK_HIT_RATE, criterion)] for each in measures]

        played = np.array(parallel_map(play, range(draws), jobs, "drawing sessions"))
        keys = [(factory, capacity) for capacity in capacities for factory in lineup.everyone]
        return cls(
            {key: played[:, index] for index, key in enumerate(keys)},
            min(draws, trace.sessions) - 1,
            f"{draws} draws of {trace.sessions:,} sessions and their start times",
            trace.block_size,
            criterion,
        )

    @classmethod
    def _of_time(
        cls, scenario: ReplayScenario, results: Sequence[PolicyResult], draws: int, seed: int, criterion: Criterion
    ) -> "Bootstrap":
        """The replay stays whole, so no block of time starts with a cold cache; its results are resampled."""
        requests = len(scenario.input_tokens)
        count = min(TIME_BLOCKS, requests)
        edges = np.arange(count) * requests // count
        weights = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), draws)

        def drawn(per_request: np.ndarray) -> np.ndarray:
            sums: np.ndarray = (weights * np.add.reduceat(per_request.astype(float), edges)).sum(axis=1)
            return sums

        blocks = np.maximum(drawn(scenario.schedule.chains.length[scenario.skip :]), 1)

        def column(measure: Criterion, hit_blocks: np.ndarray) -> np.ndarray:
            if measure == RECOMPUTE_COST:
                return drawn(scenario.recompute_costs(hit_blocks))
            if measure == BLOCK_HIT_RATE:
                return np.asarray(drawn(hit_blocks[scenario.skip :]) / blocks)
            computed = scenario.input_tokens - scenario.hit_tokens(hit_blocks)
            return (
                drawn_p99(np.split(computed, edges[1:]), weights) if measure == P99_COMPUTED_TOKENS else drawn(computed)
            )

        totals = {
            (result.factory, result.capacity): np.column_stack(
                [column(measure, result.hit_blocks) for measure in (RECOMPUTE_COST, BLOCK_HIT_RATE, criterion)]
            )
            for result in results
        }
        method = f"{draws:,} draws of {count} blocks of time"
        return cls(totals, count - 1, method, scenario.schedule.trace.block_size, criterion)

    def judged(self, result: PolicyResult, baseline: PolicyResult) -> PairedRatio:
        return self._ratio(self.criterion, 2, result, baseline)

    def against(self, result: PolicyResult, baseline: PolicyResult) -> PairedIntervals:
        own, other = self.totals[result.factory, result.capacity], self.totals[baseline.factory, baseline.capacity]
        cost = self._ratio(RECOMPUTE_COST, 0, result, baseline)
        gain = BLOCK_HIT_RATE.of(result.row.measures) - BLOCK_HIT_RATE.of(baseline.row.measures)
        gain_spread = margin(own[:, 1] - other[:, 1], self.freedom)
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

    def _ratio(self, criterion: Criterion, column: int, *pair: PolicyResult) -> PairedRatio:
        value, baseline = (criterion.of(each.row.measures) for each in pair)
        drawn, baseline_drawn = (self.totals[each.factory, each.capacity][:, column] for each in pair)
        smoothing = self.block_size if criterion.unit == "tokens" else _NEXT_TO_NOTHING
        return paired_ratio(criterion, value, baseline, drawn, baseline_drawn, self.freedom, smoothing)


def drawn_p99(blocks: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """The nearest rank among whole numbers, for each row of `weights`, which says how often each block is taken."""
    ordered = [np.sort(block) for block in blocks]
    rank = np.ceil(0.99 * (weights @ [len(block) for block in blocks]))
    low, high = np.zeros(len(weights), np.int64), np.full(len(weights), max(block[-1] for block in ordered))
    while (low < high).any():
        middle = (low + high) // 2
        within = np.column_stack([np.searchsorted(block, middle, "right") for block in ordered])
        enough = (weights * within).sum(axis=1) >= rank
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return low
