"""`kvsim.explain`."""

from dataclasses import fields
from numbers import Integral
from typing import TYPE_CHECKING, Any

from kvsim.analysis.explain import Removal, VictimRank, run_explanation
from kvsim.api.frames import frame_of, warn
from kvsim.errors import KvsimError
from kvsim.ingest.load import as_trace
from kvsim.plain import to_dict
from kvsim.policy.loader import find_policy
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import DEFAULT_POLICY, Hold, PartialBlock, ReplayOptions, WorkOptions

if TYPE_CHECKING:
    import pandas

_COLUMNS = ["start", "stop", "cause", *(each.name for part in (Removal, VictimRank) for each in fields(part))]


def explain(
    trace: Any = None,
    policy: Any = DEFAULT_POLICY,
    capacity: Any = None,
    *,
    request: int,
    hold: Hold = ReplayOptions.hold,
    partial_block: PartialBlock = ReplayOptions.partial_block,
    model: str | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    seed: int = WorkOptions.seed,
    compile: bool | None = None,
) -> "pandas.DataFrame":
    """`kvsim explain` as a DataFrame: a row for each stretch of blocks that the request missed, with its cause.

    `attrs` has the request's own figures, such as `blocks`, `hit_blocks` and `idle_gap_seconds`, and the set-up.
    """
    if not isinstance(request, Integral):
        raise KvsimError(f"request is a place in replay order, a whole number from 0; not {request!r}")
    rules = ReplayOptions(
        hold=hold, partial_block=partial_block, model=model, kv_dtype=kv_dtype, kv_bytes_per_token=kv_bytes_per_token
    )
    factory, scenario = find_policy(policy), ReplayScenario.of(as_trace(trace), rules)
    found = to_dict(run_explanation(scenario, factory, capacity, int(request), WorkOptions(seed=seed, compile=compile)))
    meta = scenario.provenance(seed)
    warn(meta.warnings)
    misses = found.pop("misses")
    return frame_of(misses, to_dict(meta) | found).reindex(columns=_COLUMNS).astype({"priority": float})
