"""One record of a trace, with fields read the way that people write them."""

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

REQUIRED: Any = object()
Default = TypeVar("Default")

_decode = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_objects = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
# The standard parser takes what msgspec will not (NaN, half a surrogate pair) but needs far more memory.
_LENIENT_BYTES = 64 * 2**20
# What databases, R, pandas and spreadsheets write in an empty cell.
_NO_VALUE = frozenset(
    ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "(null)", "\\n", "undefined"]
)
_SAFE_TO_SHOW = re.compile(r"[-+.,:/%eE\d]{1,24}|#[A-Z/0]{3,6}[!?]|-?[Ii]nf(inity)?|True|False")
_ROUNDED_ID = re.compile(r"-?\d[.,](\d+)[eE]\+(\d\d)")


class RowError(Exception):
    """What is wrong with one record. The caller knows the file and the line."""


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """`Input_Length`, `inputLength` and `input length` are one name."""
    return re.sub(r"[\W_]+", "", key.lower())


def _parse_leniently(text: bytes | bytearray | msgspec.Raw) -> Any:
    if len(text) > _LENIENT_BYTES:
        raise RowError("not valid JSON")
    try:
        return json.loads(bytes(text).decode(errors="surrogateescape"))
    except json.JSONDecodeError as error:
        where = f"column {error.colno}" + (f" of the record's line {error.lineno}" if error.lineno > 1 else "")
        raise RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at {where})") from None
    except ValueError:
        raise RowError("not valid JSON (a number has too many digits)") from None


def _show(value: object) -> str:
    # Text may be a prompt in the wrong column, and prompts never reach an output.
    if isinstance(value, list | dict | np.ndarray):
        return "an object" if isinstance(value, dict) else "a list"
    return repr(value) if _SAFE_TO_SHOW.fullmatch(str(value)) else "text"


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return len(value) < 16 and value.strip().lower() in _NO_VALUE
    return value is None or (isinstance(value, float) and math.isnan(value))


