"""Runs the simulations of `kvsim simulate`, and describes them: their settings, assumptions and warnings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvsim.errors import KvsimError
from kvsim.plain import INLINE, UNLISTED, to_dict
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import NO_TARGET
from kvsim.serving.run import Simulated, SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.seeds import combine_seeds
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.compaction import summary_blocks
from kvsim.serving.workload.workload import Workload
from kvsim.settings import CacheOptions, Flags, RowOptions, TargetOptions, WorkOptions
from kvsim.trace.trace import SECOND, UNKNOWN, Trace

# With fewer requests than this for each agent, a simulation's figures are rough.
MIN_REQUESTS_PER_AGENT = 20
# A client that pauses for less than this only waited for its answer.
_NO_PAUSE_SECONDS = 0.1
# With a shorter p90 wait, it matters little whether clients wait for their answers.
_NOTICEABLE_WAIT_SECONDS = 1
# A p90 wait above this many seconds shows that the queue is growing without limit. The threshold is a tenth of the
# trace's length, within these bounds.
_MIN_OVERLOAD_WAIT = 2
_MAX_OVERLOAD_WAIT = 120


@dataclass(frozen=True, kw_only=True)
class SimulationSummary:
    """What is reported once for a whole table of simulations. In JSON it is `meta`."""

    provenance: Provenance = field(metadata=INLINE)
    setup: Setup = field(metadata=UNLISTED)
    settings: Mapping[str, object] = field(metadata=INLINE)
    """The resolved settings that all rows share."""
    weight_bytes_per_gpu: int | None
    cache_bytes_per_gpu: int | None
    simulated: bool
    timing: str
    """Where the step times come from, and how large their error is."""
    assumptions: list[str]
    idle_share_cut: float | None
    """The share of the trace's idle time that `--max-gap` removes."""
    target: TargetOptions = field(metadata=UNLISTED)
    holds_requests: bool = field(metadata=UNLISTED)
    """Whether a rule may make some sessions wait for the sake of others, which TTFT alone would hide."""


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """The output of `kvsim simulate`: a result for each set-up, and a summary of them all."""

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
    bound_tiers: Callable[[Scenario], Mapping[str, float | None]] | None = None,
) -> Simulation:
    """Simulate each set-up with each seed, and return one row for each set-up.

    `keep_requests` keeps the per-request columns of the first seed. `single` says that `--per-request` was given, which
    allows only one set-up and one seed. `bound_tiers` returns a row's `tier_bounds`.
    """
    simulator = Simulator(work, target, slowdowns=True, by_source=True)
    scenarios = simulator.scenarios(Workload(trace), setups)
    if single and len(scenarios) > 1:
        raise KvsimError(f"--per-request needs a single combination, and these lists give {len(scenarios)}")
    if single and rows.seeds > 1:
        raise KvsimError(f"--per-request lists the requests of one seed, not of {rows.seeds}; pick it with --seed")
    if rows.unfinished and not single:
        raise KvsimError("--unfinished adds to the table of --per-request, so it needs that")
    if bound_tiers and not any(scenario.engine.tiers for scenario in scenarios):
        raise KvsimError("--tier-bounds needs a tier: --host-memory, --disk or --shared-pool")

    def simulate(scenario: Scenario) -> Simulated:
        result = simulator.simulate(scenario, keep_requests and scenario.seed == work.seed)
        if bound_tiers:
            return replace(result, row=replace(result.row, tier_bounds=bound_tiers(scenario)))
        return result

    seeds = range(work.seed, work.seed + rows.seeds)
    seeded_scenarios = [replace(scenario, seed=seed) for scenario in scenarios for seed in seeds]
    seeded_results = simulator.map(simulate, seeded_scenarios, "simulating")
    results = []
    for start in range(0, len(seeded_results), rows.seeds):
        of_one_setup = seeded_results[start : start + rows.seeds]
        row = combine_seeds([result.row for result in of_one_setup])
        results.append(Simulated(row=row, arrivals=of_one_setup[0].arrivals))

    flags = _setup_flags(scenarios) | target.given() | replace(rows, unfinished=False).given()
    meta = summarise(scenarios, [result.row for result in seeded_results], flags, target)
    if rows.seeds > 1 and not scenarios[0].load.agents:
        meta.provenance.warnings.append(
            "Without --agents every seed gets the same requests, so the intervals cover only the random choices of "
            "policies and rules. `kvsim evaluate` also redraws the trace."
        )
    return Simulation(meta=meta, results=results)


