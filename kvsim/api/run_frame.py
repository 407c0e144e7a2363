"""The DataFrame that `kvsim.run` returns."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, SupportsIndex

import numpy as np
import pandas

from kvsim.analysis.compare import Comparison
from kvsim.api.frames import frame_of, result_at
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.policy.contract import Policy
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ReplayFrame(pandas.DataFrame):
    """The rows of `kvsim run`. A filtered or copied table is a plain DataFrame, without the methods below."""

    _metadata = ["_scenario", "_comparison"]  # noqa: RUF012
    _scenario: ReplayScenario
    _comparison: Comparison

    @classmethod
    def of(cls, scenario: ReplayScenario, comparison: Comparison) -> Self:
        """Return the table of a comparison."""
        frame = cls(frame_of(map(to_dict, comparison.rows), {}))
        frame.attrs.update(to_dict(comparison.meta))
        # A fresh scenario on the same trace lets go of the large schedules that the replays precomputed.
        frame._scenario = scenario.on(scenario.schedule.trace)
        frame._comparison = comparison
        return frame

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle the table as a plain DataFrame, which holds no trace and opens without kvsim."""
        return copy.copy, (self.copy(deep=False),)

    def per_request(self, row: int = 0) -> pandas.DataFrame:
        """Return each request of that row's replay, in the order of `trace.to_frame()`.

        The column `measured` is False for the requests of a warm-up. With several seeds, this is the first's replay.
        """
        result = result_at(self._comparison.results, row)
        with_warmup = replace(self._scenario, skip=0)
        hit_tokens = with_warmup.hit_tokens(result.hit_blocks)
        request_ids = np.arange(len(result.hit_blocks))
        columns = {
            "policy": result.row.policy,
            "capacity_blocks": result.row.capacity_blocks or np.inf,
            "request": request_ids,
            "hit_blocks": result.hit_blocks.astype(np.int64),
            "hit_tokens": hit_tokens,
            "computed_tokens": with_warmup.input_tokens - hit_tokens,
            "recomputed_tokens": with_warmup.recomputed_tokens(result.hit_blocks),
            "recompute_cost": with_warmup.recompute_costs(result.hit_blocks),
            "measured": request_ids >= self._scenario.skip,
        }
        frame = pandas.DataFrame(columns)
        frame.attrs.update(self.attrs)
        return frame

    def learned(self, row: int = 0) -> Policy:
        """Return that row's policy object, in the state that the replay left it in.

        The row is replayed again in this process. Raise KvsimError if the second replay hits other blocks.
        """
        result = result_at(self._comparison.results, row)
        factory = KeepingFactory.of(result.factory)
        repeated = replay(self._scenario.schedule, factory, result.capacity, seed=self._comparison.meta.provenance.seed)
        factory.check_repeated(np.array_equal(repeated.hit_blocks, result.hit_blocks))
        return factory.made[-1]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Return a plot of each policy's hit rate and recompute cost against the cache's size. A path also saves it."""
        from kvsim.report.comparison_plots import plot_comparison

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_comparison(self._comparison, path)
