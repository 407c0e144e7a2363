"""The output of `kvsim fit`, which sizes a cache by its hit rate or an engine by its latency."""

from collections.abc import Sequence
from dataclasses import replace

from kvsim import text
from kvsim.launch import shell
from kvsim.report.simulation import TTFT_AND_TPOT_NOTE, print_assumptions
from kvsim.report.simulation_wording import allowance_note, describe_hardware, describe_latency_target
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say
from kvsim.report.units import latency
from kvsim.serving.config import DEFAULT_ROUTER
from kvsim.serving.run import SimulationRow
from kvsim.sizing.by_hit_rate import AgentFit
from kvsim.sizing.by_latency import EngineFit


def print_fit(fit: AgentFit) -> None:
    """Print how many agents fit in a cache at the target hit rate."""
    for sentence in _hit_rate_answer(fit):
        say(sentence)
    say()
    session_starts = "each session starts as another ends"
    if fit.max_gap is not None:
        session_starts += f", pauses of at most {fit.max_gap:g} s"
    say(provenance_line(replace(fit.meta, session_starts=session_starts)))


def _hit_rate_answer(fit: AgentFit) -> list[str]:
    """Return the sentences that say how many agents fit, or why none does."""
    target = text.percent(fit.target)
    hit_rate = text.percent(fit.block_hit_rate)
    cache = f"{text.size(fit.capacity_blocks, fit.meta)} at a block hit rate of {target}"
    if fit.agents:
        verb = "fits" if fit.agents == 1 else "fit"
        answer = f"{text.count(fit.agents, 'agent')} {verb} in {cache} ({fit.policy})."
        if fit.is_lower_bound:
            answer = f"At least {answer}"
            certainty = "The search stopped there."
        else:
            certainty = f"95% interval: {fit.agents_low:,} to {fit.agents_high:,} ({fit.draws} draws)."
        definition = f"An agent is a live session, busy or idle. With that many, the hit rate is {hit_rate}."
        return [answer, certainty, definition]
    if fit.target > fit.ceiling_block_hit_rate:
        ceiling = text.percent(fit.ceiling_block_hit_rate, 2)
        reason = "is new content or has no checkpoint" if fit.meta.checkpoint_slots else "is new content"
        return [
            f"No cache hits {target} of blocks: even unlimited room hits only {ceiling}, since the rest {reason}. "
            "Choose a lower --target."
        ]
    return [f"Not even one agent fits in {cache}: alone, it hits {hit_rate}."]


def print_engine_fit(fit: EngineFit, traces: Sequence[str]) -> None:
    """Print how many agents or replicas meet a latency target, and the simulations that the search tried."""
    for sentence in _latency_answer(fit):
        say(sentence)
    say()
    columns: Columns[SimulationRow] = {
        fit.sought: lambda row: text.number(row.agents if fit.sought == "agents" else row.replicas),
        "TTFT mean": lambda row: latency(row.measures.mean_ttft_seconds),
        "p90": lambda row: latency(row.measures.p90_ttft_seconds),
        "p99": lambda row: latency(row.measures.p99_ttft_seconds),
        "TPOT p90": lambda row: latency(row.measures.p90_tpot_seconds),
        "requests/h": lambda row: text.number(row.measures.requests_per_hour),
        "token hits": lambda row: text.percent(row.measures.token_hit_rate),
    }
    TextTable.of(fit.tried, {**columns, "fresh seeds": lambda row: _outcome_on_fresh_seeds(fit, row)}).print()
    say()
    say(
        f"{allowance_note(fit.allowance)} Each row is such a test with one random seed. The answer must also keep the "
        "target on at least nine in ten fresh seeds, so it can be more cautious than these rows suggest."
    )
    say()
    if fit.other_routers:
        say("The other routers did no better. Those that were far behind were simulated only briefly.")
        TextTable.of(fit.other_routers, {"router": lambda row: row.settings["router"], **columns}).print()
        say()
    say(TTFT_AND_TPOT_NOTE)
    print_assumptions(fit.meta, [fit.result])
    # The command is not wrapped, so that it can be copied.
    print("Repeat: ", shell.join(["kvsim", "simulate", *traces, *fit.flags]))


