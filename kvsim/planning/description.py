"""Turns a deployment and its simulations into the `Plan` that the user is shown."""

import statistics
from collections.abc import Sequence

from kvsim import text
from kvsim.analysis import targets
from kvsim.analysis.allowance import allowance_for
from kvsim.analysis.design_search.judge import IDLE_BUSY_SHARE
from kvsim.analysis.levers.changes import host_gib
from kvsim.launch.engines import ENGINES
from kvsim.launch.lines import launch_lines
from kvsim.models.config import find_model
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
        allowance=allowance_for(scenario),
        may_change_quality=_quality_changes(scenario),
        flags=repeating_flags(scenario.workload.trace, scenario.seed, setup.given()),
        launch=launch_lines(scenario.service),
        timing=scenario.engine.step_time.source,
        assumptions=summarise([scenario], rows).assumptions,
        setup=setup,
    )


def speed_of(rows: Sequence[SimulationRow], agents: int | None) -> Speed:
    """Average the rows of a deployment that has this many agents. They may be the rows of a smaller cell of it."""

    def mean(name: str) -> float | None:
        values = [value for row in rows if (value := getattr(row.measures, name)) is not None]
        return statistics.fmean(values) if values else None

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
    """Return the ways in which a deployment departs from the model as published, and so may change its answers."""
    setup = scenario.setup
    model = find_model(setup.model)
    assert model and model.shape
    changes = []
    if setup.kv_dtype not in (None, model.kv_dtype, "bf16", "fp16", "fp32"):
        changes.append(f"an {setup.kv_dtype} cache")
    if setup.weight_dtype not in (None, model.shape.weight_dtype):
        changes.append(f"{setup.weight_dtype} weights")
    if setup.max_model_len and setup.max_model_len < (model.context_length or 0):
        changes.append("a shorter context")
    return changes


def _title(scenario: Scenario) -> str:
    """Return one line that names a deployment's model, GPUs and workers, and each setting that is not a default."""
    setup = scenario.setup
    engine = scenario.engine
    if engine.prefill:
        parts = [_workers(engine.entry.setup, "prefill worker"), _workers(engine.setup, "decode worker")]
    else:
        parts = [_workers(engine.setup, "replica")]

    if setup.enable_expert_parallel:
        parts.append("expert parallel")
    if setup.kv_dtype:
        parts.append(f"{setup.kv_dtype} cache")
    if gib := round(host_gib(scenario) or 0):
        is_all_pooled = engine.setup.shared_pool and not engine.setup.host_memory
        parts.append(f"{gib:,} GiB of {'shared pool' if is_all_pooled else 'host memory'}")
    if setup.speculative_tokens:
        parts.append(text.count(setup.speculative_tokens, "draft token"))
    if setup.max_num_seqs:
        parts.append(f"at most {setup.max_num_seqs} sequences")
    if setup.api_server_count:
        parts.append(text.count(setup.api_server_count, "API server"))
    if setup.rust_frontend:
        parts.append("Rust front end")
    if setup.prefix_cache_retention_interval:
        parts.append(text.retention(setup.prefix_cache_retention_interval))
    if engine.admission.name != "fcfs":
        parts.append(f"{engine.admission.name} admission")
    if engine.router.name != DEFAULT_ROUTER:
        parts.append(f"{engine.router.name} router")
    return f"{setup.model} on {scenario.gpus} × {engine.setup.gpu}, {ENGINES[setup.engine].NAME}: {', '.join(parts)}"


def _workers(setup: Setup, noun: str) -> str:
    """Describe the workers of one role, such as "2 replicas of TP 4 × DP 2"."""
    words = f"{text.count(setup.replicas, noun)} of TP {setup.tensor_parallel_size}"
    if setup.data_parallel_size > 1:
        words += f" × DP {setup.data_parallel_size}"
    return words


def limited_by(target: TargetOptions, measures: ServingMeasures) -> str:
    """Return what keeps a deployment from its target: "decode", "prefill" or "queue"."""
    latencies = targets.latencies_over_target(target, measures)
    if max(latencies, key=latencies.__getitem__) == "tpot":
        return "decode"
    # On an idle engine, the wait is only the time to tokenize a prompt.
    is_busy = measures.busy_share > IDLE_BUSY_SHARE
    mostly_waits = (measures.mean_wait_seconds or 0) > (measures.mean_ttft_seconds or 0) / 2
    return "queue" if is_busy and mostly_waits else "prefill"
