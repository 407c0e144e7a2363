"""The whole of `kvsim plan`: the load, the search for plans, and what stands beside them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvsim.analysis import targets
from kvsim.analysis.design_search.space import DesignSpace
from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.runner import Player, Runner, with_fixed_duration
from kvsim.billing.prices import Prices, load_prices
from kvsim.errors import KvsimError
from kvsim.models.config import find_model
from kvsim.planning.api_costs import ApiCost, api_models, own_api
from kvsim.planning.break_even import TeamCost, break_even_team
from kvsim.planning.costs import GpuPrices, Rent, price_words
from kvsim.planning.demand import Demand, find_demand
from kvsim.planning.description import limited_by
from kvsim.planning.margins import Margins
from kvsim.planning.purchase import Purchaser
from kvsim.planning.result import CostPoint, KvsimOnlyRule, Plan, PlanFindings
from kvsim.planning.shortlist import PlanShortlist
from kvsim.planning.teams import OtherTeams, requests_served_per_month
from kvsim.progress import progress
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.summary import summarise
from kvsim.serving.workload.workload import Workload
from kvsim.settings import GivenOptions, PlanOptions, Shortlist, TargetOptions, WorkOptions, flags_for
from kvsim.sizes import parse_capacity
from kvsim.trace.trace import Trace

# Either alone can be kept by a service that nobody would use: TPOT by making requests queue, and TTFT by batching so
# many that answers crawl.
DEFAULT_TTFT = 5.0
DEFAULT_TPOT = 0.05
_SETTINGS_OF_PREFILL_WORKERS = {"prefill_tensor_parallel_size", "prefill_data_parallel_size", "transfer_bandwidth"}


def make_plan(
    trace: Trace,
    shortlist: Sequence[Shortlist],
    stated: GivenOptions[Setup],
    given_target: TargetOptions,
    options: PlanOptions,
    gpu_price: GpuPrices,
    prices_file: str | Path | None,
    work: WorkOptions,
    player: Player | None = None,
) -> PlanFindings:
    """Find the cheapest deployments that keep the target. After Ctrl-C, return the best so far if there is one."""
    models = list(dict.fromkeys(candidate.model for candidate in shortlist if candidate.model))
    gpus = list(dict.fromkeys(candidate.gpu for candidate in shortlist if candidate.gpu))
    _check_question(stated.options, models, gpus)
    check_evidence(trace, "plan")
    prices = load_prices(prices_file)
    rent = Rent.of(prices, gpus, gpu_price)
    apis = api_models(prices, options.api_model, models, trace)

    workload = Workload(trace)
    output_tokens = stated.options.output_tokens
    with_outputs = workload.with_outputs(output_tokens) if output_tokens else workload
    demand, setup, assumptions = find_demand(with_outputs, stated.options, options)
    if stated.names & _SETTINGS_OF_PREFILL_WORKERS and "prefill_replicas" not in stated.names:
        setup = replace(setup, prefill_replicas=1)
    target = TargetOptions(ttft=given_target.ttft or DEFAULT_TTFT, tpot=given_target.tpot or DEFAULT_TPOT)
    assumptions += [" ".join(words) for name, words in target.given().items() if name not in given_target.given()]

    runner = Runner(workload, Simulator(work), target, player)
    space = DesignSpace(runner, stated.names, _host_gib_per_gpu(options.host_memory_per_gpu))
    purchaser = Purchaser(space=space, rent=rent, spare_replica=demand.spare_replica)
    best_plans = PlanShortlist(purchaser=purchaser, developers=demand.developers)

    def on_each_gpu(base: Setup, model: str) -> list[Setup]:
        return [replace(base, model=model, gpu=gpu) for gpu in rent.gpus]

    interrupted = False
    nearest = worst_row = None
    curve: list[CostPoint] = []
    own_rules: list[KvsimOnlyRule] = []
    api_costs: list[ApiCost] = []
    teams: list[TeamCost] = []
    try:
        best_plans.search({model: on_each_gpu(with_fixed_duration(workload, setup), model) for model in models})
        if best_plans.plans:
            curve, own_rules = _add_margins(best_plans, demand)
            best = best_plans.plans[best_plans.designs[0]]
            api_costs = _api_costs(best, runner, prices, apis, demand)
            other_teams = OtherTeams(purchaser=purchaser, demand=demand, setups=on_each_gpu(setup, best.model))
            api_costs, teams = _with_break_evens(api_costs, best, other_teams)
        else:
            nearest, worst_row = best_plans.nearest_miss()
    except KeyboardInterrupt:
        interrupted = True
        best_plans.keep_the_best_so_far()
        if not best_plans.plans:
            raise

    plans = [best_plans.plans[design] for design in best_plans.designs]
    shown = nearest or plans[0]
    flags = Shortlist.given(*shortlist) | stated.given() | given_target.given() | options.given()
    flags |= flags_for(gpu_price=price_words(gpu_price), prices=prices_file)
    rows = [row for trial, row in runner.played.items() if trial.setup == shown.setup and trial.length == 1]
    warnings = summarise([runner.scenario(shown.setup)], rows).provenance.warnings if rows else trace.origin.warnings
    provenance = Provenance.of(trace, None, work.seed, (), flags, 0)
    return PlanFindings(
        meta=replace(provenance, warnings=list(warnings), output_reuse=shown.setup.reuses_outputs),
        simulated=True,
        ttft_seconds=target.ttft,
        tpot_seconds=target.tpot,
        load=demand,
        plans=plans,
        nearest=nearest,
        limit=targets.broken_targets(target, worst_row.measures) if worst_row else [],
        limited_by=limited_by(target, worst_row.measures) if worst_row else None,
        left_out=best_plans.left_out,
        interrupted=interrupted,
        curve=curve,
        kvsim_only=own_rules,
        api=api_costs or _api_costs(shown, runner, prices, apis, demand),
        models_without_api_price=[model for model in models if not own_api(prices, model)],
        own_by_team=teams,
        rent=rent,
        api_prices_as_of=prices.as_of,
        assumptions=assumptions,
        simulations=len(runner.played),
    )


def _check_question(setup: Setup, models: Sequence[str], gpus: Sequence[str]) -> None:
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


def _host_gib_per_gpu(given: float | str | None) -> float | None:
    """Parse `--host-memory-per-gpu`."""
    if given is None:
        return None
    if not str(given).strip("0."):
        return 0
    if not str(given).lower().endswith("b"):
        raise KvsimError(f"--host-memory-per-gpu is in bytes, like 128GiB, or 0; not {given}")
    return parse_capacity(given, 1, 1) / 2**30


def _add_margins(best_plans: PlanShortlist, demand: Demand) -> tuple[list[CostPoint], list[KvsimOnlyRule]]:
    """Give each plan its spare load and range of GPUs. Return all plans' cost curves, and the first's own rules."""
    curve: list[CostPoint] = []
    own_rules: list[KvsimOnlyRule] = []
    with progress("finding the margins", None):
        for place, design in enumerate(best_plans.designs):
            plan = best_plans.plans[design]
            margins = Margins(
                purchaser=best_plans.purchaser,
                design=design,
                speed=plan.speed,
                demand=demand,
                estimates=best_plans.estimates,
            )
            spare = margins.spare_load()
            best_plans.plans[design] = replace(
                plan, most_load=spare.most_load, cliff_load=spare.cliff_load, gpu_range=margins.gpu_range()
            )
            curve += margins.cost_curve(place)
            if place == 0:
                own_rules = margins.own_rules()
    return curve, own_rules


def _api_costs(plan: Plan, runner: Runner, prices: Prices, apis: Sequence[str], demand: Demand) -> list[ApiCost]:
    """Price the plan's own work on each API: as many requests, and prompts compacted to the same context."""
    scenario = runner.scenario(plan.setup)
    workload = runner.workload.with_outputs(tokens) if (tokens := plan.setup.output_tokens) else runner.workload
    if context := scenario.engine.setup.max_model_len:
        workload = workload.within(context)
    requests = requests_served_per_month(demand, plan.speed.requests_per_hour)
    return [ApiCost.of(workload, prices, api, requests, demand.developers) for api in apis]


def _with_break_evens(apis: list[ApiCost], plan: Plan, others: OtherTeams) -> tuple[list[ApiCost], list[TeamCost]]:
    """Return the APIs' costs with their break-evens, and every team that was planned for, the smallest first."""
    developers = others.demand.developers
    if not (apis and developers and others.demand.planned_agents):
        return apis, []
    yours = TeamCost(
        developers=developers,
        gpus=plan.gpus,
        dollars_per_month=plan.dollars_per_month,
        requests_per_month=apis[0].requests_per_month,
    )
    others.planned[developers] = yours
    with_break_evens = []
    for api in apis:
        team = break_even_team(yours, api.dollars_per_month / api.requests_per_month, others.plan_for)
        with_break_evens.append(replace(api, break_even_developers=team))
    return with_break_evens, [others.planned[team] for team in sorted(others.planned)]
