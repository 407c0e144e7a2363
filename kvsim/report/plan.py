"""The terminal output of `kvsim plan`, and the sentences and tables that it shares with the HTML page."""

from collections.abc import Callable, Sequence

from kvsim import text
from kvsim.launch import plugin, shell
from kvsim.planning.api_costs import ApiCost
from kvsim.planning.break_even import TeamCost
from kvsim.planning.demand import WORKING_DAYS_A_MONTH
from kvsim.planning.result import CostPoint, KvsimOnlyRule, Plan, PlanFindings, Speed
from kvsim.report.simulation_wording import allowance_note, describe_latency_target
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import output_reuse_words, print_commands, say
from kvsim.report.units import dollars, latency, rough_seconds, value_range

_LABEL_WIDTH = 10
# What to try when no deployment meets the target, by what limits the nearest one.
_ADVICE = {
    "decode": "It writes answers too slowly. Try a GPU with faster memory, a smaller model or a looser --tpot.",
    "prefill": "It reads new prompts too slowly even without a queue, so more replicas would not help. Try a faster "
    "GPU, a smaller model or a looser --ttft.",
    "queue": "Its requests wait too long in the queue. Allow more replicas or more host memory, or loosen --ttft.",
}


def print_plan(findings: PlanFindings, traces: Sequence[str]) -> None:
    """Print the answer, each plan with the commands that launch it, and what was assumed."""
    say(" ".join(answer(findings)))
    say()
    plans_table(findings).print()
    say()
    footnote = (
        "Times are simulated. Tokens/s is the speed that one user sees, at the mean TPOT. The cliff is the multiple "
        "of your load at which throughput stops growing."
    )
    if any(plan.may_change_quality for plan in shown_plans(findings)):
        footnote += " * May change the answers' quality."
    say(footnote)
    for number, plan in enumerate(shown_plans(findings), 1):
        say()
        say(plan.title, f"{number}. ")
        if remarks := " ".join([*cautions(plan), headroom_remark(plan)]).strip():
            say(remarks, "   ")
        print_commands([*plan.launch, "# To simulate it", simulate_command(plan, traces)])
    if findings.curve:
        say()
        say("Cost against speed, for the first plan with fewer or more GPUs:")
        curve_table(findings, num_plans=1).print()
    if len(findings.own_by_team) > 1:
        say()
        say("A month's cost for teams of other sizes, to show where own GPUs become cheaper than an API:")
        teams_table(findings).print()
    if findings.plans and findings.plans[0].gpu_range:
        say()
        say(gpu_range_remark(findings.plans[0]))
        print_commands(findings.plans[0].gpu_range.benchmark)
    if findings.kvsim_only:
        say()
        say(kvsim_only_introduction(findings))
        for rule in findings.kvsim_only:
            say(kvsim_only_remark(findings, rule), "- ")
            if rule.plugin_flags:
                print_commands([rule.plugin_flags])
    say()
    for topic, assumption in assumptions(findings).items():
        say(assumption, f"{topic}:".ljust(_LABEL_WIDTH))


def shown_plans(findings: PlanFindings) -> list[Plan]:
    """Return the plans that meet the target, cheapest first, or the nearest miss if none does."""
    return [findings.nearest] if findings.nearest else findings.plans


def headline(findings: PlanFindings) -> str:
    """Return the cheapest plan and its price, in one line."""
    if not findings.plans:
        return "Nothing that was tried keeps the target"
    best = findings.plans[0]
    return f"{_describe_deployment(best)}, for {dollars(best.dollars_per_month)} a month"


def answer(findings: PlanFindings) -> list[str]:
    """Return three sentences: what to deploy, how fast it will feel, and what an API would cost.

    If nothing meets the target, they say so, what came nearest, and what to try.
    """
    best = shown_plans(findings)[0]
    load = _name_load(findings)
    deployment = f"{_describe_deployment(best)}, at {dollars(best.dollars_per_month)} a month"
    speed = f"Nine in ten answers begin within {rough_seconds(best.speed.p90_ttft_seconds)}"
    if best.speed.mean_tpot_seconds:
        speed += f", and a user gets {tokens_per_second(best.speed)} tokens a second"

    if not findings.plans:
        target = describe_latency_target(findings.ttft_seconds, findings.tpot_seconds)
        return [
            f"Nothing that was tried keeps {target} for {load}, with a margin for chance.",
            f"The nearest is {deployment}. {speed}.",
            _ADVICE[str(findings.limited_by)],
        ]
    if findings.load.developers_given:
        deployment += f" ({dollars(best.dollars_per_developer)} a developer)"
    if best.gpu_range:
        speed += f"; allowing for what is uncertain, it takes {gpu_range(best)} GPUs"
    subject = "best deployment so far" if findings.interrupted else "cheapest deployment found"
    return [f"For {load}, the {subject} is {deployment}.", f"{speed}.", _api_comparison(findings)]


