"""Defines the constants of the step-time formula in roofline.py, and loads their fitted values from constants.toml."""

from functools import cache
from importlib.resources import files

import msgspec


class Constants(msgspec.Struct, frozen=True):
    """Every number in the step-time formula that is fitted to measurements.

    All models and GPUs share one set. Only the last four constants are specific to a GPU architecture. An efficiency
    is the share of the data sheet's figure that real kernels reach, and names that end in `_us` are in microseconds.
    """

    weight_read_efficiency: float
    """The share of the memory bandwidth that is reached when reading weights."""
    kv_read_efficiency: float
    """The share of the memory bandwidth that is reached when reading the KV cache."""
    matmul_efficiency: float
    """The share of peak FLOPS that dense layers reach, on a GPU whose peak is 1,000 TFLOPS."""
    attention_efficiency: float
    """The share of peak FLOPS that attention reaches, on a GPU whose peak is 1,000 TFLOPS."""
    peak_exponent: float
    """Efficiency is proportional to `peak ** -peak_exponent`: a faster GPU is harder to feed with data and power."""
    idle_queries: float
    """A short chunk cannot fill the GPU, so every chunk attends to its prefix as if it had this many more tokens."""
    latent_heads: float
    """Latent attention (MLA) decodes in whole tiles, so it costs as if each GPU had at least this many heads.

    The value is for Blackwell. Other GPUs are taken to have tiles half as tall, as Hopper does.
    """
    expert_efficiency: float
    """The speed of the experts' matrix products, as a share of the dense layers' speed."""
    expert_exponent: float
    """Some experts are popular, so n tokens reach only as many as `n ** expert_exponent` uniformly routed tokens."""
    expert_idle_tokens: float
    """Each expert that receives any token computes this many more, which are the padding of its last tile."""
    expert_idle_width: float
    """Thin slices of an expert are inefficient, so a GPU's slice takes as long as if it were this much wider."""
    link_efficiency: float
    """The share of the bandwidth between GPUs that all-reduces and exchanges of tokens reach."""
    activation_passes: float
    """How many times a layer reads or writes a token's hidden state, outside its matrix products."""
    layer_us: float
    """The fixed cost of a layer in every step."""
    routing_us: float
    """The cost of each expert in each layer: scoring it, sorting, and gathering its tokens."""
    quantizing_us: float
    """The extra cost of a layer whose dense weights are quantized, since its activations must be quantized too."""
    all_reduce_us: float
    """The latency that each doubling of the tensor-parallel size adds to an all-reduce."""
    launch_us: float
    """The least time of a layer in a step with a prefill, in which the CPU launches kernels one by one."""
    verifying_us: float
    """The fixed cost of a step with speculation: accepting or rejecting drafts, which the CPU has to wait for."""
    expansion_passes: float
    """How many times a chunk reads or writes the keys and values that it expands from its prefix's latent entries."""
    request_us: float
    """The cost of each request in a step, such as sampling."""
    exchange_us: float
    """The fixed cost in each layer of sending tokens to other data-parallel ranks' experts and back."""
    network_us: float
    """The latency that the network between machines adds to an all-reduce, and to each direction of an exchange."""
    front_us: float
    """vLLM's fixed delay outside the engine: parsing a request, passing it on, and returning its first token."""
    sglang_front_us: float
    """The same for SGLang."""
    tokenizing_us: float
    """The time to tokenize and hash one token of a prompt."""
    handover_us: float
    """The further delay with prefill workers: a request passes a proxy and two servers, which must find each other."""
    blackwell_overhead: float
    """A layer's fixed costs on Blackwell, as a multiple of those on other GPUs."""
    hopper_fp8_slowdown: float
    """How many times longer Hopper takes to read a byte of an fp8 cache than a byte of a 16-bit cache."""
    amd_latent_slowdown: float
    """How many times longer a prefill's latent attention takes on AMD's GPUs, for the same data sheet figures."""
    cdna_slowdown: float
    """How many times longer all kernels take on AMD's GPUs before the MI355X, for the same data sheet figures."""


@cache
def fitted_constants() -> Constants:
    """Return the constants that kvsim ships, which scripts/fit_step_time.py fits."""
    return msgspec.toml.decode((files("kvsim.hardware") / "constants.toml").read_bytes(), type=Constants)
