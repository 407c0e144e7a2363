"""Writes the tables of results/admission/. Every time in them is simulated."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import click
import numpy as np

import kvsim
from kvsim import text
from kvsim.analysis.criteria import THROUGHPUT
from kvsim.evaluation.best_cap import best_cap
from kvsim.policies.admission.thunderagent import ThunderAgent
from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.report.table import Columns, TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.seeds import over_seeds
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions

ROOT, HOUR = Path(__file__).parents[1], 3600
SEEDS, TTFT, SHORT_SESSION = (11, 12, 13), 5, 3
USUAL = Setup(timing=str(ROOT / "tests" / "golden_timing.toml"), capacity=20_800, agents=24)
BEST_CAP, GATE_IN_THE_ROUTER = "the best cap", "session-gate, as the router"
TOLD = "thunderagent, told of each end"
RULES = "fcfs", BEST_CAP, "thunderagent", "working-set", "session-gate"
METHOD = (
    "Written by `python scripts/compare_admission.py {table}`. All times are simulated. Unless a heading says "
    "otherwise: claude-code, 24 agents, one replica of 20,800 blocks, LRU and `tests/golden_timing.toml`. Figures are "
    f"means over seeds {SEEDS[0]} to {SEEDS[-1]}, on which no rule was designed. The cap is the best for requests an "
    f"hour on three other seeds. Goodput counts a TTFT of at most {TTFT} s. A session has *stalled* if a turn of it "
    "waited for over five minutes. A rule that served only cheap sessions would show a short mean prompt."
)


def whole(trace: kvsim.Trace) -> kvsim.Trace:
    return trace


def first_requests(trace: kvsim.Trace) -> kvsim.Trace:
    rows = np.flatnonzero(Workload(trace).order.place_of < SHORT_SESSION)
    return trace.take(rows, chains=trace.chains.take(rows).balanced())


def with_last_requests_marked(trace: kvsim.Trace) -> kvsim.Trace:
    return trace.with_columns(last=~np.isin(np.arange(len(trace)), trace.turns[0]) * 1.0)


class ToldThunderAgent(ThunderAgent):
    """As its authors run it: the client says when a program has ended. No other rule here is given that."""

    def on_finish(self, request: kvsim.EngineRequest, replica: kvsim.ReplicaView) -> None:
        super().on_finish(request, replica)
        if request.column("last") and (program := self.programs.get(request.agent)) in self.acting:
            program.since = -math.inf
            self.acting.move_to_end(program, last=False)
            self.release(replica.now)


@dataclass(frozen=True)
class Case:
    """Without `hours`, it runs for `simulate`'s default time, which is about 1,500 sessions."""

    label: str
    hours: float | None = None
    changes: dict[str, object] = field(default_factory=dict)
    part: Callable[[kvsim.Trace], kvsim.Trace] = whole
    trace: str = "claude-code"
    rules: tuple[str, ...] = RULES


HYBRID = {"timing": None, "capacity": None, "model": "gpt-oss-120b", "gpu": "h100", "tensor_parallel_size": 2}
VERSIONS = "thunderagent:half_life=1", "thunderagent:pause_above=0.95:pause_to=0.8:restore_to=0.85"
TABLES = {
    "loads": [Case(f"{agents} agents", changes={"agents": agents}) for agents in (6, 24, 48)],
    "sessions": [
        Case("The two thirds of the sessions that the rules were designed on", 72, part=lambda each: each.split()[0]),
        Case("The held-out third", 72, part=lambda each: each.split()[1]),
        Case(
            f"Short sessions: the first {SHORT_SESSION} requests of each",
            24,
            part=first_requests,
            rules=(*RULES, "thunderagent:release_after=30", "thunderagent:half_life=1"),
        ),
        Case(
            "Chat: mooncake-conversation, 200 agents, 2,600 blocks",
            1,
            {"agents": 200, "capacity": 2600},
            trace="mooncake-conversation",
        ),
    ],
    "short": [
        Case(
            "Short sessions with short prompts: `synthetic:sessions=300,requests=3,requests_spread=0.3`, 144 agents",
            2,
            {"agents": 144},
            with_last_requests_marked,
            "synthetic:sessions=300,requests=3,requests_spread=0.3",
            (*RULES, TOLD, "thunderagent:release_after=30", "thunderagent:half_life=1"),
        ),
        Case(
            "Cheap misses: `synthetic:sessions=12,requests=12,requests_spread=0.3`, 16 agents, 4,000 blocks",
            4,
            {"agents": 16, "capacity": 4000},
            trace="synthetic:sessions=12,requests=12,requests_spread=0.3",
        ),
    ],
    "engines": [
        Case("A host of 4 times the GPU's cache, 96 agents", 24, {"host_memory": 83_200, "agents": 96}),
        Case(
            "4 replicas behind `sticky`, 96 agents",
            18,
            {"replicas": 4, "router": "sticky", "agents": 96},
            rules=(*RULES, GATE_IN_THE_ROUTER),
        ),
    ],
    "hybrid": [Case("gpt-oss-120b on 2 H100s, 96 agents", 12, HYBRID | {"agents": 96})],
    "versions": [Case("Other rules", 24, rules=("fcfs", "longest-prefix", "thunderagent", *VERSIONS))],
}


