"""Reads the benchmarks in files and folders, and leaves out those that kvsim cannot simulate."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvsim.calibration.benchmarks.files import NoBenchmarks, records_in
from kvsim.calibration.benchmarks.measured import Lengths, MeasuredBenchmark
from kvsim.calibration.benchmarks.record import BenchmarkRecord
from kvsim.ingest.sources import open_sources
from kvsim.overwrite import will_read

# The files in a folder that are looked at. vLLM may write a summary for PyTorch's dashboard beside each result.
_DATA_FILE_NAME = re.compile(r"(?<!\.pytorch)\.(jsonl?|csv|tsv|parquet)(\.(gz|zst|xz|bz2|lz4))?$", re.IGNORECASE)
_SUMMARY_ROW_TITLE = re.compile(r"(grand |sub)?total:?|sum|average|mean")
_MAX_CACHED_PERCENT = 10
_DATASETS_WITH_SHARED_PREFIXES = ("generated-shared-prefix", "agentic-trace", "mooncake")
# Of the benchmarks that are left out for one reason, warnings name this many and count the rest.
_MAX_NAMED_IN_WARNINGS = 3
_MAX_TOKENS = 10**7
_MAX_CLIENTS = 10**4
_MAX_REQUESTS = 10**6
_MIN_REQUEST_RATE = 1e-4
# A TPOT needs a second token.
_MIN_OUTPUT_TOKENS = 2
# A table does not say how long its benchmarks were. With this many, their start and their end have little weight.
_REQUESTS_PER_CLIENT = 10


@dataclass(frozen=True, kw_only=True)
class OtherFile:
    """A file that holds no benchmarks."""

    name: str
    named_by_user: bool
    """True if the user named this very file, and False if it was in a folder."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchmarkFiles:
    """What some files and folders held."""

    benchmarks: list[MeasuredBenchmark]
    other_files: list[OtherFile]
    warnings: list[str]
    """Sentences about the benchmarks that were left out."""


def read_benchmarks(paths: Iterable[str | Path], speculates: bool = False) -> BenchmarkFiles:
    """Read files, and the files anywhere in folders. `speculates` says whether the deployment drafts tokens."""
    paths = list(paths)
    will_read(*paths)
    benchmarks = []
    other_files = []
    places_by_reason = defaultdict(list)
    for source in open_sources(paths):
        if not source.named_by_user and not _DATA_FILE_NAME.search(source.name):
            continue
        try:
            for record in records_in(source):
                if reason := _reason_to_leave_out(record, speculates):
                    places_by_reason[reason].append(record.where)
                elif "total_input_tokens" in record.values:
                    benchmarks.append(_from_result(record))
                else:
                    benchmarks.append(_from_table_row(record))
        except NoBenchmarks as error:
            other_files.append(OtherFile(name=source.name, named_by_user=source.named_by_user, reason=str(error)))

    warnings = []
    for reason, places in places_by_reason.items():
        warnings += [f"{place} is left out: {reason}." for place in places[:_MAX_NAMED_IN_WARNINGS]]
        if len(places) > _MAX_NAMED_IN_WARNINGS:
            warnings.append(f"{len(places) - _MAX_NAMED_IN_WARNINGS:,} more are left out for that reason.")
    return BenchmarkFiles(benchmarks=benchmarks, other_files=other_files, warnings=warnings)


def _reason_to_leave_out(record: BenchmarkRecord, speculates: bool) -> str | None:
    """Return why a benchmark cannot be fitted, as the end of a sentence, or None if it can."""
    values = record.values
    if any(_SUMMARY_ROW_TITLE.fullmatch(str(value).strip().lower()) for value in values.values()):
        return "it sums up other rows"
    if _has_failures(record):
        return "some of its requests failed"
    if record.amount("was_cancelled"):
        return "it was cancelled"
    if _has_irregular_arrivals(record):
        return "its arrivals were neither steady nor Poisson"
    drafted = record.amount("speculative") or record.amount("spec_decode_acceptance_rate") or _acceptance_length(record)
    if drafted and not speculates:
        return "it used speculative decoding, so it needs --speculative-tokens"
    if speculates and not drafted and "speculative" in values:
        return "it used no speculative decoding"
    if kind := values.get("unsimulated_parallelism"):
        return f"it used {kind} parallelism, which kvsim does not simulate"
    if _hit_the_cache(record):
        return "its prompts hit the prefix cache"
    if not any(values.get(key) for key in ("tpot_ms", "mean_tpot_ms", "median_tpot_ms")):
        return "it has no TPOT"
    return None


