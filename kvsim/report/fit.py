"""The output of `kvsim fit`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from kvsim import text
from kvsim.report.simulation import goal_words, hardware_words, latency, print_assumptions
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say
from kvsim.serving.config import DEFAULT_ROUTER
from kvsim.serving.run import SimulationRow
from kvsim.sizing.by_hit_rate import AgentFit
from kvsim.sizing.by_latency import EngineFit


def _replicas(replicas: int, prefill: int, gpus: int | None) -> str:
    workers = (
        f"{prefill:,} prefill and {text.count(replicas, 'decode worker')}"
        if prefill
        else text.count(replicas, "replica")
    )
    return workers + (f" ({text.count(gpus, 'GPU')})" if gpus else "")


def fit_answer(found: AgentFit) -> list[str]:
    target, rate = text.percent(found.target), text.percent(found.block_hit_rate)
    where = f"{text.size(found.capacity_blocks, found.meta)} at a block hit rate of {target}"
    if found.agents:
        fit = f"{text.count(found.agents, 'agent')} fit{'s' * (found.agents == 1)}"
        interval = f"95% interval: {found.agents_low:,} to {found.agents_high:,} ({found.draws} draws)."
        return [
            f"{'At least ' * found.is_lower_bound}{fit} in {where} ({found.policy}).",
            "The search stopped there." if found.is_lower_bound else interval,
            f"An agent is a live session, busy or idle. With that many, the hit rate is {rate}.",
        ]
    if found.target > found.ceiling_block_hit_rate:
        ceiling = text.percent(found.ceiling_block_hit_rate, 2)
        return [
            f"No cache hits {target} of blocks: even unlimited room hits only {ceiling}, since the rest is new "
            f"content{' or has no checkpoint' * bool(found.meta.checkpoint_slots)}. Choose a lower --target."
        ]
    return [f"Not even one agent fits in {where}: alone, it hits {rate}."]


def print_fit(found: AgentFit) -> None:
    for sentence in fit_answer(found):
        say(sentence)
    say()
    pauses = "" if found.max_gap is None else f", pauses of at most {found.max_gap:g} s"
    say(provenance_line(replace(found.meta, session_starts=f"each session starts as another ends{pauses}")))


def engine_answer(found: EngineFit) -> list[str]:
    row, hardware = found.result, hardware_words(found.meta)
    goal = goal_words(found.ttft_seconds, found.tpot_seconds)
    mean, p90 = latency(row.measures.mean_ttft_seconds), latency(row.measures.p90_ttft_seconds)
    reached = {
        "ttft": f"TTFT is {mean} on average and {p90} at p90",
        "tpot": f"p90 TPOT is {latency(row.measures.p90_tpot_seconds)}",
    }
    missed = " and ".join(reached[name] for name in found.limit)
    replicas, agents = (
        _replicas(row.replicas, found.meta.setup.prefill_replicas, found.gpus),
        text.count(found.agents, "agent"),
    )
    if not found.is_met and any(
        tested.agents == row.agents and tested.replicas == row.replicas for tested in found.fresh_seeds
    ):
        missed += ", and other seeds come too close to the target or miss it"
    if not found.is_met and row.agents == 1:
        sentences = [f"Not even one agent keeps {goal} with {hardware}: alone, its {missed}."]
    elif not found.replicas:
        sentences = [
            f"No number of replicas that was tried keeps {goal} for {agents}. At best, with {replicas}, {missed}."
        ]
    elif found.sought == "agents":
        most = "At least" if found.is_lower_bound else "Up to"
        sentences = [f"{most} {agents} can keep {goal} on {replicas}, simulated with {hardware}."]
    else:
        sentences = [f"It takes {replicas} to keep {goal} for {agents}, simulated with {hardware}."]
    if found.dollars_per_agent_hour:
        each = f"{found.dollars_per_agent_hour:,.{2 if found.dollars_per_agent_hour >= 0.1 else 4}f}"
        sentences.append(f"That is ${found.dollars_per_hour:,.2f} an hour, or ${each} an agent-hour.")
    if found.is_met and not found.ttft_seconds:
        sentences.append(f"Its {reached['ttft']}. A queue does not slow TPOT, so add --ttft to bound that too.")
    if found.other_routers:
        sentences.append(
            f"The router is {found.router}, the best of {len(found.other_routers) + 1} that real services offer."
        )
    elif row.replicas > 1 or found.router != DEFAULT_ROUTER:
        sentences.append(f"The router is {found.router}.")
    if enough := [each for each in found.levers if each.keeps_target]:
        changes = ", or with ".join(
            each.words + " (which may change quality)" * each.may_change_quality for each in enough
        )
        sentences.append(
            f"The same GPUs keep it for {text.count(enough[0].agents or 0, 'agent')} with {changes}. "
            "`kvsim plan` combines such changes."
        )
    return sentences


def _on_fresh_seeds(found: EngineFit, row: SimulationRow) -> str:
    for tested in found.fresh_seeds:
        if (tested.agents, tested.replicas) == (row.agents, row.replicas):
            if tested.keeps_target:
                return "confirmed"
            return f"{tested.missed_seeds} of {tested.seeds} miss" if tested.missed_seeds else "too close"
    return ""


def print_engine_fit(found: EngineFit, traces: Sequence[str]) -> None:
    meta = found.meta
    for sentence in engine_answer(found):
        say(sentence)
    say()
    columns: Columns[SimulationRow] = {
        found.sought: lambda row: text.number(getattr(row, found.sought)),
        "TTFT mean": lambda row: latency(row.measures.mean_ttft_seconds),
        "p90": lambda row: latency(row.measures.p90_ttft_seconds),
        "p99": lambda row: latency(row.measures.p99_ttft_seconds),
        "TPOT p90": lambda row: latency(row.measures.p90_tpot_seconds),
        "requests/h": lambda row: text.number(row.measures.requests_per_hour),
        "token hits": lambda row: text.percent(row.measures.token_hit_rate),
    }
    TextTable.of(found.tried, {**columns, "fresh seeds": lambda row: _on_fresh_seeds(found, row)}).print()
    say()
    say(
        "Each row is one seed. An answer must also keep the target on at least nine fresh seeds in ten, so it may be "
        "short of the best row that keeps it here."
    )
    say()
    if found.other_routers:
        say("The other routers did no better. Those that were far off had only a short run.")
        TextTable.of(found.other_routers, {"router": lambda row: row.settings["router"], **columns}).print()
        say()
    say("TTFT is the time to the first token, and TPOT the mean time for each later one.")
    print_assumptions(meta, [found.result])
    # On one line, so that it can be copied.
    print("Repeat: ", text.one_line(shlex.join(["kvsim", "simulate", *traces, *found.flags])))
