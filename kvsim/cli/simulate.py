"""`kvsim simulate`."""

from dataclasses import replace

from kvsim.api.arguments import SimulateArguments
from kvsim.cli.options import AS_JSON, TRACES, command
from kvsim.serving.config import Setup

# With no arguments at all, the command shows how a service behaves as its load grows.
_DEMONSTRATION_AGENTS = (4, 8, 16, 32)


@command(
    SimulateArguments, TRACES, AS_JSON, main_options=("model", "gpu", "tensor_parallel_size", "replicas", "agents")
)
def simulate(traces: tuple[str, ...], arguments: SimulateArguments, as_json: bool) -> None:
    """Serve a trace on simulated GPUs, and report latency, throughput and cache hits.

    The cache sits inside the engine's scheduler, so a miss costs time, and that time makes other requests queue. An
    option marked LIST takes several values with commas, and each combination of them is a row of the table.

    \b
    kvsim simulate claude-code --model llama-3.1-70b --gpu h100 \\
        --tensor-parallel-size 8 --agents 4,8,16,32
    """
    from kvsim.api.simulate import answer_simulate
    from kvsim.cli.output import show
    from kvsim.report.simulation import print_simulation

    if not (traces or arguments.per_request or Setup.flags(*arguments.setups) or arguments.loading.flags()):
        arguments = replace(arguments, setups=[Setup(agents=agents) for agents in _DEMONSTRATION_AGENTS])
    answer = answer_simulate(traces, arguments, keep_requests=False)
    _, simulation = answer.result
    show(answer, as_json, lambda: print_simulation(simulation))
