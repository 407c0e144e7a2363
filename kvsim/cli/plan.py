"""`kvsim plan`."""

import sys

from kvsim.api.arguments import PlanArguments
from kvsim.cli import interrupt
from kvsim.cli.options import AS_JSON, TRACES, command


@command(PlanArguments, TRACES, AS_JSON, main_options=("model", "gpu", "developers", "agents", "ttft", "tpot", "html"))
def plan(traces: tuple[str, ...], arguments: PlanArguments, as_json: bool) -> None:
    """Find the cheapest deployment that keeps a latency target.

    It searches GPUs, parallel layouts, the KV cache's data type, host memory, routers, speculative decoding and the
    number of replicas, and compares the cost with an API's. Any setting that you give is fixed, and not searched.
    Ctrl-C stops the search, and prints the best plans so far.

    \b
    kvsim plan claude-code --model minimax-m2.5 --gpu h200 \\
        --developers 200 --ttft 5 --tpot 0.04 --html plan.html
    """
    from kvsim.api.plan import answer_plan
    from kvsim.cli.output import show
    from kvsim.report.plan import print_plan

    answer = answer_plan(traces, arguments, before_search=interrupt.finish_after_ctrl_c)
    show(answer, as_json, lambda: print_plan(answer.result, traces))
    if answer.result.interrupted:
        sys.exit(interrupt.EXIT_STATUS)
