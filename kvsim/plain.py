"""Turns a typed result into the plain dict that JSON, CSV and DataFrames are made from."""

from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# Give one of these as a dataclass field's `metadata` to change how `to_dict` treats the field.
INLINE = {"plain": "inline"}
"""The field holds a dataclass or a mapping, whose own keys are listed in its place."""
IF_SET = {"plain": "if set"}
"""The field is left out when it is None."""
UNLISTED = {"plain": "unlisted"}
"""The field is always left out."""


def to_dict(result: "DataclassInstance") -> dict[str, Any]:
    """Return a dataclass as a dict, in the order of its fields. Dataclasses inside it, also in lists, become dicts."""
    plain: dict[str, object] = {}
    for field in fields(result):
        value = getattr(result, field.name)
        if field.metadata == UNLISTED or (field.metadata == IF_SET and value is None):
            continue
        if field.metadata == INLINE:
            plain.update(_plain_value(value) or {})
        else:
            plain[field.name] = _plain_value(value)
    return plain


def _plain_value(value: object) -> Any:
    if isinstance(value, list):
        return [_plain_value(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return to_dict(value)
    return value
