"""`explain`: why one request missed the cache."""

from __future__ import annotations

from dataclasses import fields
from numbers import Integral
from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import ExplainArguments
from kvsim.api.frames import frame_of
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.diagnosis.explain import Explanation, Removal, VictimRank, run_explanation
from kvsim.errors import KvsimError
from kvsim.plain import to_dict
from kvsim.policy.loader import find_policy
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import flags_for

if TYPE_CHECKING:
    from pandas import DataFrame

    from kvsim.api.aliases import Sources

# The table has all of these columns whatever the request missed, and even if it missed nothing.
_COLUMNS = ["start", "stop", "cause", *(field.name for field in fields(Removal) + fields(VictimRank))]


def answer_explain(trace: Sources, arguments: ExplainArguments) -> Answer[tuple[Provenance, Explanation]]:
    """Replay the trace, and find the cause of each span of blocks that one request missed."""
    request = arguments.request
    if not isinstance(request, Integral):
        raise KvsimError(f"request is a place in replay order, a whole number from 0; not {request!r}")
    policy = find_policy(arguments.policy)
    scenario = ReplayScenario.of(as_trace(trace, arguments.loading), arguments.rules)
    explanation = run_explanation(scenario, policy, arguments.capacity, int(request), arguments.work)
    flags = flags_for(request=request, policy=policy, capacity=arguments.capacity)
    meta = scenario.provenance(arguments.work.seed, flags=flags)
    return Answer(result=(meta, explanation), document={"meta": meta, **to_dict(explanation)}, warnings=meta.warnings)


@public_function(ExplainArguments, positional=("policy", "capacity"))
def explain(trace: Sources = None, *, arguments: ExplainArguments) -> DataFrame:
    """Return a DataFrame with a row for each span of blocks that one request missed, and the cause of that miss.

    Its `attrs` hold the settings, and the request's own figures, such as `blocks`, `hit_blocks` and `idle_gap_seconds`.
    """
    meta, explanation = deliver(answer_explain(trace, arguments))
    figures = to_dict(explanation)
    misses = figures.pop("misses")
    return frame_of(misses, to_dict(meta) | figures).reindex(columns=_COLUMNS).astype({"priority": float})
