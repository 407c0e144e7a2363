"""Defines Row, one record of a log, whose methods read a field however people and programs tend to write it."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from kvsim.ingest import _ids
from kvsim.trace import limits

# Pass this as a default to get a RowError when the field is missing.
REQUIRED: Any = object()
Default = TypeVar("Default")

_decode = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_objects = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
_NESTED_TYPES = (list, dict, np.ndarray)

# From here on, a float cannot hold every integer.
_MAX_EXACT_FLOAT = 2**53
# Python's own JSON parser accepts what msgspec refuses (NaN, half a surrogate pair), but needs far more memory.
_MAX_LENIENT_BYTES = 64 * 2**20
# What databases, R, pandas and spreadsheets write in an empty cell.
_EMPTY_SPELLINGS = frozenset(
    ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "(null)", "\\n", "undefined"]
)
# Values that cannot be part of a prompt: numbers, dates, and a spreadsheet's error codes.
_SAFE_TO_SHOW = re.compile(r"[-+.,:/%eE\d]{1,24}|#[A-Z/0]{3,6}[!?]|-?[Ii]nf(inity)?|True|False")
# A number in scientific notation, as in 1.23457E+17. The groups are its decimals and its exponent.
_SCIENTIFIC = re.compile(r"-?\d[.,](\d+)[eE]\+(\d\d)")


class RowError(Exception):
    """Says what is wrong with one record. The caller adds the file and the line."""


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """Return a name without case or punctuation, so that `Input_Length` and `inputLength` compare equal."""
    return re.sub(r"[\W_]+", "", key.lower())


@lru_cache(maxsize=256)
def _names_by_plain_key(names: tuple[str, ...]) -> dict[str, str]:
    """Return the names by their plain keys. A log's rows have few sets of names, so each is worked out once."""
    return {plain_key(name): name for name in names}


def _parse_leniently(text: bytes | bytearray | msgspec.Raw) -> Any:
    """Parse JSON that msgspec refused. Raise a RowError that says where, if it really is invalid."""
    if len(text) > _MAX_LENIENT_BYTES:
        raise RowError("not valid JSON")
    try:
        return json.loads(bytes(text).decode(errors="surrogateescape"))
    except json.JSONDecodeError as error:
        where = f"column {error.colno}"
        if error.lineno > 1:
            where += f" of the record's line {error.lineno}"
        raise RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at {where})") from None
    except ValueError:
        raise RowError("not valid JSON (a number has too many digits)") from None


def _describe(value: object) -> str:
    """Return how an error message may refer to a value."""
    # Text is never quoted: it may be a prompt in the wrong column, and prompts must not reach any output.
    if isinstance(value, _NESTED_TYPES):
        return "an object" if isinstance(value, dict) else "a list"
    return repr(value) if _SAFE_TO_SHOW.fullmatch(str(value)) else "text"


def is_empty(value: object) -> bool:
    """Return whether a value stands for "no value": None, NaN, or text such as "", "NA" and "null"."""
    if isinstance(value, str):
        return len(value) < 16 and value.strip().lower() in _EMPTY_SPELLINGS
    return value is None or (isinstance(value, float) and math.isnan(value))


