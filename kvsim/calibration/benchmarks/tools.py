"""Translates the results of SGLang's benchmark, GuideLLM and AIPerf into the fields that `vllm bench serve` writes.

Those tools also report things for which vLLM has no field. They get these names, besides those of the labels:

- `arrivals`: how requests were timed, such as "poisson". It is None in a closed loop.
- `input_std` and `output_std`: the standard deviations of the lengths.
- `speculative`: whether the server drafted tokens.
- `cached_percent`: the share of prompt tokens that hit the prefix cache.
- `unsimulated_parallelism`: the name of a kind of parallelism that the server used and that kvsim does not simulate.
"""

import re
from collections.abc import Iterator

from kvsim.calibration.benchmarks.record import AUTO
from kvsim.ingest.records.row import Row

Fields = dict[str, object]

# Each weight type of kvsim's, with a pattern for the names that SGLang's `--quantization` has for it.
_QUANTIZATION_PATTERNS = {"fp8": "fp8", "fp4": "fp4", "int8": "int8", "int4": "int4|awq|gptq|w4a16"}
_BYTES_OF_KV_DTYPE = {"fp8": 1, "fp4": 0.5, "bf16": 2, "bfloat16": 2}
_UNSIMULATED_SGLANG_SIZES = {"pp_size": "pipeline", "attn_cp_size": "context", "dcp_size": "context"}
_MILLISECONDS_IN = {"ns": 1e-6, "us": 1e-3, "s": 1e3, "sec": 1e3}
# What GuideLLM and AIPerf call the loads in which a client sends its next request as soon as it has an answer.
_CLOSED_LOOPS = ("synchronous", "concurrent", "throughput", "concurrency", "concurrency_burst")
_AIPERF_RAMPS = (
    "rate_ramp",
    "rate_series",
    "concurrency_ramp",
    "request_rate_ramp_duration",
    "concurrency_ramp_duration",
)


def benchmarks_in(result: Row) -> Iterator[Fields]:
    """Yield the fields of each benchmark in a JSON object. Yield nothing if it is no tool's result."""
    if result.has("total_input_tokens"):
        yield _vllm_or_sglang(result)
    elif result.has("input_config") and (result.has("request_count") or result.has("error_summary")):
        yield _aiperf(result)
    else:
        for benchmark in (result, *result.children_or_empty("benchmarks")):
            if benchmark.child("metrics").has("prompt_token_count"):
                yield _guidellm(benchmark)


def _length_fields(direction: str, *, requests: int, mean: float, deviation: float) -> Fields:
    """Return the fields for the lengths of the "input" or the "output"."""
    return {f"total_{direction}_tokens": round(mean * requests), f"{direction}_std": deviation}


def _vllm_or_sglang(result: Row) -> Fields:
    """Return the fields of a result of vLLM's or SGLang's benchmark. The two use the same names for what both have."""
    fields = _sglang_settings(result.child("server_info"))
    fields["cached_percent"] = result.child("cache_report").number("cache_hit_rate_pct", None)
    fields |= {key: value for key, value in result.fields.items() if value is not None}
    # SGLang writes this word in place of a rate when it replays a trace's own timestamps.
    if result.keyword("request_rate") == "trace":
        fields |= {"request_rate": None, "arrivals": "trace"}
    return fields


def _sglang_settings(server_info: Row) -> Fields:
    """Return the labels and other fields that follow from the settings which an SGLang server reports of itself."""
    if not server_info.fields:
        return {}
    quantization = server_info.keyword("quantization") or AUTO
    weight_dtypes = (dtype for dtype, pattern in _QUANTIZATION_PATTERNS.items() if re.search(pattern, quantization))
    kv_dtype = server_info.keyword("kv_cache_dtype") or AUTO
    unsimulated = (kind for size, kind in _UNSIMULATED_SGLANG_SIZES.items() if server_info.count(size, 1) > 1)
    num_ranks, num_replicas = _sglang_ranks_and_replicas(server_info)
    return {
        "model": server_info.value("model_path"),
        "engine": "sglang",
        # SGLang's tp_size counts the GPUs of all ranks together.
        "tp": server_info.count("tp_size", 0) // num_ranks or None,
        "dp": num_ranks,
        "replicas": None if server_info.has("prefill") else num_replicas,
        "prefill_replicas": len(server_info.children_or_empty("prefill")) or None,
        "ep": server_info.value("ep_size"),
        "weights": next(weight_dtypes, quantization),
        "kv_bytes": _BYTES_OF_KV_DTYPE.get(kv_dtype.partition("_")[0], kv_dtype),
        "speculative": server_info.keyword("speculative_algorithm") != "",
        "unsimulated_parallelism": next(unsimulated, None),
    }


