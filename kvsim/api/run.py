"""`kvsim.run`."""

import copy
from dataclasses import replace
from typing import SupportsIndex

import numpy as np
import pandas

from kvsim.analysis.compare import Comparison, run_comparison
from kvsim.api.command import Output, Parts, command
from kvsim.api.frames import frame_of, keeping_the_result, row_of, warn
from kvsim.api.load import Sources, as_trace
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.policy.contract import Policy
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.report.comparison import write_per_request
from kvsim.settings import DEFAULT_POLICIES, LoadOptions, ReplayOptions, Sizes, WorkOptions


class ReplayFrame(pandas.DataFrame):
    """The rows of `kvsim run`. What is derived from it is a plain DataFrame."""

    _metadata = ["_found"]  # noqa: RUF012
    _found: tuple[ReplayScenario, Comparison]

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # So is its pickle, which then opens without kvsim and holds no trace.
        return copy.copy, (self.copy(deep=False),)

    def per_request(self, row: int = 0) -> pandas.DataFrame:
        """Each request of that row's replay, in the order of `trace.to_frame()`. `measured` is false in a warm-up."""
        scenario, comparison = self._found
        result, whole = row_of(comparison.results, row), replace(scenario, skip=0)
        hit_tokens, request = whole.hit_tokens(result.hit_blocks), np.arange(len(result.hit_blocks))
        columns = {
            "policy": result.row.policy,
            "capacity_blocks": result.row.capacity_blocks or np.inf,
            "request": request,
            "hit_blocks": result.hit_blocks.astype(np.int64),
            "hit_tokens": hit_tokens,
            "computed_tokens": whole.input_tokens - hit_tokens,
            "recomputed_tokens": whole.recomputed_tokens(result.hit_blocks),
            "recompute_cost": whole.recompute_costs(result.hit_blocks),
            "measured": request >= scenario.skip,
        }
        frame = pandas.DataFrame(columns)
        frame.attrs.update(self.attrs)
        return frame

    def learned(self, row: int = 0) -> Policy:
        """That row's policy object as the replay left it. The row is replayed again for this, and must hit the same."""
        scenario, comparison = self._found
        result = row_of(comparison.results, row)
        factory = KeepingFactory.of(result.factory)
        again = replay(scenario.schedule, factory, result.capacity, seed=comparison.meta.provenance.seed)
        factory.check_repeated(np.array_equal(again.hit_blocks, result.hit_blocks))
        return factory.made[-1]


@command
def run(
    trace: Sources = None,
    policy: Parts = DEFAULT_POLICIES,
    capacity: Sizes | None = None,
    *,
    per_request: Output = None,
    rules: ReplayOptions,
    loading: LoadOptions,
    work: WorkOptions,
) -> ReplayFrame:
    """Replay each policy at each capacity: `kvsim run` as a DataFrame, with `per_request(row)` and `learned(row)`.

    `trace` is a Trace or anything that `load` takes. A policy is a name, a path, a Policy or a priority
    function; a dict names them. The table's `attrs` are the JSON's `meta`.
    """
    scenario = ReplayScenario.of(as_trace(trace, loading), rules)
    comparison = run_comparison(scenario, policy, capacity, work)
    warn(comparison.meta.provenance.warnings)
    if per_request:
        with keeping_the_result():
            write_per_request(comparison, per_request)
    frame = ReplayFrame(frame_of(map(to_dict, comparison.rows), {}))
    frame.attrs.update(to_dict(comparison.meta))
    # Without the plans that the replays built, which are large.
    frame._found = scenario.on(scenario.schedule.trace), comparison
    return frame
