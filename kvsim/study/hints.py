"""How good must a hint be to be worth an API? Gap closed against the hints' error, and the share that carry one."""

from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import Lineup
from kvsim.analysis.intervals import TIME_BLOCKS, draws_sessions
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
SESSION_DRAWS, TIME_DRAWS = 8, 1000


@dataclass(frozen=True)
class HintQuality:
    hints: str
    sigma: float | None = None
    share: float = 0.0

    @property
    def spec(self) -> str:
        return self.hints if self.sigma is None else f"{self.hints}:sigma={self.sigma},share={self.share}"


NO_HINTS, SHUFFLED = HintQuality("none"), HintQuality("shuffled", USUAL_SIGMA, 1.0)
USUAL = HintQuality("oracle", USUAL_SIGMA, 1.0)
BY_ERROR = [HintQuality("oracle", sigma, 1.0) for sigma in (0, 0.5, 1, 2, 4)]
BY_SHARE = [HintQuality("oracle", USUAL_SIGMA, share) for share in (0.1, 0.5)]
QUALITIES = [NO_HINTS, *BY_ERROR, *BY_SHARE, SHUFFLED]


@dataclass(frozen=True)
class HintRow:
    """`gain` is over the same policy with no hints. Each margin is half a 95% interval."""

    policy: str
    hints: str
    sigma: float | None
    share: float
    gap_closed: float
    gap_closed_margin: float
    gain: float
    gain_margin: float


@dataclass(frozen=True)
class HeldOutHintRow:
    policy: str
    hints: str
    gap_closed: float


def _gains_over_lru(
    trace: Trace, lineup: Lineup, sizes: list[int], qualities: list[HintQuality], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Blocks hit beyond LRU's, by size and block of time: for each quality and policy, and for Belady."""
    edges = np.arange(TIME_BLOCKS) * len(trace) // TIME_BLOCKS

    def hits(quality: HintQuality, *factories: PolicyFactory) -> np.ndarray:
        schedule = ReplayScenario.of(with_hints(trace, quality.spec, seed)).schedule
        played = [[replay(schedule, factory, size).hit_blocks for size in sizes] for factory in factories]
        return np.add.reduceat(np.array(played, np.int64), edges, axis=-1)

    lru, belady = hits(NO_HINTS, lineup.lru, lineup.belady)
    return np.array([hits(quality, *lineup.entrants) for quality in qualities]) - lru, belady - lru


def _gap_closed(own: np.ndarray, belady: np.ndarray, weights: np.ndarray | int = 1) -> np.ndarray:
    """The mean over sizes, with each block of time counted `weights` times."""
    closed: np.ndarray = ((own * weights).sum(axis=-1) / np.maximum((belady * weights).sum(axis=-1), 1)).mean(axis=-1)
    return closed


def hints(data: StudyTrace) -> ExperimentResult[HintRow]:
    trace, scenario = data.trace, ReplayScenario.of(data.trace)
    sizes = leaderboard_sizes(data.name, scenario)
    redraws = SESSION_DRAWS if draws_sessions(trace) else 0
    lineup = Lineup.of_builtins(POLICIES, scenario.schedule, len(sizes) * len(QUALITIES) * (1 + redraws))

    def play(draw: int) -> tuple[np.ndarray, np.ndarray]:
        return _gains_over_lru(redraw(trace, draw) if draw else trace, lineup, sizes, QUALITIES, draw)

    whole, *redrawn = parallel_map(play, range(1 + redraws), data.jobs, "hints")
    if redrawn:
        drawn, freedom = np.array([_gap_closed(*each) for each in redrawn]), redraws - 1
        draws = f"{redraws} draws of {trace.sessions:,} sessions, their start times and their hints"
    else:
        weights = np.random.default_rng(0).multinomial(TIME_BLOCKS, [1 / TIME_BLOCKS] * TIME_BLOCKS, TIME_DRAWS)
        drawn, freedom = np.array([_gap_closed(*whole, each) for each in weights]), TIME_BLOCKS - 1
        draws = f"{TIME_DRAWS:,} draws of {TIME_BLOCKS} blocks of time"
    closed = _gap_closed(*whole)
    rows = {
        (policy, quality): HintRow(
            policy,
            quality.hints,
            quality.sigma,
            quality.share,
            gap_closed=float(closed[place, entrant]),
            gap_closed_margin=margin(drawn[:, place, entrant], freedom),
            gain=float(closed[place, entrant] - closed[0, entrant]),
            gain_margin=margin(drawn[:, place, entrant] - drawn[:, 0, entrant], freedom),
        )
        for entrant, policy in enumerate(POLICIES)
        for place, quality in enumerate(QUALITIES)
    }

    findings = [_finding(policy, {each: rows[policy, each] for each in QUALITIES}) for policy in POLICIES]
    tables = {}
    if trace.origin.own_clock:
        qualities = [NO_HINTS, USUAL, SHUFFLED]
        apart = _gap_closed(*_gains_over_lru(held_out_third(trace), lineup, sizes, qualities, 0))
        tables["hints-held-out"] = [
            HeldOutHintRow(policy, quality.spec, float(apart[place, entrant]))
            for entrant, policy in enumerate(POLICIES)
            for place, quality in enumerate(qualities)
        ]
    method = (
        "Oracle hints, made from the trace's future: each is the true wait times a lognormal error of sigma, with six "
        "days for an agent that never returns. Shuffled hints are the control. Gap closed is the mean over "
        f"{', '.join(f'{size:,}' for size in sizes)} blocks, with 95% intervals from {draws}."
    )
    return ExperimentResult(list(rows.values()), method, findings, dict(tables))


def _finding(policy: str, rows: dict[HintQuality, HintRow]) -> str:
    helps = {quality for quality, row in rows.items() if row.gain > row.gain_margin}
    errors = [quality.sigma for quality in BY_ERROR if quality in helps]
    shares = [quality.share for quality in (*BY_SHARE, USUAL) if quality in helps]
    return (
        f"{policy} closes {rows[NO_HINTS].gap_closed:z.2f} of the gap with no hints, {rows[USUAL].gap_closed:z.2f} "
        f"with oracle hints at sigma {USUAL_SIGMA}, and {rows[SHUFFLED].gap_closed:z.2f} with those shuffled. "
        + (f"The largest error tried that clearly helps is sigma {errors[-1]}" if errors else "No hint clearly helps")
        + (f"; the smallest share, {shares[0]:.0%}." if shares else ".")
    )