def _describe_deployment(plan: Plan) -> str:
    return f"{plan.model} on {plan.gpus:,} × {plan.gpu.upper()}"


def _name_load(findings: PlanFindings) -> str:
    """Return the load in the unit that the user gave it in."""
    load = findings.load
    if not load.agents:
        return "the log's own arrivals"
    if load.developers_given:
        return text.count(load.developers or 0, "developer")
    return text.count(load.agents, "agent")


def _api_comparison(findings: PlanFindings) -> str:
    """Return what the same requests would cost on each API, and which API prices are missing."""
    sentences = []
    if findings.api:
        costs = [
            f"{dollars(api.dollars_per_month)} a month on {api.model}'s API{_break_even(findings, api)}"
            for api in findings.api
        ]
        sentences.append(f"The same requests would cost {', or '.join(costs)}.")
    if findings.models_without_api_price:
        sentences.append(
            f"No price is listed for the API of {' or '.join(findings.models_without_api_price)} itself, and that "
            "comparison often reverses the decision: add its price with --prices."
        )
    return " ".join(sentences)


def _break_even(findings: PlanFindings, api: ApiCost) -> str:
    """Return the break-even in brackets, or nothing if no other team was planned for."""
    if not findings.own_by_team:
        return ""
    gpus_are_cheaper = findings.plans[0].dollars_per_month <= api.dollars_per_month
    if api.break_even_developers:
        team = text.count(api.break_even_developers, "developer")
        if gpus_are_cheaper:
            return f" (own GPUs are cheaper from about {team} up to your team)"
        return f" (own GPUs next become cheaper at about {team})"
    if gpus_are_cheaper:
        return " (no smaller team was found for which the API is cheaper)"
    return " (no larger team was found for which own GPUs are cheaper)"


def tokens_per_second(speed: Speed) -> text.Numeral:
    """Return the output tokens a second that one user sees, as a whole number."""
    rate = speed.tokens_per_second_per_user
    return text.NULL if rate is None else text.number(round(rate))


def gpu_range(plan: Plan) -> text.Numeral:
    """Return the fewest and the most GPUs that the plan may need, allowing for the simulation's error."""
    if not plan.gpu_range:
        return text.NULL
    if plan.gpu_range.gpus_high is None:
        return text.Numeral(f"{plan.gpu_range.gpus_low:,} or more")
    return value_range(f"{plan.gpu_range.gpus_low:,}", f"{plan.gpu_range.gpus_high:,}")


def headroom_remark(plan: Plan) -> str:
    """Return how much more load the plan can take, or "" if that was not simulated."""
    if plan.most_load is None:
        return ""
    limit = f"up to {plan.most_load:.2g} times this load" if plan.most_load > 1 else "at this load, but not at 10% more"
    cliff = f"at about {plan.cliff_load:.2g} times" if plan.cliff_load else "beyond 4 times"
    return f"It keeps the target {limit}. The cliff, where throughput stops growing, is {cliff} this load."


def cautions(plan: Plan) -> list[str]:
    """Return a sentence for each thing that a buyer should know before choosing the plan."""
    remarks = []
    if plan.may_change_quality:
        remarks.append(f"It has {' and '.join(plan.may_change_quality)}, which may change the answers' quality.")
    if not plan.confirmed_seeds:
        remarks.append("It is not confirmed on fresh seeds.")
    if plan.speed.mean_summary_seconds:
        wait = rough_seconds(plan.speed.mean_summary_seconds)
        remarks.append(f"An agent that fills the context waits {wait} more while its history is summarized.")
    return remarks


def gpu_range_remark(plan: Plan) -> str:
    """Return what the range of GPUs allows for, and introduce the benchmarks that would narrow it."""
    uncertainty = plan.gpu_range
    assert uncertainty
    prefill = " to ".join(f"{factor:.2f}" for factor in uncertainty.prefill_time_factors)
    decode = " to ".join(f"{factor:.2f}" for factor in uncertainty.decode_time_factors)
    sentences = [
        f"The range of GPUs allows for prefills that take {prefill} times as long as simulated, and for "
        f"decodes that take {decode} times as long."
    ]
    if uncertainty.agents_low != uncertainty.agents_high:
        sentences.append(
            f"It also allows for the team being {uncertainty.agents_low:,} to {uncertainty.agents_high:,} agents; "
            "if you know how many, give --agents."
        )
    if uncertainty.gpus_high is None:
        sentences.append("At the slow end, no size that was tried keeps the target.")
    sentences.append(f"The error in {uncertainty.benchmark_phase} matters more.")
    if uncertainty.benchmark:
        sentences.append(
            f"To measure {' and '.join(uncertainty.unmeasured_phases)}, run this on one replica, and plan again with "
            "the file that it writes as --timing:"
        )
    return " ".join(sentences)