def decoded(value: object) -> Any:
    """Return the list or object in a cell that holds JSON text, as database exports do. Leave other values."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


class Row(msgspec.Struct, eq=False, gc=False):
    """A JSON object or a table's row.

    Field names match regardless of case and punctuation. JSON values stay undecoded until they are asked for, so a
    long prompt that no reader needs costs almost nothing. A method raises RowError if the field holds the wrong kind
    of value, or if it is missing and `default` is REQUIRED.
    """

    fields: Mapping[str, object]
    # The fields' names by their `plain_key`, looked up when a name first fails to match exactly.
    _names: dict[str, str] | None = None

    @classmethod
    def parse(cls, text: bytes | bytearray | msgspec.Raw) -> "Row":
        """Return the row that the text of a JSON object holds."""
        try:
            return cls(_decode_object(text))
        except (msgspec.DecodeError, UnicodeDecodeError):
            fields = _parse_leniently(text)
        if not isinstance(fields, dict):
            raise RowError("not a JSON object")
        return cls(fields)

    def raw(self, name: str) -> Any:
        """Return a field as it is stored, which may be undecoded JSON, or None if there is no such field."""
        value = self.fields.get(name)
        if value is not None or not self.fields:
            return value
        if self._names is None:
            self._names = _names_by_plain_key(tuple(self.fields))
        own_name = self._names.get(plain_key(name))
        return None if own_name is None else self.fields[own_name]

    def has(self, *names: str) -> bool:
        """Return whether the row has all of these fields."""
        return all(self.raw(name) is not None for name in names)

    def value(self, name: str, default: object = None) -> Any:
        """Return a field's decoded value, or `default` if it is missing or null."""
        value = self.raw(name)
        if type(value) is msgspec.Raw:
            try:
                value = _decode(value)
            except (msgspec.DecodeError, UnicodeDecodeError):
                value = _parse_leniently(value)
        return or_default(name, default) if value is None else value

    def number(self, name: str, default: Default = REQUIRED, most: float = 1e19) -> float | Default:
        """Return a field as a finite number from 0 to `most`."""
        value = self.value(name)
        if type(value) is not int:
            if is_empty(value):
                return or_default(name, default)
            value = to_number(name, value)
        if not 0 <= value <= most:
            problem = "negative" if value < 0 else f"past the limit of {most:,.0f}"
            raise RowError(f"{name} is {problem} ({_describe(value)})")
        return value

    def count(self, name: str, default: Default = REQUIRED, most: int = limits.MAX_TOKENS) -> int | Default:
        """Return a field as a whole number from 0 to `most`, such as a number of tokens."""
        value = self.fields.get(name)
        if type(value) is int and 0 <= value <= most:
            return value
        number = self.number(name, None, most)
        if number is None:
            return or_default(name, default)
        if number % 1:
            raise RowError(f"{name} must be a whole number, not {number}")
        return int(number)

    def label(self, name: str, default: str | Default = "") -> str | Default:
        """Return a name or an id as text, so that 7, 7.0 and "7" are the same label."""
        value = self.value(name)
        if isinstance(value, _NESTED_TYPES):
            raise RowError(f"{name} must be a name or a number, not {_describe(value)}")
        if is_empty(value):
            return or_default(name, default)
        if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
            value = int(value)
        text = str(value).strip()
        if "+" in text and _is_rounded_id(text):
            raise RowError(f"{name} was rounded to {text}, so different ids may have become one; save it as text")
        return text or or_default(name, default)

    def keyword(self, name: str) -> str:
        """Return a keyword, such as a type or a status, in lower case. Return "" if it is missing or nested."""
        value = self.value(name)
        return "" if isinstance(value, _NESTED_TYPES) or is_empty(value) else str(value).strip().lower()

    def text(self, name: str) -> str:
        """Return a required field as text, exactly as it was written."""
        value = self.value(name, REQUIRED)
        if isinstance(value, list | dict):
            raise RowError(f"{name} must be text, not {_describe(value)}")
        return str(value)

    def is_list(self, name: str) -> bool:
        """Return whether a field holds a list, or the JSON text of one."""
        value = self.raw(name)
        if type(value) is msgspec.Raw:
            return memoryview(value)[:1] == b"["
        return isinstance(decoded(value), list)

    def is_nested(self, name: str) -> bool:
        """Return whether a field holds a list or an object."""
        value = self.raw(name)
        if type(value) is msgspec.Raw:
            return memoryview(value)[0] in b"[{"
        return isinstance(value, _NESTED_TYPES)

    def child(self, name: str) -> "Row":
        """Return a nested object as a row. The row is empty if the field is missing or holds something else."""
        value = self.raw(name)
        if type(value) is msgspec.Raw and memoryview(value)[:1] == b"{":
            return Row.parse(value)
        if type(value) is msgspec.Raw and memoryview(value)[:2] == b'"{':
            value = self.value(name)
        value = decoded(value)
        return Row(value if isinstance(value, dict) else {})

    def children_or_empty(self, name: str) -> list["Row"]:
        """Return a list of objects as rows. The list is empty if the field is missing or holds something else."""
        try:
            return self.children(name, [])
        except RowError:
            return []

    def children(self, name: str, default: object = REQUIRED) -> list["Row"]:
        """Return a list of objects as rows, and raise RowError if the field holds something else."""
        value = self.raw(name)
        if type(value) is msgspec.Raw:
            try:
                return [Row(fields) for fields in _decode_objects(value)]
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
        value = decoded(self.value(name, default))
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise RowError(f"{name} must be a list of objects")
        return [Row(fields) for fields in value]

    def plain_ids(self, name: str) -> np.ndarray | None:
        """Return what `ids` does if a field is a list of one or more integers, and None if it is anything else."""
        value = self.raw(name)
        if type(value) is msgspec.Raw:
            ids = None if b'"' in bytes(value) else _ids.scan(value, limits.MAX_CHAIN_BLOCKS)
        else:
            ids = self.ids(name) if isinstance(value, list) and set(map(type, value)) == {int} else None
        return ids if ids is not None and 0 < len(ids) <= limits.MAX_CHAIN_BLOCKS else None

    def ids(self, name: str) -> np.ndarray:
        """Return a list of block ids or token ids as a contiguous array of uint64."""
        value = self.raw(name)
        ids = _ids.scan(value, limits.MAX_CHAIN_BLOCKS) if type(value) is msgspec.Raw else None
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            ids = value.astype(np.uint64, order="C", copy=False)
        elif ids is None:
            ids = _convert_ids(name, self.value(name, REQUIRED))
        if len(ids) > limits.MAX_CHAIN_BLOCKS:
            raise RowError(f"{name} is longer than the limit of {limits.MAX_CHAIN_BLOCKS:,} ids")
        return ids


