import click

from kvsim.cli import options
from kvsim.groups import OneJob
from kvsim.settings import DEFAULT_POLICY, LoadOptions, ReplayOptions, flags_for


@click.command()
@click.option("--request", type=int, required=True, metavar="N", help="Its place in replay order, from 0.")
@click.option("--policy", default=DEFAULT_POLICY, show_default=True, help="A name or a file.")
@click.option("--capacity", metavar="SIZE", help="The cache's size.  [default: medium pressure]")
@options.as_json
@options.traces
@options.groups
def explain(
    request: int,
    policy: str,
    capacity: str | None,
    as_json: bool,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: OneJob,
) -> None:
    """Say why one request missed.

    It tells what evicted the request's prefix, when, and at what rank. `run --per-request` lists the requests.
    """
    from kvsim.diagnosis.explain import run_explanation
    from kvsim.ingest.load import load_trace
    from kvsim.plain import to_dict
    from kvsim.policy.loader import find_policy
    from kvsim.replay.measures import ReplayScenario
    from kvsim.report import terminal
    from kvsim.report.explanation import print_explanation

    factory, scenario = find_policy(policy), ReplayScenario.of(load_trace(traces, loading), rules)
    found, meta = (
        run_explanation(scenario, factory, capacity or None, request, work),
        scenario.provenance(work.seed, flags=flags_for(request=request, policy=factory, capacity=capacity)),
    )
    if as_json:
        terminal.print_json({"meta": meta, **to_dict(found)})
    else:
        print_explanation(meta, found)
    terminal.warn(meta.warnings)
