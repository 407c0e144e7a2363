"""The memory that an engine keeps back on each GPU, beside weights and cache."""

from functools import cache
from importlib.resources import files

import msgspec

from kvsim.models.shape import Shape


class Reserve(msgspec.Struct, frozen=True):
    """vLLM runs its largest step once, and leaves room for it. All three are fitted to start-up logs."""

    fixed_bytes: float
    """The runtime's own, and buffers for the GPUs' links."""
    logit_bytes: float
    """For each word of the vocabulary and each sequence: the sampler copies and sorts the logits, in 32 bits."""
    activation_bytes: float
    """For each number of the hidden state and each token of the budget."""

    def total(self, shape: Shape, budget: int, sequences: int) -> float:
        logits, activations = step_numbers(shape, budget, sequences)
        return self.fixed_bytes + self.logit_bytes * logits + self.activation_bytes * activations


def step_numbers(shape: Shape, budget: int, sequences: int) -> tuple[int, int]:
    """In the largest step's logits and in its hidden states. Every GPU has all of both."""
    return min(sequences, budget) * shape.vocabulary, budget * shape.hidden_size * shape.residual_streams


@cache
def fitted_reserve() -> Reserve:
    return msgspec.toml.decode((files("kvsim.hardware") / "reserve.toml").read_bytes(), type=Reserve)
