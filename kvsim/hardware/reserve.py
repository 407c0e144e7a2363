"""Estimates the memory that an engine reserves on each GPU for running steps, which the KV cache cannot use.

At start-up vLLM runs its largest possible step once, and leaves room for the peak that it sees.
"""

from functools import cache
from importlib.resources import files

import msgspec

from kvsim.hardware.placement import Placement


class Reserve(msgspec.Struct, frozen=True):
    """The three coefficients of the reserved memory. They are fitted to the sizes that engines logged at start-up."""

    fixed_bytes: float
    """The memory of the GPU runtime, and of the buffers for communication between GPUs."""
    logit_bytes: float
    """The bytes for each logit. The sampler copies and sorts the logits in 32 bits, so this is well above 4."""
    activation_bytes: float
    """The bytes for each number in the hidden states of a step's tokens."""

    def total(self, placement: Placement, token_budget: int, max_num_seqs: int) -> float:
        """Return the bytes that are reserved on each GPU, out of the engine's share of its memory."""
        num_logits, num_activations = largest_step_sizes(placement, token_budget, max_num_seqs)
        return self.fixed_bytes + self.logit_bytes * num_logits + self.activation_bytes * num_activations


def largest_step_sizes(placement: Placement, token_budget: int, max_num_seqs: int) -> tuple[float, float]:
    """Return how many numbers the largest step has in its logits, and how many in its hidden states.

    Every GPU holds all of both. Both are 0 for SGLang, whose steps use memory outside the engine's share.
    """
    if placement.engine == "sglang":
        return 0, 0
    shape = placement.shape
    num_logits = min(max_num_seqs, token_budget) * shape.vocabulary
    num_tokens = token_budget * placement.ranks_served
    return num_logits, num_tokens * shape.hidden_size * shape.residual_streams


@cache
def fitted_reserve() -> Reserve:
    """Return the coefficients that kvsim ships, which scripts/fit_reserve.py fits."""
    return msgspec.toml.decode((files("kvsim.hardware") / "reserve.toml").read_bytes(), type=Reserve)
