"""Measures what helps an engine more: a better eviction policy, or a change to what surrounds the cache."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from kvsim.analysis.criteria import (
    ENGINE_CRITERIA,
    GOODPUT,
    P99_TURN_WAIT,
    START_WAIT,
    THROUGHPUT,
    TOKEN_HIT_RATE,
    Criterion,
)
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

NUM_SEEDS = 5
MEASURED_HOURS = 24
WARMUP_HOURS = 12
GOODPUT_TTFT_SECONDS = 5
# The value of --max-num-seqs in the treatments that throttle the engine.
FEW_SEQUENCES = 2
# The cliff is whichever of these numbers of agents gives the most throughput. Each load is a multiple of it.
_CLIFF_CANDIDATES = (2, 4, 6, 8, 12, 16, 24, 32)
_LOAD_OVER_CLIFF = {"below the cliff": 0.5, "at the cliff": 1, "past the cliff": 2.5}
_SETUP = Setup(
    model=DEFAULT_MODEL,
    gpu=DEFAULT_GPU,
    tensor_parallel_size=DEFAULT_GPUS,
    duration=MEASURED_HOURS * 3600,
    warmup_seconds=WARMUP_HOURS * 3600,
)
_cached_builtin = cache(builtin)

# The arms of the experiment.
NOTHING = "nothing"  # a baseline that other treatments are compared with
COMPONENT = "component"  # a better eviction policy
INTERFACE = "interface"  # a change to what the cache is told or given
CONTROL = "control"  # a change that should gain nothing


@dataclass(frozen=True, kw_only=True)
class Treatment:
    """One set-up to simulate.

    Attributes:
        name: Its name in the tables.
        arm: The kind of change that it is.
        description: What it changes, as a phrase that can stand in a sentence.
        levers: The value of each lever that it sets, by the lever's name in `LEVERS`.
        against: The name of the treatment that it is compared with.
        hints: The hints to add to the trace, as --hints takes them.
        max_num_seqs: The most requests in one engine step, if not the default.
    """

    name: str
    arm: str
    description: str
    levers: Mapping[str, int | str]
    against: str = "none"
    hints: str | None = None
    max_num_seqs: int | None = None


_CAP = "session-cap"
_GATE = "session-gate"
_THROTTLED = f"{FEW_SEQUENCES} sequences"
_ADAPTIVE = {"better_policy": "adaptive"}
_UNCHANGED = Treatment(name="none", arm=NOTHING, description="LRU eviction and `fcfs` admission", levers={})
# Hints need a policy that reads them, and a router needs replicas. So each is compared with the same set-up without it.
TREATMENTS = (
    _UNCHANGED,
    Treatment(name="adaptive", arm=COMPONENT, description="`adaptive` eviction in place of LRU", levers=_ADAPTIVE),
    Treatment(
        name="hints",
        arm=INTERFACE,
        description="giving `adaptive` oracle hints, which are made from the future with an error of sigma 1",
        levers=_ADAPTIVE,
        against="adaptive",
        hints="oracle:sigma=1",
    ),
    Treatment(name=_CAP, arm=INTERFACE, description="a constant cap on live sessions", levers={"admission": _CAP}),
    *(
        Treatment(name=rule, arm=INTERFACE, description=f"`{rule}` admission", levers={"admission": rule})
        for rule in ("working-set", _GATE)
    ),
    *(
        Treatment(
            name=f"{rule} over {_CAP}",
            arm=INTERFACE,
            description=f"`{rule}` admission in place of the constant cap",
            levers={"admission": rule},
            against=_CAP,
        )
        for rule in ("working-set", _GATE)
    ),
    Treatment(
        name=f"adaptive behind {_GATE}",
        arm=COMPONENT,
        description=f"`adaptive` eviction in an engine that has `{_GATE}` admission",
        levers={**_ADAPTIVE, "admission": _GATE},
        against=_GATE,
    ),
    Treatment(
        name=_THROTTLED,
        arm=NOTHING,
        description=f"LRU in an engine that is throttled by `--max-num-seqs {FEW_SEQUENCES}`",
        levers={},
        against=_THROTTLED,
        max_num_seqs=FEW_SEQUENCES,
    ),
    Treatment(
        name=f"adaptive with {_THROTTLED}",
        arm=COMPONENT,
        description="`adaptive` eviction in the throttled engine",
        levers=_ADAPTIVE,
        against=_THROTTLED,
        max_num_seqs=FEW_SEQUENCES,
    ),
    Treatment(
        name=f"queue-aware with {_THROTTLED}",
        arm=INTERFACE,
        description="eviction that sees the waiting requests, in the throttled engine",
        levers={"better_policy": "queue-aware"},
        against=_THROTTLED,
        max_num_seqs=FEW_SEQUENCES,
    ),
    Treatment(name="host memory", arm=INTERFACE, description="1 TiB of host memory", levers={"host_memory": "1TiB"}),
    Treatment(
        name="two replicas",
        arm=NOTHING,
        description="two replicas with twice the agents, behind a round-robin router",
        levers={"more_replicas": 2},
        against="two replicas",
    ),
    Treatment(
        name="routing",
        arm=INTERFACE,
        description="Dynamo's router in place of round-robin on two replicas",
        levers={"more_replicas": 2, "router": "dynamo"},
        against="two replicas",
    ),
    Treatment(
        name="shuffled hints",
        arm=CONTROL,
        description="giving `adaptive` the same hints on the wrong requests",
        levers=_ADAPTIVE,
        against="adaptive",
        hints="shuffled:sigma=1",
    ),
)
_TREATMENTS_BY_NAME = {treatment.name: treatment for treatment in TREATMENTS}


@dataclass(frozen=True, kw_only=True)
class Ratio:
    """The geometric mean of a ratio over the seeds, with its 95% interval."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float], baseline_values: list[float]) -> "Ratio":
        """Return the ratio of the values to the baseline's. Both lists have one value for each seed."""
        log_ratios = np.log(values) - np.log(baseline_values)
        mean = log_ratios.mean()
        # Seeds are independent draws of the work, so their mean is known better than any one of them.
        spread = margin(log_ratios, len(log_ratios) - 1) / np.sqrt(len(log_ratios))
        return cls(middle=float(np.exp(mean)), low=float(np.exp(mean - spread)), high=float(np.exp(mean + spread)))

    def __str__(self) -> str:
        return f"{self.middle:.2f}× [{self.low:.2f}, {self.high:.2f}]"