def kvsim_only_introduction(findings: PlanFindings) -> str:
    """Return the words before the rules that only kvsim has: how to run them in the first plan, or why one cannot."""
    rules = findings.kvsim_only
    introduction = "These rules exist only in kvsim, so no plan uses them."
    if any(rule.plugin_flags for rule in rules):
        return f"{introduction} To try one, add its flags to the first plan's line. {plugin.CAUTION}"
    return f"{introduction} {rules[0].plugin_obstacle}"


def kvsim_only_remark(findings: PlanFindings, rule: KvsimOnlyRule) -> str:
    """Return what a rule that no real engine has would do to the first plan's latency and cost."""
    saved_dollars = findings.plans[0].dollars_per_month - rule.dollars_per_month
    if saved_dollars >= 1:
        saving = f"{text.count(rule.gpus, 'GPU')} might be enough, for {dollars(saved_dollars)} less a month"
    else:
        saving = "it saves no GPU"
    return f"With {rule.words}, latency in a short simulation is {describe_ratio(rule.latency_ratio)}, and {saving}."


def describe_ratio(latency_ratio: float) -> str:
    """Return a ratio of two latencies in words: "20% shorter", "about the same" or "56 times as long"."""
    if latency_ratio >= 2:
        return f"{text.number(float(f'{latency_ratio:.2g}'))} times as long"
    percent_longer = round(100 * (latency_ratio - 1))
    if percent_longer > 0:
        return f"{percent_longer}% longer"
    if percent_longer < 0:
        return f"{-percent_longer}% shorter"
    return "about the same"


def simulate_command(plan: Plan, traces: Sequence[str] = ("TRACE",)) -> str:
    """Return the `kvsim simulate` command that repeats the plan's simulation."""
    return shell.join(["kvsim", "simulate", *traces, *plan.flags])


_SPEED_COLUMNS: Columns[Plan | CostPoint] = {
    "TTFT mean": lambda row: latency(row.speed.mean_ttft_seconds),
    "p90": lambda row: latency(row.speed.p90_ttft_seconds),
    "TPOT p90": lambda row: latency(row.speed.p90_tpot_seconds),
    "tokens/s": lambda row: tokens_per_second(row.speed),
}


def plans_table(findings: PlanFindings) -> TextTable:
    """Return the table of each plan's GPUs, cost and speed."""
    plans = shown_plans(findings)

    def label(plan: Plan) -> str:
        number = plans.index(plan) + 1
        return f"{number}*" if plan.may_change_quality else str(number)

    def cliff(plan: Plan) -> text.Numeral:
        if plan.cliff_load:
            return text.Numeral(f"{plan.cliff_load:.2g}×")
        return text.Numeral("over 4×") if plan.most_load else text.NULL

    columns: Columns[Plan] = {
        "plan": label,
        "GPUs": lambda plan: f"{plan.gpus:,} × {plan.gpu}",
        "range": gpu_range,
        "a month": lambda plan: dollars(plan.dollars_per_month),
        "a developer": lambda plan: dollars(plan.dollars_per_developer),
        **_SPEED_COLUMNS,
        "cliff": cliff,
    }
    return TextTable.of(plans, columns)


def curve_table(findings: PlanFindings, num_plans: int | None = None) -> TextTable:
    """Return the table of cost and speed with fewer or more GPUs, for the first `num_plans` plans or for all."""
    columns: Columns[CostPoint] = {
        "plan": lambda point: str(point.plan + 1),
        "GPUs": lambda point: text.number(point.gpus),
        "a month": lambda point: dollars(point.dollars_per_month),
        **_SPEED_COLUMNS,
    }
    points = [point for point in findings.curve if num_plans is None or point.plan < num_plans]
    return TextTable.of(points, columns, grouped=True)


def api_table(findings: PlanFindings) -> TextTable:
    """Return the table of what a month's requests would cost on each API."""
    columns: Columns[ApiCost] = {
        "API": lambda api: api.model,
        "input": lambda api: dollars(api.input_dollars_per_month),
        "output": lambda api: dollars(api.output_dollars_per_month),
        "a month": lambda api: dollars(api.dollars_per_month),
        "cache hits": lambda api: text.percent(api.token_hit_rate, 0),
    }
    return TextTable.of(findings.api, columns)


