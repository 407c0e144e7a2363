"""Reads and writes `--timing` files, which hold a `StepTime` as TOML.

A file gives a step's base time in one of two forms. The linear form, with `step_ps` and `token_ps`, is easy to write by
hand. The curved form, with lists of [tokens, picoseconds], is what `kvsim calibrate` writes.

Version 2 added the keys in `_VERSION_2_DEFAULTS`. Version 3 added those in `_VERSION_3_KEYS`.
"""

from dataclasses import dataclass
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


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The contents of a timing file."""

    step_time: StepTime
    coverage: Coverage | None = None
    """What the times were fitted to, or None if the file does not say."""
    prefill_workers: "Timing | None" = None
    """The same for the prefill workers, if they were measured in another layout than the decode workers."""


class _TimingFile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that both forms of the file have. `StepTime` explains the times."""

    version: Literal[1, 2, 3] = 1
    source: str = ""
    measured: Coverage | None = None
    prefill_workers: "_CurvedTiming | None" = None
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
    handover_ps: _PerStep = 0
    schedules_ahead: bool = False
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
_OTHER_KEYS = ("version", "source", "measured", "prefill_workers")
# The keys that hold one value, which is the same in the file and in `StepTime`.
_SCALAR_KEYS = [key for key in _TimingFile.__struct_fields__ if key not in (*_OTHER_KEYS, *_CURVE_KEYS)]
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
_VERSION_3_KEYS = ("handover_ps", "schedules_ahead", "measured", "prefill_workers")


def read_timing(path: str | Path) -> Timing:
    """Return the contents of a `--timing` file."""
    timing = read_toml(path, _LinearTiming, _CurvedTiming, newest_version=_NEWEST_VERSION)
    _check_version(timing, path)
    return _converted(timing, path)


def _converted(timing: _TimingFile, path: str | Path) -> Timing:
    """Return the file's keys as step times. Raise if they make no sense."""
    if (timing.span_read_ps or timing.span_pair_ps) and not timing.span:
        raise KvsimError(f"{path}: span_read_ps and span_pair_ps need a span, in tokens")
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
        **{key: getattr(timing, key) for key in _SCALAR_KEYS},
    )
    prefill_workers = _converted(timing.prefill_workers, path) if timing.prefill_workers else None
    return Timing(step_time=step_time, coverage=timing.measured, prefill_workers=prefill_workers)


def _check_version(timing: _TimingFile, path: str | Path) -> None:
    """Raise if the file uses a key of a later version than it states."""
    for key in _VERSION_3_KEYS:
        if timing.version < 3 and getattr(timing, key):
            raise KvsimError(f"{path}: {key} needs version = 3")
    for key, default in _VERSION_2_DEFAULTS.items():
        if timing.version < 2 and getattr(timing, key) != default:
            raise KvsimError(f"{path}: {key} needs version = 2")


def _curve_to_table(points: list[tuple[int, int]], where: str) -> NDArray[np.int64]:
    """Return the time for every number of tokens up to the curve's last point. `where` starts any error message."""
    sizes, times = np.array(points, np.int64).reshape(-1, 2).T
    if len(points) < 2 or sizes[0] != 0 or (np.diff(sizes) <= 0).any() or (np.diff(times) < 0).any():
        raise KvsimError(
            f"{where} needs two or more points of [tokens, picoseconds]. The tokens must start at 0 and rise, and the "
            "times must never fall"
        )
    return np.interp(np.arange(sizes[-1] + 1), sizes, times).round().astype(np.int64)


def write_timing(path: str | Path, timing: Timing) -> None:
    """Write a `--timing` file in the curved form."""
    lines = ["# Step times for `kvsim simulate --timing`, in picoseconds.", f"version = {_NEWEST_VERSION}"]
    lines += _timing_lines(timing, table_prefix="")
    if timing.prefill_workers:
        lines += ["", "# The prefill workers, which were laid out otherwise than the decode workers above."]
        lines += ["[prefill_workers]", *_timing_lines(timing.prefill_workers, table_prefix="prefill_workers.")]
    write_text(path, "\n".join(lines) + "\n")


def _timing_lines(timing: Timing, table_prefix: str) -> list[str]:
    """Return the lines of TOML for one kind of worker. The names of its tables start with `table_prefix`."""
    step_time = timing.step_time
    lines = [f"source = {_toml_value(step_time.source)}"]
    for key in _SCALAR_KEYS:
        value = getattr(step_time, key)
        if value is not None:
            lines.append(f"{key} = {_toml_value(value)}")
    for key in _CURVE_KEYS:
        table = getattr(step_time, key)
        if table is not None:
            lines += _curve_lines(key, table)
    if timing.coverage:
        lines += _coverage_lines(timing.coverage, f"{table_prefix}measured")
    return lines


def _curve_lines(key: str, table: NDArray[np.int64]) -> list[str]:
    """Return the lines of TOML that give a table as a curve, with its points spaced geometrically."""
    max_tokens = len(table) - 1
    num_points = int(_POINTS_PER_DOUBLING * np.log2(max_tokens))
    sizes = {round(2 ** (index / _POINTS_PER_DOUBLING)) for index in range(num_points)}
    points = [f"    [{size}, {table[size]:_}]," for size in sorted(sizes | {0, max_tokens})]
    return ["", "# [tokens in the step, its time], joined by straight lines", f"{key} = [", *points, "]"]


def _coverage_lines(coverage: Coverage, table: str) -> list[str]:
    """Return the lines of TOML for the record of what was measured, as the table of this name."""
    lines = ["", "# What was measured. `kvsim plan` keeps its wide range of step times for all else."]
    lines += [f"[{table}]", *_field_lines(coverage), "", f"[{table}.layout]", *_field_lines(coverage.layout)]
    for benchmark in coverage.benchmarks:
        lines += ["", f"[[{table}.benchmarks]]", *_field_lines(benchmark)]
    return lines


def _field_lines(struct: msgspec.Struct) -> list[str]:
    """Return a line of TOML for each field of a struct that is a string, a number or a boolean."""
    fields = msgspec.structs.asdict(struct)
    return [f"{key} = {_toml_value(value)}" for key, value in fields.items() if isinstance(value, str | int | float)]


def _toml_value(value: object) -> str:
    """Return a string, number or boolean as TOML, which writes them as JSON does but may group an integer's digits."""
    if type(value) is int:
        return f"{value:_}"
    return msgspec.json.encode(value).decode()
