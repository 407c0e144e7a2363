"""Rebuilds two measured replays of Claude Code sessions on claude-code, and sets simulated beside measured.

Nothing is fitted here.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import click
import measurements
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.optimize import brentq

from kvsim.ingest.load import load_dataset
from kvsim.policies.admission.thunderagent import ThunderAgent
from kvsim.report import figure
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.text import Numeral
from kvsim.trace.trace import SECOND, Trace, number_by_first_use

GPUS, GPU_TOKENS, HOST_TOKENS = 2, 2_237_040, 8_740_000
SERVER = Setup(
    model="qwen3-coder-30b-a3b-fp8",
    gpu="h100",
    tensor_parallel_size=GPUS,
    kv_dtype="fp8",
    capacity=f"{GPU_TOKENS}-tokens",
    max_num_batched_tokens=8192,
)
# More than a client gets through in a measured run.
MOST_REQUESTS_A_CLIENT = 150
GATED_TOKENS = {"GPU": GPU_TOKENS, "host": HOST_TOKENS}
GATES = {"none": "none", "thunder": "GPU", "gate-gpu": "GPU", "gate-host": "host"}
RUN = ["host", "gate", "agents"]
MEASURES = {"throughput": "output tokens a second", "tpot": "TPOT, ms", "ttft": "median TTFT, s", "hit": "hit rate"}
COLOURS = {
    (False, "none"): figure.RED,
    (False, "GPU"): figure.ORANGE,
    (True, "none"): figure.BLUE,
    (True, "GPU"): figure.SKY,
    (True, "host"): figure.GREEN,
}
ABOUT = (
    "Qwen3-Coder-30B-A3B in FP8 on two H100s under vLLM, as zetxqx/thunderagent-original-verification measured it with "
    "two clients, AgentX and inference-perf. The caches have their reported sizes. Simulated figures are means of "
    "{seeds} seeds, each as short as the measured run. The cliff is the fewest agents at which, with no gate, over a "
    "quarter of prompt tokens miss. A gain is throughput over that of the same run without the remedy."
)
DIFFERENCES = """## What differs

- **The sessions.** Theirs are other recordings of Claude Code. Outputs are scaled to their mean.
- **AgentX's agents pause less** than claude-code's do under the same cap of 300 s, so the cap is lowered until the
  mean pause is theirs. They also run more subagents at once, with up to 1.3 requests in flight an agent. Nothing makes
  up for that, which may be why their queues form at fewer agents.
- **inference-perf's sessions begin shorter.** It starts each at its first request, and an earlier run of that source
  kept those of up to 400 requests and 245,000 tokens. Of these, the ones that begin longest are left out, until the
  mean early prompt is theirs. It reports no TPOT, which is here the running requests over their output rate.
- **The gate** is `thunderagent`, which here forgets an agent after 30 s. Theirs holds whole sessions, in a router.
- **Host memory** loads at kvsim's default of 32 GB/s a GPU. Their counters give 21.

## What was chosen with these runs in view

No constant is fitted to them, but they are no blind test. They prompted two terms: Hopper's slow reading of an fp8
cache, which is fitted to other runs, and the time to tokenize, which was timed by itself. The pauses and the sessions
were matched after a first comparison. The last two sections show the result without that."""


@dataclass(frozen=True, eq=False)
class Replay:
    """`runs` has the columns of `RUN` and `MEASURES`, and the seconds from `start` to `end` that were measured."""

    name: str
    runs: pd.DataFrame
    workload: Workload
    max_gap: float
    starts_sessions: bool = False
    """Whether each client begins at a session's first request, or somewhere inside one."""
    has_tpot: bool = True
    """If not, that is the running requests over their output rate, on both sides."""


def _runs(rows: pd.DataFrame, **columns: object) -> pd.DataFrame:
    settings = {"host": rows.host_gib > 0, "gate": rows.arm.map(GATES), "agents": rows.concurrency}
    return pd.DataFrame(settings | {"ttft": rows.ttft_p50_s} | columns)


