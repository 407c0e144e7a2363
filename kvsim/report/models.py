"""The output of `kvsim models`: the models and GPUs that kvsim knows by name."""

from collections.abc import Mapping

from kvsim.hardware.catalog import Catalog, ListedModel
from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import say
from kvsim.text import number

_MODEL_COLUMNS: Columns[ListedModel] = {
    "--model": lambda model: model.name,
    "layers": lambda model: ", ".join(f"{count} {kind}" for kind, count in model.layers.items()),
    "weights": lambda model: model.weight_dtype,
    "GiB": lambda model: number(model.weight_bytes / 2**30),
    "context": lambda model: number(model.context_length),
    "cache": lambda model: model.kv_dtype,
    "bytes a token": lambda model: number(model.bytes_per_token),
    "MiB a checkpoint": lambda model: number(model.checkpoint_bytes / 2**20 or None),
    "fewest GPUs": lambda model: number(model.least_gpus),
}


def _gpu_table(gpus: Mapping[str, Gpu]) -> TextTable:
    """Return a table of the GPUs, which are given by the name that --gpu takes."""
    columns: Columns[str] = {
        "--gpu": lambda preset: preset,
        "name": lambda preset: gpus[preset].name,
        "GiB": lambda preset: number(gpus[preset].memory_gib),
        "GB/s": lambda preset: number(gpus[preset].memory_gb_per_second),
        "bf16 TFLOPS": lambda preset: number(gpus[preset].bf16_tflops),
        "fp8": lambda preset: number(gpus[preset].fp8_tflops),
        "fp4": lambda preset: number(gpus[preset].fp4_tflops),
    }
    return TextTable.of(gpus, columns)


def print_catalog(catalog: Catalog) -> None:
    """Print a table of the models, and a table of the GPUs."""
    TextTable.of(catalog.models, _MODEL_COLUMNS).print()
    say()
    say(
        f"Sizes are those on one {catalog.gpu}. The last column is the fewest GPUs that hold the weights and "
        "one full context, with tensor parallelism. A model with sliding windows or recurrent layers can resume a "
        "prefix only at a checkpoint. --model also takes a name on the Hugging Face hub, or the path of a config.json."
    )
    say()
    _gpu_table(gpu_presets()).print()
