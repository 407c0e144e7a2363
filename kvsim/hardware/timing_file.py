"""Reads and writes `--timing` files, which hold a `StepTime` as TOML.

A file gives a step's base time in one of two forms. The linear form, with `step_ps` and `token_ps`, is easy to write by
hand. The curved form, with lists of [tokens, picoseconds], is what `kvsim calibrate` writes.

Version 2 added the keys in `_VERSION_2_DEFAULTS`, and version 3 added the `measured` table.
"""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvsim.errors import KvsimError
from kvsim.files import write_text
from kvsim.hardware.coverage import Coverage
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.hardware.toml_files import read_toml

_NEWEST_VERSION = 3
_MAX_TABLE_TOKENS = 1 << 17
_MICROSECOND_PS = 10**6
# Straight lines between this many points in each doubling of the tokens follow a smooth curve to well under 1%.
_POINTS_PER_DOUBLING = 4

# These limits are far beyond any real engine. They catch a wrong unit, and keep the engine's sums within 64 bits.
_PerStep = Annotated[int, msgspec.Meta(ge=0, le=1000 * PICOSECONDS)]
_PerToken = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS)]
_PerPair = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS // 1000)]
_StepTokens = Annotated[int, msgspec.Meta(ge=0, le=_MAX_TABLE_TOKENS)]
_Curve = list[tuple[_StepTokens, _PerStep]]


class _TimingFile(msgspec.Struct, kw_only=True):
    """The keys that both forms of the file have. `StepTime` explains the times."""

    version: Literal[1, 2, 3] = 1
    source: str = ""
    measured: Coverage | None = None
    kv_read_ps: _PerPair
    attention_pair_ps: _PerPair
    request_ps: _PerToken = 0
    prefix_read_ps: _PerPair = 0
    host_token_ps: _PerToken | None = None
    disk_token_ps: _PerToken | None = None
    span: Annotated[int, msgspec.Meta(ge=0, le=1 << 30)] = 0
    span_read_ps: _PerPair = 0
    span_pair_ps: _PerPair = 0
    graph_tokens: _StepTokens = 0
    front_ps: _PerStep = 0
    front_token_ps: _PerPair = 0
    transfer_token_ps: _PerToken | None = None
    pool_token_ps: _PerToken | None = None
    expert_step_ps: _Curve | None = None


class _LinearTiming(_TimingFile, kw_only=True):
    """The form in which every step takes `step_ps`, plus `token_ps` for each of its tokens."""

    step_ps: _PerStep
    token_ps: _PerToken


class _CurvedTiming(_TimingFile, kw_only=True):
    """The form with one curve for steps that only decode, and another for steps with a prefill."""

    decode_step_ps: _Curve
    prefill_step_ps: _Curve


_CURVE_KEYS = ("decode_step_ps", "prefill_step_ps", "expert_step_ps")
# The keys that hold one number, which is the same in the file and in `StepTime`.
_NUMBER_KEYS = [
    key for key in _TimingFile.__struct_fields__ if key not in ("version", "source", "measured", *_CURVE_KEYS)
]
# The keys that version 2 added, each with the value that it has in a file that leaves it out.
_VERSION_2_DEFAULTS = {
    "span": 0,
    "span_read_ps": 0,
    "span_pair_ps": 0,
    "graph_tokens": 0,
    "front_ps": 0,
    "front_token_ps": 0,
    "transfer_token_ps": None,
    "pool_token_ps": None,
    "expert_step_ps": None,
}


def read_timing(path: str | Path) -> StepTime:
    """Return the step times in a `--timing` file."""
    step_time, _ = read_timing_and_coverage(path)
    return step_time


def read_timing_and_coverage(path: str | Path) -> tuple[StepTime, Coverage | None]:
    """Return a `--timing` file's step times, and what its benchmarks measured, or None if the file does not say."""
    timing = read_toml(path, _LinearTiming, _CurvedTiming, newest_version=_NEWEST_VERSION)
    _check_keys_agree(timing, path)

    if isinstance(timing, _CurvedTiming):
        decode_table = _curve_to_table(timing.decode_step_ps, f"{path}: decode_step_ps")
        prefill_table = _curve_to_table(timing.prefill_step_ps, f"{path}: prefill_step_ps")
    else:
        assert isinstance(timing, _LinearTiming)
        decode_table = np.array([timing.step_ps, timing.step_ps + timing.token_ps], np.int64)
        prefill_table = decode_table
    if min(decode_table[1], prefill_table[1]) + timing.request_ps < _MICROSECOND_PS:
        raise KvsimError(f"{path}: a step would take under a microsecond. Times are in picoseconds: 1 ms is 1e9")
    expert_table = None
    if timing.expert_step_ps is not None:
        expert_table = _curve_to_table(timing.expert_step_ps, f"{path}: expert_step_ps")

    step_time = StepTime(
        decode_step_ps=decode_table,
        prefill_step_ps=prefill_table,
        expert_step_ps=expert_table,
        source=timing.source or f"Step times are those of {path}, and only as true as its figures.",
        **{key: getattr(timing, key) for key in _NUMBER_KEYS},
    )
    return step_time, timing.measured


