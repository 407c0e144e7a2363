"""Describes a GPU by its data sheet, and finds the one that `--gpu` names: a preset or the user's TOML file."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.toml_files import read_toml
from kvsim.specs import unknown_name_message

# These limits catch a figure in the wrong unit, such as bytes or TB/s.
_Gibibytes = Annotated[float, msgspec.Meta(ge=1, le=10_000)]
_MemorySpeed = Annotated[float, msgspec.Meta(ge=30, le=1_000_000)]
_LinkSpeed = Annotated[float, msgspec.Meta(ge=0.01, le=100_000)]
_Teraflops = Annotated[float, msgspec.Meta(ge=1, le=1_000_000)]


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """A GPU's data sheet. FLOPS are for dense weights, and link speeds are for one direction."""

    name: str = ""
    architecture: Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna", "cdna4"] | None = None
    """Decides which kernels the engine uses, and so their speed and the format of a latent or sparse cache."""
    memory_gib: _Gibibytes
    memory_gb_per_second: _MemorySpeed
    bf16_tflops: _Teraflops
    fp8_tflops: _Teraflops | None = None
    int8_tflops: _Teraflops | None = None
    fp4_tflops: _Teraflops | None = None
    gpu_link_gb_per_second: _LinkSpeed | None = None
    """The speed of the direct link between GPUs, such as NVLink. If None, the GPUs talk over the host link."""
    linked_gpus: Annotated[int, msgspec.Meta(ge=1)] = 8
    """How many GPUs that link connects. A larger group has to talk over the network."""
    gpus_per_machine: Annotated[int, msgspec.Meta(ge=1)] = 8
    """How many GPUs share one operating system, and so one host memory."""
    host_link_gb_per_second: _LinkSpeed = 32
    """The speed of the link to host memory, which is usually PCIe."""
    disk_gb_per_second: _LinkSpeed = 7
    """The disk's read speed for a whole replica. The default is one NVMe drive on four lanes of PCIe 4."""

    def flops(self, dtype: str) -> float:
        """Return the peak operations a second with weights of this type.

        If the GPU has no arithmetic for the type, kernels convert the weights to bf16 as they read them.
        """
        if dtype == "fp32":
            return 1e12 * (self.bf16_tflops / 2)
        native_tflops = {"fp8": self.fp8_tflops, "int8": self.int8_tflops, "fp4": self.fp4_tflops}
        return 1e12 * (native_tflops.get(dtype) or self.bf16_tflops)


@cache
def gpu_presets() -> dict[str, Gpu]:
    """Return the GPUs of gpus.toml, by their short names."""
    return msgspec.toml.decode((files("kvsim.hardware") / "gpus.toml").read_bytes(), type=dict[str, Gpu])


def find_gpu(name: str | Path) -> Gpu:
    """Return the GPU in a TOML file, or the preset of that name in any usual spelling (H100, h100_sxm, "RTX 4090")."""
    if Path(name).is_file() or Path(name).suffix.lower() == ".toml":
        gpu = read_toml(name, Gpu)
        return msgspec.structs.replace(gpu, name=gpu.name or str(name))
    presets = gpu_presets()
    for short_name, gpu in presets.items():
        if _normalized(str(name)) in (_normalized(short_name), _normalized(gpu.name)):
            return gpu
    raise KvsimError(unknown_name_message("GPU", str(name), presets) + "; or give the path of a TOML file")


def _normalized(name: str) -> str:
    """Return a GPU's name in lower case, without its brand, its form factor or any punctuation."""
    return re.sub(r"nvidia|amd|geforce|rtx|sxm\d?|[\W_]", "", name.lower())
