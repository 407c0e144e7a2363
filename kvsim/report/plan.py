"""A plan in plain words and tables, shared by the terminal and the page."""

import shlex
from collections.abc import Sequence

from kvsim import text
from kvsim.analysis.planning.costs import ApiCost
from kvsim.analysis.planning.demand import WORKING_DAYS_A_MONTH
from kvsim.analysis.planning.result import CostPoint, OwnRule, Plan, PlanFindings, Speed
from kvsim.report.service import dollars, seconds
from kvsim.report.simulation import goal_words, latency
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import say

_LIMITS = {
    "decode": "Writing answers limits it: that takes a GPU with faster memory, a smaller model or a looser --tpot.",
    "prefill": "Reading new prompts limits it, and not the queue, so more replicas would not help: that takes a faster "
    "GPU, a smaller model or a looser --ttft.",
    "queue": "Its queue limits it: allow more replicas or more host memory, or loosen --ttft.",
}


def money(amount: float | None) -> text.Numeral:
    return text.NULL if amount is None else text.Numeral(dollars(amount))


def rate(speed: Speed) -> text.Numeral:
    return text.number(speed.tokens_per_second_per_user and round(speed.tokens_per_second_per_user))


def shown_plans(found: PlanFindings) -> list[Plan]:
    return [found.nearest] if found.nearest else found.plans


def headline(found: PlanFindings) -> str:
    if not found.plans:
        return "Nothing that was tried keeps the target"
    best = found.plans[0]
    return f"{best.model} on {best.gpus:,} × {best.gpu.upper()}, for {money(best.dollars_per_month)} a month"


def _load(found: PlanFindings) -> str:
    load = found.load
    if not load.agents:
        return "the log's own arrivals"
    return text.count(load.developers or 0, "developer") if load.developers_given else text.count(load.agents, "agent")


def answer(found: PlanFindings) -> list[str]:
    """Three sentences: what to deploy, how it will feel, and what an API would cost."""
    best, goal = shown_plans(found)[0], goal_words(found.ttft_seconds, found.tpot_seconds)
    what = f"{best.model} on {best.gpus:,} × {best.gpu.upper()}, at {money(best.dollars_per_month)} a month"
    feel = f"in ten answers begin within {seconds(best.speed.p90_ttft_seconds)}"
    feel += f", and a user gets {rate(best.speed)} tokens a second" if best.speed.mean_tpot_seconds else ""
    if not found.plans:
        first = f"Nothing that was tried keeps {goal} for {_load(found)}, with room for chance."
        return [first, f"The nearest is {what}: nine {feel}.", _LIMITS[str(found.limited_by)]]
    each = f" ({money(best.dollars_per_developer)} a developer)" if found.load.developers_given else ""
    whose = "best deployment so far" if found.interrupted else "cheapest deployment found"
    span = f"; within the simulator's measured error it takes {gpu_range(best)} GPUs" if best.gpu_range else ""
    return [f"For {_load(found)}, the {whose} is {what}{each}.", f"Nine {feel}{span}.", _against_an_api(found)]


def _against_an_api(found: PlanFindings) -> str:
    if not found.api:
        return "No API's price is known for this model or the log's: --api-model names one to compare with."

    def clause(api: ApiCost) -> str:
        team = api.break_even_developers
        meets = (
            f"own GPUs are cheaper from about {text.count(team, 'developer')}"
            if team
            else "own GPUs do not overtake it as the team grows"
        )
        return f"{money(api.dollars_per_month)} a month on {api.model}'s API" + f" ({meets})" * bool(found.own_by_team)

    return f"The same traffic would cost {', or '.join(map(clause, found.api))}."


def gpu_range(plan: Plan) -> text.Numeral:
    if not (span := plan.gpu_range):
        return text.NULL
    if span.gpus_high is None:
        return text.Numeral(f"{span.gpus_low:,} or more")
    return text.Numeral(" to ".join(dict.fromkeys(f"{each:,}" for each in (span.gpus_low, span.gpus_high))))