def decoded(value: object) -> Any:
    """The list or object that a cell holds as JSON text, as an export from a database has it; else the value."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


class Row:
    """A JSON object or a table row. JSON values stay undecoded until asked for, so prompts cost nothing."""

    __slots__ = ("_by_plain_key", "fields")

    def __init__(self, fields: Mapping[str, object]) -> None:
        self.fields = fields
        self._by_plain_key: dict[str, object] | None = None

    @classmethod
    def parse(cls, text: bytes | bytearray | msgspec.Raw) -> "Row":
        try:
            return cls(_decode_object(text))
        except (msgspec.DecodeError, UnicodeDecodeError):
            fields = _parse_leniently(text)
        if not isinstance(fields, dict):
            raise RowError("not a JSON object")
        return cls(fields)

    def raw(self, name: str) -> Any:
        found = self.fields.get(name)
        if found is not None:
            return found
        if self._by_plain_key is None:
            self._by_plain_key = {plain_key(key): value for key, value in self.fields.items()}
        return self._by_plain_key.get(plain_key(name))

    def has(self, *names: str) -> bool:
        return all(self.raw(name) is not None for name in names)

    def value(self, name: str, default: object = None) -> Any:
        found = self.raw(name)
        if type(found) is msgspec.Raw:
            try:
                found = _decode(found)
            except (msgspec.DecodeError, UnicodeDecodeError):
                found = _parse_leniently(found)
        return or_default(name, default) if found is None else found

    def number(self, name: str, default: Default = REQUIRED, most: float = 1e19) -> float | Default:
        """A finite number from 0 to `most`."""
        found = self.value(name)
        if type(found) is not int:
            if is_empty(found):
                return or_default(name, default)
            found = to_number(name, found)
        if not 0 <= found <= most:
            problem = "negative" if found < 0 else f"past the limit of {most:,.0f}"
            raise RowError(f"{name} is {problem} ({_show(found)})")
        return found

    def count(self, name: str, default: Default = REQUIRED, most: int = limits.MAX_TOKENS) -> int | Default:
        """A whole number of tokens."""
        if type(found := self.fields.get(name)) is int and 0 <= found <= most:
            return found
        number = self.number(name, None, most)
        if number is not None and number % 1:
            raise RowError(f"{name} must be a whole number, not {number}")
        return or_default(name, default) if number is None else int(number)

    def label(self, name: str, default: str | Default = "") -> str | Default:
        """A name or an id as text, so that 7, 7.0 and "7" are the same."""
        found = self.value(name)
        if isinstance(found, list | dict | np.ndarray):
            raise RowError(f"{name} must be a name or a number, not {_show(found)}")
        if is_empty(found):
            return or_default(name, default)
        if isinstance(found, float) and found.is_integer() and abs(found) < 2**53:
            found = int(found)
        text = str(found).strip()
        if "+" in text and (short := _ROUNDED_ID.fullmatch(text)) and int(short[2]) > max(min(len(short[1]), 14), 8):
            raise RowError(f"{name} was rounded to {text}, so different ids may have become one; save it as text")
        return text or or_default(name, default)

    def word(self, name: str) -> str:
        """A keyword in lower case, such as a type or a status; empty if the field holds anything else."""
        found = self.value(name)
        return "" if isinstance(found, list | dict | np.ndarray) or is_empty(found) else str(found).strip().lower()

    def text(self, name: str) -> str:
        found = self.value(name, REQUIRED)
        if isinstance(found, list | dict):
            raise RowError(f"{name} must be text, not {_show(found)}")
        return str(found)

    def is_list(self, name: str) -> bool:
        found = self.raw(name)
        if type(found) is msgspec.Raw:
            return memoryview(found)[:1] == b"["
        return isinstance(decoded(found), list)

    def is_nested(self, name: str) -> bool:
        found = self.raw(name)
        return (
            memoryview(found)[0] in b"[{" if type(found) is msgspec.Raw else isinstance(found, list | dict | np.ndarray)
        )

    def child(self, name: str) -> "Row":
        """A nested object; an empty one if it is missing or is something else."""
        found = self.raw(name)
        if type(found) is msgspec.Raw and memoryview(found)[:1] == b"{":
            return Row.parse(found)
        if type(found) is msgspec.Raw and memoryview(found)[:2] == b'"{':
            found = self.value(name)
        found = decoded(found)
        return Row(found if isinstance(found, dict) else {})

    def items(self, name: str) -> list["Row"]:
        """The objects of a list; none if it is missing or is something else."""
        try:
            return self.children(name, [])
        except RowError:
            return []

    def children(self, name: str, default: object = REQUIRED) -> list["Row"]:
        found = self.raw(name)
        if type(found) is msgspec.Raw:
            try:
                return [Row(fields) for fields in _decode_objects(found)]
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
        found = decoded(self.value(name, default))
        if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
            raise RowError(f"{name} must be a list of objects")
        return [Row(fields) for fields in found]

    def ids(self, name: str) -> np.ndarray:
        """A list of block or token ids, as uint64."""
        found = self.raw(name)
        ids = _ids.scan(found, limits.MAX_CHAIN_BLOCKS) if type(found) is msgspec.Raw else None
        if isinstance(found, np.ndarray) and found.dtype.kind in "iu":
            ids = found.astype(np.uint64, order="C", copy=False)
        elif ids is None:
            ids = _unusual_ids(name, self.value(name, REQUIRED))
        if len(ids) > limits.MAX_CHAIN_BLOCKS:
            raise RowError(f"{name} is longer than the limit of {limits.MAX_CHAIN_BLOCKS:,} ids")
        return ids


def or_default(name: str, default: Default) -> Default:
    if default is REQUIRED:
        raise RowError(f"{name} is missing")
    return default


def to_number(name: str, value: Any) -> int | float:
    try:
        if isinstance(value, bool) or (isinstance(value, str) and "_" in value):
            raise ValueError
        number = int(value) if isinstance(value, str) and value.strip().isdigit() else float(value)
        if math.isfinite(number):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f"{name} must be a number, not {_show(value)}")


def _unusual_ids(name: str, values: object) -> np.ndarray:
    if is_empty(values) and str(values).strip():
        raise RowError(f"{name} is missing")
    if isinstance(values, str):
        ids = _ids.scan(values.encode(errors="surrogatepass"), limits.MAX_CHAIN_BLOCKS)
        if ids is not None:
            return ids
        inner = values.strip()
        if inner[:1] + inner[-1:] in ("[]", "()", "{}"):
            inner = inner[1:-1]
        elif inner[:1] in ("[", "(", "{"):
            raise RowError(f"{name} is cut off: its list never closes")
        values = [item.strip("'\"") for item in re.split(r"[\s,;|]+", inner, maxsplit=limits.MAX_CHAIN_BLOCKS)]
        values = [item for item in values if item]
        if "..." in values:
            raise RowError(f"{name} was shortened with '...' when it was saved")
    if (
        isinstance(values, list)
        and set(map(type, values)) <= {int}
        and -1 < min(values, default=0) <= max(values, default=0) < 2**64
    ):
        return np.array(values, np.uint64)
    if not isinstance(values, list | tuple | np.ndarray):
        raise RowError(f"{name} must be a list of ids, not {_show(values)}")
    return np.array([_one_id(name, value) for value in values], np.uint64)


def _one_id(name: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,20}\.\d+([eE]\+?\d{1,2})?", value):
        value = float(value)
    if isinstance(value, float):
        if not value.is_integer() or abs(value) >= 2**53:
            raise RowError(f"{name} holds {value}, which is not an exact id; save ids as integers or text")
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str | np.integer):
        raise RowError(f"{name} must hold integers or strings, not {_show(value)}")
    return _ids.id_of_text(str(value).encode(errors="surrogatepass"))
