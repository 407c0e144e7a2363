"""Measures what an eviction policy gains in host memory alone, and what write-back adds to that."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from kvsim.analysis.criteria import TOKEN_HIT_RATE
from kvsim.analysis.tier_bound import tier_bounds
from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import WorkOptions
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.study.levers import Ratio

NUM_SEEDS = 5
MEASURED_HOURS = 12
# LRU takes hours to collapse, while the contexts grow.
WARMUP_HOURS = 12
# The loads were chosen for this data set. At the first the agents' contexts about fit, and at the second LRU collapses.
DATA_SET = "claude-code"
AGENTS = (32, 64, 128)
_SETUP = Setup(
    model="minimax-m2.5",
    gpu="h200",
    host_memory="1TiB",
    duration=MEASURED_HOURS * 3600,
    warmup_seconds=WARMUP_HOURS * 3600,
)


class Host(NamedTuple):
    """How host memory is managed."""

    policy: str
    write_policy: Literal["write-through", "write-back"] = "write-through"


_TODAY = Host("lru")
_ADAPTIVE = Host("adaptive")
_LRU_WRITING_BACK = Host("lru", "write-back")
_ADAPTIVE_WRITING_BACK = Host("adaptive", "write-back")
HOSTS = (
    _TODAY,
    Host("adaptive:without=queue"),
    Host("queue-aware"),
    _ADAPTIVE,
    _LRU_WRITING_BACK,
    _ADAPTIVE_WRITING_BACK,
)


@dataclass(frozen=True, kw_only=True)
class TierRow:
    """One way to manage host memory, at one load.

    The ratio divides by the throughput of LRU with write-through. The two shares are those of `tier_bounds`, for the
    first seed. The other figures are means over the seeds.
    """

    agents: int
    host_policy: str
    write_policy: str
    token_hit_rate: float
    simulated_requests_per_hour: float
    throughput_ratio: float
    throughput_ratio_low: float
    throughput_ratio_high: float
    held_share: float | None
    belady_share: float | None

    @property
    def throughput(self) -> Ratio:
        return Ratio(middle=self.throughput_ratio, low=self.throughput_ratio_low, high=self.throughput_ratio_high)


def tiers(data: StudyTrace) -> ExperimentResult[TierRow] | None:
    """Simulate each way to manage host memory at each load. Return None for another data set than `DATA_SET`."""
    if data.name != DATA_SET:
        return None
    simulator = Simulator(WorkOptions(jobs=data.jobs))
    workload = Workload(data.trace)
    # Rules are taken from the built-ins, so that a local policies/ folder cannot change the study.
    policies = {host.policy: builtin(host.policy) for host in HOSTS}
    setup = replace(
        _SETUP, policy=builtin("lru"), admission=builtin("fcfs", ADMISSION), router=builtin(DEFAULT_ROUTER, ROUTING)
    )
    cases = list(product(AGENTS, HOSTS))
    scenarios = [
        simulator.scenario(
            workload,
            replace(setup, agents=agents, host_policy=policies[host.policy], write_policy=host.write_policy),
            seed,
        )
        for agents, host in cases
        for seed in range(NUM_SEEDS)
    ]
    measures = [result.row.measures for result in simulator.run(scenarios)]
    measures_of = {case: measures[index * NUM_SEEDS : (index + 1) * NUM_SEEDS] for index, case in enumerate(cases)}
    bounds = simulator.map(tier_bounds, scenarios[::NUM_SEEDS], "bounding")
    rows = {
        (agents, host): _row(agents, host, measures_of[agents, host], measures_of[agents, _TODAY], shares)
        for (agents, host), shares in zip(cases, bounds, strict=True)
    }
    return ExperimentResult(
        question="Host memory is most of a server's cache, and the place where engines take a policy as a plug-in. "
        "What does a better policy gain there alone, with LRU on the GPUs, and what does write-back add? All "
        "throughputs are simulated.",
        findings=[_finding(agents, {host: rows[agents, host] for host in HOSTS}) for agents in AGENTS],
        method=[
            f"One replica of {_SETUP.model} on {scenarios[0].gpus} H200s has 1 TiB of host memory, and vLLM's "
            "scheduler. Of the engines only SGLang has write-back, so its rows show what vLLM would gain from it. "
            f"Agents play the same randomly drawn sessions for {MEASURED_HOURS} h after a warm-up of "
            f"{WARMUP_HOURS} h. That is repeated with {NUM_SEEDS} seeds, and the 95% intervals pair each seed with "
            "the same seed of LRU. `adaptive:without=queue` does not look at the waiting requests."
        ],
        rows=list(rows.values()),
        uses_start_times=False,
    )


def _row(
    agents: int,
    host: Host,
    measures: list[ServingMeasures],
    baseline_measures: list[ServingMeasures],
    shares: dict[str, float | None],
) -> TierRow:
    throughputs = [of_seed.requests_per_hour for of_seed in measures]
    ratio = Ratio.of(throughputs, [of_seed.requests_per_hour for of_seed in baseline_measures])
    return TierRow(
        agents=agents,
        host_policy=host.policy,
        write_policy=host.write_policy,
        token_hit_rate=float(np.mean([TOKEN_HIT_RATE.of(of_seed) for of_seed in measures])),
        simulated_requests_per_hour=float(np.mean(throughputs)),
        throughput_ratio=ratio.middle,
        throughput_ratio_low=ratio.low,
        throughput_ratio_high=ratio.high,
        held_share=shares["host_held_share"],
        belady_share=shares["host_belady_share"],
    )


def _finding(agents: int, rows: dict[Host, TierRow]) -> str:
    """Return a paragraph on one load."""
    return (
        f"With {agents} agents, LRU serves {rows[_TODAY].simulated_requests_per_hour:,.0f} requests an hour. "
        f"`adaptive` in host memory serves {rows[_ADAPTIVE].throughput_ratio:.2f} times as many, and with write-back "
        f"{rows[_ADAPTIVE_WRITING_BACK].throughput_ratio:.2f} times. Write-back alone gives "
        f"{rows[_LRU_WRITING_BACK].throughput_ratio:.2f} times."
    )
