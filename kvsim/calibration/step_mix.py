"""Describes a measured time as a mix of engine steps.

A fit tries thousands of values for its constants, which is too many to simulate. It prices a mix instead, which takes
one line of arithmetic. The mixes are only approximate, so their users correct them with a few full simulations.

Every size here may also be an array, with an entry for each request of a log.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kvsim.hardware.roofline import Floats, Roofline

# A number, or an array of them.
Amount: TypeAlias = Any


class StepMix(NamedTuple):
    """How often one rank pays each term of `StepTime`. Ranks that step together are taken to be equally busy."""

    decode_steps: Amount = 0
    """The steps in which every request decodes."""
    decode_tokens: Amount = 0
    """The tokens in each of those steps."""
    prefill_steps: Amount = 0
    """The steps that include a chunk of a prefill."""
    prefill_tokens: Amount = 0
    """The tokens in each of those steps."""
    # The rest are totals over all the steps.
    requests: Amount = 0
    kv_reads: Amount = 0
    attention_pairs: Amount = 0
    prefix_reads: Amount = 0
    span_reads: Amount = 0
    span_pairs: Amount = 0
    fronts: Amount = 0
    """How often the fixed delay of the front end is paid: 1 in a TTFT, and 0 in a TPOT."""
    front_tokens: Amount = 0
    """The tokens that the front end tokenizes."""
    handovers: Amount = 0
    """It is 1 in a TTFT with prefill workers."""

    def seconds(self, roofline: Roofline) -> Floats:
        """Return the time that these steps take by the formula."""
        decode_step = roofline.decode_step(self.decode_tokens)
        prefill_step = roofline.prefill_step(self.prefill_tokens)
        if roofline.placement.ranks_step_together:
            num_ranks = roofline.placement.ranks
            decode_step = decode_step + roofline.expert_step(num_ranks * self.decode_tokens)
            prefill_step = prefill_step + roofline.expert_step(num_ranks * self.prefill_tokens)
        return (
            self.decode_steps * decode_step
            + self.prefill_steps * prefill_step
            + self.requests * roofline.request
            + self.kv_reads * roofline.kv_read
            + self.attention_pairs * roofline.attention_pair
            + self.prefix_reads * roofline.prefix_read
            + self.span_reads * roofline.span_read
            + self.span_pairs * roofline.span_pair
            + self.fronts * roofline.front
            + self.front_tokens * roofline.front_token
            + self.handovers * roofline.handover
        )


def _span_pairs(num_tokens: Amount, span: int) -> Amount:
    """Return the query-key pairs among a context's first tokens, if each attends to at most `span` tokens."""
    num_within_span = np.minimum(span, num_tokens)
    return num_within_span * (num_within_span + 1) / 2 + (num_tokens - num_within_span) * span


def prefills_alone(
    *, prompt_tokens: Amount, token_budget: float, span: int, cached_tokens: Amount = 0, num_prompts: float = 1
) -> StepMix:
    """Return the steps until the last of some equal prompts has its first token, on an otherwise idle engine."""
    new_tokens = prompt_tokens - cached_tokens
    num_steps = np.ceil(num_prompts * new_tokens / token_budget)
    chunks_per_prompt = np.ceil(new_tokens / token_budget)
    # Each chunk reads the cached prefix, and all earlier chunks of its prompt.
    prefix_reads = chunks_per_prompt * cached_tokens + new_tokens * (chunks_per_prompt - 1) / 2
    return StepMix(
        prefill_steps=num_steps,
        prefill_tokens=num_prompts * new_tokens / num_steps,
        requests=num_prompts * chunks_per_prompt,
        attention_pairs=num_prompts * new_tokens * (cached_tokens + (new_tokens + 1) / 2),
        prefix_reads=num_prompts * prefix_reads,
        span_pairs=num_prompts * (_span_pairs(prompt_tokens, span) - _span_pairs(cached_tokens, span)),
        fronts=1,
        front_tokens=prompt_tokens,
    )


def decodes_alone(*, batch: float, prompt_tokens: float, output_tokens: float, span: int, drafts: int) -> StepMix:
    """Return the mean step of a batch of equal requests that only decode."""
    span_pairs_of_output = _span_pairs(prompt_tokens + output_tokens, span) - _span_pairs(prompt_tokens, span)
    return StepMix(
        decode_steps=1,
        decode_tokens=batch * (1 + drafts),
        requests=batch,
        kv_reads=batch * (prompt_tokens + output_tokens / 2),
        span_reads=batch * span_pairs_of_output / output_tokens,
    )


def with_prefills(
    decodes: StepMix, *, prompt_tokens: float, steps_per_request: float, token_budget: float, span: int, in_waves: bool
) -> StepMix:
    """Return the mean step of a request in a closed loop, given the mean step of its batch's decodes alone.

    While the request decodes, each other request of the batch is replaced once, and its successor prefills. Requests
    that come `in_waves` fill whole steps with their prompts, and those that start with this one never delay it.
    """
    if in_waves:
        num_starting_together = min(max(token_budget / prompt_tokens, 1), decodes.requests)
        steps_per_prompt = prompt_tokens / token_budget
    else:
        num_starting_together = 1
        steps_per_prompt = np.ceil(prompt_tokens / token_budget)
    prompts_per_step = (decodes.requests - num_starting_together) / steps_per_request
    if not prompts_per_step:
        return decodes
    share_with_prefill = min(prompts_per_step * steps_per_prompt, 1)
    return decodes._replace(
        decode_steps=1 - share_with_prefill,
        prefill_steps=share_with_prefill,
        prefill_tokens=prompts_per_step * prompt_tokens / share_with_prefill + decodes.decode_tokens,
        attention_pairs=prompts_per_step * prompt_tokens * (prompt_tokens + 1) / 2,
        span_pairs=prompts_per_step * _span_pairs(prompt_tokens, span),
    )
