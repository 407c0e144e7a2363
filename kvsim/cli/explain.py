"""`kvsim explain`."""

from kvsim.api.arguments import ExplainArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(ExplainArguments, TRACES, AS_JSON, main_options=("request", "policy", "capacity"))
def explain(traces: tuple[str, ...], arguments: ExplainArguments, as_json: bool) -> None:
    """Say why one request missed the cache.

    It tells what evicted the request's prefix and when, and how the policy ranked that prefix at the time.
    `kvsim run --per-request FILE` lists the requests, so that you can pick one.
    """
    from kvsim.api.explain import answer_explain
    from kvsim.cli.output import show
    from kvsim.report.explanation import print_explanation

    answer = answer_explain(traces, arguments)
    meta, explanation = answer.result
    show(answer, as_json, lambda: print_explanation(meta, explanation))
