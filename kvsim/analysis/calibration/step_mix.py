"""A measured time as a mix of steps, which a fit can price thousands of times where a simulation would be slow."""

import math
from typing import NamedTuple

import numpy as np

from kvsim.hardware.roofline import Floats, Roofline


class StepMix(NamedTuple):
    """How often each term of the step time is paid."""

    decode_steps: float = 0
    decode_requests: float = 0
    prefill_steps: float = 0
    prefill_tokens: float = 0
    requests: float = 0
    kv_reads: float = 0
    attention_pairs: float = 0
    prefix_reads: float = 0
    span_reads: float = 0
    span_pairs: float = 0


def seconds(mixes: Floats, roofline: Roofline) -> Floats:
    """`mixes` has a `StepMix` in each row."""
    decode_steps, decode_requests, prefill_steps, prefill_tokens = mixes.T[:4]
    attention = roofline.kv_read, roofline.attention_pair, roofline.prefix_read, roofline.span_read, roofline.span_pair
    terms = np.array([roofline.request, *attention])
    steps = decode_steps * roofline.decode_step(decode_requests) + prefill_steps * roofline.prefill_step(prefill_tokens)
    return steps + mixes[:, 4:] @ terms


def _pairs_within(span: int, tokens: float) -> float:
    """Of a prompt's tokens, each with at most `span` up to itself."""
    rising = min(span, tokens)
    return rising * (rising + 1) / 2 + (tokens - rising) * span


def prompts_alone(prompts: int, tokens: float, budget: float, span: int) -> StepMix:
    """The time to the last first token of some prompts on an idle engine."""
    steps, chunks = math.ceil(prompts * tokens / budget), math.ceil(tokens / budget)
    return StepMix(
        prefill_steps=steps,
        prefill_tokens=prompts * tokens / steps,
        requests=prompts * chunks,
        attention_pairs=prompts * tokens * (tokens + 1) / 2,
        prefix_reads=prompts * tokens * (chunks - 1) / 2,
        span_pairs=prompts * _pairs_within(span, tokens),
    )


def steady_tpot(batch: float, prompt: float, output: float, budget: float, span: int, in_waves: bool) -> StepMix:
    """The mean step of a request, during whose output each of the others is replaced and prefills once.

    Requests of equal lengths finish in waves, so that their successors' prompts share steps.
    """
    together = min(max(budget / prompt, 1), batch) if in_waves else 1
    others = (batch - together) / output
    chunks = prompt / budget if in_waves else math.ceil(prompt / budget)
    prefill_steps = min(others * chunks, 1)
    prefill_tokens = others * prompt / prefill_steps + batch if others else 0
    return StepMix(
        1 - prefill_steps,
        batch,
        prefill_steps,
        prefill_tokens,
        batch,
        batch * (prompt + output / 2),
        others * prompt * (prompt + 1) / 2,
        span_reads=batch * (_pairs_within(span, prompt + output) - _pairs_within(span, prompt)) / output,
        span_pairs=others * _pairs_within(span, prompt),
    )
