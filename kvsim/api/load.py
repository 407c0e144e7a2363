"""`kvsim.load`, and the reading of the trace that every other command starts with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.api.arguments import LoadArguments
from kvsim.api.keywords import public_function
from kvsim.ingest.load import TraceSource, load_trace
from kvsim.overwrite import will_read
from kvsim.settings import LoadOptions
from kvsim.trace.trace import Trace
from kvsim.trace.validity import check_trace

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources


def as_trace(source: Sources, loading: LoadOptions) -> Trace:
    """Return the trace that `source` names. A Trace is returned as it is, unless an option says how to rearrange it."""
    if source is None:
        return load_trace((), loading)
    if isinstance(source, list | tuple):
        return load_trace(tuple(source), loading)
    if isinstance(source, Trace):
        will_read(*source.origin.inputs.get("sources", ()))
        if loading.given().keys() <= {"seed"}:
            check_trace(source)
            return source
    return load_trace((source,), loading)


@public_function(LoadArguments)
def load(*sources: TraceSource, arguments: LoadArguments) -> Trace:
    """Read files, folders, archives, data sets, Traces or DataFrames as one trace, in any mix of formats.

    With no source, return the built-in synthetic workload.
    """
    return load_trace(sources, arguments.loading)