@dataclass(frozen=True, kw_only=True)
class LeverRow:
    """One treatment, named by `change`, at one load.

    Figures are means over the seeds. The ratios divide by the treatment named by `against`, and the one of TTFT is at
    p90. `agents` counts those of all replicas.
    """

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
        return Ratio(middle=self.throughput_ratio, low=self.throughput_ratio_low, high=self.throughput_ratio_high)

    @property
    def ttft(self) -> Ratio:
        return Ratio(middle=self.ttft_ratio, low=self.ttft_ratio_low, high=self.ttft_ratio_high)


def _setup(treatment: Treatment, agents_per_replica: int) -> Setup:
    """Return the engine's settings under a treatment."""
    setup = _SETUP.changed({LEVERS[lever].setting: value for lever, value in treatment.levers.items()})
    # Rules are taken from the built-ins, so that a local policies/ folder cannot change the study.
    rules = {
        name: _cached_builtin(getattr(setup, name) or DEFAULT_ROUTER, contract) for name, contract in PARTS.items()
    }
    agents = agents_per_replica * setup.replicas
    return setup.changed({**rules, "agents": agents, "max_num_seqs": treatment.max_num_seqs})


class _Simulations:
    """Simulates treatments with every seed, and keeps the results so that no set-up is simulated twice.

    A load is a number of agents for each replica.
    """

    def __init__(self, data: StudyTrace) -> None:
        hint_specs = {treatment.hints for treatment in TREATMENTS}
        self._workloads = {hints: Workload(with_hints(data.trace, hints)) for hints in hint_specs}
        self._simulator = Simulator(WorkOptions(jobs=data.jobs), TargetOptions(ttft=GOODPUT_TTFT_SECONDS))
        self._measures: dict[tuple[str | None, Setup], list[ServingMeasures]] = {}
        self._capped_setups: dict[int, Setup] = {}

    def choose_cap(self, load: int) -> str:
        """Find the best constant cap at a load and return its name. Call this before simulating the cap there."""
        cap = best_cap(self._simulator, self._workloads[None], _setup(_UNCHANGED, load), THROUGHPUT)
        self._capped_setups[load] = replace(_setup(_TREATMENTS_BY_NAME[_CAP], load), admission=cap)
        return str(cap)

    def simulate(self, treatments: Iterable[Treatment], loads: Iterable[int]) -> None:
        """Simulate each treatment at each load, all in one parallel batch."""
        keys = dict.fromkeys(self._key(treatment, load) for treatment, load in product(treatments, loads))
        new_keys = [key for key in keys if key not in self._measures]
        scenarios = [
            self._simulator.scenario(self._workloads[hints], setup, seed)
            for hints, setup in new_keys
            for seed in range(NUM_SEEDS)
        ]
        measures = [result.row.measures for result in self._simulator.run(scenarios)]
        for index, key in enumerate(new_keys):
            self._measures[key] = measures[index * NUM_SEEDS : (index + 1) * NUM_SEEDS]

    def measures(self, treatment: Treatment, load: int) -> list[ServingMeasures]:
        """Return the measures of each seed, for a treatment that was simulated at this load."""
        return self._measures[self._key(treatment, load)]

    def _key(self, treatment: Treatment, load: int) -> tuple[str | None, Setup]:
        setup = self._capped_setups[load] if treatment.name == _CAP else _setup(treatment, load)
        return treatment.hints, setup


