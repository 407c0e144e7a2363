"""`kvsim.explain`."""

from dataclasses import fields
from numbers import Integral
from typing import TYPE_CHECKING

from kvsim.api.command import Part, command
from kvsim.api.frames import frame_of, warn
from kvsim.api.load import Sources, as_trace
from kvsim.diagnosis.explain import Removal, VictimRank, run_explanation
from kvsim.errors import KvsimError
from kvsim.groups import OneJob
from kvsim.plain import to_dict
from kvsim.policy.loader import find_policy
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import DEFAULT_POLICY, LoadOptions, ReplayOptions, flags_for

if TYPE_CHECKING:
    import pandas

_COLUMNS = ["start", "stop", "cause", *(each.name for part in (Removal, VictimRank) for each in fields(part))]


@command
def explain(
    trace: Sources = None,
    policy: Part = DEFAULT_POLICY,
    capacity: float | str | None = None,
    *,
    request: int,
    rules: ReplayOptions,
    loading: LoadOptions,
    work: OneJob,
) -> "pandas.DataFrame":
    """`kvsim explain` as a DataFrame: a row for each stretch of blocks that the request missed, with its cause.

    `attrs` has the request's own figures, such as `blocks`, `hit_blocks` and `idle_gap_seconds`, and the set-up.
    """
    if not isinstance(request, Integral):
        raise KvsimError(f"request is a place in replay order, a whole number from 0; not {request!r}")
    factory, scenario = find_policy(policy), ReplayScenario.of(as_trace(trace, loading), rules)
    found = to_dict(run_explanation(scenario, factory, capacity, int(request), work))
    meta = scenario.provenance(work.seed, flags=flags_for(request=request, policy=factory, capacity=capacity))
    warn(meta.warnings)
    misses = found.pop("misses")
    return frame_of(misses, to_dict(meta) | found).reindex(columns=_COLUMNS).astype({"priority": float})
