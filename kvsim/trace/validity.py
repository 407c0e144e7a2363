"""Checks a trace that comes from outside kvsim. Compiled code indexes with its numbers, and checks no bounds."""

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace import limits
from kvsim.trace.chains import Chains
from kvsim.trace.table import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    SECOND,
    UNKNOWN,
    Follows,
    Provider,
    Region,
    RequestTable,
    ServiceTier,
    Stop,
)

_MAX_TIME = 20 * limits.MAX_SECONDS * SECOND
_MAX_TOKENS = 3 * limits.MAX_TOKENS
_INT32_MAX = 2**31 - 1


def column_ranges(num_sessions: int, num_models: int, num_sources: int) -> dict[str, tuple[int, int]]:
    """Return the least and the most that each column of whole numbers may hold."""
    ranges = dict.fromkeys((name for name in (*COLUMNS, *OPTIONAL_COLUMNS) if name != "hint"), (0, _INT32_MAX))
    return ranges | {
        "arrival": (0, _MAX_TIME),
        "duration": (UNKNOWN, _MAX_TIME),
        "reported_hit_tokens": (UNKNOWN, _MAX_TOKENS),
        "input_tokens": (0, _MAX_TOKENS),
        "session": (0, num_sessions - 1),
        "stop": (0, max(Stop)),
        "provider": (0, max(Provider)),
        "model": (0, num_models - 1),
        "follows": (0, max(Follows)),
        "written_tokens": (UNKNOWN, _INT32_MAX),
        "written_5m_tokens": (UNKNOWN, _INT32_MAX),
        "service_tier": (0, max(ServiceTier)),
        "region": (0, max(Region)),
        "ttft": (UNKNOWN, _MAX_TIME),
        "source": (0, num_sources - 1),
        "repeated_output_tokens": (UNKNOWN, _INT32_MAX),
    }


def check_trace(trace: RequestTable) -> None:
    """Raise TraceError unless a trace that Python code built or changed is sound. Sessions may lack requests."""
    try:
        if not len(trace):
            raise ValueError("it has no requests")
        if not 1 <= trace.block_size <= limits.MAX_TOKENS:
            raise ValueError("block_size is out of range")
        _check_columns(trace)
        _check_chains(trace.chains, trace.partial)
    except ValueError as error:
        raise TraceError(
            f"{trace.label} is not a valid Trace: {error}. To change a trace, use its `with_columns` or `split`, or "
            "give `kvsim.load` a DataFrame"
        ) from None


def _check_columns(trace: RequestTable) -> None:
    dtypes = COLUMNS | {name: type(missing_value) for name, missing_value in OPTIONAL_COLUMNS.items()}
    for name, dtype in dtypes.items():
        _check_array(name, getattr(trace, name), dtype, len(trace))
    for name, values in trace.extra_columns.items():
        _check_array(name, values, np.float64, len(trace))
    _check_array("session_start", trace.session_start, np.int64, trace.sessions)
    if len(trace.session_names) not in (0, trace.sessions):
        raise ValueError("session_names does not have a name for each session")

    for name, (least, most) in column_ranges(trace.sessions, len(trace.model_names), len(trace.sources)).items():
        values = getattr(trace, name)
        if int(values.min()) < least or int(values.max()) > most:
            raise ValueError(f"{name} must be from {least:,} to {most:,}")
    if (np.diff(trace.arrival) < 0).any():
        raise ValueError("its requests are not in the order of their arrival")
    if (trace.session_start[trace.session] > trace.arrival).any():
        raise ValueError("a request arrives before its session_start")


def _check_chains(chains: Chains, partial: np.ndarray) -> None:
    num_lanes = len(chains.lane_parent)
    _check_array("chains.lane_parent", chains.lane_parent, np.int32, num_lanes)
    _check_array("chains.lane_start", chains.lane_start, np.int32, num_lanes)
    _check_array("chains.lane", chains.lane, np.int32, len(partial))
    _check_array("chains.length", chains.length, np.int32, len(partial))

    # A lane leaves its parent at a place in the tree, and a chain ends at one.
    forks_are_sound = _are_places(chains, chains.lane_parent, chains.lane_start, np.arange(num_lanes))
    if not (forks_are_sound and _are_places(chains, chains.lane, chains.length, num_lanes)):
        raise ValueError("its chains do not form a prefix tree")
    if (chains.length[partial] == 0).any():
        raise ValueError("partial is set for a prompt without blocks")


def _are_places(chains: Chains, lane: np.ndarray, depth: np.ndarray, lane_limit: int | np.ndarray) -> bool:
    """Return whether each pair of lane and depth is the root, or a block on a lane with a number below the limit."""
    if ((lane < -1) | (lane >= lane_limit) | (depth > limits.MAX_CHAIN_BLOCKS)).any():
        return False
    is_root = lane == -1
    return not depth[is_root].any() and bool((depth[~is_root] > chains.lane_start[lane[~is_root]]).all())


def _check_array(name: str, values: object, dtype: type, length: int) -> None:
    is_array = isinstance(values, np.ndarray) and values.shape == (length,) and values.dtype == dtype
    if not (is_array and np.asarray(values).flags.c_contiguous):
        raise ValueError(f"{name} must be a contiguous array of {length:,} values of type {np.dtype(dtype)}")
