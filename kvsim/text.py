"""Formats numbers and names for people to read. A number that is missing, as None or NaN, is shown as a dash."""

import math
from typing import Protocol, TypeGuard


class Numeral(str):
    """Text that shows a number. A table aligns a column of these to the right."""


class BlockUnits(Protocol):
    """What is needed to turn a number of blocks into tokens or bytes. A result's `meta` has it."""

    @property
    def block_size(self) -> int: ...
    @property
    def slot_bytes_per_token(self) -> float | None: ...


NULL = Numeral("–")

# Each unit of time, its length in seconds, and the smallest amount that is shown in it.
_TIME_UNITS = (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 2))
_COMPACT_UNITS = (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3))
_MEMORY_UNITS = (("TiB", 1024**4), ("GiB", 1024**3), ("MiB", 1024**2))


def printable(text: str) -> str:
    """Return the text with the characters that a terminal would obey escaped. Line breaks stay."""
    return "".join(
        character if character.isprintable() or character == "\n" else character.encode("unicode_escape").decode()
        for character in text
    )


def one_line(text: str) -> str:
    """Return the text with control characters and line breaks escaped."""
    return printable(text).replace("\n", "\\n")


def _is_number(value: float | None) -> TypeGuard[float]:
    return value is not None and not math.isnan(value)


def percent(value: float | None, digits: int = 1) -> Numeral:
    """Return a share as a percentage, like 12.3%."""
    return Numeral(f"{value:.{digits}%}") if _is_number(value) else NULL


def times(value: float | None) -> Numeral:
    """Return a ratio as a multiple, like 1.250× or 12.5×."""
    if not _is_number(value):
        return NULL
    digits = 3 if value < 10 else 1
    return Numeral(f"{value:,.{digits}f}×")


def decimal(value: float | None) -> Numeral:
    """Return a number with three decimals."""
    return Numeral(f"{value:z.3f}") if _is_number(value) else NULL


def number(value: float | None) -> Numeral:
    """Return a whole or large number without decimals, like 12,345, and any other to three significant figures."""
    if not _is_number(value):
        return NULL
    if abs(value) >= 100 or value == int(value):
        return Numeral(f"{value:,.0f}")
    return Numeral(f"{value:.3g}")


def count(amount: float, noun: str) -> str:
    """Return an amount with its noun, like "1 agent" or "16 agents"."""
    return f"{number(amount)} {noun}" if amount == 1 else f"{number(amount)} {noun}s"


def duration(seconds: float | None) -> Numeral:
    """Return a time in the unit that suits it, like "45 s", "2.5 min" or "3 days"."""
    if not _is_number(seconds):
        return NULL
    for unit, unit_seconds, smallest_amount in _TIME_UNITS:
        if seconds >= smallest_amount * unit_seconds:
            amount = f"{seconds / unit_seconds:,.1f}".removesuffix(".0")
            return Numeral(f"{amount} {unit}")
    return Numeral(f"{seconds:.3g} s")


def capacity(blocks: float | None) -> Numeral:
    """Return a cache's size in blocks. A size that is missing or infinite is "unlimited"."""
    if not _is_number(blocks) or blocks == math.inf:
        return Numeral("unlimited")
    return Numeral(f"{blocks:,.0f}")


def compact(value: float) -> Numeral:
    """Return a number to three significant figures, with a letter for thousands and above, like 1.25M."""
    for letter, unit in _COMPACT_UNITS:
        # What would round to 1000 of the next smaller unit is shown as 1 of this one.
        if abs(value) >= 0.9995 * unit:
            return Numeral(f"{value / unit:.3g}{letter}")
    return Numeral(f"{value:.3g}")


def memory(blocks: float | None, meta: BlockUnits) -> Numeral:
    """Return a cache's size in an operator's units: bytes where the model is known, and otherwise tokens."""
    if not _is_number(blocks):
        return Numeral("unlimited")
    num_tokens = blocks * meta.block_size
    if not meta.slot_bytes_per_token:
        return Numeral(f"{compact(num_tokens)} tokens")
    num_bytes = num_tokens * meta.slot_bytes_per_token
    # Rounding down to whole blocks leaves 1 TiB a little short, and it should still be shown in TiB.
    fitting_units = (unit for unit in _MEMORY_UNITS if num_bytes * 1.001 >= unit[1])
    unit_name, unit_bytes = next(fitting_units, _MEMORY_UNITS[-1])
    return Numeral(f"{number(num_bytes / unit_bytes)} {unit_name}")


def retention(interval: int) -> str:
    """Return the words for where a hybrid model's checkpoints are kept, given the retention interval in tokens."""
    return f"a checkpoint every {interval:,} tokens" if interval else "checkpoints only at ends and forks"


def size(blocks: float | None, meta: BlockUnits) -> str:
    """Return a cache's size for use in a sentence, like "8,000 blocks (156 GiB)"."""
    return f"{blocks:,} blocks ({memory(blocks, meta)})" if _is_number(blocks) else "unlimited room"