def or_default(name: str, default: Default) -> Default:
    """Return the default for a missing field, or raise RowError if the field is REQUIRED."""
    if default is REQUIRED:
        raise RowError(f"{name} is missing")
    return default


def to_number(name: str, value: Any) -> int | float:
    """Return a value as a finite number, or raise RowError."""
    try:
        if isinstance(value, bool) or (isinstance(value, str) and "_" in value):
            raise ValueError
        number = int(value) if isinstance(value, str) and value.strip().isdigit() else float(value)
        if math.isfinite(number):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f"{name} must be a number, not {_describe(value)}")


def _is_rounded_id(text: str) -> bool:
    """Return whether an id is in scientific notation with digits lost, as a spreadsheet saves long numbers."""
    scientific = _SCIENTIFIC.fullmatch(text)
    if not scientific:
        return False
    decimals, exponent = scientific.groups()
    # A spreadsheet keeps at most 14 decimals, and does not round numbers under 1e9.
    return int(exponent) > max(min(len(decimals), 14), 8)


def _convert_ids(name: str, values: object) -> np.ndarray:
    """Return the ids in a Python list, or in text such as "1 2 3" or "('a', 'b')"."""
    if is_empty(values) and str(values).strip():
        raise RowError(f"{name} is missing")
    if isinstance(values, str):
        ids = _ids.scan(values.encode(errors="surrogatepass"), limits.MAX_CHAIN_BLOCKS)
        if ids is not None:
            return ids
        values = _split_list(name, values)
    if not isinstance(values, list | tuple | np.ndarray):
        raise RowError(f"{name} must be a list of ids, not {_describe(values)}")
    are_integers = set(map(type, values)) <= {int}
    if are_integers and min(values, default=0) >= 0 and max(values, default=0) < 2**64:
        return np.array(values, np.uint64)
    return np.array([_convert_id(name, value) for value in values], np.uint64)


def _split_list(name: str, text: str) -> list[str]:
    """Return the items of a list written as text, with or without brackets and quotes."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = text[1:-1]
    elif text[:1] in ("[", "(", "{"):
        raise RowError(f"{name} is cut off: its list never closes")
    items = [item.strip("'\"") for item in re.split(r"[\s,;|]+", text, maxsplit=limits.MAX_CHAIN_BLOCKS)]
    if "..." in items:
        raise RowError(f"{name} was shortened with '...' when it was saved")
    return [item for item in items if item]


def _convert_id(name: str, value: object) -> int:
    """Return one id as a 64-bit number. Refuse a float that may have lost digits."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,20}\.\d+([eE]\+?\d{1,2})?", value):
        value = float(value)
    if isinstance(value, float):
        if not value.is_integer() or abs(value) >= _MAX_EXACT_FLOAT:
            raise RowError(f"{name} holds {value}, which is not an exact id; save ids as integers or text")
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str | np.integer):
        raise RowError(f"{name} must hold integers or strings, not {_describe(value)}")
    return _ids.id_of_text(str(value).encode(errors="surrogatepass"))
