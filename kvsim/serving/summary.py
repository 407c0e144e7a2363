"""What is said beside the rows of simulations: their settings, what was assumed, and what to be wary of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvsim.errors import KvsimError
from kvsim.plain import INLINE, UNLISTED, to_dict
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup
from kvsim.serving.measures import NO_TARGET
from kvsim.serving.run import Simulated, SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.seeds import over_seeds
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.compaction import summary_blocks
from kvsim.serving.workload.workload import Workload
from kvsim.settings import Flags, ModelOptions, RowOptions, TargetOptions, WorkOptions
from kvsim.trace.trace import SECOND, Trace

FEWEST_FINISHES_AN_AGENT = 20


@dataclass(frozen=True)
class SimulationSummary:
    """The `meta` of simulations. `settings` are those that all rows share."""

    provenance: Provenance = field(metadata=INLINE)
    setup: Setup = field(metadata=UNLISTED)
    settings: Mapping[str, object] = field(metadata=INLINE)
    weight_bytes_per_gpu: int | None
    cache_bytes_per_gpu: int | None
    simulated: bool
    timing: str
    assumptions: list[str]
    idle_share_cut: float | None
    """The share of the trace's pauses that `max_gap` takes away."""
    target: TargetOptions = field(metadata=UNLISTED)
    holds_requests: bool = field(metadata=UNLISTED)
    """Whether a rule may make some wait for the sake of others, which TTFT alone would hide."""


@dataclass(frozen=True)
class Simulation:
    meta: SimulationSummary
    results: list[Simulated]

    @property
    def rows(self) -> list[SimulationRow]:
        return [result.row for result in self.results]


def run_simulation(
    trace: Trace,
    setups: Sequence[Setup],
    work: WorkOptions,
    target: TargetOptions,
    rows: RowOptions,
    keep_requests: bool = False,
    single: bool = False,
) -> Simulation:
    """`single` is for `--per-request`. With several seeds, the requests that are kept are the first's."""
    simulator = Simulator(work, target, slowdowns=True)
    scenarios = simulator.scenarios(Workload(trace), setups)
    if single and len(scenarios) > 1:
        raise KvsimError(f"--per-request needs a single combination, and these lists give {len(scenarios)}")
    if single and rows.seeds > 1:
        raise KvsimError(f"--per-request lists the requests of one seed, not of {rows.seeds}; pick it with --seed")
    if rows.unfinished and not single:
        raise KvsimError("--unfinished adds to the table of --per-request, so it needs that")
    seeded = [replace(each, seed=work.seed + number) for each in scenarios for number in range(rows.seeds)]
    played = simulator.map(
        lambda each: simulator.simulate(each, keep_requests and each.seed == work.seed), seeded, "simulating"
    )
    groups = [played[at : at + rows.seeds] for at in range(0, len(played), rows.seeds)]
    results = [Simulated(over_seeds([each.row for each in group]), group[0].arrivals) for group in groups]
    flags = Setup.given(*(each.setup for each in scenarios)) | target.given() | RowOptions(seeds=rows.seeds).given()
    meta = summarise(scenarios, [each.row for each in played], flags, target)
    if rows.seeds > 1 and not scenarios[0].load.agents:
        meta.provenance.warnings.append(
            "Without --agents every seed gets the same requests, so the intervals cover only the random choices of "
            "policies and rules. `kvsim evaluate` also redraws the trace."
        )
    return Simulation(meta, results)


def summarise(
    scenarios: Sequence[Scenario],
    rows: Sequence[SimulationRow],
    flags: Flags | None = None,
    target: TargetOptions = NO_TARGET,
) -> SimulationSummary:
    """The scenarios differ only in the settings that take lists. `flags` are for a command other than `simulate`."""
    first, deployment = scenarios[0], scenarios[0].hardware.deployment
    flags = Setup.given(*(each.setup for each in scenarios)) if flags is None else flags
    shared = (each.name for each in Setup.declared() if not each.lists and each not in ModelOptions.declared())
    return SimulationSummary(
        provenance_of(scenarios, list(map(to_dict, rows)), flags),
        first.engine.setup,
        {name: getattr(first.engine.setup, name) for name in shared},
        weight_bytes_per_gpu=deployment.weight_bytes_per_gpu if deployment else None,
        cache_bytes_per_gpu=deployment.cache_bytes_per_gpu if deployment else None,
        simulated=True,
        timing=first.engine.step_time.source,
        assumptions=[*first.hardware.assumptions, *_about_compaction(first)],
        idle_share_cut=None if first.load.max_gap is None else first.workload.idle_share_cut(first.load.max_gap),
        target=target,
        holds_requests=any(each.engine.holds_requests for each in scenarios),
    )


def _about_compaction(scenario: Scenario) -> list[str]:
    workload, limit = scenario.workload, scenario.engine.setup.max_model_len
    if workload.compacts is None or workload.cut_short is None or limit is None:
        return []
    trace, notes = workload.trace, []
    if compactions := np.count_nonzero(workload.compacts):
        agents, size = len(np.unique(trace.agent[workload.compacts])), trace.block_size
        notes.append(
            f"{agents:,} of the trace's agents reach the {limit:,}-token context and compact, {compactions:,} times in "
            f"all: each keeps its system prompt and a summary of {size * summary_blocks(limit, size):,} tokens, "
            "which the engine writes while the agent waits, though TTFT leaves out the time of that writing"
        )
    if cut := np.count_nonzero(workload.cut_short):
        notes.append(f"{cut:,} answers are cut at the {limit:,}-token context")
    return notes


def provenance_of(scenarios: Sequence[Scenario], rows: Sequence[Mapping[str, Any]], flags: Flags) -> Provenance:
    """`rows` are plain, as a sweep's journal keeps them."""
    first, warnings = scenarios[0], _warnings(scenarios, rows)
    interval = first.setup.prefix_cache_retention_interval
    trace = first.workload.trace
    recorded = trace.take(~trace.is_summary) if trace.is_summary.any() else trace
    return Provenance.of(recorded, first.hardware.model, first.seed, warnings, flags, interval)


def _warnings(scenarios: Sequence[Scenario], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    first, warnings = scenarios[0], []
    trace = first.workload.trace
    engines = [each.engine for each in scenarios]
    if rejected := np.count_nonzero(min(engines, key=lambda each: each.capacity).rejects(first.workload)):
        warnings.append(
            f"{rejected / len(trace):.1%} of the trace's requests ({rejected:,}) are rejected: they are empty, or "
            "longer than the cache or the context limit. No time or rate counts them."
        )
    if any(tier.kind == TIERS[0] and tier.blocks < 2 * each.entry.capacity for each in engines for tier in each.tiers):
        warnings.append(
            "Host memory is under twice the GPU's cache. There, against vLLM's own offload, these rules gave up to "
            "11% fewer hits and 66% more TTFT."
        )
    span = float(trace.arrival[9 * len(trace) // 10] - trace.arrival[0]) / SECOND / first.load.speedup
    wait = max(row["p90_wait_seconds"] or 0 for row in rows)
    if not first.load.closed and wait > min(max(span / 10, 2), 120):
        warnings.append(
            f"The recorded arrivals outrun the engine: a tenth of the requests queue for over {wait:,.0f} s. TTFT then "
            "only measures the trace's length. Real agents would wait for their answers: use --agents or "
            "--arrivals closed, or add --replicas."
        )
    if any(row["agents"] and row["requests"] < FEWEST_FINISHES_AN_AGENT * row["agents"] for row in rows):
        warnings.append("Agents made few requests in the measured time, so figures are rough; raise --duration.")
    return warnings
