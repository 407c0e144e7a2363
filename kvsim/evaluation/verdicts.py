"""Turns a candidate's checks and intervals into its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from kvsim.analysis.criteria import Criterion
from kvsim.analysis.intervals import BETTER, UNDECIDED, WORSE, PairedRatio
from kvsim.evaluation.checks import PolicyCheck
from kvsim.evaluation.deploying import WinnerLaunch
from kvsim.plain import INLINE, UNLISTED

INVALID = "invalid"
MIXED = "mixed"
BOUND = "bound"
# A winner's loss in another measure is named if it is beyond doubt, and of at least this share.
_LEAST_LOSS = 0.05
Meta = TypeVar("Meta")
Result = TypeVar("Result")
Rival = TypeVar("Rival")


@dataclass(frozen=True, kw_only=True)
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
    """One candidate's results, over all the sizes or set-ups in which it was judged."""

    name: str
    checks: list[PolicyCheck]
    ratios: list[PairedRatio]
    twin: str | None
    """The name of a policy or rule that gave the same result on every request, if there is one."""
    oracle_hints: bool
    side_files: list[str]
    """The data files that the candidate reads without saying what they were made from."""
    offline: bool = False

    def won(self, case: int) -> bool:
        """Return whether the candidate passed its checks, and gained on the baseline at this size or set-up."""
        return self.outcome != INVALID and self.ratios[case].verdict in (BETTER, MIXED)

    def count(self, verdict: str) -> int:
        """Return the number of sizes or set-ups that gave this verdict."""
        return sum(ratio.verdict == verdict for ratio in self.ratios)

    @property
    def outcome(self) -> str:
        """The verdict over all sizes or set-ups, before any allowance for hints or data files."""
        if any(check.passed is False for check in self.checks):
            return INVALID
        if self.count(MIXED):
            return MIXED
        if self.count(BETTER):
            return MIXED if self.count(WORSE) else BETTER
        return WORSE if self.count(WORSE) else UNDECIDED

    @property
    def is_winner(self) -> bool:
        """Whether it is better than the baseline, with no help that a real server would lack."""
        return self.worded(self.outcome) == BETTER

    @property
    def advantage(self) -> str:
        """Words for what the candidate had that may hold the future, or an empty string."""
        advantages = []
        if self.oracle_hints:
            advantages.append("oracle hints")
        if self.side_files:
            advantages.append("a side file")
        return " and ".join(advantages)

    def worded(self, verdict: str) -> str:
        """Return the verdict as users see it. A win that may be owed to the future is never plain "better"."""
        if self.outcome == INVALID:
            return INVALID
        if verdict == BETTER and self.offline:
            return BOUND
        return f"{BETTER} with {self.advantage}" if verdict == BETTER and self.advantage else verdict

    def ratio(self, case: int) -> PairedRatio:
        """Return the ratio to the baseline at one size or set-up, with the verdict as users see it."""
        return replace(self.ratios[case], verdict=self.worded(self.ratios[case].verdict))


@dataclass(frozen=True, kw_only=True)
class Verdicts:
    """Each candidate's verdict, and one for them all, which is mixed if they differ and invalid if any is."""

    verdict: str
    verdicts: dict[str, str]
    checks: list[PolicyCheck]
    unchecked: str

    @classmethod
    def of(cls, scorecards: Sequence[Scorecard], unchecked: str) -> Self:
        verdicts = {scorecard.name: scorecard.worded(scorecard.outcome) for scorecard in scorecards}
        distinct = set(verdicts.values())
        if INVALID in distinct:
            overall = INVALID
        elif len(distinct) > 1:
            overall = MIXED
        else:
            overall = distinct.pop()
        checks = [check for scorecard in scorecards for check in scorecard.checks]
        return cls(verdict=overall, verdicts=verdicts, checks=checks, unchecked=unchecked)


@dataclass(frozen=True, kw_only=True)
class EvaluationFindings(Generic[Meta, Result, Rival]):
    """What `kvsim evaluate --json` prints. `results` has each candidate in turn for each size or set-up."""

    meta: Meta
    summary: Verdicts = field(metadata=INLINE)
    results: list[Result]
    rivals: list[Rival]
    deploy: list[WinnerLaunch]
    """How to run each candidate that is plainly better than the baseline."""
    scorecards: list[Scorecard] = field(metadata=UNLISTED)
    criterion: Criterion = field(metadata=UNLISTED)