def _latency_answer(fit: EngineFit) -> list[str]:
    """Return the sentences above the table: the size that was found, its price, its router, and what would help."""
    sentences = [_size_sentence(fit)]
    if fit.dollars_per_agent_hour:
        digits = 2 if fit.dollars_per_agent_hour >= 0.1 else 4
        sentences.append(
            f"That is ${fit.dollars_per_hour:,.2f} an hour, or ${fit.dollars_per_agent_hour:,.{digits}f} an agent-hour."
        )
    if fit.is_met and not fit.ttft_seconds:
        sentences.append(
            f"Its {_describe_ttft(fit.result)}. TPOT does not count time in the queue, so add --ttft to limit that too."
        )
    if fit.other_routers:
        num_routers = len(fit.other_routers) + 1
        sentences.append(f"The router is {fit.router}, the best of {num_routers} that real services offer.")
    elif fit.result.replicas > 1 or fit.router != DEFAULT_ROUTER:
        sentences.append(f"The router is {fit.router}.")
    if helpful_levers := [lever for lever in fit.levers if lever.keeps_target]:
        changes = [
            f"{lever.words} (which may change quality)" if lever.may_change_quality else lever.words
            for lever in helpful_levers
        ]
        agents = text.count(helpful_levers[0].agents or 0, "agent")
        sentences.append(
            f"The same GPUs keep the target for {agents} with {', or with '.join(changes)}. "
            "`kvsim plan` combines such changes."
        )
    return sentences


def _size_sentence(fit: EngineFit) -> str:
    """Return the sentence that says how many agents or replicas meet the target, or that none does."""
    target = describe_latency_target(fit.ttft_seconds, fit.tpot_seconds)
    hardware = describe_hardware(fit.meta)
    agents = text.count(fit.agents, "agent")
    replicas = _describe_replicas(fit)
    if not fit.is_met and fit.result.agents == 1:
        return f"Not even one agent keeps {target} with {hardware}: alone, its {_describe_miss(fit)}."
    if not fit.replicas:
        return (
            f"No number of replicas that was tried keeps {target} for {agents}. "
            f"At best, with {replicas}, {_describe_miss(fit)}."
        )
    if fit.sought == "agents":
        bound = "At least" if fit.is_lower_bound else "Up to"
        return f"{bound} {agents} can keep {target} on {replicas}, simulated with {hardware}."
    return f"It takes {replicas} to keep {target} for {agents}, simulated with {hardware}."


def _describe_replicas(fit: EngineFit) -> str:
    """Return a phrase such as "2 replicas (16 GPUs)"."""
    if num_prefill_workers := fit.meta.setup.prefill_replicas:
        workers = f"{num_prefill_workers:,} prefill and {text.count(fit.result.replicas, 'decode worker')}"
    else:
        workers = text.count(fit.result.replicas, "replica")
    return f"{workers} ({text.count(fit.gpus, 'GPU')})" if fit.gpus else workers


def _describe_ttft(row: SimulationRow) -> str:
    mean = latency(row.measures.mean_ttft_seconds)
    return f"TTFT is {mean} on average and {latency(row.measures.p90_ttft_seconds)} at p90"


def _describe_miss(fit: EngineFit) -> str:
    """Return a clause that gives the latencies that missed the target."""
    # Without the allowance for bias, as `result` is, the same size may be within the target.
    (tested,) = (row for row in fit.tried if row.agents == fit.result.agents and row.replicas == fit.result.replicas)
    clauses = {
        "ttft": _describe_ttft(tested),
        "tpot": f"p90 TPOT is {latency(tested.measures.p90_tpot_seconds)}",
    }
    description = " and ".join(clauses[name] for name in fit.limit)
    if not fit.is_met and _outcome_on_fresh_seeds(fit, fit.result):
        description += ", and other seeds come too close to the target or miss it"
    return description


def _outcome_on_fresh_seeds(fit: EngineFit, row: SimulationRow) -> str:
    """Return how a row's size did when it was simulated with other seeds, or "" if it was not."""
    for check in fit.fresh_seeds:
        if check.agents == row.agents and check.replicas == row.replicas:
            if check.keeps_target:
                return "confirmed"
            return f"{check.missed_seeds} of {check.seeds} miss" if check.missed_seeds else "too close"
    return ""
