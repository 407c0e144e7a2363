"""Measured runs of a server, from a benchmark's result files or a table."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvsim.calibration.record import COUNT_COLUMNS, LABELS, RunRecord
from kvsim.calibration.tools import runs_in
from kvsim.errors import KvsimError
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source, as_utf8, open_sources
from kvsim.overwrite import will_read

_COLUMNS = (*COUNT_COLUMNS, "tpot_ms")
_TOOLS = "`vllm bench serve`, SGLang's benchmark, GuideLLM or AIPerf"
# vLLM may write a summary for PyTorch's dashboard beside each result.
_RESULT_NAME = re.compile(r"(?<!\.pytorch)\.(jsonl?|csv|tsv)(\.(gz|zst|xz|bz2|lz4))?$", re.I)
_RESULT_KEY = re.compile(r'"(total_?input_?tokens|prompt_token_count|input_config)"', re.I)
_MOST_CACHED_PERCENT = 10
_MOST_NAMED = 3
_MOST_TOKENS, _MOST_CLIENTS = 10**7, 10**4
# A table does not say how long its runs were. This many turns leave the start and the end little weight.
_REQUESTS_A_CLIENT = 10


@dataclass(frozen=True)
class Lengths:
    """Uniform from `mean - spread` to `mean + spread` tokens."""

    mean: float
    spread: float = 0


@dataclass(frozen=True)
class MeasuredRun:
    where: str
    labels: dict[str, str]
    prompt: Lengths
    output: Lengths
    requests: int
    concurrency: int
    """The most requests in flight."""
    tpot_ms: float
    ttft_ms: float | None
    request_rate: float | None = None
    """Of arrivals a second. None for clients that never wait."""
    evenly_spaced: bool = False
    """Whether those arrivals are, in place of Poisson."""
    has_medians: bool = False
    """Whether its times are medians over requests, in place of means."""
    acceptance_length: float | None = None

    @property
    def comes_in_waves(self) -> bool:
        return not self.request_rate and not self.output.spread

    @property
    def load(self) -> tuple[float, ...]:
        """The same for repeats of a run, whose lengths differ a little."""
        lengths = (round(math.log(each.mean), 1) for each in (self.prompt, self.output))
        return *lengths, self.request_rate or math.inf, self.concurrency


class _NoResult(KvsimError):
    """An error for a file that the user named, and a reason to pass over one in a folder."""


def read_runs(paths: Iterable[str | Path], speculates: bool = False) -> tuple[list[MeasuredRun], list[str]]:
    """The runs, and warnings about those that are left out. A folder stands for the results anywhere in it."""
    runs: list[MeasuredRun] = []
    left_out, passed_over, paths = defaultdict(list), [], list(paths)
    will_read(*paths)
    for source in open_sources(paths):
        try:
            for record in _records(source) if source.named or _RESULT_NAME.search(source.name) else ():
                if reason := _unusable(record, speculates):
                    left_out[reason].append(record.where)
                else:
                    runs.append(_from_result(record) if "total_input_tokens" in record.values else _from_row(record))
        except _NoResult:
            if source.named:
                raise
            passed_over.append(source.name)
    warnings = []
    for reason, places in left_out.items():
        warnings += [f"{where} is left out: {reason}." for where in places[:_MOST_NAMED]]
        if len(places) > _MOST_NAMED:
            warnings.append(f"{len(places) - _MOST_NAMED:,} more are left out for that reason.")
    if passed_over:
        warnings.append(f"Files that hold no run were passed over: {len(passed_over):,}, such as {passed_over[0]}.")
    if not runs:
        raise KvsimError(" ".join(["There is no run to fit.", *warnings[:3]]))
    return runs, warnings


def _records(source: Source) -> Iterator[RunRecord]:
    if source.is_workbook:
        raise _NoResult(f"{source.name} is a spreadsheet's workbook: save the sheet as CSV")
    text = as_utf8(source).stream.read().decode(errors="backslashreplace")
    # As it is left when pasted from a chat or a wiki.
    text = re.sub(r"(?m)^(```|//).*", "", text)
    return (_results if text.lstrip().startswith(("{", "[")) else _rows)(source.name, text)


def _results(name: str, text: str) -> Iterator[RunRecord]:
    """One object, a list of them, or one after another as `--append-result` writes them."""
    if not _RESULT_KEY.search(text):
        raise _NoResult(f"{name} is no result of {_TOOLS}")
    found: list[object] = []
    decoder, end = json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise KvsimError(f"{name}: broken JSON ({error})") from None
        found += value if isinstance(value, list) else [value]
    for number, result in enumerate(found, start=1):
        where = f"{name}, result {number}" if len(found) > 1 else name
        try:
            runs = list(runs_in(Row(result))) if isinstance(result, dict) else []
        except RowError as error:
            raise KvsimError(f"{where}: {error}") from None
        if not runs:
            raise (KvsimError if number > 1 else _NoResult)(f"{where} is no result of {_TOOLS}")
        for index, fields in enumerate(runs, start=1):
            yield RunRecord(f"{where}, benchmark {index}" if len(runs) > 1 else where, fields)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]


def _rows(name: str, text: str) -> Iterator[RunRecord]:
    lines = io.StringIO(text, newline=None).readlines()
    top = next((at for at, line in enumerate(lines) if re.search("tpot.{0,2}ms", line, re.IGNORECASE)), None)
    if top is None:
        raise _NoResult(f"{name} is neither a result of {_TOOLS} nor a table with {', '.join(_COLUMNS)}")
    reader = csv.reader(lines[top:], delimiter=max(",;\t|", key=lines[top].count), skipinitialspace=True)
    try:
        header = _names(next(reader))
        rows = [(top + reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise KvsimError(f"{name}, line {top + reader.line_num}: {error}") from None
    for column in (*_COLUMNS, *LABELS):
        if header.count(column) > 1 or (column in _COLUMNS and column not in header):
            raise KvsimError(f"{name}, line {top + 1}: it needs one column named {column}")
    # No TPOT is thousands of ms, so a mark in one is the decimal mark.
    at = header.index("tpot_ms")
    marks = {mark for _, cells in rows for mark in re.findall("[.,]", "".join(cells[at : at + 1]))}
    if len(marks) > 1:
        raise KvsimError(f"{name}: tpot_ms has both points and commas; write plain numbers, like 12.5")
    decimal_mark = marks.pop() if marks else "." if reader.dialect.delimiter == "," else None
    for line, cells in rows:
        if _names(cells) == header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise KvsimError(f"{name}, line {line}: it has {len(cells)} fields, and the header has {len(header)}")
        yield RunRecord(f"{name}, line {line}", dict(zip(header, cells, strict=False)), decimal_mark)


def _unusable(record: RunRecord, speculates: bool) -> str | None:
    values = record.values
    if any(
        re.fullmatch(r"(grand |sub)?total:?|sum|average|mean", str(each).strip().lower()) for each in values.values()
    ):
        return "it sums up other rows"
    lists_errors = isinstance(errors := values.get("errors"), list) and any(errors)
    fell_short = record.amount("completed", math.inf) < record.amount("num_prompts", 1)
    if record.amount("failed") or lists_errors or fell_short:
        return "some of its requests failed"
    if record.amount("was_cancelled"):
        return "it was cancelled"
    is_bursty = record.amount("burstiness", 1) != 1 and record.amount("request_rate", math.inf) < math.inf
    if values.get("ramp_up_strategy") or is_bursty or values.get("arrivals", "poisson") not in ("poisson", "constant"):
        return "its arrivals were neither steady nor Poisson"
    drafted = any(map(record.amount, ("speculative", "spec_decode_acceptance_rate"))) or _accepted(record)
    if drafted and not speculates:
        return "it used speculative decoding, so it needs --speculative-tokens"
    if speculates and not drafted and "speculative" in values:
        return "it used no speculative decoding"
    if record.amount("stages") > 1:
        return "it measured several pipeline stages"
    if record.amount("cached_percent") > _MOST_CACHED_PERCENT:
        return "its prompts hit the prefix cache"
    if not any(values.get(key) for key in ("tpot_ms", "mean_tpot_ms", "median_tpot_ms")):
        return "it has no TPOT"
    return None


def _accepted(record: RunRecord) -> float | None:
    return length if (length := record.amount("accept_length")) > 1 else None


def _from_row(row: RunRecord) -> MeasuredRun:
    def lengths(column: str, least: int) -> Lengths:
        longest = row.count(column, least=least, most=_MOST_TOKENS)
        mean = row.number(f"mean_{column}", least=least, most=longest) if f"mean_{column}" in row.values else longest
        return Lengths(mean, min(longest - mean, mean - least))

    clients = row.count("concurrency", most=_MOST_CLIENTS)
    tpot, ttft = row.milliseconds("tpot_ms"), row.ttft_ms("ttft_ms")
    load = lengths("isl", 1), lengths("osl", 2), _REQUESTS_A_CLIENT * clients, clients
    return MeasuredRun(row.where, row.labels, *load, tpot, ttft, acceptance_length=_accepted(row))


def _from_result(result: RunRecord) -> MeasuredRun:
    requests = result.count("completed", "num_prompts", most=10**6)

    def lengths(side: str, least: int) -> Lengths:
        mean = result.count(f"total_{side}_tokens", least=least * requests, most=_MOST_TOKENS * requests) / requests
        # `--save-detailed` lists each length. A uniform draw is given the same variance.
        listed = result.values.get(f"{side}_lens")
        squares = [(each - mean) ** 2 for each in listed if isinstance(each, int)] if isinstance(listed, list) else []
        deviation = math.sqrt(sum(squares) / requests) or result.amount(f"{side}_std")
        return Lengths(mean, min(math.sqrt(3) * deviation, mean - least))

    rate = result.number("request_rate", least=1e-4, most=math.inf) if "request_rate" in result.values else math.inf
    clients = result.count("max_concurrency", most=10**6) if "max_concurrency" in result.values else requests
    return MeasuredRun(
        result.where,
        result.labels,
        lengths("input", 1),
        lengths("output", 2),
        requests,
        min(clients, requests),
        result.milliseconds("mean_tpot_ms", "median_tpot_ms"),
        result.ttft_ms("mean_ttft_ms", "median_ttft_ms"),
        rate if rate < math.inf else None,
        result.values.get("arrivals") == "constant",
        "mean_tpot_ms" not in result.values,
        _accepted(result),
    )
