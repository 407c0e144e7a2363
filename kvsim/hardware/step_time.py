"""How long an engine's step takes, and the `--timing` files that say so."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvsim.errors import KvsimError
from kvsim.files import write_text
from kvsim.hardware.coverage import Coverage
from kvsim.overwrite import will_read
from kvsim.specs import unknown

PICOSECONDS = 10**12
_LONGEST_TABLE = 1 << 17


@dataclass(frozen=True, eq=False)
class StepTime:
    """Whole picoseconds, which the engine sums and rounds down to microseconds once a step.

    A request is given n tokens after c computed ones: a decode one, and one more for each draft, and a chunk of a
    prompt any number. The tables have at least two entries, and go on past their ends with their last slope.
    """

    decode_step_ps: NDArray[np.int64]
    """By the step's tokens, for a step of decodes alone."""
    prefill_step_ps: NDArray[np.int64]
    """By the step's tokens, for any other step."""
    request_ps: int = 0
    """For each request in the step."""
    kv_read_ps: int = 0
    """Times c + n, for a decode."""
    attention_pair_ps: int = 0
    """Times n × c + n × (n + 1) / 2, for a chunk."""
    prefix_read_ps: int = 0
    """Times c, for a chunk."""
    host_token_ps: int | None = None
    """For each token loaded from host memory. None where that is unknown."""
    disk_token_ps: int | None = None
    source: str = ""
    """Where these times came from, and how far off they may be. Every output prints it."""
    span: int = 0
    """The most tokens that some layers attend to: a window, or the top k of sparse attention."""
    span_read_ps: int = 0
    """Times min(c + n, span), for a decode."""
    span_pair_ps: int = 0
    """Times the sum of min(c + i, span) for i from 1 to n, for a chunk."""
    expert_step_ps: NDArray[np.int64] | None = None
    """By all ranks' tokens, where ranks step together: the routed experts and their exchange, which the other tables
    then leave out. It is added to the slowest rank's time."""
    graph_tokens: int = 0
    """Ranks that only decode, and at most so many tokens each, all pad their batches to the largest."""
    front_ps: int = 0
    """Outside the engine, between a request's arrival and its joining a queue."""
    front_token_ps: int = 0
    """Likewise, for each token of its prompt."""
    transfer_token_ps: int | None = None
    """For each token that a rank pulls from a prefill worker, while its steps go on."""
    pool_token_ps: int | None = None
    """Likewise, from the shared pool."""

    def scaled(self, prefill: float, decode: float) -> "StepTime":
        """With the work of each phase that many times as long. The experts, which serve both, take the mean."""
        factors = dict.fromkeys(("prefill_step_ps", "attention_pair_ps", "prefix_read_ps", "span_pair_ps"), prefill)
        factors |= dict.fromkeys(("decode_step_ps", "request_ps", "kv_read_ps", "span_read_ps"), decode)
        factors |= {} if self.expert_step_ps is None else {"expert_step_ps": (prefill + decode) / 2}
        times = {name: np.rint(getattr(self, name) * factor).astype(np.int64) for name, factor in factors.items()}
        return replace(self, **{name: each if each.ndim else int(each) for name, each in times.items()})  # type: ignore[arg-type]


