"""Fits the memory that an engine reserves for its steps, and compares kvsim's sizes with engines' start-up logs.

FOLDER holds the measurements that docs/hardware.md lists.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import fit_outputs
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


@dataclass(frozen=True, kw_only=True)
class StartUpLog:
    """The sizes that a real engine logged as it started. They are for one GPU, and NaN if the log lacks them."""

    deployment: Deployment
    """kvsim's model of the same server."""
    weight_bytes: float
    cache_bytes: float

    @property
    def engine_bytes(self) -> float:
        """The engine's share of the GPU's memory."""
        return self.deployment.gpu.memory_gib * GIB * self.deployment.gpu_memory_utilization

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The most tokens and the most requests in a step."""
        return self.deployment.max_num_batched_tokens, self.deployment.max_num_seqs

    @property
    def reserved_bytes(self) -> float:
        """What the real engine used for neither weights nor cache. If the log lacks the weights, kvsim's stand in."""
        weight_bytes = self.deployment.weight_bytes_per_gpu if math.isnan(self.weight_bytes) else self.weight_bytes
        return self.engine_bytes - weight_bytes - self.cache_bytes

    @property
    def weight_error(self) -> float:
        """The relative error of kvsim's size for the weights."""
        return self.deployment.weight_bytes_per_gpu / self.weight_bytes - 1

    def predicted_cache_bytes(self, reserve: Reserve) -> float:
        """Return the cache size that kvsim gives this server with these coefficients."""
        reserved_bytes = reserve.total(self.deployment.placement, *self.batch_limits)
        return self.engine_bytes - self.deployment.weight_bytes_per_gpu - reserved_bytes


def start_up_logs(folder: Path) -> list[StartUpLog]:
    """Return the logs of capacities.csv, and one more from the only small GPU that was measured."""
    logs = []
    for row in pd.read_csv(folder / "capacities.csv").itertuples():
        model = find_model(row.model, None if pd.isna(row.kv_dtype) else row.kv_dtype)
        assert model
        token_budget = re.search(r"budget of (\d+)", str(row.note))
        deployment = deploy(
            model,
            find_gpu(row.gpu),
            tensor_parallel_size=row.tp,
            gpu_memory_utilization=None if pd.isna(row.gpu_memory_utilization) else row.gpu_memory_utilization,
            max_num_batched_tokens=int(token_budget[1]) if token_budget else None,
            data_parallel_size=row.dp,
            expert_parallel=row.dp > 1,
            engine=row.engine.split()[0].lower(),
        )
        if pd.isna(row.cache_gib):
            cache_bytes = row.logged_tokens * deployment.model.bytes_per_token / row.tp
        else:
            cache_bytes = row.cache_gib * GIB
        logs.append(StartUpLog(deployment=deployment, weight_bytes=row.weights_gib * GIB, cache_bytes=cache_bytes))
    return [*logs, small_gpu_log()]


def small_gpu_log() -> StartUpLog:
    """Return the cache size of the RTX 4090 in vllm-requests.csv, which shows the reserve for small steps."""
    setup = measurements.REQUEST_LOG_SETUPS["RTX4090/Llama-3.1-8B"]
    deployment = measurements.deployment_of(setup.model, setup.gpu, num_gpus=1)
    cache_bytes = setup.capacity * deployment.layout(measurements.BLOCK_SIZE).slot_bytes
    return StartUpLog(deployment=deployment, weight_bytes=math.nan, cache_bytes=cache_bytes)


def fit(logs: Sequence[StartUpLog]) -> Reserve:
    """Return the coefficients that best fit the logs of vLLM with one rank.

    There is one log each of SGLang and of data-parallel ranks. They stay out of the fit, as a check of their rules.
    """
    usable_logs = [
        log
        for log in logs
        if log.deployment.engine == "vllm" and log.deployment.data_parallel_size == 1
        if not math.isnan(log.cache_bytes)
    ]
    # The fixed term is fitted in GiB, so that the three columns have similar sizes.
    terms = np.array([[GIB, *largest_step_sizes(log.deployment.placement, *log.batch_limits)] for log in usable_logs])
    (fixed_gib, logit_bytes, activation_bytes), _ = nnls(terms, np.array([log.reserved_bytes for log in usable_logs]))
    return Reserve(
        fixed_bytes=float(f"{fixed_gib * GIB:.3g}"),
        logit_bytes=float(f"{logit_bytes:.3g}"),
        activation_bytes=float(f"{activation_bytes:.3g}"),
    )


