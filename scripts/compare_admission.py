"""Compares the admission rules on several workloads, and writes the pages of results/admission/.

Name the PAGES to write, or none to write them all. Every time on them is simulated.
"""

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
from kvsim.files import write_text
from kvsim.policies.admission.thunderagent import ThunderAgent
from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.seeds import combine_seeds
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions

ROOT = Path(__file__).parents[1]
HOUR = 3600
# No rule was designed on these seeds.
SEEDS = (11, 12, 13)
TTFT_TARGET_SECONDS = 5
SHORT_SESSION_REQUESTS = 3
# The search for the best cap simulates this long, where a case has no length of its own.
CAP_SEARCH_HOURS = 72
USUAL_SETUP = Setup(timing=str(ROOT / "tests" / "golden_timing.toml"), capacity=20_800, agents=24)

# A rule is a value of `--admission`, or one of these three names.
BEST_CAP = "the best cap"
GATE_AS_ROUTER = "session-gate, as the router"
THUNDERAGENT_TOLD_OF_ENDS = "thunderagent, told of each end"
USUAL_RULES = ("fcfs", BEST_CAP, "thunderagent", "working-set", "session-gate")

METHOD = f"""## Method

All times are simulated. Unless a heading says otherwise, 24 agents replay `claude-code` on one replica, which has
20,800 blocks, LRU eviction and the step times of `tests/golden_timing.toml`. Figures are means over seeds
{SEEDS[0]} to {SEEDS[-1]}, on which no rule was designed. `session-cap` has the cap that served the most requests on
three other seeds.

| column | meaning |
| --- | --- |
| requests an hour | The throughput. *By seed* gives it for each seed, to show the noise. |
| goodput | The requests an hour whose TTFT was at most {TTFT_TARGET_SECONDS} s. |
| token hits | The share of prompt tokens that came from the cache. |
| mean prompt | The mean tokens in the prompts served. It would be low for a rule that served only cheap sessions. |
| mean start wait | How long a session waits before its first request is admitted. |
| p99 and longest turn wait | How long a session's later requests wait to be admitted. |
| stalled | The share of sessions in which a later request waited for over five minutes. |
| mean slowdown | How many times longer a session takes than it would on an idle engine. |"""


def whole_trace(trace: kvsim.Trace) -> kvsim.Trace:
    """Return the trace unchanged."""
    return trace


def first_requests(trace: kvsim.Trace) -> kvsim.Trace:
    """Return only the first few requests of each session."""
    rows = np.flatnonzero(Workload(trace).order.place_of < SHORT_SESSION_REQUESTS)
    return trace.take(rows, chains=trace.chains.take(rows).balanced())


def with_last_requests_marked(trace: kvsim.Trace) -> kvsim.Trace:
    """Return the trace with a column `last`, which is 1 for each request that no later turn follows."""
    has_next_turn = np.isin(np.arange(len(trace)), trace.turns[0])
    return trace.with_columns(last=np.where(has_next_turn, 0.0, 1.0))


class ThunderAgentToldOfEnds(ThunderAgent):
    """`thunderagent` as its authors run it: the client says when an agent has ended. No other rule is told that."""

    def on_finish(self, request: kvsim.EngineRequest, replica: kvsim.ReplicaView) -> None:
        """After an agent's last request, release its room at once, by making it look idle since forever."""
        super().on_finish(request, replica)
        if request.column("last") and (program := self.programs.get(request.agent)) in self.acting:
            program.since = -math.inf
            self.acting.move_to_end(program, last=False)
            self.release(replica.now)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One workload and setup on which rules are compared. It gives one table."""

    label: str
    hours: float | None = None
    """The simulated time. If None, it is the default of `kvsim simulate`, which is about 1,500 sessions."""
    setup_changes: dict[str, object] = field(default_factory=dict)
    """The fields that differ from `USUAL_SETUP`."""
    trace: str = "claude-code"
    prepare_trace: Callable[[kvsim.Trace], kvsim.Trace] = whole_trace
    rules: tuple[str, ...] = USUAL_RULES

    @property
    def heading(self) -> str:
        """The heading above this case's table."""
        return f"{self.label}, for {self.hours} h" if self.hours else self.label


@dataclass(frozen=True, kw_only=True)
class Page:
    """One page of results/admission/."""

    title: str
    introduction: str
    cases: list[Case]


