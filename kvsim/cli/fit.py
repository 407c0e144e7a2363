"""`kvsim fit`."""

from kvsim.api.arguments import FitArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(FitArguments, TRACES, AS_JSON, main_options=("model", "gpu", "ttft", "tpot", "agents", "capacity", "target"))
def fit(traces: tuple[str, ...], arguments: FitArguments, as_json: bool) -> None:
    """Say how many agents a deployment serves, or how many GPUs some agents need.

    With --gpu or --timing, it simulates the service, and the target is a latency (--ttft, --tpot). Without them, it
    replays the cache alone, and the target is a hit rate (--target). To have the hardware and its
    settings chosen for you, use `kvsim plan`.

    \b
    kvsim fit claude-code --model llama-3.1-70b --gpu h200 --ttft 5
    kvsim fit claude-code --model llama-3.1-70b --gpu h200 --ttft 5 \\
        --agents 100 --router llm-d --gpu-price 3
    kvsim fit claude-code --model llama-3.1-70b --capacity 1TiB --target 90%
    """
    from kvsim.api.fit import answer_fit
    from kvsim.cli.output import show
    from kvsim.report.fit import print_engine_fit, print_fit
    from kvsim.sizing.by_latency import EngineFit

    answer = answer_fit(traces, arguments)

    def print_report() -> None:
        if isinstance(answer.result, EngineFit):
            print_engine_fit(answer.result, traces)
        else:
            print_fit(answer.result)

    show(answer, as_json, print_report)
