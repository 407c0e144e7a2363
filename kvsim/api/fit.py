"""`fit`: how many agents a deployment serves, or how many replicas some agents need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import FitArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.sizing.by_hit_rate import AgentFit, agents_that_fit, fit_needs_simulation
from kvsim.sizing.by_latency import EngineFit, size_engine

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources


def answer_fit(source: Sources, arguments: FitArguments) -> Answer[AgentFit | EngineFit]:
    """Size by latency if the options describe a simulated engine, and otherwise by hit rate."""
    by_latency = fit_needs_simulation(
        arguments.setup, arguments.rules, arguments.target, arguments.latency, arguments.costs
    )
    trace = as_trace(source, arguments.loading)
    if by_latency:
        engine_fit = size_engine(trace, arguments.setup, arguments.latency, arguments.costs.gpu_price, arguments.work)
        return Answer(result=engine_fit, document=engine_fit, warnings=engine_fit.meta.provenance.warnings)
    agent_fit = agents_that_fit(trace, arguments.setup, arguments.rules, arguments.target, arguments.work)
    return Answer(result=agent_fit, document=agent_fit, warnings=agent_fit.meta.warnings)


@public_function(FitArguments)
def fit(trace: Sources = None, *, arguments: FitArguments) -> AgentFit | EngineFit:
    """Find how many agents fit, or how many GPUs they need. Return an object with the fields of `kvsim fit --json`.

    With `gpu` or `timing` the target is a latency, and otherwise it is a hit rate:

        kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5).agents
        kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5, agents=100, router="llm-d").gpus
        kvsim.fit("claude-code", model="llama-3.1-70b", capacity="1TiB", target=0.9).agents
    """
    return deliver(answer_fit(trace, arguments))