def _setup_flags(scenarios: Sequence[Scenario]) -> Flags:
    """Return the flags that would give these scenarios' set-ups again."""
    return Setup.given(*(scenario.setup for scenario in scenarios))


def summarise(
    scenarios: Sequence[Scenario],
    rows: Sequence[SimulationRow],
    flags: Flags | None = None,
    target: TargetOptions = NO_TARGET,
) -> SimulationSummary:
    """Return the summary of scenarios that differ only in the settings that take lists.

    `flags` are those that would repeat the command. By default they are worked out from the scenarios' set-ups.
    """
    first = scenarios[0]
    deployment = first.hardware.deployment
    if flags is None:
        flags = _setup_flags(scenarios)
    # The provenance already describes the model, and says whether answers are reused.
    shared_options = [
        option for option in Setup.declared() if not option.lists and option not in CacheOptions.declared()
    ]
    return SimulationSummary(
        provenance=provenance_of(scenarios, [to_dict(row) for row in rows], flags),
        setup=first.engine.setup,
        settings={option.name: getattr(first.engine.setup, option.name) for option in shared_options},
        weight_bytes_per_gpu=deployment.weight_bytes_per_gpu if deployment else None,
        cache_bytes_per_gpu=deployment.cache_bytes_per_gpu if deployment else None,
        simulated=True,
        timing=first.engine.step_time.source,
        assumptions=[*first.hardware.assumptions, *_compaction_notes(first), *_write_back_notes(scenarios)],
        idle_share_cut=None if first.load.max_gap is None else first.workload.idle_share_cut(first.load.max_gap),
        target=target,
        holds_requests=any(scenario.engine.holds_requests for scenario in scenarios),
    )


def _compaction_notes(scenario: Scenario) -> list[str]:
    """Return sentences on how the context limit changed the trace, if it did."""
    workload = scenario.workload
    limit = scenario.engine.setup.max_model_len
    if workload.compacts is None or workload.cut_short is None or limit is None:
        return []
    trace = workload.trace
    notes = []
    num_compactions = np.count_nonzero(workload.compacts)
    if num_compactions:
        num_agents = len(np.unique(trace.agent[workload.compacts]))
        summary_tokens = trace.block_size * summary_blocks(limit, trace.block_size)
        notes.append(
            f"{num_agents:,} of the trace's agents reach the {limit:,}-token context and compact, {num_compactions:,} "
            f"times in all: each keeps its system prompt and a summary of {summary_tokens:,} tokens, "
            "which the engine writes while the agent waits, though TTFT leaves out the time of that writing"
        )
    num_cut_short = np.count_nonzero(workload.cut_short)
    if num_cut_short:
        notes.append(f"{num_cut_short:,} answers are cut at the {limit:,}-token context")
    return notes


def provenance_of(scenarios: Sequence[Scenario], rows: Sequence[Mapping[str, Any]], flags: Flags) -> Provenance:
    """Return where some results came from, with their warnings. `rows` are dicts, as a sweep's journal keeps them."""
    first = scenarios[0]
    trace = first.workload.trace
    recorded_trace = trace.take(~trace.is_summary) if trace.is_summary.any() else trace
    warnings = _warnings(scenarios, rows)
    retention_interval = first.setup.prefix_cache_retention_interval
    provenance = Provenance.of(recorded_trace, first.hardware.model, first.seed, warnings, flags, retention_interval)
    return replace(provenance, output_reuse=first.setup.reuses_outputs)


