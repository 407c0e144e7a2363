"""Writes `/metrics` pages in the shape that vLLM and SGLang give them."""

TTFT_BOUNDS = ("0.1", "0.5", "1.0", "2.5", "5.0", "10.0", "+Inf")


def _histogram(name, labels, seconds):
    lines = [f"# TYPE {name} histogram"]
    for bound in TTFT_BOUNDS:
        lines.append(f'{name}_bucket{{{labels},le="{bound}"}} {float(sum(time <= float(bound) for time in seconds))}')
    return [*lines, f"{name}_count{{{labels}}} {float(len(seconds))}", f"{name}_sum{{{labels}}} {float(sum(seconds))}"]


def vllm_page(prompt_tokens, cached_tokens, ttft_seconds, preemptions=0, blocks=1001, started=1.7e9, engines=1):
    """Return the page of a server whose every engine has served this."""
    lines = ["# TYPE process_start_time_seconds gauge", f"process_start_time_seconds {started}"]
    for engine in range(engines):
        labels = f'engine="{engine}",model_name="m"'
        config = f'block_size="16",enable_prefix_caching="True",engine="{engine}",num_gpu_blocks="{engines * blocks}"'
        lines += [
            "# HELP vllm:prompt_tokens_total Tokens.",
            "# TYPE vllm:prompt_tokens_total counter",
            f"vllm:prompt_tokens_total{{{labels}}} {prompt_tokens:e}",
            f"vllm:prompt_tokens_created{{{labels}}} {started}",
            f"vllm:prompt_tokens_cached_total{{{labels}}} {cached_tokens:e}",
            f"vllm:num_preemptions_total{{{labels}}} {preemptions}",
            f'vllm:cache_config_info{{{config},sliding_window="None"}} 1.0',
            *_histogram("vllm:time_to_first_token_seconds", labels, ttft_seconds),
        ]
    return "\n".join(lines) + "\n"


def sglang_page(prompt_tokens, device_tokens, host_tokens, ttft_seconds, retractions):
    """Return the page of a server with two data-parallel ranks of two GPUs. Each GPU repeats its rank's figures."""
    lines = [
        f'sglang:prompt_tokens_total{{is_streaming="true",model_name="m"}} {prompt_tokens}',
        f'sglang:cached_tokens_total{{cache_source="device",model_name="m"}} {device_tokens}',
        f'sglang:cached_tokens_total{{cache_source="host",model_name="m"}} {host_tokens}',
        *_histogram("sglang:time_to_first_token_seconds", 'is_streaming="true",model_name="m"', ttft_seconds),
    ]
    for gpu in range(4):
        labels = f'dp_rank="{gpu // 2}",moe_ep_rank="0",pp_rank="0",tp_rank="{gpu}"'
        lines.append(f"sglang:max_total_num_tokens{{{labels}}} 64000.0")
        lines.append(f"sglang:num_retracted_requests_total{{{labels}}} {retractions}")
    return "\n".join(lines) + "\n"
