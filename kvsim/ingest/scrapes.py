"""Reads saved copies of the `/metrics` page of vLLM or SGLang. Each copy is a *scrape*.

A server's counters only grow. So one scrape tells of all that it has served since it started, and the difference of two
tells of the time between them. One file may hold the scrapes of several replicas, one after another.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.errors import KvsimError
from kvsim.overwrite import will_read

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

# A scrape's samples by name. Names have no `_total`, and an underscore for their colon, as some collectors write them.
_Scrape = dict[str, list["Sample"]]
# The sum of each counter's samples, by its name and, for a histogram's bucket, its upper bound.
_Counts = dict[tuple[str, float | None], float]

_PROMPT_TOKENS = ("vllm_prompt_tokens", "sglang_prompt_tokens")
_TTFT = "{}_time_to_first_token_seconds"
# The counters of cached tokens, and the counter that they are a share of. The first whose counters exist is used.
# vLLM's older counters are of lookups, and count a request again each time that it is looked up while it waits.
_HIT_COUNTERS = (
    (("vllm_prompt_tokens_cached",), "vllm_prompt_tokens"),
    (("vllm_prefix_cache_hits", "vllm_external_prefix_cache_hits"), "vllm_prefix_cache_queries"),
    (("vllm_gpu_prefix_cache_hits",), "vllm_gpu_prefix_cache_queries"),
)
# All the counters that are read. Any other metric may fall between two scrapes.
_COUNTERS = {
    *_PROMPT_TOKENS,
    *(name for hit_counters, whole in _HIT_COUNTERS for name in (*hit_counters, whole)),
    *(f"{_TTFT.format(engine)}_{part}" for engine in ("vllm", "sglang") for part in ("bucket", "count", "sum")),
    "vllm_num_preemptions",
    "sglang_cached_tokens",
    "sglang_num_retracted_requests",
}


@dataclass(frozen=True, kw_only=True)
class ServerMetrics:
    """What a server counted over some period. A figure that the scrapes lack is None."""

    is_since_start: bool
    """Whether the period is the server's whole life, because there was only one scrape."""
    requests: int
    """The requests that got a first token."""
    input_tokens: int
    token_hit_rate: float | None
    """The share of prompt tokens that came from any tier of the cache."""
    preemptions: int | None
    mean_ttft_seconds: float | None
    ttft_buckets: dict[float, float]
    """For each upper bound in seconds, in rising order, the requests whose TTFT was no longer."""
    caches: int
    """How many GPU caches there are: one for each data-parallel rank of each replica."""
    cache_tokens: int | None
    """The mean size of one of them."""
    is_caching_off: bool

    def ttft_bounds(self, percent: int) -> tuple[float, float] | None:
        """Return the bounds of the histogram's bucket that holds this percentile of TTFT. The upper may be infinite."""
        if not self.requests:
            return None
        lower_bound = 0.0
        for upper_bound, requests in self.ttft_buckets.items():
            if 100 * requests >= percent * self.requests:
                return lower_bound, upper_bound
            lower_bound = upper_bound
        return None


def read_scrapes(paths: Sequence[str | Path]) -> ServerMetrics:
    """Return what a server counted up to one scrape, or between an earlier and a later one."""
    if len(paths) > 2:
        raise KvsimError(
            f"--metrics takes one scrape, or an earlier and a later one, and {len(paths)} were given. "
            "Join the scrapes that several replicas gave at one time into one file"
        )
    scrapes = [_read(path) for path in paths]
    last = scrapes[-1]
    counts = _counts(last) if len(paths) == 1 else _growth(scrapes[0], last, paths[0], paths[1])

    def total(*names: str) -> float:
        return sum(counts[name, None] for name in names)

    input_tokens = total(*_PROMPT_TOKENS)
    if not input_tokens:
        period = f"between {paths[0]} and {paths[1]}" if len(paths) == 2 else f"before {paths[0]} was saved"
        raise KvsimError(f"the server served no request {period}")

    is_sglang = "sglang_prompt_tokens" in last
    ttft = _TTFT.format("sglang" if is_sglang else "vllm")
    requests = total(f"{ttft}_count")
    buckets = {bound: count for (name, bound), count in counts.items() if name == f"{ttft}_bucket" and bound}
    hit_rate = None
    preemptions = None
    if is_sglang:
        cache_sizes = [sample.value for sample in last.get("sglang_max_total_num_tokens", [])]
        # SGLang lists a counter only once it has counted something.
        hit_rate = total("sglang_cached_tokens") / input_tokens
        preemptions = round(total("sglang_num_retracted_requests"))
    else:
        cache_sizes = _vllm_cache_sizes(last.get("vllm_cache_config_info", []))
        for hit_counters, whole in _HIT_COUNTERS:
            if hit_counters[0] in last:
                hit_rate = total(*hit_counters) / total(whole) if total(whole) else 0.0
                break
        if "vllm_num_preemptions" in last:
            preemptions = round(total("vllm_num_preemptions"))

    return ServerMetrics(
        is_since_start=len(paths) == 1,
        requests=round(requests),
        input_tokens=round(input_tokens),
        token_hit_rate=None if hit_rate is None else min(hit_rate, 1),
        preemptions=preemptions,
        mean_ttft_seconds=total(f"{ttft}_sum") / requests if requests else None,
        ttft_buckets=dict(sorted(buckets.items())),
        caches=len(cache_sizes),
        cache_tokens=round(sum(cache_sizes) / len(cache_sizes)) if cache_sizes else None,
        is_caching_off=any(
            sample.labels.get("enable_prefix_caching") == "False" for sample in last.get("vllm_cache_config_info", [])
        ),
    )