def mean_prompt(row: SimulationRow) -> float:
    return row.measures.input_tokens / (row.measures.requests - row.measures.rejected - row.measures.unfinished)


def table_of(case: Case, simulator: Simulator) -> str:
    workload, setup = Workload(case.part(loaded(case.trace))), USUAL.changed(case.changes)
    setup = replace(setup, duration=case.hours and case.hours * HOUR)

    def play(rule: str) -> list[SimulationRow]:
        own = replace(setup, admission=rule)
        if rule == BEST_CAP:
            timed = replace(setup, duration=setup.duration or 72 * HOUR)
            own = replace(setup, admission=best_cap(replace(simulator, slowdowns=False), workload, timed, THROUGHPUT))
        elif rule == TOLD:
            own = replace(setup, admission=find_policy(ToldThunderAgent, ADMISSION))
        elif rule == GATE_IN_THE_ROUTER:
            own = replace(setup, router="session-gate")
        return [each.row for each in simulator.run([simulator.scenario(workload, own, seed) for seed in SEEDS])]

    played = {rule: play(rule) for rule in case.rules}
    mean = {rule: over_seeds(rows) for rule, rows in played.items()}
    columns: Columns[str] = {
        "rule": lambda rule: mean[rule].settings["admission"] if rule == BEST_CAP else rule,
        "requests an hour": lambda rule: text.number(mean[rule].measures.requests_per_hour),
        "by seed": lambda rule: " ".join(f"{row.measures.requests_per_hour:.0f}" for row in played[rule]),
        "goodput": lambda rule: text.number(mean[rule].measures.goodput_per_hour),
        "token hits": lambda rule: text.percent(mean[rule].measures.token_hit_rate),
        "mean prompt": lambda rule: text.number(mean_prompt(mean[rule])),
        "mean start wait, s": lambda rule: text.number(mean[rule].measures.sessions.mean_start_wait_seconds),
        "p99 turn wait, s": lambda rule: text.number(mean[rule].measures.sessions.p99_turn_wait_seconds),
        "longest": lambda rule: text.number(mean[rule].measures.sessions.max_turn_wait_seconds),
        "stalled": lambda rule: text.percent(mean[rule].measures.sessions.stalled_session_share),
        "mean slowdown": lambda rule: text.times(mean[rule].measures.sessions.mean_session_slowdown),
    }
    heading = case.label + (f", for {case.hours} h" if case.hours else "")
    return f"## {heading}\n\n{TextTable.of(case.rules, columns).markdown()}"


loaded = cache(kvsim.load)


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--jobs", type=int, help="Processes to use.  [default: all cores]")
def main(tables: tuple[str, ...], jobs: int | None) -> None:
    simulator = Simulator(WorkOptions(jobs=jobs), TargetOptions(ttft=TTFT), slowdowns=True)
    (folder := ROOT / "results" / "admission").mkdir(exist_ok=True)
    for table in tables or TABLES:
        parts = [f"# Admission rules: {table}", METHOD.format(table=table)]
        for case in TABLES[table]:
            parts.append(table_of(case, simulator))
            click.echo(parts[-1] + "\n")
        (folder / f"{table}.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