def _warnings(scenarios: Sequence[Scenario], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a sentence for each reason to doubt the results."""
    first = scenarios[0]
    engines = [scenario.engine for scenario in scenarios]
    warnings = []

    smallest_engine = min(engines, key=lambda engine: engine.capacity)
    num_rejected = np.count_nonzero(smallest_engine.rejects(first.workload))
    if num_rejected:
        warnings.append(
            f"{num_rejected / len(first.workload.trace):.1%} of the trace's requests ({num_rejected:,}) are rejected: "
            "they are empty, or longer than the cache or the context limit. No time or rate counts them."
        )
    warnings += _unused_tier_settings(engines)
    p90_wait = max(row["p90_wait_seconds"] or 0 for row in rows)
    if not first.load.closed and p90_wait > _overload_wait_seconds(first):
        warnings.append(
            f"The recorded arrivals outrun the engine: a tenth of the requests queue for over {p90_wait:,.0f} s. TTFT "
            "then only measures the trace's length. Real agents would wait for their answers: use --agents or "
            "--arrivals closed, or add --replicas."
        )
    elif not first.load.closed and p90_wait > _NOTICEABLE_WAIT_SECONDS and _is_of_a_closed_loop(first.workload.trace):
        warnings.append(
            "The log's clients sent most requests as soon as their previous answer ended. At recorded times they do "
            "not wait for slower answers, so queues grow too long: use --arrivals closed."
        )
    if any(row["agents"] and row["requests"] < MIN_REQUESTS_PER_AGENT * row["agents"] for row in rows):
        warnings.append("Agents made few requests in the measured time, so figures are rough; raise --duration.")
    return warnings


def _unused_tier_settings(engines: Sequence[Engine]) -> list[str]:
    """Return a warning for each setting that was given for a tier which none of the engines has."""
    present = {tier.kind for engine in engines for tier in engine.tiers}
    warnings = []
    for kind in TIERS:
        if kind in present:
            continue
        if any(getattr(engine, kind.policy_setting) for engine in engines):
            warnings.append(f"--{kind.name}-policy has no effect without {kind.size_flag}.")
        if kind.name == "host" and any(engine.setup.write_policy == "write-back" for engine in engines):
            warnings.append(f"--write-policy has no effect without {kind.size_flag}.")
    return warnings


def _write_back_notes(scenarios: Sequence[Scenario]) -> list[str]:
    """Return a sentence if write-back is simulated in an engine that does not have it."""
    writes_back = any(tier.writes_back for scenario in scenarios for tier in scenario.engine.tiers)
    if writes_back and scenarios[0].setup.engine == "vllm":
        return ["write-back as in SGLang's HiCache, although vLLM has no such setting"]
    return []


def _is_of_a_closed_loop(trace: Trace) -> bool:
    """Return whether most requests came right after the measured end of their agent's previous one."""
    previous_row, _ = trace.turns
    has_measured_previous = (previous_row >= 0) & (trace.duration[previous_row] != UNKNOWN)
    pause_seconds = (trace.arrival - trace.end[previous_row]) / SECOND
    follows_at_once = has_measured_previous & (pause_seconds >= 0) & (pause_seconds < _NO_PAUSE_SECONDS)
    return bool(follows_at_once.mean() > 0.5)


def _overload_wait_seconds(scenario: Scenario) -> float:
    """Return the p90 wait above which recorded arrivals are taken to be more than the engine can serve."""
    arrival = scenario.workload.trace.arrival
    # The last tenth of the requests is left out, so that a few late ones cannot make the trace seem long.
    trace_seconds = float(arrival[9 * len(arrival) // 10] - arrival[0]) / SECOND / scenario.load.speedup
    return min(max(trace_seconds / 10, _MIN_OVERLOAD_WAIT), _MAX_OVERLOAD_WAIT)
