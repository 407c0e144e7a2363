"""A plan in plain words and tables, shared by the terminal and the page."""

import shlex
from collections.abc import Callable, Sequence

from kvsim import text
from kvsim.planning.api_costs import ApiCost
from kvsim.planning.break_even import TeamCost
from kvsim.planning.demand import WORKING_DAYS_A_MONTH
from kvsim.planning.result import CostPoint, OwnRule, Plan, PlanFindings, Speed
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
    span = f"; allowing for what is uncertain, it takes {gpu_range(best)} GPUs" if best.gpu_range else ""
    return [f"For {_load(found)}, the {whose} is {what}{each}.", f"Nine {feel}{span}.", _against_an_api(found)]


def _against_an_api(found: PlanFindings) -> str:
    sentences = []
    if found.api:
        costs = (
            f"{money(api.dollars_per_month)} a month on {api.model}'s API{_break_even(found, api)}" for api in found.api
        )
        sentences.append(f"The same requests would cost {', or '.join(costs)}.")
    if found.models_without_api_price:
        sentences.append(
            f"No price is listed for the API of {' or '.join(found.models_without_api_price)} itself, and that "
            "comparison often reverses the decision: add its price with --prices."
        )
    return " ".join(sentences)


def _break_even(found: PlanFindings, api: ApiCost) -> str:
    """Return the break-even in brackets, or nothing if no other team was planned for."""
    if not found.own_by_team:
        return ""
    own_is_cheaper = found.plans[0].dollars_per_month <= api.dollars_per_month
    if api.break_even_developers:
        team = text.count(api.break_even_developers, "developer")
        if own_is_cheaper:
            return f" (own GPUs are cheaper from about {team} up to your team)"
        return f" (own GPUs next become cheaper at about {team})"
    if own_is_cheaper:
        return " (no smaller team was found for which the API is cheaper)"
    return " (no larger team was found for which own GPUs are cheaper)"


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
    remarks = []
    if plan.may_change_quality:
        remarks.append(f"It has {' and '.join(plan.may_change_quality)}, which may change the answers' quality.")
    if not plan.confirmed_seeds:
        remarks.append("It is not confirmed on fresh seeds.")
    if summary_seconds := plan.speed.mean_summary_seconds:
        remarks.append(f"An agent that fills the context waits {seconds(summary_seconds)} more, for its summary.")
    return remarks


def narrowing(plan: Plan) -> str:
    """Say what the range of GPUs allows for, and introduce the benchmarks that would narrow it."""
    span = plan.gpu_range
    assert span
    prefill = " to ".join(f"{factor:.2f}" for factor in span.prefill_time_factors)
    decode = " to ".join(f"{factor:.2f}" for factor in span.decode_time_factors)
    sentences = [
        f"The range of GPUs allows for prefills that take {prefill} times as long as simulated, and for "
        f"decodes that take {decode} times."
    ]
    if span.agents_low != span.agents_high:
        sentences.append(
            f"It also allows for the team being {span.agents_low:,} to {span.agents_high:,} agents; if you know "
            "how many, give --agents."
        )
    if span.gpus_high is None:
        sentences.append("At the slow end, no size that was tried keeps the target.")
    sentences.append(f"The error in {span.benchmark_phase} matters more.")
    if span.benchmark:
        sentences.append(
            f"To measure {' and '.join(span.unmeasured_phases)}, run this on one replica, and plan again with the "
            "file that it writes as --timing:"
        )
    return " ".join(sentences)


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


def teams_table(found: PlanFindings) -> TextTable:
    def on_api(api: ApiCost) -> Callable[[TeamCost], text.Numeral]:
        return lambda team: money(api_dollars_for(team, api))

    columns: Columns[TeamCost] = {
        "developers": lambda team: text.number(team.developers),
        "GPUs": lambda team: text.number(team.gpus),
        "own GPUs": lambda team: money(team.dollars_per_month),
        **{api.model: on_api(api) for api in found.api},
    }
    return TextTable.of(found.own_by_team, columns)


def api_dollars_for(team: TeamCost, api: ApiCost) -> float:
    """Return what an API charges a month for the requests that another team's deployment serves."""
    return api.dollars_per_month * team.requests_per_month / api.requests_per_month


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
    why = (
        f"each has a session open, and in this log an open session is at work {load.at_work_share:.0%} of the time, "
        f"leaving out breaks of over {load.break_hours:g} hours"
    )
    if load.developers_given and load.agents_given:
        step = f"{team} are {agents} at the busy hour, as given."
    elif load.developers_given:
        step = f"{team} are {agents} at the busy hour, since {why}. --agents overrules that."
    else:
        step = f"{agents} at the busy hour are about {team}, if {why}."
    return step + f" With headroom, the plans are for {load.planned_agents or 0:,} agents." * bool(load.growth) + spare


def _api_assumptions(found: PlanFindings) -> str:
    if not found.api:
        return ""
    load = found.load
    requests = found.api[0].requests_per_month
    if load.agents:
        hours = f"{load.working_hours:.2g} busy hours a day" + (", as in the log," if load.hours_from_the_log else "")
        volume = (
            f"Each is priced on what the first plan serves: {text.compact(requests)} requests a month, in {hours} on "
            f"{WORKING_DAYS_A_MONTH} days. Agents wait for their answers, so that is "
            f"{requests / load.requests_per_month:.0%} of their pace in the log."
        )
    else:
        volume = f"Each is priced on the log's mean rate, {text.compact(requests)} requests a month."
    return f"{volume} List prices are of {found.api_prices_as_of}, under each provider's cheapest cache plan."


def assumptions(found: PlanFindings) -> dict[str, str]:
    rent = found.rent
    best = shown_plans(found)[0]
    meta = found.meta
    prices = ", ".join(
        f"{gpu} {money(price)}{' (as given)' * (gpu in rent.gpus_given)}" for gpu, price in rent.gpus.items()
    )
    listed = f" Listed prices are on-demand medians of {rent.gpus_as_of}." * (len(rent.gpus) > len(rent.gpus_given))
    seeds = " Each plan is confirmed on fresh seeds, and should keep it on at least nine seeds in ten."
    rows = {
        "Load": load_step(found),
        "Target": f"No request rejected, and {goal_words(found.ttft_seconds, found.tpot_seconds)}."
        + seeds * bool(best.confirmed_seeds),
        "Log": f"{meta.trace}: {meta.requests:,} requests in {meta.sessions:,} sessions.",
        "Rent": f"A GPU-hour: {prices}.{listed} Host memory is ${rent.host_gib:g} a GiB-hour. All is rented for "
        f"{rent.hours_per_month} hours a month; staff, storage and the network are left out.",
        "API": _api_assumptions(found),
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
    if len(found.own_by_team) > 1:
        say()
        say("A month's cost for the teams that were planned for, to find the break-even:")
        teams_table(found).print()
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
