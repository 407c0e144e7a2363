"""The presets of models and GPUs, for the terminal."""

from kvsim.hardware.catalog import Catalog, ListedModel
from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import say
from kvsim.text import number

_MODELS: Columns[ListedModel] = {
    "--model": lambda model: model.name,
    "layers": lambda model: ", ".join(f"{count} {kind}" for kind, count in model.layers.items()),
    "weights": lambda model: model.weight_dtype,
    "GiB": lambda model: number(model.weight_bytes / 2**30),
    "context": lambda model: number(model.context_length),
    "cache": lambda model: model.kv_dtype,
    "bytes a token": lambda model: number(model.bytes_per_token),
    "MiB a checkpoint": lambda model: number(model.checkpoint_bytes / 2**20 or None),
    "least GPUs": lambda model: number(model.least_gpus),
}
_GPUS: Columns[tuple[str, Gpu]] = {
    "--gpu": lambda named: named[0],
    "name": lambda named: named[1].name,
    "GiB": lambda named: number(named[1].memory_gib),
    "GB/s": lambda named: number(named[1].memory_gb_per_second),
    "bf16 TFLOPS": lambda named: number(named[1].bf16_tflops),
    "fp8": lambda named: number(named[1].fp8_tflops),
    "fp4": lambda named: number(named[1].fp4_tflops),
}


def print_catalog(catalog: Catalog) -> None:
    TextTable.of(catalog.models, _MODELS).print()
    say()
    say(
        f"Sizes are those on one {catalog.gpu}. The least GPUs hold the weights and one whole context, by tensor "
        "parallelism. A model with windows or recurrent layers resumes a prefix only at a checkpoint. Names on the "
        "Hugging Face hub work too, and so does the path of a config.json."
    )
    say()
    TextTable.of(gpu_presets().items(), _GPUS).print()
