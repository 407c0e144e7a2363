"""Sizes of caches: as users write them, and in blocks."""

import math
import re
from fractions import Fraction

from kvsim.errors import KvsimError

UNLIMITED = 2**62
_WORDS_FOR_UNLIMITED = ("inf", "none", "unlimited")
_CAPACITY = re.compile(
    r"(?P<number>\d[\d_]{0,40}(\.\d{1,20})?(e\+?\d{1,2})?)\s*"
    r"(?P<scale>([kmgtp]i?)?)[-\s]?(?P<unit>blocks?|tokens?|bytes?|b)?"
)


def check_size(flag: str, size: object, may_be_zero: bool) -> None:
    """Refuse, by its flag, a size that is nonsense for any model and any block size."""
    text = str(size).strip().lower()
    if text in _WORDS_FOR_UNLIMITED:
        return
    found = _CAPACITY.fullmatch(text)
    if not found or not (may_be_zero or float(found["number"].replace("_", ""))):
        raise KvsimError(f"{flag}: {_not_a_capacity(size)}")


def _not_a_capacity(capacity: object) -> str:
    return f"a capacity is above 0, and like 8000, 2M-tokens, 80GiB or inf; not {capacity!r}"


def parse_capacity(capacity: object, block_size: int, slot_bytes: float | None) -> int:
    """Blocks, from blocks (`8000`, `50k`), tokens (`2M-tokens`) or bytes (`80GiB`). A part of a block is no use."""
    text = str(capacity).strip().lower()
    if text in _WORDS_FOR_UNLIMITED:
        return UNLIMITED
    found = _CAPACITY.fullmatch(text)
    if not found:
        raise KvsimError(_not_a_capacity(capacity))
    scale, unit = found["scale"], (found["unit"] or "block").rstrip("s")
    amount = Fraction(found["number"].replace("_", "")) * (1024 if "i" in scale else 1000) ** " kmgtp".index(
        scale[:1] or " "
    )
    if unit in ("b", "byte"):
        if not slot_bytes:
            raise KvsimError(f"a capacity in bytes ({capacity}) needs --model or --kv-bytes-per-token")
        amount *= block_size / Fraction(slot_bytes)
    elif unit == "block" and (amount.denominator > 1 or "i" in scale):
        raise KvsimError(f"a bare capacity is a whole number of blocks, not {capacity!r}")
    elif scale in ("g", "t") and not found["unit"]:
        raise KvsimError(f"{capacity} could be blocks or bytes: write {capacity}iB, or {capacity}-blocks")
    blocks = int(amount if unit == "block" else amount / block_size)
    if not blocks:
        raise KvsimError(f"a capacity must be above 0, and hold at least one block; not {capacity!r}")
    return min(blocks, UNLIMITED)


def blocks_or_none(capacity: int) -> int | None:
    return None if capacity >= UNLIMITED else capacity


def blocks_or_inf(capacity: int) -> int | str:
    """As an option takes it."""
    return blocks_or_none(capacity) or "inf"


def rounded_up(blocks: float) -> int:
    """To two significant figures."""
    step = 10 ** max(math.floor(math.log10(max(blocks, 1))) - 1, 0)
    return max(math.ceil(blocks / step) * step, 1)