def one_replica(folder: Path, trace: Trace) -> list[Replay]:
    """With pauses as long as theirs on average, and then with their cap alone."""
    rows = pd.read_csv(folder / "agents-one-replica.csv")
    rate = GPUS * rows.output_tok_s_per_gpu
    runs = _runs(rows, throughput=rate, tpot=rows.itl_p50_ms, hit=rows.hit, start=300, end=3600)
    workload = with_mean_output(trace, rate.sum() / rows.requests_s.sum())
    # By Little's law, in the runs too light for any queue.
    light = rows[rows.concurrency <= 12]
    pause = (light.concurrency - light.in_flight_client).sum() / light.requests_s.sum()
    cap = brentq(lambda cap: np.minimum(workload.order.wait / SECOND, cap).mean() - pause, 0, 300)
    return [Replay("AgentX", runs, workload, round(cap)), Replay("AgentX, with longer pauses", runs, workload, 300)]


def offload(folder: Path, trace: Trace) -> list[Replay]:
    """With sessions that begin as short as theirs, and then with their filter alone."""
    rows = pd.read_csv(folder / "agents-offload.csv")
    rate, seconds, hit = rows.output_tok_s, 60 * rows.window_min, rows.gpu_hit + rows.cpu_hit
    runs = _runs(rows, throughput=rate, tpot=1000 * rows.running / rate, hit=hit, start=0, end=seconds)
    prompts = pd.Series(trace.input_tokens).groupby(trace.session)
    kept = (prompts.max() <= 245_000) & (prompts.size() <= 400)
    # Where nothing hits, the computed tokens give the mean prompt of each session's first few requests.
    cold = rows[hit == 0]
    mean_prompt = 1000 * (cold.prefill_ktok_s * seconds[hit == 0]).sum() / cold.requests.sum()
    first_few = round(cold.requests.sum() / cold.concurrency.sum())
    early = prompts.apply(lambda each: each.head(first_few).mean())[kept].sort_values()
    found = []
    for name, sessions in (("", early[early.expanding().mean() <= mean_prompt]), (", with longer prompts", early)):
        own = np.flatnonzero(np.isin(trace.session, sessions.index))
        chosen = trace.take(own, session=number_by_first_use(trace.session[own]))
        workload = with_mean_output(chosen, (rate * seconds).sum() / rows.requests.sum())
        found.append(Replay(f"inference-perf{name}", runs, workload, 10, starts_sessions=True, has_tpot=False))
    return found


def with_mean_output(trace: Trace, tokens: float) -> Workload:
    """The recorded ends stay, and so the pauses between requests."""
    outputs = np.rint(trace.output_tokens * tokens / trace.output_tokens.mean()).astype(trace.output_tokens.dtype)
    return Workload(trace.take(slice(None), output_tokens=outputs, duration=trace.end - trace.arrival))