def teams_table(findings: PlanFindings) -> TextTable:
    """Return the table of a month's cost on own GPUs and on each API, for teams of several sizes."""

    def api_column(api: ApiCost) -> Callable[[TeamCost], text.Numeral]:
        return lambda team: dollars(api_dollars_for(team, api))

    columns: Columns[TeamCost] = {
        "developers": lambda team: text.number(team.developers),
        "GPUs": lambda team: text.number(team.gpus),
        "own GPUs": lambda team: dollars(team.dollars_per_month),
        **{api.model: api_column(api) for api in findings.api},
    }
    return TextTable.of(findings.own_by_team, columns)


def api_dollars_for(team: TeamCost, api: ApiCost) -> float:
    """Return what an API charges a month for the requests that another team's deployment serves."""
    return api.dollars_per_month * team.requests_per_month / api.requests_per_month


def assumptions(findings: PlanFindings) -> dict[str, str]:
    """Return what the plans assume, as a few sentences for each topic."""
    best = shown_plans(findings)[0]
    meta = findings.meta
    target = f"No request rejected, and {describe_latency_target(findings.ttft_seconds, findings.tpot_seconds)}."
    if best.confirmed_seeds:
        target += " Each plan is confirmed on fresh seeds, and should keep the target on at least nine seeds in ten."
    target += f" {allowance_note(best.allowance)}"
    defaults = "; ".join([*findings.assumptions, *best.assumptions])
    by_topic = {
        "Load": load_remark(findings),
        "Target": target,
        "Log": f"{meta.trace}: {meta.requests:,} requests in {meta.sessions:,} sessions; {output_reuse_words(meta)}.",
        "Rent": _rent_assumptions(findings),
        "API": _api_assumptions(findings),
        "Times": f"All are simulated. {best.timing}",
        "Defaults": f"{defaults}." if defaults else "",
        "Left out": " ".join(f"{reason}." for reason in findings.left_out),
    }
    return {topic: assumption for topic, assumption in by_topic.items() if assumption}


def load_remark(findings: PlanFindings) -> str:
    """Return the load that was planned for, and how it follows from what the user gave."""
    load = findings.load
    if load.agents:
        sentences = _developers_to_agents(findings)
        if load.growth:
            sentences.append(f"With headroom, the plans are for {load.planned_agents or 0:,} agents.")
    elif load.growth:
        sentences = [f"The log's own arrivals, {load.growth:.0%} faster for headroom."]
    else:
        sentences = ["The log's own arrivals."]
    if load.spare_replica:
        sentences.append("Each plan includes a spare replica, so that one may fail.")
    return " ".join(sentences)


def _developers_to_agents(findings: PlanFindings) -> list[str]:
    """Return the sentences that relate the team's size to the number of agents at work."""
    load = findings.load
    team = text.count(load.developers or 0, "developer")
    agents = text.count(load.agents or 0, "agent")
    if load.developers_given and load.agents_given:
        return [f"{team} are {agents} at the busy hour, as given."]
    activity = (
        f"In this log, an open session is at work {load.at_work_share:.0%} of the time, not counting breaks of over "
        f"{load.break_hours:g} hours."
    )
    if load.developers_given:
        return [
            activity,
            f"So if each has a session open, {team} are {agents} at the busy hour.",
            "If you know the number, give --agents.",
        ]
    return [activity, f"So {agents} at the busy hour are about {team}, each with a session open."]


def _rent_assumptions(findings: PlanFindings) -> str:
    rent = findings.rent
    prices = [
        f"{gpu} {dollars(price)} (as given)" if gpu in rent.gpus_given else f"{gpu} {dollars(price)}"
        for gpu, price in rent.gpus.items()
    ]
    sentences = [f"A GPU-hour: {', '.join(prices)}."]
    if len(rent.gpus) > len(rent.gpus_given):
        sentences.append(f"Listed prices are on-demand medians as of {rent.gpus_as_of}.")
    sentences.append(
        f"Host memory is ${rent.host_gib:g} a GiB-hour. Everything is rented for {rent.hours_per_month} hours a "
        "month; staff, storage and the network are left out."
    )
    return " ".join(sentences)


def _api_assumptions(findings: PlanFindings) -> str:
    if not findings.api:
        return ""
    load = findings.load
    num_requests = findings.api[0].requests_per_month
    if load.agents:
        hours = f"{load.working_hours:.2g} busy hours a day"
        if load.hours_from_the_log:
            hours += ", as in the log,"
        volume = (
            f"Each API is priced on what the first plan serves: {text.compact(num_requests)} requests a month, in "
            f"{hours} on {WORKING_DAYS_A_MONTH} days. Agents wait for their answers, so that is "
            f"{num_requests / load.requests_per_month:.0%} of their pace in the log."
        )
    else:
        volume = f"Each API is priced on the log's mean rate, {text.compact(num_requests)} requests a month."
    return f"{volume} List prices are as of {findings.api_prices_as_of}, with each provider's cheapest cache option."
