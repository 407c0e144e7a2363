"""`run`: replays a trace under several eviction policies and cache sizes."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from kvsim.analysis.compare import Comparison, run_comparison
from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import RunArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.errors import KvsimError
from kvsim.policy.loader import find_policies
from kvsim.replay.measures import ReplayScenario
from kvsim.report.comparison import write_per_request

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources
    from kvsim.api.run_frame import ReplayFrame


def answer_run(trace: Sources, arguments: RunArguments) -> Answer[tuple[ReplayScenario, Comparison]]:
    """Replay each policy at each capacity. The result is the scenario that was replayed, and the comparison."""
    # The policies come first, so that a mistake in one is reported before a long trace is read.
    policies = find_policies(arguments.policy)
    num_seeds = arguments.rows.seeds
    if arguments.per_request and num_seeds > 1:
        raise KvsimError(f"--per-request lists the requests of one seed, and cannot go with --seeds {num_seeds}")
    scenario = ReplayScenario.of(as_trace(trace, arguments.loading), arguments.rules)
    comparison = run_comparison(scenario, policies, arguments.capacity, arguments.work, num_seeds)
    return Answer(
        result=(scenario, comparison),
        document={"meta": comparison.meta, "results": comparison.rows},
        warnings=comparison.meta.provenance.warnings,
        writers=[partial(write_per_request, comparison, arguments.per_request)] if arguments.per_request else [],
    )


@public_function(RunArguments, positional=("policy", "capacity"))
def run(trace: Sources = None, *, arguments: RunArguments) -> ReplayFrame:
    """Replay each eviction policy at each capacity, and return a DataFrame with a row for each pair.

    `trace` is a Trace, or anything that `load` takes. A policy is a name, a path, a Policy or a priority function, and
    a dict gives names to several. The table has `figure()`, `per_request(row)` and `learned(row)`, and its `attrs`
    hold the `meta` of `kvsim run --json`.
    """
    from kvsim.api.run_frame import ReplayFrame

    scenario, comparison = deliver(answer_run(trace, arguments))
    return ReplayFrame.of(scenario, comparison)
