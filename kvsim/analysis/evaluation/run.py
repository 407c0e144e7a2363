"""Takes a candidacy to the driver that it calls for."""

from dataclasses import replace
from typing import Any

from kvsim.analysis.evaluation.candidates import Candidacy
from kvsim.analysis.evaluation.replayed import ReplayFindings, evaluate_in_replay
from kvsim.analysis.evaluation.served import EngineFindings, evaluate_in_engine
from kvsim.serving.config import Setup
from kvsim.settings import IntervalOptions
from kvsim.trace.trace import Trace


def run_evaluation(
    trace: Trace, candidacy: Candidacy, capacities: Any, work: IntervalOptions, curves: bool = True
) -> ReplayFindings | EngineFindings:
    if not candidacy.setups:
        return evaluate_in_replay(trace, candidacy, capacities, work, curves)
    sizes = [each.capacity for each in Setup.combinations({"capacity": capacities})]
    setups = [replace(setup, capacity=size) for size in sizes for setup in candidacy.setups]
    return evaluate_in_engine(trace, candidacy, setups, work)
