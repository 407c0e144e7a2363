"""Runs every scenario, on all cores, and says what to be wary of."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.capacity import blocks_or_none
from kvsim.analysis.setup import SetupSummary, describe_setup
from kvsim.analysis.simulation.scenarios import Scenario, Scenarios, plan_scenarios
from kvsim.errors import KvsimError
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.prepare import prepare
from kvsim.serving.engine.serve import serve
from kvsim.serving.measures import ServingMeasures, measure, per_request
from kvsim.serving.workload.workload import Workload
from kvsim.settings import ServingOptions, WorkOptions, check_seed
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, Trace

# An engine evicts for each chunk and each block of output, so it calls a policy this much more often than a replay.
CALLS_A_REQUEST = 3
_FEWEST_FINISHES_AN_AGENT = 20


@dataclass(frozen=True)
class SimulationRow:
    policy: str
    admission: str
    router: str
    replicas: int
    agents: int | None
    capacity_blocks: int | None
    host_blocks: int | None
    disk_blocks: int | None
    measures: ServingMeasures = field(metadata=INLINE)
    duration_seconds: float | None
    warmup_seconds: float | None
    compiled: bool
    synthetic: bool


@dataclass(frozen=True)
class SimulationSummary:
    """What is needed to repeat the simulations. `flags` are the options that differ from their defaults."""

    setup: SetupSummary = field(metadata=INLINE)
    simulated: bool
    timing: str
    gpu: str | None
    tensor_parallel_size: int | None
    weight_dtype: str | None
    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int | None
    arrivals: str
    speedup: float
    max_gap: float | None
    assumptions: list[str]
    flags: list[str]


@dataclass(frozen=True)
class Simulated:
    """`requests` has the columns of `--per-request`, where they were asked for."""

    row: SimulationRow
    requests: dict[str, np.ndarray]


@dataclass(frozen=True)
class Simulation:
    meta: SimulationSummary
    results: list[Simulated]

    @property
    def rows(self) -> list[SimulationRow]:
        return [result.row for result in self.results]


def simulate_one(workload: Workload, scenario: Scenario, seed: int, keep_requests: bool = False) -> Simulated:
    served = serve(workload, scenario.engine, scenario.load, seed)
    engine, load = scenario.engine, served.load
    row = SimulationRow(
        engine.policy.name,
        engine.admission.name,
        engine.router.name,
        engine.replicas,
        load.agents,
        blocks_or_none(engine.capacity),
        blocks_or_none(engine.host_blocks),
        blocks_or_none(engine.disk_blocks),
        measure(served, engine.replicas),
        duration_seconds=load.duration if load.agents else None,
        warmup_seconds=load.warmup if load.agents else None,
        compiled=bool(engine.policy.compiled),
        synthetic=workload.trace.origin.synthetic,
    )
    return Simulated(row, per_request(served) if keep_requests else {})


def simulate_all(
    scenarios: Scenarios, chosen: Sequence[Scenario], work: WorkOptions, keep_requests: bool = False
) -> list[Simulated]:
    """Compiles the policies for which it pays, and then runs `chosen`."""
    check_seed(work.seed)
    workload = scenarios.workload
    requests: Counter[PolicyFactory] = Counter()
    for each in chosen:
        requests[each.engine.policy] += CALLS_A_REQUEST * workload.expected_requests(each.load)
    schedule = scenarios.sizing.schedule
    ready = {
        policy: policy if policy.offline else prepare(policy, schedule, count, work.compile)
        for policy, count in requests.items()
    }

    def run(each: Scenario) -> Simulated:
        engine = replace(each.engine, policy=ready[each.engine.policy])
        return simulate_one(workload, replace(each, engine=engine), work.seed, keep_requests)

    return [run(chosen[0])] if len(chosen) == 1 else parallel_map(run, chosen, work.jobs, "simulating")


def run_simulation(
    trace: Trace, options: ServingOptions, work: WorkOptions, keep_requests: bool = False, single: bool = False
) -> Simulation:
    scenarios = plan_scenarios(Workload(trace), options)
    if single and len(scenarios.each) > 1:
        raise KvsimError(f"--per-request needs a single combination, and these lists give {len(scenarios.each)}")
    results = simulate_all(scenarios, scenarios.each, work, keep_requests)
    return Simulation(summarise(scenarios, options, work.seed, [each.row for each in results]), results)


def summarise(
    scenarios: Scenarios, options: ServingOptions, seed: int, rows: Sequence[SimulationRow]
) -> SimulationSummary:
    deployment, first = scenarios.deployment, scenarios.each[0]
    placement = deployment.placement if deployment else None
    warnings = [*(deployment.warnings if deployment and not options.timing else []), *_warnings(scenarios, rows)]
    # From Python these may be objects, which have no flag but their name.
    named = replace(
        options,
        policy=tuple(dict.fromkeys(row.policy for row in rows)),
        admission=tuple(dict.fromkeys(row.admission for row in rows)),
        router=tuple(dict.fromkeys(row.router for row in rows)),
    )
    return SimulationSummary(
        describe_setup(scenarios.sizing, seed, warnings),
        simulated=True,
        timing=first.engine.step_time.source,
        gpu=placement.gpu.name if placement else None,
        tensor_parallel_size=placement.tensor_parallel_size if placement else None,
        weight_dtype=placement.weight_dtype if placement else None,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        max_model_len=options.max_model_len,
        arrivals="closed" if first.load.closed else "recorded",
        speedup=first.load.speedup,
        # JSON has no infinity, and no pause is longer than this.
        max_gap=first.load.max_gap and min(first.load.max_gap, MAX_SECONDS),
        assumptions=scenarios.assumptions,
        flags=named.flags(),
    )


def _warnings(scenarios: Scenarios, rows: Sequence[SimulationRow]) -> list[str]:
    trace, model, first = scenarios.workload.trace, scenarios.sizing.model, scenarios.each[0]
    warnings = []
    if model and model.context_length:
        served = ~scenarios.workload.rejected(first.engine.capacity, first.engine.max_model_len)
        if beyond := np.count_nonzero(served & (trace.input_tokens > model.context_length)):
            warnings.append(
                f"{beyond / len(trace):.1%} of the prompts ({beyond:,}) exceed the {model.context_length:,}-token "
                f"context of {model.name}. They are served as if it were longer; --max-model-len would reject them."
            )
    smallest = min(each.engine.capacity for each in scenarios.each)
    if rejected := np.count_nonzero(scenarios.workload.rejected(smallest, first.engine.max_model_len)):
        warnings.append(
            f"{rejected / len(trace):.1%} of the trace's requests ({rejected:,}) are rejected: they are empty, or "
            "longer than the cache or --max-model-len. No time or rate counts them."
        )
    if any(0 < each.engine.host_blocks < 2 * each.engine.capacity for each in scenarios.each):
        warnings.append(
            "Host memory is under twice the GPU's cache. There, against vLLM's own offload, these rules gave up to "
            "11% fewer hits and 66% more TTFT."
        )
    span = float(trace.arrival[9 * len(trace) // 10] - trace.arrival[0]) / SECOND / first.load.speedup
    wait = max(row.measures.p90_wait_seconds or 0 for row in rows)
    if not first.load.closed and wait > min(max(span / 10, 2), 120):
        warnings.append(
            f"The recorded arrivals outrun the engine: a tenth of the requests queue for over {wait:,.0f} s. TTFT then "
            "only measures the trace's length. Real agents would wait for their answers: use --agents or "
            "--arrivals closed, or add --replicas."
        )
    if any(row.agents and row.measures.requests < _FEWEST_FINISHES_AN_AGENT * row.agents for row in rows):
        warnings.append("Agents made few requests in the measured time, so figures are rough; raise --duration.")
    return warnings
