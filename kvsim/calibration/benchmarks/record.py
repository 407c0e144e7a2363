"""Reads the fields of one benchmark, as people and programs write them. Every error names the file and the place."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

from kvsim.errors import KvsimError

# A *label* is a column, or a `--metadata` key of a result file, that says which deployment was measured.
LAYOUT_LABELS = ("tp", "dp", "replicas", "prefill_replicas", "prefill_tp", "prefill_dp")
LABELS = ("model", "gpu", *LAYOUT_LABELS, "weights", "kv_bytes", "engine", "version", "ep")
# The value of a label if the server took it from the checkpoint.
AUTO = "auto"
COUNT_COLUMNS = ("isl", "osl", "concurrency")

_FIELD_OF_ALIAS = {
    "model_id": "model",
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "weight_dtype": "weights",
    "mtp": "speculative",
    "spec_decode_acceptance_length": "accept_length",
}
_EMPTY_SPELLINGS = ("", "na", "n/a", "nan", "none", "null", "-")
_VALUE_OF_WORD = {"true": 1, "yes": 1, "false": 0, "no": 0}
# A number such as 1.024 or 1,024, whose one mark may set off either thousands or decimals.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
# A number such as 1,234,567 or 1 234,5, whose first mark must set off thousands.
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,' \u00a0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
# No engine samples 10,000 tokens a second for one request, so a smaller time must be in seconds.
_MIN_MILLISECONDS = 0.1
_MAX_MILLISECONDS = 10**7


class BenchmarkRecord:
    """The fields of a table's row or of a result. Empty fields are left out of `values`.

    A method that takes several `keys` reads the first of them that the record has.
    """

    def __init__(self, where: str, values: Mapping[str, object], decimal_mark: str | None = ".") -> None:
        """`decimal_mark` is the one that the file's other numbers use, or None if they do not show it."""
        self.where = where
        self.decimal_mark = decimal_mark
        self.values = {
            _FIELD_OF_ALIAS.get(key, key): value
            for key, value in values.items()
            if isinstance(value, list) or str(value).strip().lower() not in _EMPTY_SPELLINGS
        }

    def number(self, *keys: str, least: float, most: float, is_count: bool = False) -> float:
        """Return a required field as a number from `least` to `most`."""
        key = next((key for key in keys if key in self.values), None)
        if key is None:
            raise KvsimError(f"{self.where}: {keys[0]} is missing")
        text = str(self.values[key]).strip()
        plain_text = self._without_local_marks(key, text, is_count) if isinstance(self.values[key], str) else text
        try:
            number = float(plain_text)
        except ValueError:
            example = "1234,5" if self.decimal_mark == "," else "1234.5"
            raise KvsimError(f"{self.where}: {key} is {text[:40]!r}; write a plain number, like {example}") from None
        if not least <= number <= most:
            raise KvsimError(f"{self.where}: {key} is {text}, and must be from {least:,} to {most:,}")
        return number

    def count(self, *keys: str, least: int = 1, most: int) -> int:
        """Return a required field as a whole number from `least` to `most`."""
        number = self.number(*keys, least=least, most=most, is_count=True)
        if number % 1:
            raise KvsimError(f"{self.where}: {keys[0]} is {number}, which is no whole number")
        return int(number)

    def amount(self, key: str, default: float = 0) -> float:
        """Return an optional field as a number. A yes or a no counts as 1 or 0."""
        if key not in self.values:
            return default
        word = str(self.values[key]).strip().lower()
        if word in _VALUE_OF_WORD:
            return _VALUE_OF_WORD[word]
        return self.number(key, least=0, most=math.inf)

    def milliseconds(self, *keys: str) -> float:
        """Return a required field that is a time in milliseconds."""
        return self.number(*keys, least=_MIN_MILLISECONDS, most=_MAX_MILLISECONDS)

    def optional_milliseconds(self, *keys: str) -> float | None:
        """Return a time in milliseconds, or None if the record has none of these fields."""
        return self.milliseconds(*keys) if self.values.keys() & keys else None

    @property
    def labels(self) -> dict[str, str]:
        """The labels that the record has. Numbers are spelled in one way, so that 2 and 2.0 are the same label."""
        labels = {key: str(self.values[key]).strip() for key in LABELS if key in self.values}
        for key in labels.keys() & {*LAYOUT_LABELS, "ep", "kv_bytes"}:
            with suppress(ValueError):
                labels[key] = f"{float(labels[key].replace(',', '.')):g}"
        return labels

    def _without_local_marks(self, key: str, text: str, is_count: bool) -> str:
        """Return a number's text as Python reads it. Raise if its mark could mean either thousands or decimals."""
        ambiguous = _AMBIGUOUS_NUMBER.fullmatch(text)
        if not ambiguous:
            if grouped := _GROUPED_NUMBER.fullmatch(text):
                text = text.replace(grouped["mark"], "")
            return text.replace(",", ".")

        mark = ambiguous["mark"]
        as_thousands = text.replace(mark, "")
        as_decimal = text.replace(",", ".")
        file_has_other_decimal_mark = self.decimal_mark not in (None, mark)
        would_be_fractional_count = is_count and not text.endswith("000")
        if file_has_other_decimal_mark or would_be_fractional_count:
            return as_thousands
        # A program that writes three decimals writes them in every count of the row.
        has_fixed_decimals = all(str(self.values.get(column)).strip().endswith(text[-4:]) for column in COUNT_COLUMNS)
        if self.decimal_mark and (not is_count or has_fixed_decimals):
            return as_decimal
        raise KvsimError(
            f"{self.where}: {key} is {text}, which is ambiguous: '{mark}' could mark thousands or decimals. "
            f"Write {as_thousands} or {float(as_decimal):g}"
        )
