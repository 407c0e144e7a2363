"""Numbers and names as they are shown."""

import math
from typing import Protocol, TypeGuard


class Numeral(str):
    """Text that shows a number. A table aligns a column of these to the right."""


class BlockUnits(Protocol):
    """What a size in blocks comes to."""

    @property
    def block_size(self) -> int: ...
    @property
    def slot_bytes_per_token(self) -> float | None: ...


NULL = Numeral("–")


def printable(text: str) -> str:
    """Escape what a terminal would obey. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _known(value: float | None) -> TypeGuard[float]:
    return value is not None and not math.isnan(value)


def percent(value: float | None, digits: int = 1) -> Numeral:
    return Numeral(f"{value:.{digits}%}") if _known(value) else NULL


def times(value: float | None) -> Numeral:
    return Numeral(f"{value:,.{3 if value < 10 else 1}f}×") if _known(value) else NULL


def decimal(value: float | None) -> Numeral:
    return Numeral(f"{value:z.3f}") if _known(value) else NULL


def number(value: float | None) -> Numeral:
    if not _known(value):
        return NULL
    return Numeral(f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}")


def count(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'s' * (amount != 1)}"


def duration(seconds: float | None) -> Numeral:
    if not _known(seconds):
        return NULL
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 2)):
        if seconds >= least * size:
            return Numeral(f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}")
    return Numeral(f"{seconds:.3g} s")


def capacity(blocks: float | None) -> Numeral:
    return Numeral("unlimited" if not _known(blocks) or blocks == math.inf else f"{blocks:,.0f}")


def compact(value: float) -> Numeral:
    for unit, amount in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= 0.9995 * amount:
            return Numeral(f"{value / amount:.3g}{unit}")
    return Numeral(f"{value:.3g}")


def memory(blocks: float | None, meta: BlockUnits) -> Numeral:
    """A size in the operator's units: bytes where the model is known, and else tokens."""
    if not _known(blocks):
        return Numeral("unlimited")
    tokens = blocks * meta.block_size
    if not meta.slot_bytes_per_token:
        return Numeral(f"{compact(tokens)} tokens")
    amount = tokens * meta.slot_bytes_per_token
    power = min(max((int(amount * 1.001).bit_length() - 1) // 10, 2), 4)
    return Numeral(f"{number(amount / 1024**power)} {'MGT'[power - 2]}iB")


def retention(interval: int) -> str:
    return f"a checkpoint every {interval:,} tokens" if interval else "checkpoints only at ends and forks"


def size(blocks: float | None, meta: BlockUnits) -> str:
    return "unlimited room" if not _known(blocks) else f"{blocks:,} blocks ({memory(blocks, meta)})"