def _check_keys_agree(timing: _TimingFile, path: str | Path) -> None:
    """Raise if a key needs another key, or a later version, that the file does not give."""
    if (timing.span_read_ps or timing.span_pair_ps) and not timing.span:
        raise KvsimError(f"{path}: span_read_ps and span_pair_ps need a span, in tokens")
    if timing.version < 2 and (keys := _version_2_keys_in_use(timing)):
        raise KvsimError(f"{path}: {keys[0]} needs version = 2")
    if timing.version < 3 and timing.measured:
        raise KvsimError(f"{path}: measured needs version = 3")


def _version_2_keys_in_use(times: StepTime | _TimingFile) -> list[str]:
    """Return the keys that version 2 added and that are not at their defaults."""
    keys = []
    for key, default in _VERSION_2_DEFAULTS.items():
        value = getattr(times, key)
        is_default = value is None if default is None else value == default
        if not is_default:
            keys.append(key)
    return keys


def _curve_to_table(points: list[tuple[int, int]], where: str) -> NDArray[np.int64]:
    """Return the time for every number of tokens up to the curve's last point. `where` starts any error message."""
    sizes, times = np.array(points, np.int64).reshape(-1, 2).T
    if len(points) < 2 or sizes[0] != 0 or (np.diff(sizes) <= 0).any() or (np.diff(times) < 0).any():
        raise KvsimError(
            f"{where} needs two or more points of [tokens, picoseconds]. The tokens must start at 0 and rise, and the "
            "times must never fall"
        )
    return np.interp(np.arange(sizes[-1] + 1), sizes, times).round().astype(np.int64)


def write_timing(path: str | Path, step_time: StepTime, coverage: Coverage | None = None) -> None:
    """Write a `--timing` file in the curved form, with the oldest version that can hold its contents."""
    version_2_keys = _version_2_keys_in_use(step_time)
    if coverage:
        version = 3
    elif version_2_keys:
        version = 2
    else:
        version = 1

    lines = [
        "# Step times for `kvsim simulate --timing`, in picoseconds.",
        f"version = {version}",
        f"source = {_toml_value(step_time.source)}",
    ]
    for key in _NUMBER_KEYS:
        value = getattr(step_time, key)
        is_unused = key in _VERSION_2_DEFAULTS and key not in version_2_keys
        if value is not None and not is_unused:
            lines.append(f"{key} = {value:_}")
    for key in _CURVE_KEYS:
        table = getattr(step_time, key)
        if table is not None:
            lines += _curve_lines(key, table)
    if coverage:
        lines += _coverage_lines(coverage)
    write_text(path, "\n".join(lines) + "\n")


def _curve_lines(key: str, table: NDArray[np.int64]) -> list[str]:
    """Return the lines of TOML that give a table as a curve, with its points spaced geometrically."""
    max_tokens = len(table) - 1
    num_points = int(_POINTS_PER_DOUBLING * np.log2(max_tokens))
    sizes = {round(2 ** (index / _POINTS_PER_DOUBLING)) for index in range(num_points)}
    points = [f"    [{size}, {table[size]:_}]," for size in sorted(sizes | {0, max_tokens})]
    return ["", "# [tokens in the step, its time], joined by straight lines", f"{key} = [", *points, "]"]


def _coverage_lines(coverage: Coverage) -> list[str]:
    """Return the lines of TOML for the `measured` table."""
    lines = ["", "# What the benchmarks measured. `kvsim plan` keeps its wide range of step times for all else."]
    lines += ["[measured.layout]", *_field_lines(coverage.layout)]
    for benchmark in coverage.benchmarks:
        lines += ["", "[[measured.benchmarks]]", *_field_lines(benchmark)]
    return lines


def _field_lines(struct: msgspec.Struct) -> list[str]:
    """Return a line of TOML for each field of a struct."""
    return [f"{key} = {_toml_value(value)}" for key, value in msgspec.structs.asdict(struct).items()]


def _toml_value(value: object) -> str:
    """Return a string, number or boolean as TOML, which writes them as JSON does."""
    return msgspec.json.encode(value).decode()
