"""`kvsim.run`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim.analysis.compare import Comparison, run_comparison
from kvsim.api.frames import frame_of, row_of, warn
from kvsim.ingest.load import as_trace
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.plan import Rules, Schedule
from kvsim.replay.replay import replay
from kvsim.settings import DEFAULT_POLICIES, Hold, PartialBlock, ReplayOptions, WorkOptions
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class _Replays:
    """What lies behind the rows."""

    trace: Trace
    comparison: Comparison

    @property
    def _schedule(self) -> Schedule:
        meta = self.comparison.meta.provenance
        return Schedule(self.trace, Rules(meta.hold, meta.partial_block, meta.attention_length))

    def per_request(self, row: int = 0) -> "pandas.DataFrame":
        """Each request of that row's replay, in the order of `trace.to_frame()`. `measured` is false in a warm-up."""
        import pandas

        result, meta = row_of(self.comparison.results, row), self.comparison.meta
        whole, request = ReplayScenario(self._schedule), np.arange(len(self.trace))
        hit_tokens = whole.hit_tokens(result.hit_blocks)
        columns = {
            "policy": result.row.policy,
            "capacity_blocks": result.row.capacity_blocks or np.inf,
            "request": request,
            "hit_blocks": result.hit_blocks.astype(np.int64),
            "hit_tokens": hit_tokens,
            "computed_tokens": whole.input_tokens - hit_tokens,
            "recomputed_tokens": whole.ceiling_tokens - hit_tokens,
            "recompute_cost": whole.recompute_costs(result.hit_blocks),
            "measured": request >= meta.provenance.warmup_requests,
        }
        frame = pandas.DataFrame(columns)
        frame.attrs.update(to_dict(meta))
        return frame

    def learned(self, row: int = 0) -> Any:
        """That row's policy object as the replay left it. The row is replayed again for this, and must hit the same."""
        result = row_of(self.comparison.results, row)
        factory = KeepingFactory.of(result.factory)
        again = replay(self._schedule, factory, result.capacity, seed=self.comparison.meta.provenance.seed)
        factory.check_repeated(np.array_equal(again.hit_blocks, result.hit_blocks))
        return factory.made[-1]


def run(
    trace: Any = None,
    policies: Any = DEFAULT_POLICIES,
    capacities: Any = None,
    *,
    hold: Hold = ReplayOptions.hold,
    partial_block: PartialBlock = ReplayOptions.partial_block,
    warmup: float | str = ReplayOptions.warmup,
    model: str | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    seed: int = WorkOptions.seed,
    compile: bool | None = None,
    jobs: int | None = None,
) -> "pandas.DataFrame":
    """Replay each policy at each capacity: `kvsim run` as a DataFrame, with the set-up in its `attrs`.

    `trace` is a Trace or anything that `load` takes. A policy is a name, a path, a Policy or a priority
    function; a dict names them. The table has two more methods, `per_request(row)` and `learned(row)`, which its
    copies lack.
    """
    rules = ReplayOptions(
        hold=hold,
        partial_block=partial_block,
        warmup=warmup,
        model=model,
        kv_dtype=kv_dtype,
        kv_bytes_per_token=kv_bytes_per_token,
    )
    work = WorkOptions(seed=seed, compile=compile, jobs=jobs)
    scenario = ReplayScenario.of(as_trace(trace), rules)
    comparison = run_comparison(scenario, policies, capacities, work)
    warn(comparison.meta.provenance.warnings)
    table = frame_of(map(to_dict, comparison.rows), to_dict(comparison.meta))
    replays = _Replays(scenario.schedule.trace, comparison)
    # Not a subclass: pandas would tell that from a stored copy, and its pickle would need kvsim to open.
    vars(table).update(per_request=replays.per_request, learned=replays.learned)
    return table
