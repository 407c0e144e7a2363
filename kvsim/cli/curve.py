"""`kvsim curve`."""

from kvsim.api.arguments import CurveArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(CurveArguments, TRACES, AS_JSON, main_options=("target", "capacity", "model", "plot"))
def curve(traces: tuple[str, ...], arguments: CurveArguments, as_json: bool) -> None:
    """Give LRU's hit rate at every cache size, from one pass over the trace.

    The rates equal those of `kvsim run --hold none`. Beside them stand the rates of Belady, the policy that knows the
    future, and of an unlimited cache. A --model with sliding-window or recurrent layers needs a replay for each size.
    """
    from kvsim.api.curve import answer_curve
    from kvsim.cli.output import show
    from kvsim.report.curve import print_curve

    answer = answer_curve(traces, arguments)
    meta, hit_curve = answer.result
    show(answer, as_json, lambda: print_curve(meta, hit_curve))
