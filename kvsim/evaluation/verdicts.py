"""From checks and intervals to verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from kvsim.analysis.criteria import Criterion
from kvsim.analysis.intervals import BETTER, UNDECIDED, WORSE, PairedRatio
from kvsim.evaluation.checks import PolicyCheck
from kvsim.plain import INLINE, UNLISTED

INVALID, MIXED = "invalid", "mixed"
BOUND = "bound"
# A winner's loss in another measure is named if it is beyond doubt, and of at least this share.
_LEAST_LOSS = 0.05
Meta = TypeVar("Meta")
Result = TypeVar("Result")
Rival = TypeVar("Rival")


@dataclass(frozen=True)
class Tradeoff:
    """A measure in which a winner is worse than the baseline."""

    measure: str
    judged: PairedRatio = field(metadata=INLINE)


def tradeoffs(ratios: Mapping[Criterion, PairedRatio]) -> list[Tradeoff]:
    """Return the losses among these ratios that are significant, and large enough to name."""
    return [
        Tradeoff(measure=criterion.name, judged=judged)
        for criterion, judged in ratios.items()
        if judged.verdict == WORSE and (judged.ratio is None or abs(judged.ratio - 1) >= _LEAST_LOSS)
    ]


@dataclass(frozen=True, kw_only=True)
class Scorecard:
    """One candidate over all sizes or set-ups. `twin` is what it cannot be told from on any request, if anything."""

    name: str
    checks: list[PolicyCheck]
    ratios: list[PairedRatio]
    twin: str | None
    oracle_hints: bool
    side_files: list[str]
    offline: bool = False

    def won(self, case: int) -> bool:
        """Whether it passed its checks, and gained on the baseline at this size or set-up."""
        return self.outcome != INVALID and self.ratios[case].verdict in (BETTER, MIXED)

    def count(self, verdict: str) -> int:
        return sum(ratio.verdict == verdict for ratio in self.ratios)

    @property
    def outcome(self) -> str:
        if any(check.passed is False for check in self.checks):
            return INVALID
        if self.count(MIXED):
            return MIXED
        if self.count(BETTER):
            return MIXED if self.count(WORSE) else BETTER
        return WORSE if self.count(WORSE) else UNDECIDED

    @property
    def advantage(self) -> str:
        """What it had that may hold the future."""
        return " and ".join(["oracle hints"] * self.oracle_hints + ["a side file"] * bool(self.side_files))

    def worded(self, verdict: str) -> str:
        """A win that may be owed to the future is never called plain "better"."""
        if self.outcome == INVALID:
            return INVALID
        if verdict == BETTER and self.offline:
            return BOUND
        return f"{BETTER} with {self.advantage}" if verdict == BETTER and self.advantage else verdict

    def ratio(self, case: int) -> PairedRatio:
        return replace(self.ratios[case], verdict=self.worded(self.ratios[case].verdict))


@dataclass(frozen=True)
class Verdicts:
    """`verdict` is that of all the candidates: mixed if they differ, and invalid if any is."""

    verdict: str
    verdicts: dict[str, str]
    checks: list[PolicyCheck]
    unchecked: str

    @classmethod
    def of(cls, scorecards: Sequence[Scorecard], unchecked: str) -> Self:
        verdicts = {each.name: each.worded(each.outcome) for each in scorecards}
        distinct = set(verdicts.values())
        overall = INVALID if INVALID in distinct else MIXED if len(distinct) > 1 else distinct.pop()
        checks = [check for each in scorecards for check in each.checks]
        return cls(overall, verdicts, checks, unchecked)


@dataclass(frozen=True)
class EvaluationFindings(Generic[Meta, Result, Rival]):
    """What `kvsim evaluate --json` prints. `results` has each candidate in turn for each size or set-up."""

    meta: Meta
    summary: Verdicts = field(metadata=INLINE)
    results: list[Result]
    rivals: list[Rival]
    scorecards: list[Scorecard] = field(metadata=UNLISTED)
    criterion: Criterion = field(metadata=UNLISTED)
