"""`kvsim.fit`."""

from kvsim.api.command import command
from kvsim.api.frames import warn
from kvsim.api.load import Sources, as_trace
from kvsim.groups import FittedSetup, GpuPrice
from kvsim.settings import IntervalOptions, LoadOptions, ReplayOptions, TargetOptions
from kvsim.sizing.by_hit_rate import AgentFit, agents_that_fit, fit_simulates
from kvsim.sizing.by_latency import EngineFit, size_engine


@command
def fit(
    trace: Sources = None,
    *,
    target: float | str | None = None,
    latency: TargetOptions,
    price: GpuPrice,
    setup: FittedSetup,
    rules: ReplayOptions,
    loading: LoadOptions,
    work: IntervalOptions,
) -> AgentFit | EngineFit:
    """`kvsim fit`, as an object whose attributes are the JSON's fields.

    kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5).agents
    kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5, agents=100, router="llm-d").gpus
    kvsim.fit("claude-code", model="llama-3.1-70b", capacity="1TiB", target=0.9).agents
    """
    if fit_simulates(setup, rules, target, latency, price):
        sized = size_engine(as_trace(trace, loading), setup, latency, price.gpu_price, work)
        warn(sized.meta.provenance.warnings)
        return sized
    found = agents_that_fit(as_trace(trace, loading), setup, rules, target, work)
    warn(found.meta.warnings)
    return found
