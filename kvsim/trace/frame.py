"""Turns a trace into a pandas DataFrame, and takes columns back from one."""

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kvsim.errors import TraceError
from kvsim.trace.table import SECOND, UNKNOWN, AnyTrace, Follows, Provider, RequestTable, Stop


def to_frame(trace: RequestTable) -> pd.DataFrame:
    """Return a DataFrame with a row for each request. Times are in seconds, and codes are spelled out."""
    session, agent, kind = trace.labels_by_arrival
    tools = trace.tool_names[1:] or range(1, trace.tool.max(initial=0) + 1)
    columns = {
        "session": session,
        "agent": agent,
        "kind": kind,
        "turn": trace.turns[1],
        "arrival_seconds": trace.arrival / SECOND,
        "end_seconds": trace.end / SECOND,
        "idle_gap_seconds": trace.idle_gaps,
        "wait_seconds": trace.waits,
        "input_tokens": trace.input_tokens,
        "output_tokens": trace.output_tokens,
        "blocks": trace.whole_chains.length,
        "stop": _as_categories(trace.stop, Stop),
        "tool": pd.Categorical.from_codes(trace.tool - 1, tools),
        "hint": trace.hint,
        "follows": _as_categories(trace.follows, Follows),
        "provider": _as_categories(trace.provider, Provider),
        "reported_hit_tokens": np.where(trace.reported_hit_tokens == UNKNOWN, np.nan, trace.reported_hit_tokens),
        "reported_ttft_seconds": np.where(trace.ttft == UNKNOWN, np.nan, trace.ttft / SECOND),
        "lifetime_seconds": np.where(trace.lifetime == 0, np.nan, trace.lifetime),
    }
    if len(trace.sources) > 1:
        columns["source"] = pd.Categorical.from_codes(trace.source, trace.source_names)
    built_in_names = set(columns)
    for name, values in trace.extra_columns.items():
        columns[f"extra_{name}" if name in built_in_names else name] = values
    frame = pd.DataFrame(columns).rename_axis("request")
    frame.attrs = {"trace": trace.label, "warnings": trace.origin.warnings}
    return frame


def _as_categories(codes: np.ndarray, enum: type[IntEnum]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, [member.name.lower() for member in enum])


def with_columns(trace: AnyTrace, columns: Mapping[str, ArrayLike | None]) -> AnyTrace:
    """Return the trace with these columns set, or removed where they are None."""
    built_in_names = set(to_frame(trace.take(slice(1), extra_columns={})).columns)
    for name, column in columns.items():
        values = _in_replay_order(name, np.full(len(trace), np.nan) if column is None else column, len(trace))
        if name == "tool":
            codes, tool_names = pd.factorize(values.astype("string").replace("", None))
            trace = replace(trace, tool=(codes + 1).astype(np.int32), tool_names=["", *tool_names])
        elif name == "hint":
            trace = replace(trace, hint=_as_hints(values), origin=replace(trace.origin, oracle_hints=""))
        elif name in built_in_names:
            raise TraceError(f"{name} is the trace's own column and cannot be replaced; choose another name")
        else:
            extra_columns = dict(trace.extra_columns)
            extra_columns.pop(name, None)
            if column is not None:
                extra_columns[name] = _as_numbers(name, values)
            trace = replace(trace, extra_columns=extra_columns)
    return trace


def _in_replay_order(name: str, column: ArrayLike, requests: int) -> pd.Series:
    """Return a user's column as a Series in the order of the trace. Raise unless it has one value for each request."""
    if np.shape(column) != (requests,):
        raise TraceError(f"{name}: give one value for each of the {requests:,} requests, not shape {np.shape(column)}")
    values = pd.Series(column)
    # A column of a frame that was sorted since `to_frame` still says which request each value belongs to.
    is_indexed_by_request = values.index.sort_values().equals(pd.RangeIndex(requests))
    return values.sort_index() if is_indexed_by_request else values


def _as_hints(values: pd.Series) -> np.ndarray:
    """Return a column as seconds. Raise if one is negative."""
    hints = _as_numbers("hint", values)
    if (hints < 0).any():
        request = int(np.argmax(hints < 0))
        raise TraceError(f"hint: request {request} has {hints[request]:g}; give seconds from 0 up, or NaN")
    return hints


def _as_numbers(name: str, values: pd.Series) -> np.ndarray:
    """Return a column as floats, with NaN for none. Durations become seconds."""
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    if values.dtype.kind == "M":
        raise TraceError(f"{name}: these are dates, and it takes numbers")
    try:
        numbers: np.ndarray = values.to_numpy(np.float64, copy=True, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise TraceError(f"{name}: it takes numbers, with NaN for none ({error})") from None
    return numbers
