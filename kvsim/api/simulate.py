"""`simulate`: serves a trace on simulated GPUs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from kvsim.analysis.tier_bound import tier_bounds
from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import SimulateArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.report.simulation import write_outputs
from kvsim.serving.summary import Simulation, run_simulation
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources
    from kvsim.api.simulate_frame import SimulationFrame


def answer_simulate(
    source: Sources, arguments: SimulateArguments, *, keep_requests: bool
) -> Answer[tuple[Trace, Simulation]]:
    """Simulate each combination of the settings. The result is the trace that was read, and the simulation.

    `keep_requests` keeps each request's times in the result, even if no file of them was asked for.
    """
    trace = as_trace(source, arguments.loading)
    lists_requests = bool(arguments.per_request)
    simulation = run_simulation(
        trace,
        arguments.setups,
        arguments.work,
        arguments.latency,
        arguments.rows,
        keep_requests=keep_requests or lists_requests,
        single=lists_requests,
        bound_tiers=tier_bounds if arguments.rows.tier_bounds else None,
    )
    return Answer(
        result=(trace, simulation),
        document={"meta": simulation.meta, "results": simulation.rows},
        warnings=simulation.meta.provenance.warnings,
        # Each file has its own writer, so that a failure of one does not lose the other.
        writers=[
            partial(write_outputs, simulation, arguments.per_request, None, arguments.rows.unfinished),
            partial(write_outputs, simulation, None, arguments.plot, arguments.rows.unfinished),
        ],
    )


@public_function(SimulateArguments)
def simulate(trace: Sources = None, *, arguments: SimulateArguments) -> SimulationFrame:
    """Serve a trace on simulated GPUs, and return a DataFrame with a row for each combination of the settings.

    `trace` is a Trace, or anything that `load` takes. A setting that takes a list also takes one value, or text with
    commas. A policy, a router or an admission rule is a name, a path, a class, an instance or a function. The table has
    `per_request(row)`, `learned(row)` and `figure()`, and its `attrs` hold the `meta` of `kvsim simulate --json`.

        kvsim.simulate("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=[8, 16])
    """
    from kvsim.api.simulate_frame import SimulationFrame

    loaded, simulation = deliver(answer_simulate(trace, arguments, keep_requests=True))
    return SimulationFrame.of(simulation, loaded, arguments.setups)
