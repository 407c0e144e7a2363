"""Fits the memory that an engine keeps back, and sets kvsim's weights and caches beside engines' start-up logs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import measurements
import numpy as np
import pandas as pd
from scipy.optimize import nnls

from kvsim.hardware.deployment import Deployment, deploy, find_gpu
from kvsim.hardware.reserve import Reserve, fitted_reserve, largest_step_sizes
from kvsim.models.config import find_model
from kvsim.report.table import TextTable
from kvsim.text import NULL, Numeral

GIB = 1 << 30


@dataclass(frozen=True)
class StartUpLog:
    """Bytes are those on each GPU, and NaN where the log has none."""

    deployment: Deployment
    weight_bytes: float
    cache_bytes: float

    @property
    def usable_bytes(self) -> float:
        return self.deployment.gpu.memory_gib * GIB * self.deployment.gpu_memory_utilization

    @property
    def step(self) -> tuple[int, int]:
        return self.deployment.max_num_batched_tokens, self.deployment.max_num_seqs

    @property
    def reserved_bytes(self) -> float:
        weights = self.deployment.weight_bytes_per_gpu if math.isnan(self.weight_bytes) else self.weight_bytes
        return self.usable_bytes - weights - self.cache_bytes

    def our_cache_bytes(self, reserve: Reserve) -> float:
        reserved = reserve.total(self.deployment.placement, *self.step)
        return self.usable_bytes - self.deployment.weight_bytes_per_gpu - reserved


def start_up_logs(folder: Path) -> list[StartUpLog]:
    found = []
    for row in pd.read_csv(folder / "capacities.csv").itertuples():
        model = find_model(row.model, None if pd.isna(row.kv_dtype) else row.kv_dtype)
        assert model
        share = None if pd.isna(row.gpu_memory_utilization) else row.gpu_memory_utilization
        budget = re.search(r"budget of (\d+)", str(row.note))
        limits = share, None, int(budget[1]) if budget else None
        layout = {"data_parallel_size": row.dp, "expert_parallel": row.dp > 1, "engine": row.engine.split()[0].lower()}
        deployment = deploy(model, find_gpu(row.gpu), row.tp, None, *limits, **layout)
        of_its_tokens = row.logged_tokens * deployment.model.bytes_per_token / row.tp
        cache = of_its_tokens if pd.isna(row.cache_gib) else row.cache_gib * GIB
        found.append(StartUpLog(deployment, row.weights_gib * GIB, cache))
    # The one small GPU, with its small steps, is that of a run in vllm-requests.csv.
    setup = measurements.REQUEST_LOG_SET_UPS["RTX4090/Llama-3.1-8B"]
    small, blocks = measurements.deployment_of(setup.model, setup.gpu, 1), setup.capacity
    return [*found, StartUpLog(small, math.nan, blocks * small.layout(measurements.BLOCK_SIZE).slot_bytes)]


def fit(logs: Sequence[StartUpLog]) -> Reserve:
    """To vLLM with one rank. The single logs of SGLang and of several ranks are kept to check their rules against."""
    plain = [log for log in logs if log.deployment.engine == "vllm" and log.deployment.data_parallel_size == 1]
    known = [log for log in plain if not math.isnan(log.cache_bytes)]
    terms = np.array([[GIB, *largest_step_sizes(log.deployment.placement, *log.step)] for log in known])
    found = nnls(terms, np.array([log.reserved_bytes for log in known]))[0]
    return Reserve(*(float(f"{value:.3g}") for value in found * [GIB, 1, 1]))


def comparison(logs: Sequence[StartUpLog], reserve: Reserve) -> str:
    def shown(value: float, form: str) -> Numeral:
        return NULL if math.isnan(value) else Numeral(format(value, form))

    rows = []
    for log in logs:
        deployment, cache = log.deployment, log.our_cache_bytes(reserve)
        unseen = log.our_cache_bytes(
            fit([other for other in logs if other.deployment.model_name != deployment.model_name])
        )
        rows.append(
            [
                deployment.model_name,
                f"{deployment.placement.expert_gpus} × {deployment.gpu.name}"
                + ", data-parallel" * deployment.ranks_step_together
                + ", SGLang" * (deployment.engine == "sglang"),
                shown(deployment.gpu_memory_utilization, "g"),
                shown(deployment.weight_bytes_per_gpu / GIB, ".1f"),
                shown(deployment.weight_bytes_per_gpu / log.weight_bytes - 1, "+z.1%"),
                shown(cache / GIB, ".1f"),
                shown((cache - log.cache_bytes) / GIB, "+z.1f"),
                shown((unseen - log.cache_bytes) / GIB, "+z.1f"),
                shown(unseen / log.cache_bytes - 1, "+z.0%"),
            ]
        )
    headings = ["model", "GPUs", "share", "weights", "error", "cache", "error", "error, model left out", "as a share"]
    return TextTable(headings, rows).markdown()


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace kvsim/hardware/reserve.toml and results/hardware/capacities.md.")
def main(folder: Path, write: bool) -> None:
    logs = start_up_logs(folder)
    reserve = fit(logs) if write else fitted_reserve()
    if write:
        measurements.write_constants("reserve.toml", reserve, "fit_reserve.py. `Reserve` in reserve.py")
    about = (
        "kvsim's GiB on each GPU, and their errors against what engines logged as they started. Nothing is fitted for "
        "the weights. The last two columns are from a reserve that was fitted without that model's logs."
    )
    measurements.report("capacities", "Weights and caches", "fit-reserve", [about, comparison(logs, reserve)], write)


if __name__ == "__main__":
    main()
