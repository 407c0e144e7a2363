"""The memory that an engine keeps back on each GPU, beside weights and cache."""

from functools import cache
from importlib.resources import files

import msgspec

from kvsim.hardware.placement import Placement


class Reserve(msgspec.Struct, frozen=True):
    """vLLM runs its largest step once, and leaves room for it. All three are fitted to start-up logs."""

    fixed_bytes: float
    """The runtime's own, and buffers for the GPUs' links."""
    logit_bytes: float
    """For each word of the vocabulary and each sequence: the sampler copies and sorts the logits, in 32 bits."""
    activation_bytes: float
    """For each number of the hidden state and each token of the budget."""

    def total(self, placement: Placement, budget: int, sequences: int) -> float:
        """Out of the engine's share of the memory. SGLang's steps run in the rest."""
        logits, activations = step_numbers(placement, budget, sequences)
        return self.fixed_bytes + self.logit_bytes * logits + self.activation_bytes * activations


def step_numbers(placement: Placement, budget: int, sequences: int) -> tuple[float, float]:
    """In the largest step's logits and in its hidden states. Every GPU has all of both."""
    if placement.engine == "sglang":
        return 0, 0
    shape, tokens = placement.shape, budget * placement.ranks_served
    return min(sequences, budget) * shape.vocabulary, tokens * shape.hidden_size * shape.residual_streams


@cache
def fitted_reserve() -> Reserve:
    return msgspec.toml.decode((files("kvsim.hardware") / "reserve.toml").read_bytes(), type=Reserve)
