"""The results of SGLang's benchmark, GuideLLM and AIPerf, under the names that `vllm bench serve` uses.

Some fields are added: `arrivals`, `input_std`, `output_std`, `speculative`, `stages`, `cached_percent` and labels.
"""

import re
from collections.abc import Iterator

from kvsim.calibration.record import AUTO
from kvsim.ingest.records.row import Row

Fields = dict[str, object]

_DTYPES = {"fp8": "fp8", "fp4": "fp4", "int8": "int8", "int4": "int4|awq|gptq|w4a16"}
_CACHE_BYTES = {"fp8": 1, "fp4": 0.5, "bf16": 2, "bfloat16": 2}
_MILLISECONDS_IN = {"ns": 1e-6, "us": 1e-3, "s": 1e3, "sec": 1e3}
_CLOSED_LOOPS = ("synchronous", "concurrent", "throughput", "concurrency", "concurrency_burst")


def runs_in(result: Row) -> Iterator[Fields]:
    """Nothing, if it is no tool's result."""
    if result.has("total_input_tokens"):
        yield _server(result) | {key: value for key, value in result.fields.items() if value is not None}
    elif result.has("input_config") and (result.has("request_count") or result.has("error_summary")):
        yield _aiperf(result)
    else:
        benchmarks = result, *result.items("benchmarks")
        yield from (_guidellm(each) for each in benchmarks if each.child("metrics").has("prompt_token_count"))


def _server(result: Row) -> Fields:
    """SGLang's `server_info` holds the server's own settings."""
    info = result.child("server_info")
    if not info.fields:
        return {}
    weights, cache = info.word("quantization") or AUTO, info.word("kv_cache_dtype") or AUTO
    # With data-parallel attention its tp_size counts all ranks' GPUs, and without, dp_size counts whole replicas.
    copies, has_ranks = max(info.count("dp_size", 1), 1), info.word("enable_dp_attention") == "true"
    return {
        "model": info.value("model_path"),
        "engine": "sglang",
        "tp": (info.count("tp_size", 0) // copies or None) if has_ranks else info.value("tp_size"),
        "dp": copies if has_ranks else 1,
        "replicas": None if info.has("prefill") else 1 if has_ranks else copies,
        "ep": info.value("ep_size"),
        "weights": next((name for name, words in _DTYPES.items() if re.search(words, weights)), weights),
        "kv_bytes": _CACHE_BYTES.get(cache.partition("_")[0], cache),
        "speculative": info.word("speculative_algorithm") != "",
        "stages": info.count("pp_size", 1),
        "prefill_replicas": len(info.items("prefill")) or None,
    }


def _lengths(requests: int, side: str, mean: float, deviation: float) -> Fields:
    return {f"total_{side}_tokens": round(mean * requests), f"{side}_std": deviation}


def _guidellm(benchmark: Row) -> Fields:
    def metric(name: str, statistic: str = "mean") -> float:
        return float(benchmark.child("metrics").child(name).child("successful").number(statistic, 0))

    # Older reports have `args` for `config`, and the totals beside the metrics.
    config = benchmark.child("config" if benchmark.has("config") else "args")
    totals = (benchmark if benchmark.has("request_totals") else benchmark.child("metrics")).child("request_totals")
    strategy, requests = config.child("strategy"), totals.count("successful", 0)
    kind = strategy.word("type_")
    clients = 1 if kind == "synchronous" else strategy.value("streams") or strategy.value("max_concurrency")
    return {
        "model": config.child("backend").value("model") or benchmark.child("worker").value("backend_model"),
        "completed": requests,
        # Requests that were under way when the time was up are `incomplete`, which is no failure.
        "failed": totals.value("errored"),
        "max_concurrency": clients or (round(metric("request_concurrency")) or None if kind == "throughput" else None),
        "request_rate": strategy.value("rate"),
        "arrivals": None if kind in _CLOSED_LOOPS else kind or "unknown",
        "ramp_up_strategy": strategy.has("rate") and strategy.number("rampup_duration", 0) > 0,
        # Its time_per_output_token_ms counts the wait for the first token too.
        "mean_tpot_ms": metric("inter_token_latency_ms"),
        "mean_ttft_ms": metric("time_to_first_token_ms") or None,
        **_lengths(requests, "input", metric("prompt_token_count"), metric("prompt_token_count", "std_dev")),
        **_lengths(requests, "output", metric("output_token_count"), metric("output_token_count", "std_dev")),
    }


def _aiperf(summary: Row) -> Fields:
    def metric(name: str, statistic: str = "avg") -> float:
        found = summary.child(name)
        return float(found.number(statistic, 0)) * _MILLISECONDS_IN.get(found.word("unit"), 1)

    config, requests = summary.child("input_config"), round(metric("request_count"))
    phases = [
        each
        for each in config.items("phases")
        if each.word("exclude_from_results") != "true" and "warmup" not in (each.word("kind"), each.word("name"))
    ]
    load = phases[0] if phases else config.child("loadgen")
    rate = load.value("rate") or load.value("request_rate")
    kind = load.word("type") or (load.word("request_rate_mode") or load.word("arrival_pattern") or "poisson")
    if len(phases) > 1 or not load.fields or config.child("input").word("fixed_schedule") == "true":
        kind = "unknown"
    elif not rate and not phases:
        kind = "concurrency"
    models = [each.value("name") for each in config.child("models").items("items")]
    models = models or config.child("endpoint").value("model_names", [])
    ramps = ("rate_ramp", "rate_series", "concurrency_ramp", "request_rate_ramp_duration", "concurrency_ramp_duration")
    return {
        "model": models[0] if isinstance(models, list) and models else None,
        "completed": requests,
        "failed": metric("error_request_count") or bool(summary.value("error_summary")),
        "was_cancelled": summary.value("was_cancelled"),
        "max_concurrency": load.value("concurrency") or (None if rate else 1),
        "request_rate": rate,
        "arrivals": None if kind in _CLOSED_LOOPS else kind,
        "ramp_up_strategy": any(map(load.value, ramps)),
        "accept_length": metric("spec_decode_acceptance_length"),
        "cached_percent": metric("overall_usage_prompt_cache_read_pct"),
        "mean_tpot_ms": metric("inter_token_latency"),
        "mean_ttft_ms": metric("time_to_first_token") or None,
        **_lengths(requests, "input", metric("input_sequence_length"), metric("input_sequence_length", "std")),
        **_lengths(requests, "output", metric("output_sequence_length"), metric("output_sequence_length", "std")),
    }
