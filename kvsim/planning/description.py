"""A set-up and its runs, as the `Plan` that a reader gets."""

import math
import statistics
from collections.abc import Sequence

from kvsim import text
from kvsim.analysis import targets
from kvsim.analysis.design_search.judge import IDLE_BUSY_SHARE
from kvsim.analysis.levers.changes import host_gib
from kvsim.hardware.engines import ENGINES
from kvsim.models.config import find_model
from kvsim.planning.launch import launch_lines
from kvsim.planning.result import Plan, Speed
from kvsim.provenance import repeating_flags
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.run import SimulationRow
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import summarise
from kvsim.settings import TargetOptions


def describe_plan(
    scenario: Scenario, rows: Sequence[SimulationRow], seeds: list[int], dollars: float, developers: int | None
) -> Plan:
    """Describe a deployment from its simulations. `seeds` are the fresh seeds that confirmed it, if any did."""
    setup = scenario.setup
    return Plan(
        title=_title(scenario),
        model=str(setup.model),
        gpu=str(setup.gpu),
        gpus=scenario.gpus or 0,
        replicas=setup.replicas,
        prefill_replicas=setup.prefill_replicas,
        host_gib=round(host_gib(scenario) or 0),
        dollars_per_month=round(dollars, 2),
        dollars_per_developer=round(dollars / developers, 2) if developers else None,
        speed=speed_of(rows, setup.agents),
        confirmed_seeds=seeds,
        may_change_quality=_quality_changes(scenario),
        flags=repeating_flags(scenario.workload.trace, scenario.seed, setup.given()),
        launch=launch_lines(scenario),
        timing=scenario.engine.step_time.source,
        assumptions=summarise([scenario], rows).assumptions,
        setup=setup,
    )


def speed_of(rows: Sequence[SimulationRow], agents: int | None) -> Speed:
    """Average the rows of a deployment that has this many agents. They may be the rows of a smaller cell of it."""

    def mean(name: str) -> float | None:
        known = [value for row in rows if (value := getattr(row.measures, name)) is not None]
        return statistics.fmean(known) if known else None

    mean_tpot = mean("mean_tpot_seconds")
    cells = agents / (rows[0].agents or agents) if agents else 1
    return Speed(
        mean_ttft_seconds=mean("mean_ttft_seconds") or 0,
        p90_ttft_seconds=mean("p90_ttft_seconds") or 0,
        mean_tpot_seconds=mean_tpot,
        p90_tpot_seconds=mean("p90_tpot_seconds"),
        tokens_per_second_per_user=1 / mean_tpot if mean_tpot else None,
        requests_per_hour=cells * (mean("requests_per_hour") or 0),
        token_hit_rate=mean("token_hit_rate"),
        mean_summary_seconds=mean("mean_summary_seconds"),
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


def limited_by(target: TargetOptions, measures: ServingMeasures) -> str:
    """Return what keeps a deployment from its target: "decode", "prefill" or "queue"."""
    latencies = targets.latencies_over_target(target, measures)
    if max(latencies, key=latencies.__getitem__) == "tpot":
        return "decode"
    # On an idle engine, the wait is only the time to tokenize a prompt.
    is_busy = measures.busy_share > IDLE_BUSY_SHARE
    mostly_waits = (measures.mean_wait_seconds or 0) > (measures.mean_ttft_seconds or 0) / 2
    return "queue" if is_busy and mostly_waits else "prefill"