def _has_failures(record: BenchmarkRecord) -> bool:
    """Return whether any request failed. Each tool has its own way to say so."""
    errors = record.values.get("errors")
    lists_errors = isinstance(errors, list) and any(errors)
    fell_short = record.amount("completed", math.inf) < record.amount("num_prompts", 1)
    return bool(record.amount("failed")) or lists_errors or fell_short


def _has_irregular_arrivals(record: BenchmarkRecord) -> bool:
    """Return whether requests came in a ramp, in bursts, or by a schedule that the result does not hold."""
    has_rate = record.amount("request_rate", math.inf) < math.inf
    is_bursty = has_rate and record.amount("burstiness", 1) != 1
    is_known_process = record.values.get("arrivals", "poisson") in ("poisson", "constant")
    return bool(record.values.get("ramp_up_strategy")) or is_bursty or not is_known_process


def _hit_the_cache(record: BenchmarkRecord) -> bool:
    """Return whether the result reports many cache hits or, if it reports none, used a data set made to have them."""
    if "cached_percent" in record.values:
        return record.amount("cached_percent") > _MAX_CACHED_PERCENT
    return record.values.get("dataset_name") in _DATASETS_WITH_SHARED_PREFIXES


def _acceptance_length(record: BenchmarkRecord) -> float | None:
    """Return the mean tokens that a step of speculative decoding gained, or None if the record shows no gain."""
    length = record.amount("accept_length")
    return length if length > 1 else None


def _from_table_row(row: BenchmarkRecord) -> MeasuredBenchmark:
    """Return the closed-loop benchmark that a row of a table describes."""

    def lengths(column: str, least: int) -> Lengths:
        longest = row.count(column, least=least, most=_MAX_TOKENS)
        mean_column = f"mean_{column}"
        mean = row.number(mean_column, least=least, most=longest) if mean_column in row.values else longest
        return Lengths(mean=mean, spread=min(longest - mean, mean - least))

    clients = row.count("concurrency", most=_MAX_CLIENTS)
    return MeasuredBenchmark(
        where=row.where,
        labels=row.labels,
        tpot_ms=row.milliseconds("tpot_ms"),
        ttft_ms=row.optional_milliseconds("ttft_ms"),
        prompt=lengths("isl", least=1),
        output=lengths("osl", least=_MIN_OUTPUT_TOKENS),
        requests=_REQUESTS_PER_CLIENT * clients,
        concurrency=clients,
        acceptance_length=_acceptance_length(row),
    )


def _from_result(result: BenchmarkRecord) -> MeasuredBenchmark:
    """Return the benchmark that a tool's result describes."""
    requests = result.count("completed", "num_prompts", most=_MAX_REQUESTS)
    rate = math.inf
    if "request_rate" in result.values:
        rate = result.number("request_rate", least=_MIN_REQUEST_RATE, most=math.inf)
    clients = result.count("max_concurrency", most=_MAX_REQUESTS) if "max_concurrency" in result.values else requests
    return MeasuredBenchmark(
        where=result.where,
        labels=result.labels,
        prompt=_lengths_in_result(result, "input", requests, least=1),
        output=_lengths_in_result(result, "output", requests, least=_MIN_OUTPUT_TOKENS),
        requests=requests,
        concurrency=min(clients, requests),
        tpot_ms=result.milliseconds("mean_tpot_ms", "median_tpot_ms"),
        ttft_ms=result.optional_milliseconds("mean_ttft_ms", "median_ttft_ms"),
        request_rate=rate if rate < math.inf else None,
        evenly_spaced=result.values.get("arrivals") == "constant",
        has_medians="mean_tpot_ms" not in result.values,
        acceptance_length=_acceptance_length(result),
    )


def _lengths_in_result(result: BenchmarkRecord, direction: str, requests: int, least: int) -> Lengths:
    """Return uniform lengths with the mean and the variance of the result's "input" or "output"."""
    mean = result.count(f"total_{direction}_tokens", least=least * requests, most=_MAX_TOKENS * requests) / requests
    deviation = result.amount(f"{direction}_std")
    # `--save-detailed` lists every request's length.
    if isinstance(listed := result.values.get(f"{direction}_lens"), list):
        deviation = math.sqrt(sum((length - mean) ** 2 for length in listed if isinstance(length, int)) / requests)
    # A uniform distribution reaches √3 standard deviations from its mean.
    return Lengths(mean=mean, spread=min(math.sqrt(3) * deviation, mean - least))
