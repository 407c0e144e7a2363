"""Converts the sizes of caches between what users write, such as `80GiB`, and numbers of blocks."""

import math
import re
from fractions import Fraction

from kvsim.errors import KvsimError

# The capacity, in blocks, of a cache that never evicts.
UNLIMITED = 2**62
_WORDS_FOR_UNLIMITED = ("inf", "none", "unlimited")

# A number, then a prefix such as `k` or `gi`, then a unit. The counts of digits are bounded so that parsing is quick.
_CAPACITY = re.compile(
    r"(?P<number>\d[\d_]{0,40}(\.\d{1,20})?(e\+?\d{1,2})?)\s*"
    r"(?P<prefix>([kmgtp]i?)?)[-\s]?(?P<unit>blocks?|tokens?|bytes?|b)?"
)
_PERCENTAGE = re.compile(r"(?P<number>\d{1,9}(\.\d{1,20})?|\.\d{1,20})\s*%")
_POWER_OF_PREFIX = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}


def check_size(flag: str, size: object, may_be_zero: bool) -> None:
    """Raise KvsimError, with the flag's name, for a size that is nonsense whatever the model and the block size."""
    text = str(size).strip().lower()
    if text in _WORDS_FOR_UNLIMITED or (not may_be_zero and footprint_share(size)):
        return
    match = _CAPACITY.fullmatch(text)
    if not match or (not may_be_zero and float(match["number"].replace("_", "")) == 0):
        raise KvsimError(f"{flag}: {_not_a_capacity(size)}")


def footprint_share(capacity: object) -> Fraction | None:
    """Return the share that a size such as `10%` stands for, or None if it is no percentage."""
    match = _PERCENTAGE.fullmatch(str(capacity).strip())
    return Fraction(match["number"]) / 100 if match else None


def _not_a_capacity(capacity: object) -> str:
    return f"a capacity is above 0, and like 8000, 2M-tokens, 80GiB or inf; not {capacity!r}"


def parse_capacity(capacity: object, block_size: int, slot_bytes: float | None, slots_per_block: int = 1) -> int:
    """Return the whole blocks in a size given as blocks (`8000`, `50k`), tokens (`2M-tokens`) or bytes (`80GiB`).

    `slot_bytes` is the memory that one block takes. It is needed only for a size in bytes. A model without full
    attention counts its cache in smaller slots, of which `slots_per_block` hold one block of tokens.
    """
    text = str(capacity).strip().lower()
    if text in _WORDS_FOR_UNLIMITED:
        return UNLIMITED
    if footprint_share(capacity):
        raise KvsimError(
            f"only a replay takes a share of the trace's footprint, like {capacity}. "
            "Give the size in blocks, tokens or bytes"
        )
    match = _CAPACITY.fullmatch(text)
    if not match:
        raise KvsimError(_not_a_capacity(capacity))

    prefix = match["prefix"]
    is_binary = prefix.endswith("i")
    base = 1024 if is_binary else 1000
    amount = Fraction(match["number"].replace("_", "")) * base ** _POWER_OF_PREFIX[prefix[:1]]
    unit = (match["unit"] or "block").removesuffix("s")

    if unit in ("b", "byte"):
        if not slot_bytes:
            raise KvsimError(f"a capacity in bytes ({capacity}) needs --model or --kv-bytes-per-token")
        num_blocks = int(amount / Fraction(slot_bytes))
    elif unit == "token":
        num_blocks = int(amount / block_size) * slots_per_block
    elif amount.denominator > 1 or is_binary:
        raise KvsimError(f"a bare capacity is a whole number of blocks, not {capacity!r}")
    elif prefix in ("g", "t") and not match["unit"]:
        raise KvsimError(f"{capacity} could be blocks or bytes: write {capacity}iB, or {capacity}-blocks")
    else:
        num_blocks = int(amount)

    if not num_blocks:
        raise KvsimError(f"a capacity must be above 0, and hold at least one block; not {capacity!r}")
    return min(num_blocks, UNLIMITED)


def blocks_or_none(capacity: int) -> int | None:
    """Return a capacity as results show it, with None for an unlimited one."""
    return None if capacity >= UNLIMITED else capacity


def blocks_or_inf(capacity: int) -> int | str:
    """Return a capacity as an option takes it, with "inf" for an unlimited one."""
    return blocks_or_none(capacity) or "inf"


def rounded_up(blocks: float) -> int:
    """Return a number of blocks rounded up to two significant figures, and to at least 1."""
    num_digits = math.floor(math.log10(max(blocks, 1))) + 1
    step = 10 ** max(num_digits - 2, 0)
    return max(math.ceil(blocks / step) * step, 1)
