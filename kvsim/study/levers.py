"""In an engine, what moves the result: a better eviction policy, or a change in what it is handed?"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, starmap

import numpy as np

from kvsim.analysis.criteria import GOODPUT, OF_AN_ENGINE, P99_TURN_WAIT, START_WAIT, THROUGHPUT, TOKEN_HIT_RATE
from kvsim.analysis.levers import LEVERS
from kvsim.evaluation.best_cap import best_cap
from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import PARTS
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.provision import DEFAULT_GPU, DEFAULT_GPUS, DEFAULT_MODEL
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.stats import margin
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.trace.hints import with_hints

SEEDS = 5
HOURS = 24
TTFT = 5
FEW_SEQUENCES = 2
_AGENTS_TRIED = (2, 4, 6, 8, 12, 16, 24, 32)
_LOADS = {"below the cliff": 0.5, "at the cliff": 1, "past the cliff": 2.5}
_SETUP = Setup(
    model=DEFAULT_MODEL,
    gpu=DEFAULT_GPU,
    tensor_parallel_size=DEFAULT_GPUS,
    duration=HOURS * 3600,
    warmup_seconds=HOURS * 1800,
)
NOTHING, COMPONENT, INTERFACE, CONTROL = "nothing", "component", "interface", "control"
_builtin = cache(builtin)


@dataclass(frozen=True)
class Treatment:
    """`levers` are some of `LEVERS`, each with its value."""

    arm: str
    name: str
    levers: Mapping[str, int | str]
    against: str = "none"
    hints: str | None = None
    max_num_seqs: int | None = None


_CAP, _GATE, _FEW = "session-cap", "session-gate", f"{FEW_SEQUENCES} sequences"
# Hints need a policy that reads them, and a router needs replicas. So those are set against the same without them.
TREATMENTS = (
    Treatment(NOTHING, "none", {}),
    Treatment(COMPONENT, "adaptive", {"better_policy": "adaptive"}),
    Treatment(INTERFACE, "hints", {"better_policy": "adaptive"}, "adaptive", "oracle:sigma=1"),
    *(Treatment(INTERFACE, rule, {"admission": rule}) for rule in (_CAP, "working-set", _GATE)),
    *(Treatment(INTERFACE, f"{rule} over {_CAP}", {"admission": rule}, _CAP) for rule in ("working-set", _GATE)),
    Treatment(COMPONENT, f"adaptive behind {_GATE}", {"better_policy": "adaptive", "admission": _GATE}, _GATE),
    Treatment(NOTHING, _FEW, {}, _FEW, max_num_seqs=FEW_SEQUENCES),
    Treatment(COMPONENT, f"adaptive with {_FEW}", {"better_policy": "adaptive"}, _FEW, max_num_seqs=FEW_SEQUENCES),
    Treatment(INTERFACE, f"queue-aware with {_FEW}", {"better_policy": "queue-aware"}, _FEW, None, FEW_SEQUENCES),
    Treatment(INTERFACE, "host memory", {"host_memory": "1TiB"}),
    Treatment(NOTHING, "two replicas", {"more_replicas": 2}, "two replicas"),
    Treatment(INTERFACE, "routing", {"more_replicas": 2, "router": "dynamo"}, "two replicas"),
    Treatment(CONTROL, "shuffled hints", {"better_policy": "adaptive"}, "adaptive", "shuffled:sigma=1"),
)


def _setup(change: Treatment, agents: int) -> Setup:
    """`agents` are for each replica. A local policies/ folder must not change the study, so rules are built-ins."""
    setup = _SETUP.changed({LEVERS[lever].setting: value for lever, value in change.levers.items()})
    rules = {name: _builtin(getattr(setup, name) or DEFAULT_ROUTER, contract) for name, contract in PARTS.items()}
    return setup.changed({**rules, "agents": agents * setup.replicas, "max_num_seqs": change.max_num_seqs})


@dataclass(frozen=True)
class Ratio:
    """The geometric mean over the seeds, with its 95% interval."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, own: list[float], other: list[float]) -> "Ratio":
        logs = np.log(own) - np.log(other)
        # Seeds are independent draws of the work, so their mean is known better than any one of them.
        spread = margin(logs, len(logs) - 1) / np.sqrt(len(logs))
        return cls(*np.exp(logs.mean() + np.array([0, -spread, spread])).tolist())

    def __str__(self) -> str:
        return f"{self.middle:.2f}× [{self.low:.2f}, {self.high:.2f}]"


