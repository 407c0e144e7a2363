"""A measured time as a mix of steps, which a fit can price thousands of times where a simulation would be slow."""

import math
from typing import NamedTuple

from kvsim.hardware.roofline import Floats, Roofline


class StepMix(NamedTuple):
    """How often a rank pays each term of the step time. Ranks that step together are taken as equally busy."""

    decode_steps: float = 0
    decode_tokens: float = 0
    prefill_steps: float = 0
    prefill_tokens: float = 0
    requests: float = 0
    kv_reads: float = 0
    attention_pairs: float = 0
    prefix_reads: float = 0
    span_reads: float = 0
    span_pairs: float = 0
    fronts: float = 0
    front_tokens: float = 0


def seconds(mixes: Floats, roofline: Roofline) -> Floats:
    """`mixes` has a `StepMix` in each row."""
    decode_steps, decode_tokens, prefill_steps, prefill_tokens, *counts = mixes.T
    decode, prefill = roofline.decode_step(decode_tokens), roofline.prefill_step(prefill_tokens)
    if roofline.placement.ranks_step_together:
        decode = decode + roofline.expert_step(roofline.placement.ranks * decode_tokens)
        prefill = prefill + roofline.expert_step(roofline.placement.ranks * prefill_tokens)
    attention = roofline.kv_read, roofline.attention_pair, roofline.prefix_read, roofline.span_read, roofline.span_pair
    terms = zip(counts, (roofline.request, *attention, roofline.front, roofline.front_token), strict=True)
    return decode_steps * decode + prefill_steps * prefill + sum(count * each for count, each in terms)


def _pairs_within(span: int, tokens: float) -> float:
    """Of a prompt's tokens, each with at most `span` up to itself."""
    rising = min(span, tokens)
    return rising * (rising + 1) / 2 + (tokens - rising) * span


def prompts_alone(prompts: float, tokens: float, budget: float, span: int) -> StepMix:
    """The time to the last first token of some prompts on an idle engine."""
    steps, chunks = math.ceil(prompts * tokens / budget), math.ceil(tokens / budget)
    return StepMix(
        prefill_steps=steps,
        prefill_tokens=prompts * tokens / steps,
        requests=prompts * chunks,
        attention_pairs=prompts * tokens * (tokens + 1) / 2,
        prefix_reads=prompts * tokens * (chunks - 1) / 2,
        span_pairs=prompts * _pairs_within(span, tokens),
        fronts=1,
        front_tokens=tokens,
    )


def decodes_alone(batch: float, prompt: float, output: float, span: int, drafts: int) -> StepMix:
    """A step in the middle of their outputs."""
    spanned = (_pairs_within(span, prompt + output) - _pairs_within(span, prompt)) / output
    reads = batch * (prompt + output / 2)
    return StepMix(1, batch * (1 + drafts), requests=batch, kv_reads=reads, span_reads=batch * spanned)


def with_prefills(decodes: StepMix, prompt: float, steps: float, budget: float, span: int, in_waves: bool) -> StepMix:
    """The mean of a request's `steps`, during which each of the others is replaced and prefills once.

    Requests of equal lengths finish in waves, so that their successors' prompts share steps.
    """
    together = min(max(budget / prompt, 1), decodes.requests) if in_waves else 1
    others = (decodes.requests - together) / steps
    chunks = prompt / budget if in_waves else math.ceil(prompt / budget)
    prefill_steps = min(others * chunks, 1)
    return decodes._replace(
        decode_steps=1 - prefill_steps,
        prefill_steps=prefill_steps,
        prefill_tokens=others * prompt / prefill_steps + decodes.decode_tokens if others else 0,
        attention_pairs=others * prompt * (prompt + 1) / 2,
        span_pairs=others * _pairs_within(span, prompt),
    )