@lru_cache(64)
def dealt_out(workload: Workload, clients: int, seed: int) -> Workload:
    """Sessions in a random order, dealt to clients. Each client's become one session, which starts at time 0."""
    trace = workload.trace
    place = np.random.default_rng(seed).permutation(trace.session.max() + 1)[trace.session]
    rows = pd.DataFrame({"client": place % clients, "turn": place // clients, "arrival": trace.arrival})
    rows["arrival"] += rows.turn * trace.end.max() - rows.groupby(place).arrival.transform("min")
    rows = rows.sort_values("arrival", kind="stable").groupby("client").head(MOST_REQUESTS_A_CLIENT)
    changes = {"arrival": rows.arrival.to_numpy(), "session": number_by_first_use(rows.client.to_numpy())}
    return Workload(trace.take(rows.index.to_numpy(), **changes))


class Gate(ThunderAgent):
    """Theirs takes back the room of a session that is idle for 30 s. `level` is its share of both tiers."""

    def __init__(self, level: float) -> None:
        super().__init__(release_after=30, pause_above=level, pause_to=level, restore_to=level)
        # So short a lease ends many programs at their first request, which must not open the gate.
        self.lone_requests = -sys.maxsize


def admission(gate: str, host_tokens: int) -> str | Gate:
    return "fcfs" if gate == "none" else Gate(GATED_TOKENS[gate] / (GPU_TOKENS + host_tokens))


def finished(replay: Replay, run: pd.Series, seed: int) -> np.ndarray:
    """The requests that end in the measured time. The sources know of no others."""
    host_tokens, workload = HOST_TOKENS * run.host, replay.workload
    rule = admission(run.gate, host_tokens)
    setup = replace(SERVER, host_memory=f"{host_tokens}-tokens", admission=rule, max_gap=replay.max_gap)
    if replay.starts_sessions:
        workload, setup = dealt_out(workload, run.agents, seed), replace(setup, arrivals="closed")
    else:
        setup = replace(setup, agents=run.agents, warmup_seconds=run.start, duration=run.end - run.start)
    jobs = serve_scenario(Scenario.of(workload, setup, seed, measurements.LOOKUPS)).jobs
    return jobs[(run.start * SECOND <= jobs["finish"]) & (jobs["finish"] <= run.end * SECOND)]


def measures(replay: Replay, run: pd.Series, seed: int) -> dict[str, float]:
    done = finished(replay, run, seed)
    if replay.has_tpot:
        tpot = np.median((done["finish"] - done["first_token"]) / np.maximum(done["output"] - 1, 1))
    else:
        tpot = (done["finish"] - done["scheduled"]).sum() / done["output"].sum()
    # As in the source, hits leave out the time in which every session is new.
    warm = done[done["finish"] >= run.end * SECOND / 3] if replay.starts_sessions else done
    return {
        "throughput": done["output"].sum() / (run.end - run.start),
        "tpot": 1000 * tpot / SECOND,
        "ttft": np.median(done["first_token"] - done["arrival"]) / SECOND,
        "hit": warm["hit_tokens"].sum() / warm["prompt"].sum(),
        "prompt": np.median(done["prompt"]),
    }


def simulated(replay: Replay, seeds: int) -> pd.DataFrame:
    """Means over seeds, each as short as the measured run."""
    by_run = (pd.DataFrame(measures(replay, run, seed) for seed in range(seeds)) for _, run in replay.runs.iterrows())
    return replay.runs[RUN].join(pd.DataFrame([each.mean() for each in by_run], replay.runs.index))


def cliffs(runs: pd.DataFrame) -> pd.Series:
    """With and without host memory: the fewest agents at which, with no gate, over a quarter of tokens miss."""
    ungated = runs[runs.gate == "none"]
    return ungated.agents.where(ungated.hit < 0.75).groupby(ungated.host).min().fillna(np.inf)


def gains(runs: pd.DataFrame) -> dict[str, pd.Series]:
    """Of throughput, wherever a run has a twin without that remedy."""
    rate = runs.set_index(RUN).throughput
    ungated = rate.xs("none", level="gate")
    gated = rate.drop("none", level="gate")
    return {
        "host memory": (ungated[True] / ungated[False]).dropna(),
        "a gate": (gated / ungated.reindex(gated.index.droplevel("gate")).to_numpy()).dropna(),
    }


def verdicts(theirs: pd.DataFrame, ours: pd.DataFrame) -> str:
    before = theirs.agents < theirs.host.map(cliffs(theirs))
    checks = {
        "throughput": (ours.throughput / theirs.throughput, 0.75, 1.25),
        "TPOT": (ours.tpot / theirs.tpot, 0.75, 1.25),
        "TPOT before the cliff": ((ours.tpot / theirs.tpot)[before], 0.75, 1.25),
        "median TTFT before the cliff": ((ours.ttft / theirs.ttft)[before], 1 / 1.5, 1.5),
        **{f"gain of {name}": (gains(ours)[name] / gain, 2 / 3, 4 / 3) for name, gain in gains(theirs).items()},
    }
    rows = []
    for name, (ratios, low, high) in checks.items():
        figures = f"{ratios.median():.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}", f"{low:.2f} to {high:.2f}"
        rows.append([name, *map(Numeral, (*figures, f"{ratios.between(low, high).sum()} of {len(ratios)}"))])
    places = (
        f"{'With' if host else 'Without'} host memory the cliff is at {cliffs(ours)[host]:g} agents, for {at:g}."
        for host, at in cliffs(theirs).items()
    )
    table = TextTable(["simulated over measured", "median", "range", "aim", "within it"], rows).markdown()
    return f"{table}\n\n{' '.join(places)}"


def errors(theirs: pd.DataFrame, ours: pd.DataFrame) -> str:
    rows = []
    for run, measured in zip(ours.itertuples(), theirs.itertuples(), strict=True):
        cells = (
            f"{run.throughput:.0f} ({run.throughput / measured.throughput - 1:+z.0%})",
            f"{run.tpot:.0f} ({run.tpot / measured.tpot - 1:+z.0%})",
            f"{run.ttft:.1f} (× {run.ttft / measured.ttft:.2f})",
            f"{run.hit:.0%} ({100 * (run.hit - measured.hit):+z.0f} points)",
            f"{run.prompt / 1000:.0f}k",
        )
        rows.append(["yes" if run.host else "no", run.gate, *map(Numeral, (str(run.agents), *cells))])
    return TextTable(["host memory", "gate", "agents", *MEASURES.values(), "median prompt"], rows).markdown()


def draw(axes: Axes, name: str, theirs: pd.DataFrame, ours: pd.DataFrame) -> None:
    for (host, gate), colour in COLOURS.items():
        own = (theirs.host == host) & (theirs.gate == gate)
        axes.plot(theirs.agents[own], theirs[name][own], "o", color=colour, markersize=5)
        axes.plot(ours.agents[own], ours[name][own], color=colour)
    figure.log_axis(axes.xaxis)
    if name == "ttft":
        figure.log_axis(axes.yaxis)
    else:
        axes.set_ylim(bottom=0)
    if name == "hit":
        figure.percent_axis(axes.yaxis)


def plot(replays: Sequence[Replay], found: list[pd.DataFrame], path: Path) -> None:
    title = "Claude Code replays on two H100s: measured (dots) and simulated (lines)"
    with figure.figure(title, size=(13, 6.8)) as (made, (whole,)):
        whole.remove()
        for replay, ours, row in zip(replays, found, made.subplots(len(replays), len(MEASURES)), strict=True):
            for axes, (name, label) in zip(row, MEASURES.items(), strict=True):
                draw(axes, name, replay.runs, ours)
                axes.set(title=f"{replay.name}: {label}", xlabel="agents")
        labels = [
            ("host memory" if host else "GPU only") + f", gate sized to the {gate}" * (gate != "none")
            for host, gate in COLOURS
        ]
        keys = [Line2D([], [], color=colour, marker="o") for colour in COLOURS.values()]
        made.legend(keys, labels, loc="outside lower center", ncols=len(keys))
        figure.save(made, path)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--write", is_flag=True, help="Replace results/hardware/agents.md and its figure.")
def main(folder: Path, seeds: int, write: bool) -> None:
    trace = load_dataset("claude-code")
    matched, unmatched = zip(one_replica(folder, trace), offload(folder, trace), strict=True)
    replays = [*matched, *unmatched]
    found = [simulated(replay, seeds) for replay in replays]
    paragraphs = [ABOUT.format(seeds=seeds), "![Measured beside simulated](agents.png)", DIFFERENCES]
    for replay, ours in zip(replays, found, strict=True):
        played = replay.workload.trace
        about = (
            f"{played.session.max() + 1} sessions, with pauses capped at {replay.max_gap} s and outputs scaled to a "
            f"mean of {played.output_tokens.mean():.0f} tokens."
        )
        paragraphs += [f"## {replay.name}", about, verdicts(replay.runs, ours)]
        if replay in matched:
            paragraphs += ["Simulated, with the error:", errors(replay.runs, ours)]
    measurements.report("agents", "Real agents", "agents", paragraphs, write)
    if write:
        plot(matched, found[: len(matched)], measurements.ROOT / "results/hardware/agents.png")


if __name__ == "__main__":
    main()