def room(plan: Plan) -> str:
    if plan.most_load is None:
        return ""
    keeps = (
        f"up to {plan.most_load:.2g} times this load" if plan.most_load > 1 else "at this load, but not a tenth more"
    )
    cliff = f"at about {plan.cliff_load:.2g} times" if plan.cliff_load else "beyond 4 times"
    return f"It keeps the target {keeps}. The cliff, where throughput stops growing, is {cliff} this load."


def cautions(plan: Plan) -> list[str]:
    changes = " and ".join(plan.may_change_quality)
    remarks = {
        f"It has {changes}, which may change the answers' quality.": changes,
        "It is not confirmed on fresh seeds.": not plan.confirmed_seeds,
    }
    return [remark for remark, applies in remarks.items() if applies]


def narrowing(plan: Plan) -> str:
    assert plan.gpu_range
    quick, slow = plan.gpu_range.step_time_factors
    misses = ", and with the slower no size that was tried keeps the target" * (plan.gpu_range.gpus_high is None)
    return (
        f"The range of GPUs is for steps that take {quick:.2f} to {slow:.2f} times as long as simulated{misses}. "
        f"It turns most on {plan.gpu_range.benchmark_phase}, so run this on one replica"
        f"{', without speculation' * bool(plan.setup.speculative_tokens)}, and plan again with --timing timing.toml:"
    )


def _speed_columns() -> Columns[Plan | CostPoint]:
    return {
        "TTFT mean": lambda each: latency(each.speed.mean_ttft_seconds),
        "p90": lambda each: latency(each.speed.p90_ttft_seconds),
        "TPOT p90": lambda each: latency(each.speed.p90_tpot_seconds),
        "tokens/s": lambda each: rate(each.speed),
    }


def plans_table(found: PlanFindings) -> TextTable:
    plans = shown_plans(found)
    columns: Columns[Plan] = {
        "plan": lambda plan: f"{plans.index(plan) + 1}{'*' * bool(plan.may_change_quality)}",
        "GPUs": lambda plan: f"{plan.gpus:,} × {plan.gpu}",
        "range": gpu_range,
        "a month": lambda plan: money(plan.dollars_per_month),
        "a developer": lambda plan: money(plan.dollars_per_developer),
        **_speed_columns(),
        "cliff": lambda plan: text.Numeral(
            f"{plan.cliff_load:.2g}×" if plan.cliff_load else "over 4×" if plan.most_load else text.NULL
        ),
    }
    return TextTable.of(plans, columns)


def curve_table(found: PlanFindings, plans: int | None = None) -> TextTable:
    columns: Columns[CostPoint] = {
        "plan": lambda point: str(point.plan + 1),
        "GPUs": lambda point: text.number(point.gpus),
        "a month": lambda point: money(point.dollars_per_month),
        **_speed_columns(),
    }
    return TextTable.of((each for each in found.curve if plans is None or each.plan < plans), columns, grouped=True)


def api_table(found: PlanFindings) -> TextTable:
    columns: Columns[ApiCost] = {
        "API": lambda api: api.model,
        "input": lambda api: money(api.input_dollars_per_month),
        "output": lambda api: money(api.output_dollars_per_month),
        "a month": lambda api: money(api.dollars_per_month),
        "cache hits": lambda api: text.percent(api.token_hit_rate, 0),
    }
    return TextTable.of(found.api, columns)


def own_rule(found: PlanFindings, rule: OwnRule) -> str:
    saved = found.plans[0].dollars_per_month - rule.dollars_per_month
    size = f"{rule.gpus:,} GPUs might do, for {money(saved)} less a month" if saved >= 1 else "it saves no GPU"
    return f"With {rule.words}, latency in a short run changes by {rule.latency_ratio - 1:+z.0%}, and {size}."