SHORT_SYNTHETIC = "synthetic:sessions=300,requests=3,requests_spread=0.3"
SMALL_SYNTHETIC = "synthetic:sessions=12,requests=12,requests_spread=0.3"
# These settings make `thunderagent` give up on an idle agent sooner.
IMPATIENT_THUNDERAGENTS = ("thunderagent:release_after=30", "thunderagent:half_life=1")
PAGES = {
    "loads": Page(
        title="How do the admission rules compare as the load grows?",
        introduction="The cache holds the contexts of about seven agents. This page tries a load that nearly fits, "
        "and two that are far too large.",
        cases=[Case(label=f"{agents} agents", setup_changes={"agents": agents}) for agents in (6, 24, 48)],
    ),
    "sessions": Page(
        title="Do the admission rules work on sessions that they were not designed on?",
        introduction="The rules were designed on two thirds of the `claude-code` sessions. This page compares them on "
        "those, on the remaining third, on sessions that are cut short, and on chat.",
        cases=[
            Case(
                label="The two thirds of the sessions that the rules were designed on",
                hours=72,
                prepare_trace=lambda trace: trace.split()[0],
            ),
            Case(label="The held-out third", hours=72, prepare_trace=lambda trace: trace.split()[1]),
            Case(
                label=f"Short sessions: the first {SHORT_SESSION_REQUESTS} requests of each",
                hours=24,
                prepare_trace=first_requests,
                rules=(*USUAL_RULES, *IMPATIENT_THUNDERAGENTS),
            ),
            Case(
                label="Chat: mooncake-conversation, 200 agents, 2,600 blocks",
                hours=1,
                setup_changes={"agents": 200, "capacity": 2600},
                trace="mooncake-conversation",
            ),
        ],
    ),
    "short": Page(
        title="Can an admission rule do harm?",
        introduction="A rule keeps room for an agent that it expects to return. That is wasted if the session has "
        "ended, and gains little if a miss is cheap. This page tries a synthetic workload of each kind.",
        cases=[
            Case(
                label=f"Short sessions with short prompts: `{SHORT_SYNTHETIC}`, 144 agents",
                hours=2,
                setup_changes={"agents": 144},
                trace=SHORT_SYNTHETIC,
                prepare_trace=with_last_requests_marked,
                rules=(*USUAL_RULES, THUNDERAGENT_TOLD_OF_ENDS, *IMPATIENT_THUNDERAGENTS),
            ),
            Case(
                label=f"Cheap misses: `{SMALL_SYNTHETIC}`, 16 agents, 4,000 blocks",
                hours=4,
                setup_changes={"agents": 16, "capacity": 4000},
                trace=SMALL_SYNTHETIC,
            ),
        ],
    ),
    "engines": Page(
        title="Do the admission rules work with host memory, and with several replicas?",
        introduction="This page gives one replica a second tier of cache in host memory, and then puts four replicas "
        "behind a router. Both have four times the usual number of agents.",
        cases=[
            Case(
                label="Host memory of 4 times the GPU's cache, 96 agents",
                hours=24,
                setup_changes={"host_memory": 83_200, "agents": 96},
            ),
            Case(
                label="4 replicas behind `sticky`, 96 agents",
                hours=18,
                setup_changes={"replicas": 4, "router": "sticky", "agents": 96},
                rules=(*USUAL_RULES, GATE_AS_ROUTER),
            ),
        ],
    ),
    "hybrid": Page(
        title="Do the admission rules work for a hybrid model?",
        introduction="Half of gpt-oss-120b's layers have a sliding window, so a prefix can be resumed only at a "
        "checkpoint. Here the cache's size and the step times come from the model and its GPUs.",
        cases=[
            Case(
                label="gpt-oss-120b on 2 H100s, 96 agents",
                hours=12,
                setup_changes={
                    "timing": None,
                    "capacity": None,
                    "model": "gpt-oss-120b",
                    "gpu": "h100",
                    "tensor_parallel_size": 2,
                    "agents": 96,
                },
            )
        ],
    ),
    "versions": Page(
        title="How do SGLang's rule and other settings of `thunderagent` compare?",
        introduction="`longest-prefix` starts the request with the most cached blocks first, as SGLang can. This page "
        "compares it with `thunderagent`, at its defaults and at two other settings.",
        cases=[
            Case(
                label="24 agents",
                hours=24,
                rules=(
                    "fcfs",
                    "longest-prefix",
                    "thunderagent",
                    "thunderagent:half_life=1",
                    "thunderagent:pause_above=0.95:pause_to=0.8:restore_to=0.85",
                ),
            )
        ],
    ),
}

# A row of a table: each cell's text, by its column's heading.
TableRow = dict[str, str]

load_trace = cache(kvsim.load)


def setup_with_rule(rule: str, setup: Setup, workload: Workload, simulator: Simulator) -> Setup:
    """Return the setup that runs one of a case's rules. For the best cap, this searches for it."""
    if rule == BEST_CAP:
        search_setup = replace(setup, duration=setup.duration or CAP_SEARCH_HOURS * HOUR)
        cap = best_cap(replace(simulator, slowdowns=False), workload, search_setup, THROUGHPUT)
        return replace(setup, admission=cap)
    if rule == THUNDERAGENT_TOLD_OF_ENDS:
        return replace(setup, admission=find_policy(ThunderAgentToldOfEnds, ADMISSION))
    if rule == GATE_AS_ROUTER:
        return replace(setup, router="session-gate")
    return replace(setup, admission=rule)


