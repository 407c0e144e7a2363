"""Measures how accurate, and how common, hints of an agent's next request must be to help eviction."""

from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import PolicySet
from kvsim.analysis.intervals import NUM_PERIODS, draws_sessions
from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.stats import margin
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.study.leaderboard import held_out_third, leaderboard_sizes
from kvsim.trace.arrange import redraw
from kvsim.trace.hints import with_hints
from kvsim.trace.trace import Trace

POLICIES = ("adaptive", "trust-hint")
USUAL_SIGMA = 1
# The intervals come from resampling sessions if the trace allows it, and otherwise from resampling periods of time.
NUM_SESSION_DRAWS = 8
NUM_TIME_DRAWS = 1000


@dataclass(frozen=True)
class HintQuality:
    """A kind of hint, the sigma of its lognormal error, and the share of requests that carry one."""

    hints: str
    sigma: float | None = None
    share: float = 0.0

    @property
    def spec(self) -> str:
        """Return the value of --hints that makes such hints."""
        if self.sigma is None:
            return self.hints
        return f"{self.hints}:sigma={self.sigma},share={self.share}"


NO_HINTS = HintQuality("none")
USUAL = HintQuality("oracle", USUAL_SIGMA, 1.0)
SHUFFLED = HintQuality("shuffled", USUAL_SIGMA, 1.0)
BY_ERROR = [HintQuality("oracle", sigma, 1.0) for sigma in (0, 0.5, 1, 2, 4)]
BY_SHARE = [HintQuality("oracle", USUAL_SIGMA, share) for share in (0.1, 0.5)]
QUALITIES = [NO_HINTS, *BY_ERROR, *BY_SHARE, SHUFFLED]


@dataclass(frozen=True, kw_only=True)
class HintRow:
    """One policy with one quality of hints.

    `gain` is the gap closed beyond what the same policy closes with no hints. A margin is half of a 95% interval.
    """

    policy: str
    hints: str
    sigma: float | None
    share: float
    gap_closed: float
    gap_closed_margin: float
    gain: float
    gain_margin: float


@dataclass(frozen=True, kw_only=True)
class HeldOutHintRow:
    """One policy with one quality of hints, on the sessions that were not used to design it."""

    policy: str
    hints: str
    gap_closed: float


@dataclass(frozen=True, kw_only=True)
class _ExtraHits:
    """The blocks that were hit beyond LRU's hits.

    The axes of `policies` are the hint quality, the policy, the cache size and the period of time. `belady` has only
    the last two.
    """

    policies: np.ndarray
    belady: np.ndarray

    def gap_closed(self, period_weights: np.ndarray | int = 1) -> np.ndarray:
        """Return the gap closed by quality and policy, averaged over sizes. A period counts as often as its weight."""
        policy_hits = (self.policies * period_weights).sum(axis=-1)
        belady_hits = (self.belady * period_weights).sum(axis=-1)
        mean_over_sizes: np.ndarray = (policy_hits / np.maximum(belady_hits, 1)).mean(axis=-1)
        return mean_over_sizes


def hints(data: StudyTrace) -> ExperimentResult[HintRow]:
    """Replay each policy with each quality of hints, and report the share of the gap to Belady that it closes."""
    trace = data.trace
    scenario = ReplayScenario.of(trace)
    sizes = leaderboard_sizes(data.name, scenario)
    num_redraws = NUM_SESSION_DRAWS if draws_sessions(trace) else 0
    policy_set = PolicySet.of_builtins(POLICIES, scenario.schedule, len(sizes) * len(QUALITIES) * (1 + num_redraws))

    def replay_draw(draw: int) -> _ExtraHits:
        """Replay a resampled trace. Draw 0 is the trace itself."""
        drawn_trace = redraw(trace, draw) if draw else trace
        return _extra_hits(drawn_trace, policy_set, sizes, QUALITIES, seed=draw)

    original, *redrawn = parallel_map(replay_draw, range(1 + num_redraws), data.jobs, "hints")
    if redrawn:
        samples = [extra_hits.gap_closed() for extra_hits in redrawn]
        degrees_of_freedom = num_redraws - 1
        resampling = f"{num_redraws} draws of {trace.sessions:,} sessions, their start times and their hints"
    else:
        random = np.random.default_rng(0)
        weights_by_draw = random.multinomial(NUM_PERIODS, [1 / NUM_PERIODS] * NUM_PERIODS, NUM_TIME_DRAWS)
        samples = [original.gap_closed(weights) for weights in weights_by_draw]
        degrees_of_freedom = NUM_PERIODS - 1
        resampling = f"{NUM_TIME_DRAWS:,} draws of {NUM_PERIODS} periods of time"
    rows = _rows(original.gap_closed(), np.array(samples), degrees_of_freedom)

    more_tables = {}
    if trace.origin.own_clock:
        more_tables["hints-held-out"] = _held_out_rows(trace, policy_set, sizes)
    return ExperimentResult(
        question="Suppose that each request could tell the cache when its agent will be back. How accurate must such "
        "hints be, and how many requests must carry one, for eviction to gain? `adaptive` learns how far to trust "
        "hints, and `trust-hint` believes them. Each is scored by how much of the gap it closes between LRU and "
        "Belady, the ideal policy that knows the future.",
        findings=[_finding(policy, rows) for policy in POLICIES],
        method=[
            "Oracle hints are made from the trace's future, which no real caller knows. Each is the true wait times "
            "a lognormal error, and an agent that never returns is given a wait of six days. Shuffled hints are the "
            "control: the same hints, given to the wrong requests.",
            f"The gap closed is the mean over caches of {', '.join(f'{size:,}' for size in sizes)} blocks. "
            f"The 95% intervals come from {resampling}.",
        ],
        rows=list(rows.values()),
        more_tables=more_tables,
    )


