"""Numbers and names as they are shown."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvsim.files import atomic_path

NULL = "–"


def printable(text: str) -> str:
    """Escape what a terminal would obey. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _missing(value: float | None) -> bool:
    return value is None or math.isnan(value)


def percent(value: Any, digits: int = 1) -> str:
    return NULL if _missing(value) else f"{value:.{digits}%}"


def times(value: Any) -> str:
    return NULL if _missing(value) else f"{value:,.{3 if value < 10 else 1}f}×"


def decimal(value: Any) -> str:
    return NULL if _missing(value) else f"{value:z.3f}"


def number(value: Any) -> str:
    if _missing(value):
        return NULL
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def duration(seconds: Any) -> str:
    if _missing(seconds):
        return NULL
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s"


def capacity(blocks: Any) -> str:
    return "unlimited" if _missing(blocks) or blocks == math.inf else f"{blocks:,.0f}"


def compact(value: float) -> str:
    for unit, amount in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= 0.9995 * amount:
            return f"{value / amount:.3g}{unit}"
    return f"{value:.3g}"


def memory(blocks: Any, meta: Mapping[str, Any]) -> str:
    """A size in the operator's units: bytes where the model is known, and else tokens."""
    if _missing(blocks):
        return "unlimited"
    tokens = blocks * meta["block_size"]
    if not meta["bytes_per_token"]:
        return f"{compact(tokens)} tokens"
    amount = tokens * meta["bytes_per_token"]
    power = min(max((int(amount * 1.001).bit_length() - 1) // 10, 2), 4)
    return f"{number(amount / 1024**power)} {'MGT'[power - 2]}iB"


def size(blocks: Any, meta: Mapping[str, Any]) -> str:
    return "unlimited room" if _missing(blocks) else f"{blocks:,} blocks ({memory(blocks, meta)})"


def interval(row: dict[str, Any]) -> str:
    if _missing(row["cost_ratio"]):
        return NULL
    return f"{times(row['cost_ratio'])} [{row['cost_ratio_low']:.3f}, {row['cost_ratio_high']:.3f}]"


def csv_cell(value: Any) -> Any:
    """Six figures, so that files match across machines; and no text that a spreadsheet would run."""
    if isinstance(value, float):
        return f"{value:z.6g}"
    if isinstance(value, str):
        return "'" * value.startswith(("=", "+", "-", "@")) + one_line(value)
    return value


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Cells are written as they are: pass any text through `csv_cell`."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
