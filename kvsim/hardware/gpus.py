"""A GPU's figures, from a preset or a user's TOML file."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.step_time import read_toml
from kvsim.specs import unknown

# The limits catch a wrong unit, such as bytes or TB/s.
_Gibibytes = Annotated[float, msgspec.Meta(ge=1, le=10_000)]
_MemorySpeed = Annotated[float, msgspec.Meta(ge=30, le=1_000_000)]
_LinkSpeed = Annotated[float, msgspec.Meta(ge=0.01, le=100_000)]
_Teraflops = Annotated[float, msgspec.Meta(ge=1, le=1_000_000)]


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    name: str = ""
    architecture: Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna", "cdna4"] | None = None
    """It picks the engine's kernels: their speed, and how a latent or sparse cache is kept."""
    memory_gib: _Gibibytes
    memory_gb_per_second: _MemorySpeed
    bf16_tflops: _Teraflops
    fp8_tflops: _Teraflops | None = None
    int8_tflops: _Teraflops | None = None
    fp4_tflops: _Teraflops | None = None
    gpu_link_gb_per_second: _LinkSpeed | None = None
    """To the other GPUs. Without a link of their own, they talk over the host's."""
    linked_gpus: Annotated[int, msgspec.Meta(ge=1)] = 8
    """That this link joins. More talk over the network."""
    host_link_gb_per_second: _LinkSpeed = 32
    disk_gb_per_second: _LinkSpeed = 7
    """For a whole replica. The default is one NVMe drive on four lanes of PCIe 4."""

    def flops(self, dtype: str) -> float:
        """Weights of a type that the GPU cannot multiply are widened to bf16 as they are read."""
        native = {"fp8": self.fp8_tflops, "int8": self.int8_tflops, "fp4": self.fp4_tflops}
        return 1e12 * (self.bf16_tflops / 2 if dtype == "fp32" else native.get(dtype) or self.bf16_tflops)


@cache
def gpu_presets() -> dict[str, Gpu]:
    return msgspec.toml.decode((files("kvsim.hardware") / "gpus.toml").read_bytes(), type=dict[str, Gpu])


def find_gpu(name: str | Path) -> Gpu:
    """A preset, however it is spelled (H100, h100_sxm, "RTX 4090"), or a TOML file."""
    if Path(name).is_file() or Path(name).suffix.lower() == ".toml":
        gpu = read_toml(name, Gpu)
        return msgspec.structs.replace(gpu, name=gpu.name or str(name))
    presets = gpu_presets()
    for key, gpu in presets.items():
        if _plain(str(name)) in (_plain(key), _plain(gpu.name)):
            return gpu
    raise KvsimError(unknown("GPU", str(name), presets) + "; or give the path of a TOML file")


def _plain(name: str) -> str:
    return re.sub(r"nvidia|amd|geforce|rtx|sxm\d?|[\W_]", "", name.lower())
