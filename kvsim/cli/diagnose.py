"""`kvsim diagnose`."""

from kvsim.api.arguments import DiagnoseArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(
    DiagnoseArguments,
    TRACES,
    AS_JSON,
    main_options=("model", "gpu", "tensor_parallel_size", "replicas", "agents", "capacity", "metrics", "html"),
)
def diagnose(traces: tuple[str, ...], arguments: DiagnoseArguments, as_json: bool) -> None:
    """Say what limits your service or your cache, and what to change.

    With --gpu or --timing, it simulates the service that the options describe, and ranks what you could buy or change.
    Add --ttft or --tpot to get the cheapest combination of changes that keeps that latency. Without a GPU, it replays
    the cache alone, and says why tokens miss it.

    If the log has your server's own hits or times, or you give --metrics, it first sets them beside the simulated ones.

    \b
    kvsim diagnose claude-code --model llama-3.1-70b --gpu h100 \\
        --tensor-parallel-size 8 --agents 16 --html report.html
    """
    from kvsim.api.diagnose import answer_diagnose
    from kvsim.cli.output import show
    from kvsim.report.diagnosis import print_diagnosis

    answer = answer_diagnose(traces, arguments)
    _, findings = answer.result
    show(answer, as_json, lambda: print_diagnosis(findings))