def _read(path: str | Path) -> _Scrape:
    """Parse one file. Raise KvsimError unless it is a whole scrape of vLLM or SGLang."""
    from prometheus_client.parser import text_string_to_metric_families

    will_read(path)
    try:
        content = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise KvsimError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise KvsimError(f"{path} is not text in UTF-8. Save it with `curl -o FILE SERVER/metrics`") from None

    scrape: _Scrape = defaultdict(list)
    # Parsed line by line, so that an error can name its place. A sample means the same without its family's comments.
    for number, line in enumerate(content.splitlines(), 1):
        try:
            for family in text_string_to_metric_families(line):
                for sample in family.samples:
                    # This raises too if a bucket's bound is no number.
                    _upper_bound(sample)
                    if math.isfinite(sample.value):
                        scrape[sample.name.replace(":", "_").removesuffix("_total")].append(sample)
        except (ValueError, IndexError):
            raise KvsimError(
                f"{path}, line {number}: this is no sample in Prometheus's text format. "
                "Save the page with `curl -o FILE SERVER/metrics`"
            ) from None

    num_engines = sum(name in scrape for name in _PROMPT_TOKENS)
    if num_engines > 1:
        raise KvsimError(f"{path} has the metrics of both vLLM and SGLang; give those of one service")
    if not num_engines and "sglang_max_total_num_tokens" not in scrape:
        raise KvsimError(
            f"{path} has no vllm:prompt_tokens_total or sglang:prompt_tokens_total. Scrape the engine itself, and not "
            "a router or gateway. SGLang needs --enable-metrics"
        )
    starts = _start_times(scrape)
    if len(set(starts)) < len(starts):
        raise KvsimError(f"{path} has two scrapes of the same server. Save each in a file of its own, and give both")
    return {name: _first_gpu_of_each_rank(samples) for name, samples in scrape.items()}


def _upper_bound(sample: "Sample") -> float | None:
    """Return the upper bound of a histogram's bucket, or None for any other sample."""
    return float(sample.labels["le"]) if "le" in sample.labels else None


def _start_times(scrape: _Scrape) -> list[float]:
    """Return when each server in a scrape started. A server with several API processes does not say."""
    return sorted(sample.value for sample in scrape.get("process_start_time_seconds", []))


def _first_gpu_of_each_rank(samples: list["Sample"]) -> list["Sample"]:
    """Return a metric's samples without the copies that SGLang lists for the other GPUs of a data-parallel rank."""

    def gpu(sample: "Sample") -> tuple[str, ...]:
        return tuple(sample.labels.get(label, "") for label in ("pp_rank", "tp_rank"))

    first_gpus: dict[str | None, tuple[str, ...]] = {}
    for sample in sorted(samples, key=gpu):
        first_gpus.setdefault(sample.labels.get("dp_rank"), gpu(sample))
    return [sample for sample in samples if gpu(sample) == first_gpus[sample.labels.get("dp_rank")]]


def _counts(scrape: _Scrape) -> _Counts:
    """Return the sums of the counters that kvsim reads, over all their labels."""
    counts: _Counts = defaultdict(float)
    for name, samples in scrape.items():
        if name in _COUNTERS:
            for sample in samples:
                counts[name, _upper_bound(sample)] += sample.value
    return counts


def _growth(earlier: _Scrape, later: _Scrape, earlier_path: str | Path, later_path: str | Path) -> _Counts:
    """Return how much each counter grew. Raise KvsimError unless the scrapes are of the same servers, in order."""
    if _start_times(earlier) != _start_times(later):
        raise KvsimError(
            f"{earlier_path} and {later_path} are of different servers, or the server restarted between them. After "
            "a restart, give the later scrape alone. Join the scrapes of several replicas into one file"
        )
    growth = _counts(later)
    for counter, count in _counts(earlier).items():
        growth[counter] -= count
    if min(growth.values(), default=0) < 0:
        raise KvsimError(
            f"some counters are lower in {later_path} than in {earlier_path}. Give the earlier scrape first or, if "
            "the server restarted between them, the later one alone"
        )
    return growth


def _vllm_cache_sizes(configs: list["Sample"]) -> list[float]:
    """Return the tokens that each rank's cache holds, from the labels of `vllm:cache_config_info`."""
    num_ranks = len({config.labels.get("engine") for config in configs})
    sizes = []
    for config in configs:
        numbers = {label: int(value) for label, value in config.labels.items() if value.isdecimal()}
        if "kv_cache_size_tokens" in numbers:
            tokens: float = numbers["kv_cache_size_tokens"]
        elif "num_gpu_blocks" in numbers and "block_size" in numbers:
            # Every rank lists the blocks of all ranks together.
            tokens = numbers["num_gpu_blocks"] * numbers["block_size"] / num_ranks
        else:
            continue
        # vLLM keeps one block for itself.
        sizes.append(tokens - numbers.get("block_size", 0))
    return sizes
