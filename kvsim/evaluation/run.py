"""Takes a candidacy to the driver that it calls for."""

from kvsim.analysis.intervals import WORSE
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.replayed import ReplayFindings, evaluate_in_replay
from kvsim.evaluation.served import EngineFindings, evaluate_in_engine
from kvsim.evaluation.verdicts import INVALID, MIXED
from kvsim.settings import IntervalOptions
from kvsim.trace.trace import Trace

Findings = ReplayFindings | EngineFindings


def run_evaluation(trace: Trace, candidacy: Candidacy, work: IntervalOptions, curves: bool = True) -> Findings:
    if candidacy.simulates:
        return evaluate_in_engine(trace, candidacy, work)
    return evaluate_in_replay(trace, candidacy, work, curves)


def failures(found: Findings, worse_too: bool) -> list[str]:
    """The candidates that failed a check, or that are worse anywhere."""
    failing = (INVALID, WORSE, MIXED) if worse_too else (INVALID,)
    return [each.name for each in found.scorecards if each.outcome in failing]
