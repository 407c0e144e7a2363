"""Turns a typed result into the plain dict that JSON, CSV and DataFrames are made from."""

from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# For a field's `metadata`. Its own fields stand in its place; it is left out where it is None; it is always left out.
INLINE, IF_SET, UNLISTED = ({"plain": how} for how in ("inline", "if set", "unlisted"))


def to_dict(result: "DataclassInstance") -> dict[str, Any]:
    """The keys are a dataclass's field names, in their order."""
    found: dict[str, object] = {}
    for field in fields(result):
        value = getattr(result, field.name)
        if field.metadata == INLINE:
            found.update(_plain(value) or {})
        elif field.metadata != UNLISTED and not (field.metadata == IF_SET and value is None):
            found[field.name] = _plain(value)
    return found


def _plain(value: object) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return to_dict(value) if is_dataclass(value) and not isinstance(value, type) else value
