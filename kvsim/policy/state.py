"""Packs a policy's attributes into an array of 64-bit words, which compiled code uses as `self`."""

import sys
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from kvsim.policy.contract import Policy

_LIBRARIES = {"numpy", "numba", "scipy", *sys.stdlib_module_names}


class Slot(NamedTuple):
    """Where a number or an array is kept. A number takes one word, and an array takes its address and its shape."""

    word: int
    """The index of its first word."""
    dtype: np.dtype
    dimensions: int
    """0 for a number."""


class Helper(NamedTuple):
    """An attribute that is an object of the user's own class. Its slots are in the same words as the policy's."""

    class_name: str
    slots: "Slots"


Slots = dict[str, Slot | Helper]


def pack(policy: Policy, mentioned: Container[str] = ()) -> tuple[Slots, np.ndarray]:
    """Return the slot of each attribute of the policy, and the words that hold their values.

    Arrays are shared with `policy`, which must outlive the words. Attributes that compiled code cannot use are left
    out. So is a helper object whose name is not `mentioned` in the code, since it could lead into a whole library.
    """
    words: list[int] = []
    slots = _pack(policy, mentioned, words, {})
    # The spare word gives even a policy with no attributes a valid address.
    return slots, np.array([*words, 0], np.int64)


def _pack(owner: object, mentioned: Container[str], words: list[int], helpers: dict[int, Helper | None]) -> Slots:
    """Append the attributes of one object to `words`, and return their slots.

    `helpers` has the objects met so far by `id`, so that one with two names is packed once. It has None for an object
    that is still being packed, so that a reference back to it is left out.
    """
    helpers[id(owner)] = None
    slots: Slots = {}
    for name in dir(owner):
        if name in ("offline", "compile_above") or isinstance(getattr(type(owner), name, None), property):
            continue
        value = getattr(owner, name)
        if isinstance(value, np.ndarray) and value.ndim and _is_numeric(value.dtype):
            # Compiled code writes in place, so the array must be this instance's own, contiguous and writeable.
            if name not in vars(owner) or not (value.flags.c_contiguous and value.flags.writeable):
                value = value.copy(order="C")
                vars(owner)[name] = value
            slots[name] = Slot(len(words), value.dtype, value.ndim)
            words += [value.ctypes.data, *value.shape]
        elif number := _as_word(value):
            dtype, word = number
            slots[name] = Slot(len(words), dtype, 0)
            words.append(word)
        elif name in mentioned and is_helper(value):
            if id(value) not in helpers:
                helpers[id(value)] = Helper(type(value).__qualname__, _pack(value, mentioned, words, helpers))
            if helper := helpers[id(value)]:
                slots[name] = helper
    return slots


def _as_word(value: object) -> tuple[np.dtype, int] | None:
    """Return a number's type and its 64 bits as an integer, or None if it is no number that fits."""
    if isinstance(value, bool | np.bool_):
        return np.dtype(bool), int(value)
    if isinstance(value, int | np.integer) and -(2**63) <= value < 2**63:
        return np.dtype(np.int64), int(value)
    if isinstance(value, float | np.floating):
        return np.dtype(np.float64), int(np.float64(value).view(np.int64))
    return None


def unpack(owner: object, slots: Slots, words: np.ndarray) -> None:
    """Copy the numbers that compiled code has left in the words back to the attributes of the policy and helpers."""
    for name, slot in slots.items():
        if isinstance(slot, Helper):
            unpack(getattr(owner, name), slot.slots, words)
        elif not slot.dimensions:
            word = words[slot.word]
            value = word.view(slot.dtype) if slot.dtype.kind == "f" else word.astype(slot.dtype)
            vars(owner)[name] = value.item()


def _is_numeric(dtype: np.dtype) -> bool:
    """Return whether the type is a boolean, an integer, a float, or a record of only those."""
    if dtype.names:
        return all(_is_numeric(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biuf"


def is_helper(value: object) -> bool:
    """Return whether the value is an object of a class that the user wrote."""
    return hasattr(value, "__dict__") and not is_library(type(value).__module__)


def is_library(module: str | None) -> bool:
    """Return whether a module belongs to Python or to a library that numba already knows."""
    return (module or "").split(".")[0] in _LIBRARIES
