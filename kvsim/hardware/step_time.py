"""How long an engine's step takes, and the `--timing` files that say so."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvsim.errors import KvsimError
from kvsim.files import write_text
from kvsim.overwrite import will_read
from kvsim.specs import unknown

PICOSECONDS = 10**12
_LONGEST_TABLE = 1 << 17


@dataclass(frozen=True, eq=False)
class StepTime:
    """Whole picoseconds, which the engine sums and rounds down to microseconds once a step.

    A request is given n tokens after c computed ones. Both tables have at least two entries, and go on past their
    ends with their last slope.
    """

    decode_step_ps: NDArray[np.int64]
    """By the number of requests, for a step in which each gets one token."""
    prefill_step_ps: NDArray[np.int64]
    """By the step's tokens, for any other step."""
    request_ps: int = 0
    """For each request in the step."""
    kv_read_ps: int = 0
    """Times c + 1, where n = 1."""
    attention_pair_ps: int = 0
    """Times n × c + n × (n + 1) / 2, where n > 1."""
    prefix_read_ps: int = 0
    """Times c, where n > 1."""
    host_token_ps: int | None = None
    """For each token loaded from host memory. None where that is unknown."""
    disk_token_ps: int | None = None
    source: str = ""
    """Where these times came from, and how far off they may be. Every output prints it."""
    span: int = 0
    """The most tokens that some layers attend to: a window, or the top k of sparse attention."""
    span_read_ps: int = 0
    """Times min(c + 1, span), where n = 1."""
    span_pair_ps: int = 0
    """Times the sum of min(c + i, span) for i from 1 to n, where n > 1."""


# The limits are far past any real engine. They catch a wrong unit, and keep the engine's sums inside 64 bits.
_PerStep = Annotated[int, msgspec.Meta(ge=0, le=1000 * PICOSECONDS)]
_PerToken = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS)]
_PerPair = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS // 1000)]
_Points = list[tuple[Annotated[int, msgspec.Meta(ge=0, le=_LONGEST_TABLE)], _PerStep]]


class _TimingFile(msgspec.Struct, kw_only=True):
    version: Literal[1, 2] = 1
    source: str = ""
    kv_read_ps: _PerPair
    attention_pair_ps: _PerPair
    request_ps: _PerToken = 0
    prefix_read_ps: _PerPair = 0
    host_token_ps: _PerToken | None = None
    disk_token_ps: _PerToken | None = None
    span: Annotated[int, msgspec.Meta(ge=0, le=1 << 30)] = 0
    span_read_ps: _PerPair = 0
    span_pair_ps: _PerPair = 0


class _LinearTiming(_TimingFile, kw_only=True):
    step_ps: _PerStep
    token_ps: _PerToken


class _CurvedTiming(_TimingFile, kw_only=True):
    decode_step_ps: _Points
    prefill_step_ps: _Points


_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def read_toml(path: str | Path, *kinds: type[_Struct]) -> _Struct:
    """A user's TOML file, as whichever of `kinds` has most of its keys."""
    will_read(path)
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        kind = max(kinds, key=lambda kind: len(table.keys() & kind.__struct_fields__))
        if "version" in kind.__struct_fields__ and table.get("version", 1) not in (1, 2):
            raise KvsimError(f"{path} is of version {table['version']!r}, and this kvsim reads versions 1 and 2")
        for key in table:
            if key not in kind.__struct_fields__:
                raise KvsimError(f"{path}: {unknown('key', key, kind.__struct_fields__)}")
        # Not strict, so that 8e9 is a whole number.
        return msgspec.convert(table, kind, strict=False)
    except OSError as error:
        raise KvsimError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.ValidationError as error:
        raise KvsimError(f"{path}: {str(error).replace('`$.', '`')}") from None
    except (ValueError, RecursionError) as error:
        raise KvsimError(f"{path}: not a TOML file in UTF-8 ({error})") from None


def read_timing(path: str | Path) -> StepTime:
    """A `--timing` file: with `step_ps` and `token_ps`, or with the two curves that `kvsim calibrate` writes."""
    found = read_toml(path, _LinearTiming, _CurvedTiming)
    if (found.span_read_ps or found.span_pair_ps) and not found.span:
        raise KvsimError(f"{path}: span_read_ps and span_pair_ps need a span, in tokens")
    if found.span and found.version < 2:
        raise KvsimError(f"{path}: span needs version = 2")
    if isinstance(found, _CurvedTiming):
        decode = _table(found.decode_step_ps, f"{path}: decode_step_ps")
        prefill = _table(found.prefill_step_ps, f"{path}: prefill_step_ps")
    else:
        assert isinstance(found, _LinearTiming)
        decode = prefill = np.array([found.step_ps, found.step_ps + found.token_ps], np.int64)
    if min(decode[1], prefill[1]) + found.request_ps < 10**6:
        raise KvsimError(f"{path}: a step would take under a microsecond. Times are in picoseconds: 1 ms is 1e9")
    return StepTime(
        decode,
        prefill,
        found.request_ps,
        found.kv_read_ps,
        found.attention_pair_ps,
        found.prefix_read_ps,
        found.host_token_ps,
        found.disk_token_ps,
        found.source or f"Step times are those of {path}, and only as true as its figures.",
        span=found.span,
        span_read_ps=found.span_read_ps,
        span_pair_ps=found.span_pair_ps,
    )


def _table(points: list[tuple[int, int]], where: str) -> NDArray[np.int64]:
    sizes, times = np.array(points, np.int64).reshape(-1, 2).T
    if len(points) < 2 or sizes[0] != 0 or (np.diff(sizes) <= 0).any() or (np.diff(times) < 0).any():
        raise KvsimError(f"{where} needs two or more [size, picoseconds], from size 0 up, whose times never fall")
    return np.interp(np.arange(sizes[-1] + 1), sizes, times).round().astype(np.int64)


def write_timing(path: str | Path, step_time: StepTime) -> None:
    lines = [
        "# Step times for `kvsim simulate --timing`, in picoseconds.",
        f"version = {2 if step_time.span else 1}",
        f"source = {msgspec.json.encode(step_time.source).decode()}",
    ]
    for key in _TimingFile.__struct_fields__:
        wanted = step_time.span if key.startswith("span") else key.endswith("_ps")
        if wanted and (value := getattr(step_time, key)) is not None:
            lines.append(f"{key} = {value:_}")
    for key, size in (("decode_step_ps", "requests"), ("prefill_step_ps", "tokens")):
        table = getattr(step_time, key)
        last = len(table) - 1
        # Four points to each doubling follow a smooth curve to well under 1%.
        sizes = sorted({0, last, *(round(2 ** (power / 4)) for power in range(int(4 * np.log2(last))))})
        lines += ["", f"# [{size} in the step, its time], joined by straight lines", f"{key} = ["]
        lines += [*(f"    [{each}, {table[each]:_}]," for each in sizes), "]"]
    write_text(path, "\n".join(lines) + "\n")