@dataclass(frozen=True)
class LeverRow:
    load: str
    agents: int
    arm: str
    change: str
    against: str
    token_hit_rate: float
    simulated_requests_per_hour: float
    simulated_goodput_per_hour: float
    simulated_p90_ttft_seconds: float
    simulated_mean_start_wait_seconds: float
    simulated_p99_turn_wait_seconds: float
    throughput_ratio: float
    throughput_ratio_low: float
    throughput_ratio_high: float
    ttft_ratio: float
    ttft_ratio_low: float
    ttft_ratio_high: float

    @property
    def throughput(self) -> Ratio:
        return Ratio(self.throughput_ratio, self.throughput_ratio_low, self.throughput_ratio_high)

    @property
    def ttft(self) -> Ratio:
        return Ratio(self.ttft_ratio, self.ttft_ratio_low, self.ttft_ratio_high)


def levers(data: StudyTrace) -> ExperimentResult[LeverRow] | None:
    """Only for a trace of agents' sessions: one of single chat turns has no closed loop to speak of."""
    if not data.trace.origin.own_clock:
        return None
    workloads = {hints: Workload(with_hints(data.trace, hints)) for hints in {change.hints for change in TREATMENTS}}
    simulator = Simulator(WorkOptions(jobs=data.jobs), TargetOptions(ttft=TTFT))
    named, none = {change.name: change for change in TREATMENTS}, TREATMENTS[0]
    played: dict[tuple[str | None, Setup], list[ServingMeasures]] = {}

    def case(change: Treatment, agents: int) -> tuple[str | None, Setup]:
        setup = _setup(change, agents)
        return change.hints, replace(setup, admission=caps[agents]) if change.name == _CAP else setup

    def play(changes: Iterable[Treatment], loads: Iterable[int]) -> None:
        cases = [each for each in dict.fromkeys(starmap(case, product(changes, loads))) if each not in played]
        runs = [simulator.scenario(workloads[hints], setup, seed) for hints, setup in cases for seed in range(SEEDS)]
        found = [each.row.measures for each in simulator.run(runs)]
        played.update({each: found[SEEDS * at :][:SEEDS] for at, each in enumerate(cases)})

    play([none], _AGENTS_TRIED)
    peak = max(_AGENTS_TRIED, key=lambda agents: sum(_rates(played[case(none, agents)])))
    loads = {name: round(share * peak) for name, share in _LOADS.items()}
    caps = {each: best_cap(simulator, workloads[None], _setup(none, each), THROUGHPUT) for each in loads.values()}
    play(TREATMENTS, loads.values())
    rows = [
        _row(load, agents, change, played[case(change, agents)], played[case(named[change.against], agents)])
        for load, agents in loads.items()
        for change in TREATMENTS
    ]
    findings = [
        f"{load.capitalize()} ({agents} agents a replica), requests an hour: "
        + "; ".join(f"{row.change} {row.throughput}" for row in rows if row.load == load and row.arm != NOTHING)
        + "."
        for load, agents in loads.items()
    ]
    method = (
        f"All times are simulated, for {DEFAULT_MODEL} on {DEFAULT_GPUS} {DEFAULT_GPU.upper()}s a replica. Agents play "
        f"the same seeded sessions in every arm, for {HOURS} h after a warm-up of {HOURS // 2} h, over {SEEDS} seeds; "
        "intervals are paired, at 95%. The cliff is where LRU with `fcfs` has its best throughput. The component arm "
        f"evicts by `adaptive`: as the engine is, behind `session-gate`, and with `--max-num-seqs {FEW_SEQUENCES}`. "
        "The interface arm makes one change each: oracle hints at sigma 1, which are made from the future; an "
        "admission rule; eviction that sees the queue; 1 TiB of host memory; or Dynamo's router in place of "
        "round-robin, on two replicas with twice the agents. The control deals the same hints out at random. The cap "
        f"is the best on other seeds: {', '.join(f'`{cap}`' for cap in caps.values())}, by load. Goodput is the "
        f"requests an hour with a TTFT of at most {TTFT} s."
    )
    return ExperimentResult(rows, method, findings, uses_start_times=False)


def _rates(measures: list[ServingMeasures]) -> list[float]:
    return [each.requests_per_hour for each in measures]


def _ttfts(measures: list[ServingMeasures]) -> list[float]:
    return [each.p90_ttft_seconds or np.nan for each in measures]


def _row(
    load: str, agents: int, change: Treatment, own: list[ServingMeasures], other: list[ServingMeasures]
) -> LeverRow:
    columns = TOKEN_HIT_RATE, THROUGHPUT, GOODPUT, OF_AN_ENGINE["p90-ttft"], START_WAIT, P99_TURN_WAIT
    means = (float(np.mean([column.of(each) for each in own])) for column in columns)
    ratios = (Ratio.of(values(own), values(other)) for values in (_rates, _ttfts))
    figures = [*means, *(end for ratio in ratios for end in (ratio.middle, ratio.low, ratio.high))]
    return LeverRow(load, agents * _setup(change, agents).replicas, change.arm, change.name, change.against, *figures)