def held_out_cache_bytes(log: StartUpLog, logs: Sequence[StartUpLog]) -> float:
    """Return the cache size that kvsim gives a server if the reserve is fitted without any log of its model."""
    other_models = [other for other in logs if other.deployment.model_name != log.deployment.model_name]
    return log.predicted_cache_bytes(fit(other_models))


def describe_gpus(deployment: Deployment) -> str:
    """Return a server's GPUs in words, with anything unusual about its layout or engine."""
    words = [f"{deployment.placement.expert_gpus} × {deployment.gpu.name}"]
    if deployment.ranks_step_together:
        words.append("data-parallel")
    if deployment.engine == "sglang":
        words.append("SGLang")
    return ", ".join(words)


def comparison_table(logs: Sequence[StartUpLog], reserve: Reserve) -> str:
    """Return a Markdown table of kvsim's sizes and their errors, with a row for each log."""

    def cell(value: float, format_spec: str) -> Numeral:
        return NULL if math.isnan(value) else Numeral(format(value, format_spec))

    rows = []
    for log in logs:
        cache_bytes = log.predicted_cache_bytes(reserve)
        held_out_bytes = held_out_cache_bytes(log, logs)
        rows.append(
            {
                "model": log.deployment.model_name,
                "GPUs": describe_gpus(log.deployment),
                "memory share": cell(log.deployment.gpu_memory_utilization, "g"),
                "weights, GiB": cell(log.deployment.weight_bytes_per_gpu / GIB, ".1f"),
                "error of weights": cell(log.weight_error, "+z.1%"),
                "cache, GiB": cell(cache_bytes / GIB, ".1f"),
                "error of cache, GiB": cell((cache_bytes - log.cache_bytes) / GIB, "+z.1f"),
                "held-out error, GiB": cell((held_out_bytes - log.cache_bytes) / GIB, "+z.1f"),
                "held-out error": cell(held_out_bytes / log.cache_bytes - 1, "+z.0%"),
            }
        )
    return TextTable(list(rows[0]), [list(row.values()) for row in rows]).markdown()


def page(logs: Sequence[StartUpLog], reserve: Reserve) -> list[str]:
    """Return the paragraphs of results/hardware/capacities.md."""
    worst_weight_error = np.nanmax([abs(log.weight_error) for log in logs])
    worst_cache_error = np.nanmax([abs(held_out_cache_bytes(log, logs) - log.cache_bytes) for log in logs])
    return [
        "# Does kvsim give the KV cache the right size?",
        "kvsim gives the cache whatever memory the weights and the engine's own reserve leave. This page compares its "
        f"sizes with those that {len(logs)} real servers logged as they started. The weights, for which nothing is "
        f"fitted, are within {worst_weight_error:.0%}. The cache is within {worst_cache_error / GIB:.0f} GiB on each "
        "GPU, even for a model that the reserve was not fitted to. That is a large share only where the weights nearly "
        "fill the GPU.",
        "Sizes in the table are kvsim's, for one GPU. A positive error means that kvsim's size is larger than the "
        "logged one, and a dash means that the log does not give it. The *held-out* errors are the cache's, when the "
        "reserve is fitted without any log of that model.",
        comparison_table(logs, reserve),
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace kvsim/hardware/reserve.toml and results/hardware/capacities.md.")
def main(folder: Path, write: bool) -> None:
    logs = start_up_logs(folder)
    reserve = fit(logs) if write else fitted_reserve()
    if write:
        fit_outputs.write_constants("reserve.toml", reserve, script="fit_reserve.py")
    fit_outputs.publish_page("capacities", page(logs, reserve), make_target="fit-reserve", write=write)


if __name__ == "__main__":
    main()
