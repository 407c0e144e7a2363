"""A row or a result of a benchmark, whose every complaint names its place."""

import re
from collections.abc import Mapping
from contextlib import suppress

from kvsim.errors import KvsimError

# Columns, or `--metadata` keys of a result file, that say what was measured.
LAYOUT_LABELS = ("tp", "dp", "replicas", "prefill_replicas", "prefill_tp", "prefill_dp")
LABELS = ("model", "gpu", *LAYOUT_LABELS, "weights", "kv_bytes", "engine", "version", "ep")
COUNT_COLUMNS = ("isl", "osl", "concurrency")
# A label's value where the server went by the checkpoint.
AUTO = "auto"
_OTHER_NAMES = {
    "model_id": "model",
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "weight_dtype": "weights",
    "mtp": "speculative",
    "spec_decode_acceptance_length": "accept_length",
}
_MISSING = ("", "na", "n/a", "nan", "none", "null", "-")
_ONE_MARK = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u00a0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


class RunRecord:
    """`decimal_mark` is the file's, where its other numbers show one."""

    def __init__(self, where: str, values: Mapping[str, object], decimal_mark: str | None = ".") -> None:
        self.where, self.decimal_mark = where, decimal_mark
        self.values = {
            _OTHER_NAMES.get(key, key): value
            for key, value in values.items()
            if isinstance(value, list) or str(value).strip().lower() not in _MISSING
        }

    def number(self, *keys: str, least: float, most: float, is_count: bool = False) -> float:
        """The first of `keys` that is there."""
        key = next((key for key in keys if key in self.values), None)
        if key is None:
            raise KvsimError(f"{self.where}: {keys[0]} is missing")
        text = str(self.values[key]).strip()
        try:
            number = float(self._plain(key, text, is_count) if isinstance(self.values[key], str) else text)
        except ValueError:
            form = "1234,5" if self.decimal_mark == "," else "1234.5"
            raise KvsimError(f"{self.where}: {key} is {text[:40]!r}; write a plain number, like {form}") from None
        if not least <= number <= most:
            raise KvsimError(f"{self.where}: {key} is {text}, and must be from {least:,} to {most:,}")
        return number

    def _plain(self, key: str, text: str, is_count: bool) -> str:
        if not (one := _ONE_MARK.fullmatch(text)):
            grouped = _GROUPED.fullmatch(text)
            return (text.replace(grouped[1], "") if grouped else text).replace(",", ".")
        as_thousands, as_decimal = text.replace(one[1], ""), text.replace(",", ".")
        if (self.decimal_mark and self.decimal_mark != one[1]) or (is_count and not text.endswith("000")):
            return as_thousands
        # A program that writes three decimals writes them in a small count too.
        has_fixed_decimals = all(str(self.values.get(each)).strip().endswith(text[-4:]) for each in COUNT_COLUMNS)
        if self.decimal_mark and (not is_count or has_fixed_decimals):
            return as_decimal
        raise KvsimError(
            f"{self.where}: {key} is {text}, which is ambiguous: '{one[1]}' could mark thousands or decimals. "
            f"Write {as_thousands} or {float(as_decimal):g}"
        )

    def count(self, *keys: str, least: int = 1, most: int) -> int:
        number = self.number(*keys, least=least, most=most, is_count=True)
        if number % 1:
            raise KvsimError(f"{self.where}: {keys[0]} is {number}, which is no whole number")
        return int(number)

    def amount(self, key: str, default: float = 0) -> float:
        """Of a field that may be absent, a flag or a number."""
        value = self.values.get(key, default)
        if str(value).strip().lower() in ("true", "yes", "false", "no"):
            return str(value).strip().lower() in ("true", "yes")
        return self.number(key, least=0, most=float("inf")) if key in self.values else default

    def milliseconds(self, *keys: str) -> float:
        # No engine samples 10,000 tokens a second for one request, so less is a time in seconds.
        return self.number(*keys, least=0.1, most=10**7)

    def ttft_ms(self, *keys: str) -> float | None:
        return self.milliseconds(*keys) if self.values.keys() & keys else None

    @property
    def labels(self) -> dict[str, str]:
        texts = {key: str(self.values[key]).strip() for key in LABELS if key in self.values}
        for key in texts.keys() & {*LAYOUT_LABELS, "ep", "kv_bytes"}:
            with suppress(ValueError):
                texts[key] = f"{float(texts[key].replace(',', '.')):g}"
        return texts
