"""The whole of `kvsim plan`: the load, the searches, and what stands beside their answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvsim.analysis import targets
from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.planning.costs import ApiCost, GpuPrices, Rent, api_models, price_words
from kvsim.analysis.planning.demand import Demand, find_demand
from kvsim.analysis.planning.description import describe_plan, limited_by, speed_of
from kvsim.analysis.planning.designs import MEMORY_STEPS, Design, Family, Space
from kvsim.analysis.planning.launch import benchmark_lines
from kvsim.analysis.planning.layouts import Layouts, workers_for_the_contexts
from kvsim.analysis.planning.margins import Margins
from kvsim.analysis.planning.result import CostPoint, GpuRange, OwnRule, Plan, PlanFindings
from kvsim.analysis.planning.runs import SHORT, Player, Run, Runs
from kvsim.analysis.planning.search import FAMILIES_AT_ONCE, FRESH_SEEDS, Search, holds
from kvsim.analysis.planning.teams import break_even, team_costs
from kvsim.analysis.prices import load_prices
from kvsim.errors import KvsimError
from kvsim.models.config import find_model
from kvsim.progress import progress
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import summarise
from kvsim.serving.workload.workload import Workload
from kvsim.settings import PlanOptions, Shortlist, Stated, TargetOptions, WorkOptions, flags_for
from kvsim.sizes import parse_capacity
from kvsim.trace.trace import Trace

DEFAULT_TTFT = 5.0
# Another GPU is worth showing up to this multiple of the best plan's cost.
_STILL_OF_INTEREST = 1.5
_NEAR_MISS = 3
_OF_PREFILL_WORKERS = {"prefill_tensor_parallel_size", "prefill_data_parallel_size", "transfer_bandwidth"}


@dataclass(eq=False)
class _Planner:
    """It keeps what it has found as it goes, since Ctrl-C may end it at any time."""

    space: Space
    rent: Rent
    demand: Demand
    searches: list[Search] = field(default_factory=list)
    plans: dict[Design, Plan] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    curve: list[CostPoint] = field(default_factory=list)
    own_rules: list[OwnRule] = field(default_factory=list)

    def bought(self, design: Design) -> Scenario:
        """With a spare of each kind of worker, if one may be lost."""
        if not self.demand.spare_replica:
            return self.space.scenario(design)
        sized = design.sized
        prefill, workers = sized.prefill_replicas + bool(sized.prefill_replicas), sized.replicas + 1
        if design.prefill_share:
            larger = replace(design, workers=workers + prefill, prefill_share=prefill / (workers + prefill))
        else:
            family = design.family._replace(layout=replace(design.family.layout, prefill_replicas=prefill))
            larger = replace(design, family=family, workers=workers)
        return self.space.scenario(larger)

    def cost(self, design: Design) -> float:
        return self.rent.monthly(self.bought(design))

    def search(self, search: Search, families: Sequence[Family], label: str, below: float = math.inf) -> Design | None:
        space = search.space
        starts = (replace(space.usual(each), workers=workers_for_the_contexts(space, each)) for each in families)
        costs = [self.cost(space.with_memory(each, MEMORY_STEPS)) for each in starts if space.build(each)]
        self.searches.append(search)
        best = min(map(self.cost, self.plans), default=None)
        with progress(label + (f" (best so far: ${best:,.0f} a month)" if best else ""), None):
            design = search.cheapest(families, min(costs, default=1), below) if families else None
            if design and holds(space.runs, self.bought(design).setup):
                self.plans.setdefault(design, self.describe(design))
                return design
        return None

    def find(self, by_model: dict[str, list[Setup]]) -> None:
        """The cheapest of each model. For the cheapest of all, also one that keeps its answers, and another GPU."""
        found: dict[Design, tuple[Search, list[Family]]] = {}
        for model, setups in by_model.items():
            with progress(f"laying out {model}", None):
                layouts = Layouts.of(self.space, setups)
            self.left_out += layouts.unfit
            search = Search(self.space, self.cost)
            if design := self.search(search, layouts.families, f"searching {model}"):
                found[design] = search, layouts.families
            elif layouts.families and len(by_model) > 1:
                self.left_out.append(f"Nothing that was tried keeps the target with {model}")
        if not found:
            return
        search, families = found[best := min(found, key=self.cost)]
        gpu, most = best.family.layout.gpu, _STILL_OF_INTEREST * self.cost(best)
        others = search.nearest_first((each for each in families if each.layout.gpu != gpu), most)
        self.search(search.within(self.space), others[:FAMILIES_AT_ONCE], "searching other GPUs", most)
        if self.plans[best].may_change_quality and self.space.is_free("fp8_kv"):
            exact = search.within(replace(self.space, pinned={*self.space.pinned, "kv_dtype"}))
            own = [each for each in families if each.layout.gpu == gpu and not each.layout.kv_dtype]
            if not self.search(exact, own, "searching without fp8"):
                self.left_out.append(f"Nothing that was tried on {gpu} keeps the target without an fp8 cache")

    def describe(self, design: Design, rows: Sequence[SimulationRow] = ()) -> Plan:
        """From `rows`, or else from the fresh seeds."""
        scenario, seeds = self.bought(design), [] if rows else FRESH_SEEDS
        rows = rows or self.space.runs.rows(Run(scenario.setup, seed=seed) for seed in seeds)
        return describe_plan(scenario, rows, seeds, self.cost(design), self.demand.developers)

    def smaller_misses(self, design: Design) -> list[Design]:
        """Of its model, GPU and type of cache: the nearest miss on each number of GPUs."""

        def kind(each: Design) -> tuple[object, ...]:
            setup = self.space.setup(each)
            return setup.model, setup.gpu, setup.kv_dtype

        strains = {each: strain for search in self.searches for each, strain in search.strains.items()}
        near = [each for each in strains if strains[each] <= _NEAR_MISS and kind(each) == kind(design)]
        by_gpus = {self.space.scenario(each).gpus or 0: each for each in sorted(near, key=lambda each: -strains[each])}
        return [by_gpus[gpus] for gpus in sorted(by_gpus)]

    def add_margins(self) -> None:
        for place, design in enumerate(sorted(self.plans, key=self.cost)):
            margins, smaller = Margins(self.space, design), self.smaller_misses(design)
            room, sizes, plan = margins.room(), margins.size_range(smaller), self.plans[design]
            running = plan.speed.requests_per_hour / 3600 / plan.replicas * (plan.speed.mean_tpot_seconds or 0)
            running *= self.bought(design).workload.trace.output_tokens.mean()
            gpu_range = GpuRange(
                self.bought(sizes.low).gpus or 0,
                self.bought(sizes.high).gpus if sizes.high else None,
                [round(each, 3) for each in sizes.factors],
                sizes.weaker_phase,
                benchmark_lines(self.bought(design), sizes.weaker_phase, running),
            )
            self.plans[design] = replace(
                plan, most_load=room.most_load, cliff_load=room.cliff_load, gpu_range=gpu_range
            )
            for each, row in margins.sizes(smaller).items():
                speed = plan.speed if each == design else speed_of([row])
                self.curve.append(CostPoint(place, self.bought(each).gpus or 0, self.cost(each), speed))
            for gain in [] if place else margins.own_rules():
                size = self.bought(gain.design).gpus or 0, self.cost(gain.design)
                self.own_rules.append(OwnRule(gain.words, gain.flags, gain.strain_ratio, *size))

    def keep_the_best_so_far(self) -> None:
        """After Ctrl-C, and so from runs that are done."""
        search, played = self.searches[-1] if self.searches else None, self.space.runs.played
        if search and (design := search.best or search.hopeful) and design not in self.plans:
            setup = self.space.setup(design)
            fresh = [Run(self.bought(design).setup, seed=seed) for seed in FRESH_SEEDS]
            if design is search.best and all(run in played for run in fresh):
                self.plans[design] = self.describe(design)
            elif not self.plans:
                self.plans[design] = self.describe(design, self.space.runs.rows([Run(setup, SHORT)]))

    def nearest(self) -> tuple[Plan, SimulationRow]:
        misses = {design: each.strains[design] for each in self.searches if (design := each.nearest_miss())}
        if not misses:
            raise KvsimError(f"no layout can serve this trace. {self.left_out[0] if self.left_out else ''}")
        design = min(misses, key=misses.__getitem__)
        rows = self.space.runs.rows(Run(self.space.setup(design), seed=seed) for seed in FRESH_SEEDS[:2])
        worst = max(rows, key=lambda row: targets.strain(self.space.runs.target, row.measures))
        return self.describe(design, [worst]), worst


def _host_gib_a_gpu(given: float | str | None) -> float | None:
    if given is None:
        return None
    if not str(given).strip("0."):
        return 0
    if not str(given).lower().endswith("b"):
        raise KvsimError(f"--host-memory-per-gpu is in bytes, like 128GiB, or 0; not {given}")
    return parse_capacity(given, 1, 1) / 2**30


def _check(setup: Setup, models: Sequence[str], gpus: Sequence[str]) -> None:
    if not models:
        raise KvsimError(
            "give the --model to deploy, or several: --model minimax-m2.5,glm-5. `kvsim models` lists them"
        )
    if setup.timing and not (len(models) == len(gpus) == 1 and setup.tensor_parallel_size):
        raise KvsimError(
            "--timing has the step times of one layout, so name it: one --model, one --gpu and --tensor-parallel-size"
        )
    if setup.capacity is not None and not setup.tensor_parallel_size:
        raise KvsimError("--capacity is one replica's cache, so it needs that replica's --tensor-parallel-size")
    for model in models:
        find_model(model, setup.kv_dtype, setup.kv_bytes_per_token)


def make_plan(
    trace: Trace,
    shortlist: Sequence[Shortlist],
    stated: Stated[Setup],
    given_target: TargetOptions,
    options: PlanOptions,
    gpu_price: GpuPrices,
    prices_file: str | Path | None,
    work: WorkOptions,
    player: Player | None = None,
) -> PlanFindings:
    models = list(dict.fromkeys(each.model for each in shortlist if each.model))
    gpus = list(dict.fromkeys(each.gpu for each in shortlist if each.gpu))
    _check(stated.options, models, gpus)
    check_evidence(trace, "plan")
    prices, workload = load_prices(prices_file), Workload(trace)
    rent, apis = Rent.of(prices, gpus, gpu_price), api_models(prices, options.api_model, models, trace)
    answered = workload.with_outputs(stated.options.output_tokens) if stated.options.output_tokens else workload
    demand, setup, assumed = find_demand(answered, stated.options, options)
    # A queue does not slow TPOT, so alone that would be kept by turning everyone away.
    target = replace(given_target, ttft=given_target.ttft or DEFAULT_TTFT)
    assumed += [] if given_target.ttft else [f"--ttft {DEFAULT_TTFT:g}"]
    if stated.names & _OF_PREFILL_WORKERS and "prefill_replicas" not in stated.names:
        setup = replace(setup, prefill_replicas=1)

    runs = Runs(workload, Simulator(work), target, player)
    planner = _Planner(Space(runs, stated.names, _host_gib_a_gpu(options.host_memory_per_gpu)), rent, demand)
    interrupted, nearest, miss = False, None, None
    try:
        planner.find({model: [replace(setup, model=model, gpu=gpu) for gpu in rent.gpus] for model in models})
        with progress("finding the margins", None):
            planner.add_margins()
            nearest, miss = (None, None) if planner.plans else planner.nearest()
    except KeyboardInterrupt:
        interrupted = True
        planner.keep_the_best_so_far()
        if not planner.plans:
            raise

    designs = sorted(planner.plans, key=planner.cost)
    plans = [planner.plans[design] for design in designs]
    shown = nearest or plans[0]
    scenario, own = runs.scenario(shown.setup), team_costs(designs[0], plans[0], demand) if plans else []
    # As the planned model would get it, so that both sides are priced on the same tokens.
    traffic = answered.within(limit).trace if (limit := scenario.engine.setup.max_model_len) else answered.trace
    costs = [ApiCost.of(traffic, prices, name, demand.requests_per_month, demand.developers) for name in apis]
    flags = Shortlist.given(*shortlist) | stated.given() | given_target.given() | options.given()
    flags |= flags_for(gpu_price=price_words(gpu_price), prices=prices_file)
    rows = [row for run, row in runs.played.items() if run.setup == shown.setup and run.length == 1]
    warnings = summarise([scenario], rows).provenance.warnings if rows else trace.origin.warnings
    broken = targets.multiples(target, miss.measures) if miss else {}
    return PlanFindings(
        replace(Provenance.of(trace, None, work.seed, (), flags, 0), warnings=list(warnings)),
        True,
        target.ttft,
        target.tpot,
        demand,
        plans,
        nearest,
        [name for name, multiple in broken.items() if multiple >= min(max(broken.values()), 1)],
        limited_by(miss, broken) if miss else None,
        planner.left_out,
        interrupted,
        planner.curve,
        planner.own_rules,
        [replace(each, break_even_developers=break_even(own, each)) for each in costs],
        own,
        rent,
        prices.as_of,
        assumed,
        len(runs.played),
    )
