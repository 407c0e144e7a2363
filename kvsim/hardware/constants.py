"""The fitted constants of the step time. None is for one model or one GPU."""

from functools import cache
from importlib.resources import files

import msgspec


class Constants(msgspec.Struct, frozen=True):
    """All that is fitted. Efficiencies are shares of the data sheet's figure."""

    weight_read_efficiency: float
    kv_read_efficiency: float
    matmul_efficiency: float
    """At a peak of 1,000 TFLOPS, as is the next."""
    attention_efficiency: float
    peak_exponent: float
    """Faster arithmetic is harder to feed and to power: efficiency goes as the peak to minus this power."""
    idle_queries: float
    """A chunk attends to its prefix as if it had this many more tokens, since a short one cannot fill the GPU."""
    latent_heads: float
    """A decode of a latent cache multiplies whole tiles, as if each GPU had at least this many heads.

    That is on Blackwell. Other GPUs' tiles are taken as half as tall, as Hopper's are.
    """
    expert_efficiency: float
    """Of the experts' arithmetic, beside that of dense layers."""
    expert_exponent: float
    """Some experts are popular, so n tokens reach as many as n to this power would under uniform routing."""
    expert_idle_tokens: float
    """Each expert that is reached multiplies as if for this many more tokens, which fill its last tile."""
    expert_idle_width: float
    """A GPU's slice of an expert takes as long as if it were this much wider, so that thin slices are slow."""
    link_efficiency: float
    activation_passes: float
    """How often a layer reads or writes a token's hidden state, outside its matrix products."""
    layer_us: float
    routing_us: float
    """For each expert of each layer, which is scored, sorted and given its tokens."""
    quantizing_us: float
    """For each layer whose dense weights are narrow, since its activations must be narrowed too."""
    all_reduce_us: float
    """For each doubling of the GPUs."""
    launch_us: float
    """A layer's least time in a step with a prompt, where the CPU launches kernels one by one."""
    request_us: float
    exchange_us: float
    """For each layer, where ranks send their tokens to one another's experts and back."""
    network_us: float
    """Added to each all-reduce, and to each way of an exchange, between machines."""
    front_us: float
    """Outside the engine: reading a request, handing it over, and waiting out the step that is already planned."""
    sglang_front_us: float
    blackwell_overhead: float
    """A layer's fixed costs on it, over those elsewhere."""
    hopper_fp8_slowdown: float
    """Of reading an fp8 cache on it, byte for byte, beside a 16-bit one."""
    cdna_slowdown: float
    """Of all kernels on AMD's GPUs before the MI355X."""


@cache
def fitted_constants() -> Constants:
    return msgspec.toml.decode((files("kvsim.hardware") / "constants.toml").read_bytes(), type=Constants)
