"""`kvsim.load`."""

from typing import TypeAlias

from kvsim.api.command import command
from kvsim.ingest.load import TraceSource, load_trace
from kvsim.overwrite import will_read
from kvsim.settings import LoadOptions
from kvsim.trace.trace import Trace

Sources: TypeAlias = "TraceSource | list[TraceSource] | tuple[TraceSource, ...] | None"


@command
def load(*sources: TraceSource, loading: LoadOptions) -> Trace:
    """Read files, folders, archives, a data set or a DataFrame as one trace; with none, the synthetic workload.

    The keywords are the flags that read and arrange a trace. `columns` maps a role to a table's column.
    """
    return load_trace(sources, loading)


def as_trace(source: Sources, loading: LoadOptions) -> Trace:
    """A Trace stays as it is, unless an option says how to arrange it."""
    if isinstance(source, Trace):
        will_read(*source.origin.inputs.get("sources", ()))
        if loading.given().keys() <= {"seed"}:
            return source
    return load_trace(
        () if source is None else tuple(source) if isinstance(source, list | tuple) else (source,), loading
    )