# The limits are far past any real engine. They catch a wrong unit, and keep the engine's sums inside 64 bits.
_PerStep = Annotated[int, msgspec.Meta(ge=0, le=1000 * PICOSECONDS)]
_PerToken = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS)]
_PerPair = Annotated[int, msgspec.Meta(ge=0, le=PICOSECONDS // 1000)]
_Points = list[tuple[Annotated[int, msgspec.Meta(ge=0, le=_LONGEST_TABLE)], _PerStep]]


class _TimingFile(msgspec.Struct, kw_only=True):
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
    graph_tokens: Annotated[int, msgspec.Meta(ge=0, le=_LONGEST_TABLE)] = 0
    front_ps: _PerStep = 0
    front_token_ps: _PerPair = 0
    transfer_token_ps: _PerToken | None = None
    pool_token_ps: _PerToken | None = None
    expert_step_ps: _Points | None = None


class _LinearTiming(_TimingFile, kw_only=True):
    step_ps: _PerStep
    token_ps: _PerToken


class _CurvedTiming(_TimingFile, kw_only=True):
    decode_step_ps: _Points
    prefill_step_ps: _Points


_TABLES = ("decode_step_ps", "prefill_step_ps", "expert_step_ps")
_FIGURES = [key for key in _TimingFile.__struct_fields__ if key not in ("version", "source", "measured", *_TABLES)]
_SINCE_VERSION_2 = _TimingFile.__struct_fields__[_TimingFile.__struct_fields__.index("span") :]
_UNKNOWN_IF_ABSENT = ("transfer_token_ps", "pool_token_ps", "expert_step_ps")
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def read_toml(path: str | Path, *kinds: type[_Struct]) -> _Struct:
    """A user's TOML file, as whichever of `kinds` has most of its keys."""
    will_read(path)
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        kind = max(kinds, key=lambda kind: len(table.keys() & kind.__struct_fields__))
        if "version" in kind.__struct_fields__ and table.get("version", 1) not in (1, 2, 3):
            raise KvsimError(f"{path} is of version {table['version']!r}, and this kvsim reads versions 1 to 3")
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
    return read_timing_and_coverage(path)[0]


def read_timing_and_coverage(path: str | Path) -> tuple[StepTime, Coverage | None]:
    """Return a `--timing` file's step times, and what its benchmarks measured. Before version 3 it cannot say."""
    found = read_toml(path, _LinearTiming, _CurvedTiming)
    if (found.span_read_ps or found.span_pair_ps) and not found.span:
        raise KvsimError(f"{path}: span_read_ps and span_pair_ps need a span, in tokens")
    if found.version < 2 and (newer := _newer_keys(found)):
        raise KvsimError(f"{path}: {newer[0]} needs version = 2")
    if found.version < 3 and found.measured:
        raise KvsimError(f"{path}: measured needs version = 3")
    if isinstance(found, _CurvedTiming):
        decode = _table(found.decode_step_ps, f"{path}: decode_step_ps")
        prefill = _table(found.prefill_step_ps, f"{path}: prefill_step_ps")
    else:
        assert isinstance(found, _LinearTiming)
        decode = prefill = np.array([found.step_ps, found.step_ps + found.token_ps], np.int64)
    if min(decode[1], prefill[1]) + found.request_ps < 10**6:
        raise KvsimError(f"{path}: a step would take under a microsecond. Times are in picoseconds: 1 ms is 1e9")
    step_time = StepTime(
        decode,
        prefill,
        expert_step_ps=None if (points := found.expert_step_ps) is None else _table(points, f"{path}: expert_step_ps"),
        source=found.source or f"Step times are those of {path}, and only as true as its figures.",
        **{key: getattr(found, key) for key in _FIGURES},
    )
    return step_time, found.measured


def _newer_keys(times: StepTime | _TimingFile) -> list[str]:
    """Those that version 1 lacks, and that are not at their defaults."""
    values = {key: getattr(times, key) for key in _SINCE_VERSION_2}
    return [key for key, value in values.items() if value is not None and (key in _UNKNOWN_IF_ABSENT or value)]


def _table(points: list[tuple[int, int]], where: str) -> NDArray[np.int64]:
    sizes, times = np.array(points, np.int64).reshape(-1, 2).T
    if len(points) < 2 or sizes[0] != 0 or (np.diff(sizes) <= 0).any() or (np.diff(times) < 0).any():
        raise KvsimError(f"{where} needs two or more [size, picoseconds], from size 0 up, whose times never fall")
    return np.interp(np.arange(sizes[-1] + 1), sizes, times).round().astype(np.int64)


def write_timing(path: str | Path, step_time: StepTime, coverage: Coverage | None = None) -> None:
    """Write a `--timing` file, in the oldest version that can hold it."""
    newer = _newer_keys(step_time)
    version = 2 if newer else 1
    if coverage:
        version = 3
    lines = [
        "# Step times for `kvsim simulate --timing`, in picoseconds.",
        f"version = {version}",
        f"source = {msgspec.json.encode(step_time.source).decode()}",
    ]
    for key in _FIGURES:
        if (key in newer or key not in _SINCE_VERSION_2) and (value := getattr(step_time, key)) is not None:
            lines.append(f"{key} = {value:_}")
    for key in _TABLES:
        if (table := getattr(step_time, key)) is None:
            continue
        last = len(table) - 1
        # Four points to each doubling follow a smooth curve to well under 1%.
        sizes = sorted({0, last, *(round(2 ** (power / 4)) for power in range(int(4 * np.log2(last))))})
        lines += ["", "# [tokens in the step, its time], joined by straight lines", f"{key} = ["]
        lines += [*(f"    [{each}, {table[each]:_}]," for each in sizes), "]"]
    if coverage:
        lines += _coverage_lines(coverage)
    write_text(path, "\n".join(lines) + "\n")


def _coverage_lines(coverage: Coverage) -> list[str]:
    tables: list[tuple[str, msgspec.Struct]] = [("[measured.layout]", coverage.layout)]
    tables += [("[[measured.benchmarks]]", benchmark) for benchmark in coverage.benchmarks]
    lines = ["", "# What the benchmarks measured. `kvsim plan` keeps its wide range of step times for all else."]
    for heading, table in tables:
        fields = msgspec.structs.asdict(table)
        lines += [heading, *(f"{key} = {msgspec.json.encode(value).decode()}" for key, value in fields.items()), ""]
    return lines[:-1]
