"""`kvsim.fit`."""

from typing import Any

from kvsim.analysis.fit import AgentFit, agents_that_fit, uses_engine
from kvsim.analysis.sizing import EngineFit, size_engine
from kvsim.api.frames import warn
from kvsim.api.simulate import setups_of
from kvsim.ingest.load import as_trace
from kvsim.serving.config import Setup, only_setup
from kvsim.settings import IntervalOptions, LoadOptions, PriceOptions, ReplayOptions, TargetOptions
from kvsim.specs import check_settings


def fit(
    trace: Any = None,
    *,
    seed: int = IntervalOptions.seed,
    draws: int = IntervalOptions.draws,
    compile: bool | None = None,
    jobs: int | None = None,
    **settings: Any,
) -> AgentFit | EngineFit:
    """`kvsim fit`, as an object whose attributes are the JSON's fields. `settings` are the flags, with underscores.

    kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5).agents
    kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5, agents=100, router="llm-d").gpus
    kvsim.fit("claude-code", model="llama-3.1-70b", capacity="1TiB", target=0.9).agents
    """
    groups = Setup, ReplayOptions, TargetOptions
    check_settings(
        "fit", settings, ["target", "gpu_price", *(each.name for kind in groups for each in kind.declared())]
    )
    own = {each.name: settings.get(each.name) for each in Setup.declared()}
    setup, rules = only_setup(setups_of(own), "fit"), ReplayOptions.from_table(settings)
    latency, price, target = (
        TargetOptions.from_table(settings),
        PriceOptions.from_table(settings),
        settings.get("target"),
    )
    work = IntervalOptions(seed=seed, draws=draws, compile=compile, jobs=jobs)
    if uses_engine(setup, rules, target, latency, price):
        sized = size_engine(as_trace(trace), setup, latency, price.gpu_price, LoadOptions(seed=seed), work)
        warn(sized.meta.provenance.warnings)
        return sized
    found = agents_that_fit(as_trace(trace), setup, rules, target, work)
    warn(found.meta.warnings)
    return found