def table_row(rule: str, by_seed: list[SimulationRow]) -> TableRow:
    """Return a rule's row, from its simulation with each seed."""
    mean = combine_seeds(by_seed)
    measures = mean.measures
    num_served = measures.requests - measures.rejected - measures.unfinished
    return {
        "rule": mean.settings["admission"] if rule == BEST_CAP else rule,
        "requests an hour": text.number(measures.requests_per_hour),
        "by seed": " ".join(f"{row.measures.requests_per_hour:.0f}" for row in by_seed),
        "goodput": text.number(measures.goodput_per_hour),
        "token hits": text.percent(measures.token_hit_rate),
        "mean prompt": text.number(measures.input_tokens / num_served),
        "mean start wait, s": text.number(measures.sessions.mean_start_wait_seconds),
        "p99 turn wait, s": text.number(measures.sessions.p99_turn_wait_seconds),
        "longest turn wait, s": text.number(measures.sessions.max_turn_wait_seconds),
        "stalled": text.percent(measures.sessions.stalled_session_share),
        "mean slowdown": text.times(measures.sessions.mean_session_slowdown),
    }


def simulate_case(case: Case, simulator: Simulator) -> list[TableRow]:
    """Simulate each of a case's rules with every seed, and return the rows of its table."""
    workload = Workload(case.prepare_trace(load_trace(case.trace)))
    setup = replace(USUAL_SETUP.changed(case.setup_changes), duration=case.hours * HOUR if case.hours else None)
    rows = []
    for rule in case.rules:
        rule_setup = setup_with_rule(rule, setup, workload, simulator)
        results = simulator.run([simulator.scenario(workload, rule_setup, seed) for seed in SEEDS])
        rows.append(table_row(rule, [result.row for result in results]))
    return rows


def finding(case: Case, rows: list[TableRow]) -> str:
    """Return a case's bullet in the page's summary. It compares the figures as the table prints them."""

    def throughput(row: TableRow) -> float:
        return float(row["requests an hour"].replace(",", ""))

    fcfs = next(row for row in rows if row["rule"] == "fcfs")
    best = max(rows, key=throughput)
    worst = min(rows, key=throughput)
    if throughput(best) > throughput(fcfs):
        sentences = (
            f"`{best['rule']}` serves the most: {best['requests an hour']} requests an hour, against "
            f"{fcfs['requests an hour']} for `fcfs`."
        )
    else:
        sentences = f"No rule serves more than the {fcfs['requests an hour']} requests an hour of `fcfs`."
    if throughput(worst) < throughput(fcfs):
        sentences += f" `{worst['rule']}` serves the least, with {worst['requests an hour']}."
    return f"- **{case.label}.** {sentences}"


def page_text(name: str, tables: list[list[TableRow]]) -> str:
    """Return the Markdown of a page, given the rows of each of its cases."""
    page = PAGES[name]
    paragraphs = [
        f"# {page.title}",
        f"An admission rule decides which waiting request an engine starts next. {page.introduction}",
        "\n".join(finding(case, rows) for case, rows in zip(page.cases, tables, strict=True)),
        "A difference that is smaller than the spread between seeds is noise. A rule gains throughput by making "
        "somebody wait, so look at the waits too.",
    ]
    for case, rows in zip(page.cases, tables, strict=True):
        paragraphs += [
            f"## {case.heading}",
            "Each row is one rule, and `fcfs` is vLLM's default. [The method](#method) explains the columns.",
            TextTable(list(rows[0]), [list(row.values()) for row in rows]).markdown(),
        ]
    paragraphs += [METHOD, f"`python scripts/compare_admission.py {name}` writes this page."]
    return "\n\n".join(paragraphs) + "\n"


@click.command(help=__doc__)
@click.argument("pages", nargs=-1, type=click.Choice(list(PAGES)))
@click.option("--jobs", type=int, help="Processes to use.  [default: all cores]")
def main(pages: tuple[str, ...], jobs: int | None) -> None:
    simulator = Simulator(WorkOptions(jobs=jobs), TargetOptions(ttft=TTFT_TARGET_SECONDS), slowdowns=True)
    folder = ROOT / "results" / "admission"
    folder.mkdir(exist_ok=True)
    for name in pages or PAGES:
        markdown = page_text(name, [simulate_case(case, simulator) for case in PAGES[name].cases])
        click.echo(markdown)
        write_text(folder / f"{name}.md", markdown)


if __name__ == "__main__":
    main()