def _extra_hits(
    trace: Trace, policy_set: PolicySet, sizes: list[int], qualities: list[HintQuality], seed: int
) -> _ExtraHits:
    """Replay each policy with each quality of hints, and LRU and Belady without. `seed` draws the hints' errors."""
    period_starts = np.arange(NUM_PERIODS) * len(trace) // NUM_PERIODS

    def hits_by_period(quality: HintQuality, *policies: PolicyFactory) -> np.ndarray:
        schedule = ReplayScenario.of(with_hints(trace, quality.spec, seed)).schedule
        hits_by_request = [[replay(schedule, policy, size).hit_blocks for size in sizes] for policy in policies]
        return np.add.reduceat(np.array(hits_by_request, np.int64), period_starts, axis=-1)

    lru_hits, belady_hits = hits_by_period(NO_HINTS, policy_set.lru, policy_set.belady)
    policy_hits = np.array([hits_by_period(quality, *policy_set.requested) for quality in qualities])
    return _ExtraHits(policies=policy_hits - lru_hits, belady=belady_hits - lru_hits)


def _rows(
    gap_closed: np.ndarray, samples: np.ndarray, degrees_of_freedom: int
) -> dict[tuple[str, HintQuality], HintRow]:
    """Return a row for each policy and quality. `samples` holds an array like `gap_closed` for each draw."""
    no_hints_index = QUALITIES.index(NO_HINTS)
    rows = {}
    for policy_index, policy in enumerate(POLICIES):
        closed = gap_closed[:, policy_index]
        sampled = samples[:, :, policy_index]
        for index, quality in enumerate(QUALITIES):
            rows[policy, quality] = HintRow(
                policy=policy,
                hints=quality.hints,
                sigma=quality.sigma,
                share=quality.share,
                gap_closed=float(closed[index]),
                gap_closed_margin=margin(sampled[:, index], degrees_of_freedom),
                gain=float(closed[index] - closed[no_hints_index]),
                gain_margin=margin(sampled[:, index] - sampled[:, no_hints_index], degrees_of_freedom),
            )
    return rows


def _held_out_rows(trace: Trace, policy_set: PolicySet, sizes: list[int]) -> list[HeldOutHintRow]:
    qualities = [NO_HINTS, USUAL, SHUFFLED]
    gap_closed = _extra_hits(held_out_third(trace), policy_set, sizes, qualities, seed=0).gap_closed()
    return [
        HeldOutHintRow(policy=policy, hints=quality.spec, gap_closed=float(gap_closed[quality_index, policy_index]))
        for policy_index, policy in enumerate(POLICIES)
        for quality_index, quality in enumerate(qualities)
    ]


def _finding(policy: str, rows: dict[tuple[str, HintQuality], HintRow]) -> str:
    """Return what hints do for one policy, and how poor or rare they can be and still help."""

    def clearly_helps(quality: HintQuality) -> bool:
        return rows[policy, quality].gain > rows[policy, quality].gain_margin

    sentences = [
        f"With no hints, `{policy}` {_describe_score(rows[policy, NO_HINTS])}.",
        f"With oracle hints that have an error of sigma {USUAL_SIGMA}, it {_describe_score(rows[policy, USUAL])}.",
        f"With those hints shuffled, it {_describe_score(rows[policy, SHUFFLED])}.",
    ]
    helpful_sigmas = [quality.sigma for quality in BY_ERROR if clearly_helps(quality)]
    helpful_shares = [quality.share for quality in (*BY_SHARE, USUAL) if clearly_helps(quality)]
    if helpful_sigmas:
        sentences.append(f"The largest error tried with which hints clearly help is sigma {helpful_sigmas[-1]}.")
    if helpful_shares:
        sentences.append(f"They clearly help when {helpful_shares[0]:.0%} of requests carry one.")
    if not helpful_sigmas and not helpful_shares:
        sentences.append("No hints that were tried clearly help.")
    return " ".join(sentences)


def _describe_score(row: HintRow) -> str:
    percent_closed = round(100 * row.gap_closed)
    if percent_closed > 0:
        return f"closes {percent_closed}% of the gap"
    return "does worse than LRU" if percent_closed < 0 else "does about as well as LRU"