def load_step(found: PlanFindings) -> str:
    load = found.load
    spare = " One more replica is bought than that needs, so that one may be lost." * load.spare_replica
    if not load.agents:
        return f"The log's own arrivals{f', {load.growth:.0%} faster for headroom' * bool(load.growth)}.{spare}"
    team, agents = text.count(load.developers or 0, "developer"), text.count(load.agents, "agent")
    why = f"each has a session open, and in this log an open session is at work {load.at_work_share:.0%} of the time"
    if load.developers_given and load.agents_given:
        step = f"{team} are {agents} at the busy hour, as given."
    elif load.developers_given:
        step = f"{team} are {agents} at the busy hour, since {why}. --agents overrules that."
    else:
        step = f"{agents} at the busy hour are about {team}, if {why}."
    return step + f" With headroom, the plans are for {load.planned_agents or 0:,} agents." * bool(load.growth) + spare


def assumptions(found: PlanFindings) -> dict[str, str]:
    rent, load, best, meta = found.rent, found.load, shown_plans(found)[0], found.meta
    prices = ", ".join(
        f"{gpu} {money(price)}{' (as given)' * (gpu in rent.gpus_given)}" for gpu, price in rent.gpus.items()
    )
    listed = f" Listed prices are on-demand medians of {rent.gpus_as_of}." * (len(rent.gpus) > len(rent.gpus_given))
    hours = f"{load.working_hours:.2g} busy hours a day{', as in the log,' * load.hours_from_the_log}"
    volume = f"{hours} on {WORKING_DAYS_A_MONTH} days" if load.agents else "the log's mean rate"
    seeds = f" Each plan kept it on {len(best.confirmed_seeds)} seeds that the search did not use, with a margin."
    rows = {
        "Load": load_step(found),
        "Target": f"No request rejected, and {goal_words(found.ttft_seconds, found.tpot_seconds)}."
        + seeds * bool(best.confirmed_seeds),
        "Log": f"{meta.trace}: {meta.requests:,} requests in {meta.sessions:,} sessions.",
        "Rent": f"A GPU-hour: {prices}.{listed} Host memory is ${rent.host_gib:g} a GiB-hour. All is rented for "
        f"{rent.hours_per_month} hours a month; staff, storage and the network are left out.",
        "API": f"{text.compact(load.requests_per_month)} requests a month ({volume}), at list prices of "
        f"{found.api_prices_as_of}, under each provider's cheapest cache plan. Other team sizes are in proportion."
        * bool(found.api),
        "Times": f"All are simulated. {best.timing}",
        "Defaults": "; ".join([*found.assumptions, *best.assumptions]) + ".",
        "Left out": " ".join(f"{each}." for each in found.left_out),
    }
    return {name: words for name, words in rows.items() if words.strip(".")}


def repeat(plan: Plan, traces: Sequence[str] = ("TRACE",)) -> str:
    return shlex.join(["kvsim", "simulate", *traces, *plan.flags])


def _print_lines(lines: Sequence[str]) -> None:
    """Unwrapped, so that they can be copied."""
    for line in lines:
        print(f"     {text.one_line(line)}")


def print_plan(found: PlanFindings, traces: Sequence[str]) -> None:
    say(" ".join(answer(found)))
    say()
    plans_table(found).print()
    say()
    marked = " * May change the answers' quality." * any(plan.may_change_quality for plan in shown_plans(found))
    say(
        f"Times are simulated. Tokens a second are one user's, at the mean TPOT. "
        f"The cliff is a multiple of the load.{marked}"
    )
    for number, plan in enumerate(shown_plans(found), 1):
        say()
        say(plan.title, f"{number}. ")
        if remarks := " ".join([*cautions(plan), room(plan)]).strip():
            say(remarks, "   ")
        _print_lines([*plan.launch, "# To simulate it", repeat(plan, traces)])
    if found.curve:
        say()
        say("Cost against speed, for the first plan at other sizes:")
        curve_table(found, 1).print()
    if found.plans and (span := found.plans[0].gpu_range):
        say()
        say(narrowing(found.plans[0]))
        _print_lines(span.benchmark)
    if found.kvsim_only:
        say()
        say("Only in kvsim, and so in no plan: " + " ".join(own_rule(found, rule) for rule in found.kvsim_only))
    say()
    for name, words in assumptions(found).items():
        say(words, f"{name}:".ljust(10))
