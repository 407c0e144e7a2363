"""A set-up and its runs, as the `Plan` that a reader gets."""

import math
import statistics
from collections.abc import Sequence

from kvsim import text
from kvsim.analysis.levers.in_engine import host_gib
from kvsim.analysis.planning.launch import launch_lines
from kvsim.analysis.planning.result import Plan, Speed
from kvsim.analysis.planning.search import IDLE
from kvsim.hardware.engines import ENGINES
from kvsim.models.config import find_model
from kvsim.provenance import repeating_flags
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import summarise


def describe_plan(
    scenario: Scenario, rows: Sequence[SimulationRow], seeds: Sequence[int], dollars: float, developers: int | None
) -> Plan:
    """`seeds` are those that confirmed it, less the command's."""
    setup = scenario.setup
    flags = repeating_flags(scenario.workload.trace, scenario.seed, setup.given())
    return Plan(
        _title(scenario),
        str(setup.model),
        str(setup.gpu),
        scenario.gpus or 0,
        setup.replicas,
        setup.prefill_replicas,
        round(host_gib(scenario) or 0),
        round(dollars, 2),
        round(dollars / developers, 2) if developers else None,
        speed_of(rows),
        [scenario.seed + seed for seed in seeds],
        _quality_changes(scenario),
        flags,
        launch_lines(scenario),
        scenario.engine.step_time.source,
        summarise([scenario], rows).assumptions,
        setup,
    )


def speed_of(rows: Sequence[SimulationRow]) -> Speed:
    def mean(name: str) -> float | None:
        known = [value for row in rows if (value := getattr(row.measures, name)) is not None]
        return statistics.fmean(known) if known else None

    return Speed(
        mean("mean_ttft_seconds") or 0,
        mean("p90_ttft_seconds") or 0,
        tpot := mean("mean_tpot_seconds"),
        mean("p90_tpot_seconds"),
        1 / tpot if tpot else None,
        mean("requests_per_hour") or 0,
        mean("token_hit_rate"),
    )


def _quality_changes(scenario: Scenario) -> list[str]:
    setup, own = scenario.setup, find_model(scenario.setup.model)
    assert own and own.shape
    cache = [f"an {setup.kv_dtype} cache"] if setup.kv_dtype not in (None, own.kv_dtype, "bf16", "fp16", "fp32") else []
    weights = [f"{setup.weight_dtype} weights"] if setup.weight_dtype not in (None, own.shape.weight_dtype) else []
    return cache + weights + ["a shorter context"] * ((setup.max_model_len or math.inf) < (own.context_length or 0))


def _title(scenario: Scenario) -> str:
    setup, engine = scenario.setup, scenario.engine

    def workers(side: Setup, noun: str) -> str:
        ranks = f" × DP {side.data_parallel_size}" * (side.data_parallel_size > 1)
        return f"{text.count(side.replicas, noun)} of TP {side.tensor_parallel_size}{ranks}"

    parts = [workers(engine.entry.setup, "prefill worker")] if engine.prefill else []
    parts += [workers(engine.setup, "decode worker" if engine.prefill else "replica")]
    parts += ["expert parallel"] * setup.enable_expert_parallel + [f"{setup.kv_dtype} cache"] * bool(setup.kv_dtype)
    where = "shared pool" if engine.setup.shared_pool and not engine.setup.host_memory else "host memory"
    parts += [f"{gib:,} GiB of {where}"] if (gib := round(host_gib(scenario) or 0)) else []
    parts += [text.count(setup.speculative_tokens, "draft token")] * bool(setup.speculative_tokens)
    parts += [f"at most {setup.max_num_seqs} sequences"] * bool(setup.max_num_seqs)
    parts += [text.retention(interval)] if (interval := setup.prefix_cache_retention_interval) else []
    parts += [f"{engine.admission.name} admission"] * (engine.admission.name != "fcfs")
    parts += [f"{engine.router.name} router"] * (engine.router.name != DEFAULT_ROUTER)
    return f"{setup.model} on {scenario.gpus} × {engine.setup.gpu}, {ENGINES[setup.engine]}: {', '.join(parts)}"


def limited_by(row: SimulationRow, multiples: dict[str, float]) -> str:
    measures = row.measures
    if max(multiples, key=multiples.__getitem__) == "tpot":
        return "decode"
    # On an idle engine, the wait is the time to tokenize a prompt.
    waits = measures.busy_share > IDLE and (measures.mean_wait_seconds or 0) > (measures.mean_ttft_seconds or 0) / 2
    return "queue" if waits else "prefill"