def _sglang_ranks_and_replicas(server_info: Row) -> tuple[int, int]:
    """Return how many data-parallel attention ranks each replica of an SGLang server has, and how many replicas."""
    dp_size = max(server_info.count("dp_size", 1), 1)
    # From SGLang 1.0, ranks have a setting of their own, and dp_size always counts whole replicas.
    if server_info.count("attn_dp_size", 1) > 1:
        return server_info.count("attn_dp_size"), dp_size
    if server_info.keyword("enable_dp_attention") == "true":
        return dp_size, 1
    return 1, dp_size


def _guidellm(benchmark: Row) -> Fields:
    """Return the fields of one benchmark in a report of GuideLLM's."""
    metrics = benchmark.child("metrics")

    def metric(name: str, statistic: str = "mean") -> float:
        return float(metrics.child(name).child("successful").number(statistic, 0))

    def lengths(direction: str, name: str) -> Fields:
        return _length_fields(direction, requests=requests, mean=metric(name), deviation=metric(name, "std_dev"))

    # Older reports have `args` in place of `config`, and the totals outside the metrics.
    config = benchmark.child("config" if benchmark.has("config") else "args")
    totals = (benchmark if benchmark.has("request_totals") else metrics).child("request_totals")
    requests = totals.count("successful", 0)
    strategy = config.child("strategy")
    kind = strategy.keyword("type_")
    clients = 1 if kind == "synchronous" else strategy.value("streams") or strategy.value("max_concurrency")
    if not clients and kind == "throughput":
        clients = round(metric("request_concurrency"))
    return {
        "model": config.child("backend").value("model") or benchmark.child("worker").value("backend_model"),
        "completed": requests,
        # Requests that were under way when the time was up are `incomplete`, which is no failure.
        "failed": totals.value("errored"),
        "max_concurrency": clients or None,
        "request_rate": strategy.value("rate"),
        "arrivals": None if kind in _CLOSED_LOOPS else kind or "unknown",
        "ramp_up_strategy": strategy.has("rate") and strategy.number("rampup_duration", 0) > 0,
        # Its time_per_output_token_ms is not TPOT, since that counts the wait for the first token too.
        "mean_tpot_ms": metric("inter_token_latency_ms"),
        "mean_ttft_ms": metric("time_to_first_token_ms") or None,
        **lengths("input", "prompt_token_count"),
        **lengths("output", "output_token_count"),
    }


def _aiperf(summary: Row) -> Fields:
    """Return the fields of AIPerf's summary, profile_export_aiperf.json."""

    def metric(name: str, statistic: str = "avg") -> float:
        statistics = summary.child(name)
        return float(statistics.number(statistic, 0)) * _MILLISECONDS_IN.get(statistics.keyword("unit"), 1)

    def lengths(direction: str, name: str) -> Fields:
        return _length_fields(direction, requests=requests, mean=metric(name), deviation=metric(name, "std"))

    config = summary.child("input_config")
    requests = round(metric("request_count"))
    models = [model.value("name") for model in config.child("models").children_or_empty("items")]
    models = models or config.child("endpoint").value("model_names", [])
    return {
        "model": models[0] if isinstance(models, list) and models else None,
        "completed": requests,
        "failed": metric("error_request_count") or bool(summary.value("error_summary")),
        "was_cancelled": summary.value("was_cancelled"),
        "accept_length": metric("spec_decode_acceptance_length"),
        "cached_percent": metric("overall_usage_prompt_cache_read_pct"),
        "mean_tpot_ms": metric("inter_token_latency"),
        "mean_ttft_ms": metric("time_to_first_token") or None,
        **_aiperf_load(config),
        **lengths("input", "input_sequence_length"),
        **lengths("output", "output_sequence_length"),
    }


def _aiperf_load(config: Row) -> Fields:
    """Return the fields that say how AIPerf sent its requests. Newer versions have `phases`, and older `loadgen`."""
    measured_phases = [
        phase
        for phase in config.children_or_empty("phases")
        if phase.keyword("exclude_from_results") != "true"
        and "warmup" not in (phase.keyword("kind"), phase.keyword("name"))
    ]
    load = measured_phases[0] if measured_phases else config.child("loadgen")
    rate = load.value("rate") or load.value("request_rate")
    if len(measured_phases) > 1 or not load.fields or config.child("input").keyword("fixed_schedule") == "true":
        kind = "unknown"
    elif not rate and not measured_phases:
        kind = "concurrency"
    else:
        kind = load.keyword("type") or load.keyword("request_rate_mode") or load.keyword("arrival_pattern") or "poisson"
    return {
        "max_concurrency": load.value("concurrency") or (None if rate else 1),
        "request_rate": rate,
        "arrivals": None if kind in _CLOSED_LOOPS else kind,
        "ramp_up_strategy": any(load.value(ramp) for ramp in _AIPERF_RAMPS),
    }