def levers(data: StudyTrace) -> ExperimentResult[LeverRow] | None:
    """Simulate every treatment below, at and past the cliff.

    Return None unless the trace consists of agents' sessions, since single chat turns make no closed loop.
    """
    if not data.trace.origin.own_clock:
        return None
    simulations = _Simulations(data)
    simulations.simulate([_UNCHANGED], _CLIFF_CANDIDATES)
    cliff = max(_CLIFF_CANDIDATES, key=lambda load: sum(_throughputs(simulations.measures(_UNCHANGED, load))))
    loads = {name: round(multiple * cliff) for name, multiple in _LOAD_OVER_CLIFF.items()}
    caps = [f"`{simulations.choose_cap(load)}` {name}" for name, load in loads.items()]
    simulations.simulate(TREATMENTS, loads.values())
    rows = [_row(simulations, treatment, name, load) for name, load in loads.items() for treatment in TREATMENTS]
    return ExperimentResult(
        question="What helps a serving engine more: a better eviction policy, or a change around the cache, such as "
        "admission control, host memory, routing or hints? The answer depends on the load, so it is asked below, at "
        "and past the cliff, which is the number of agents at which the unchanged engine serves the most requests. "
        "All times and throughputs are simulated.",
        findings=[finding_at_load(name, [row for row in rows if row.load == name]) for name in loads],
        method=[
            f"A replica is {DEFAULT_MODEL} on {DEFAULT_GPUS} {DEFAULT_GPU.upper()}s. Under every change, agents play "
            f"the same randomly drawn sessions, for {MEASURED_HOURS} h after a warm-up of {WARMUP_HOURS} h. That is "
            f"repeated with {NUM_SEEDS} seeds, and the 95% intervals pair each seed with the same seed of the "
            "baseline.",
            f"The constant cap is the one that did best on other seeds: {', '.join(caps)}.",
        ],
        rows=rows,
        uses_start_times=False,
    )


