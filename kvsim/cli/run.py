"""`kvsim run`."""

from kvsim.api.arguments import RunArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(RunArguments, TRACES, AS_JSON, main_options=("policy", "capacity", "model"))
def run(traces: tuple[str, ...], arguments: RunArguments, as_json: bool) -> None:
    """Compare eviction policies at several cache sizes.

    The trace is replayed through the cache at its recorded times. No GPU is simulated, so this gives hit rates and not
    latencies: `kvsim simulate` gives those. Recompute cost is shown as a multiple of LRU's, so lower is better. Gap
    closed is 0 for LRU and 1 for Belady, the policy that knows the future.

    \b
    kvsim run claude-code --policy lru,ttl,./mine.py --capacity 2M-tokens
    """
    from kvsim.api.run import answer_run
    from kvsim.cli.output import show
    from kvsim.report.comparison import print_comparison

    answer = answer_run(traces, arguments)
    _, comparison = answer.result
    show(answer, as_json, lambda: print_comparison(comparison))
