"""Runs an evaluation in a replay or in an engine, whichever its candidates need."""

from kvsim.analysis.intervals import WORSE
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.replayed import ReplayExtras, ReplayFindings, evaluate_in_replay
from kvsim.evaluation.served import EngineFindings, evaluate_in_engine
from kvsim.evaluation.verdicts import INVALID, MIXED
from kvsim.settings import IntervalOptions
from kvsim.trace.trace import Trace

Findings = ReplayFindings | EngineFindings


def run_evaluation(trace: Trace, candidacy: Candidacy, work: IntervalOptions, extras: ReplayExtras) -> Findings:
    """Judge the candidates. `extras` apply only if they are judged in a replay."""
    if candidacy.needs_simulation:
        return evaluate_in_engine(trace, candidacy, work)
    return evaluate_in_replay(trace, candidacy, work, extras)


def failures(findings: Findings, worse_too: bool) -> list[str]:
    """Return the names of the candidates that failed a check, and with `worse_too` of those that lose anywhere."""
    failing = (INVALID, WORSE, MIXED) if worse_too else (INVALID,)
    return [scorecard.name for scorecard in findings.scorecards if scorecard.outcome in failing]