def _throughputs(measures: list[ServingMeasures]) -> list[float]:
    return [of_seed.requests_per_hour for of_seed in measures]


def _p90_ttfts(measures: list[ServingMeasures]) -> list[float]:
    return [of_seed.p90_ttft_seconds or np.nan for of_seed in measures]


def _row(simulations: _Simulations, treatment: Treatment, load_name: str, load: int) -> LeverRow:
    measures = simulations.measures(treatment, load)
    baseline_measures = simulations.measures(_TREATMENTS_BY_NAME[treatment.against], load)
    throughput = Ratio.of(_throughputs(measures), _throughputs(baseline_measures))
    ttft = Ratio.of(_p90_ttfts(measures), _p90_ttfts(baseline_measures))

    def mean(criterion: Criterion) -> float:
        return float(np.mean([criterion.of(of_seed) for of_seed in measures]))

    return LeverRow(
        load=load_name,
        agents=load * _setup(treatment, load).replicas,
        arm=treatment.arm,
        change=treatment.name,
        against=treatment.against,
        token_hit_rate=mean(TOKEN_HIT_RATE),
        simulated_requests_per_hour=mean(THROUGHPUT),
        simulated_goodput_per_hour=mean(GOODPUT),
        simulated_p90_ttft_seconds=mean(ENGINE_CRITERIA["p90-ttft"]),
        simulated_mean_start_wait_seconds=mean(START_WAIT),
        simulated_p99_turn_wait_seconds=mean(P99_TURN_WAIT),
        throughput_ratio=throughput.middle,
        throughput_ratio_low=throughput.low,
        throughput_ratio_high=throughput.high,
        ttft_ratio=ttft.middle,
        ttft_ratio_low=ttft.low,
        ttft_ratio_high=ttft.high,
    )


def finding_at_load(load_name: str, rows: list[LeverRow]) -> str:
    """Return a paragraph on one load: the best change, what eviction alone does, and what a simple cap does."""
    by_change = {row.change: row for row in rows}
    gains = [row for row in rows if row.throughput_ratio > 1 and _is_clear(row.throughput)]
    if best := max(gains, key=lambda row: row.throughput_ratio, default=None):
        best_change = (
            f"the largest gain comes from {_TREATMENTS_BY_NAME[best.change].description}: "
            f"it {_describe_effects({'throughput': best.throughput})}"
        )
    else:
        best_change = "no change clearly raises throughput"
    adaptive = by_change["adaptive"]
    eviction_effects = _describe_effects({"throughput": adaptive.throughput, "p90 TTFT": adaptive.ttft})
    cap_effects = _describe_effects({"throughput": by_change[_CAP].throughput})
    return (
        f"{load_name.capitalize()}, with {by_change[_UNCHANGED.name].agents} agents a replica, {best_change}. "
        f"Replacing LRU with `adaptive` {eviction_effects}. A constant cap on live sessions {cap_effects}."
    )


def _is_clear(ratio: Ratio) -> bool:
    """Return whether the interval excludes 1, and the change is large enough not to be shown as 0%."""
    return (ratio.low > 1 or ratio.high < 1) and round(100 * (ratio.middle - 1)) != 0


def _describe_effects(ratio_by_measure: dict[str, Ratio]) -> str:
    """Return a phrase such as "raises throughput by 2% and cuts p90 TTFT by 59%"."""
    effects = []
    unchanged = []
    for measure, ratio in ratio_by_measure.items():
        if not _is_clear(ratio):
            unchanged.append(measure)
        elif ratio.middle >= 2:
            effects.append(f"multiplies {measure} by {ratio.middle:.1f}")
        elif ratio.middle > 1:
            effects.append(f"raises {measure} by {ratio.middle - 1:.0%}")
        else:
            effects.append(f"cuts {measure} by {1 - ratio.middle:.0%}")
    if unchanged:
        effects.append(f"makes no clear difference to {' or '.join(unchanged)}")
    return " and ".join(effects)
