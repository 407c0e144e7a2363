"""Simulates two sets of published benchmarks that replayed Claude Code sessions, and compares the results.

The simulations use kvsim's `claude-code` trace, and nothing is fitted to these benchmarks. FOLDER holds the
measurements that docs/hardware.md lists.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import click
import error_summary
import fit_outputs
import held_out_errors
import measurements
import numpy as np
import pandas as pd
import step_time_pages
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.optimize import brentq

from kvsim import text
from kvsim.hardware.step_time_errors import GroupErrors, TimeErrors
from kvsim.ingest.load import load_dataset
from kvsim.policies.admission.thunderagent import ThunderAgent
from kvsim.report import figure
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.text import Numeral
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin, Trace, number_by_first_use

NUM_GPUS = 2
BLOCK_SIZE = 16
UNLIMITED_THREADS = 1024
# The cache sizes that the source reports.
GPU_TOKENS = 2_237_040
HOST_TOKENS = 8_740_000
SERVER = Setup(
    model="qwen3-coder-30b-a3b-fp8",
    gpu="h100",
    tensor_parallel_size=NUM_GPUS,
    kv_dtype="fp8",
    capacity=f"{GPU_TOKENS}-tokens",
    max_num_batched_tokens=8192,
    renderer_num_workers=measurements.OLD_TOKENIZER_THREADS,
)

# AgentX caps pauses at this length. Its benchmarks take an hour, of which the first five minutes are not measured.
AGENTX_MAX_PAUSE_SECONDS = 300
AGENTX_WARM_UP_SECONDS = 300
AGENTX_END_SECONDS = 3600
# With this many agents or fewer, no request has to queue.
MAX_AGENTS_WITHOUT_QUEUE = 12
# With a median TTFT above this, pauses are so short beside the waits that every conversation has a request in flight.
SATURATED_TTFT_SECONDS = 60
# inference-perf caps pauses at this length, and its sessions were filtered by the other two limits.
INFERENCE_PERF_MAX_PAUSE_SECONDS = 10
INFERENCE_PERF_MAX_PROMPT_TOKENS = 245_000
INFERENCE_PERF_MAX_SESSION_REQUESTS = 400
# No client gets through this many requests in one benchmark.
MAX_REQUESTS_PER_CLIENT = 150
# A gate holds sessions back until they fit one tier of the cache. This gives that tier for each of the source's arms.
GATE_OF_ARM = {"none": "none", "thunder": "GPU", "gate-gpu": "GPU", "gate-host": "host"}
TOKENS_OF_GATE = {"GPU": GPU_TOKENS, "host": HOST_TOKENS}
GATE_IDLE_SECONDS = 30
# The server is past the cliff once the hit rate without a gate is below this.
CLIFF_HIT_RATE = 0.75

# The columns that identify a benchmark: whether it has host memory, its gate, and its number of agents.
SETTINGS = ["host", "gate", "agents"]
# The columns that are compared, with their headings.
MEASURES = {"throughput": "output tokens a second", "tpot": "TPOT, ms", "ttft": "median TTFT, s", "hit": "hit rate"}
VERDICT_HEADINGS = ["simulated over measured", "median", "range", "aim", "within the aim"]
# The colour of each line in the figure, by host memory and gate.
COLOURS = {
    (False, "none"): figure.RED,
    (False, "GPU"): figure.ORANGE,
    (True, "none"): figure.BLUE,
    (True, "GPU"): figure.SKY,
    (True, "host"): figure.GREEN,
}

METHOD = """## How the benchmarks were rebuilt

The measurements are from zetxqx/thunderagent-original-verification. It served Qwen3-Coder-30B-A3B in FP8 on two H100s
under vLLM, and replayed sessions with two different clients, AgentX and inference-perf. The simulated caches have the
sizes that it reports. Each simulated figure is a mean of {seeds} seeds, and each simulation is as short as the real
benchmark. The simulations differ from the real benchmarks in these ways:

- **The sessions are other recordings of Claude Code.** We scale our outputs to the source's mean length.
- **AgentX's agents run more subagents at once** than those of `claude-code`. When the server is so slow that every
  conversation is waiting, the requests in flight show how many there are, and we simulate that many agents. They also
  pause less under the same cap of 300 s, so we lower the cap until the mean pauses agree at light load.
- **The server tokenizes one prompt at a time,** as its release of vLLM did.
- **inference-perf's sessions begin with shorter prompts.** It starts each session at its first request, and an earlier
  benchmark of that source kept only sessions of up to 400 requests and 245,000 tokens. We apply the same filter, and
  then drop the sessions that begin longest until the mean early prompts agree. inference-perf reports no TPOT, so we
  use the number of running requests divided by their output rate.
- **Our gate is `thunderagent`,** set to forget an agent that is idle for 30 s. The real gate is in a router, and holds
  back whole sessions.
- **Host memory** loads at kvsim's default of 32 GB/s for each GPU. The source's counters give 21.

No constant is fitted to these benchmarks, but they are not a blind test either. They led us to add two terms to the
step time. One is Hopper's slow reading of an fp8 cache, which is fitted to other benchmarks. The other is the time to
tokenize, which we timed separately. We also matched the pauses, the subagents and the sessions only after a first
comparison, in which the simulated cliff came late. The last two sections show the results without that matching."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Experiment:
    """One client's measured benchmarks, and the workload with which kvsim simulates them."""

    name: str
    measured: pd.DataFrame
    """A row for each benchmark, with `SETTINGS`, `MEASURES`, and the `start` and `end` of its measured seconds."""
    workload: Workload
    max_pause_seconds: float
    conversations_per_agent: float = 1
    """How many of our agents stand for one of the client's, which runs several subagents at once."""
    starts_sessions: bool = False
    """True if each client begins at a session's first request, and False if it begins somewhere inside a session."""
    has_tpot: bool = True
    """If False, both the measured and the simulated TPOT are the running requests divided by their output rate."""


def _measured_table(rows: pd.DataFrame, **columns: object) -> pd.DataFrame:
    """Return `Experiment.measured`, from the columns that both files have and the others as keywords."""
    common_columns = {
        "host": rows.host_gib > 0,
        "gate": rows.arm.map(GATE_OF_ARM),
        "agents": rows.concurrency,
        "ttft": rows.ttft_p50_s,
    }
    return pd.DataFrame(common_columns | columns)


def agentx_experiments(folder: Path, trace: Trace) -> tuple[Experiment, Experiment]:
    """Return AgentX's experiment twice: with our conversations and pauses matched to the real ones, and without."""
    rows = pd.read_csv(folder / "agents-one-replica.csv")
    throughput = NUM_GPUS * rows.output_tok_s_per_gpu
    measured = _measured_table(
        rows,
        throughput=throughput,
        tpot=rows.itl_p50_ms,
        hit=rows.hit,
        start=AGENTX_WARM_UP_SECONDS,
        end=AGENTX_END_SECONDS,
    )
    workload = with_mean_output(trace, throughput.sum() / rows.requests_s.sum())

    saturated = rows[(rows.arm == "none") & (rows.ttft_p50_s > SATURATED_TTFT_SECONDS)]
    conversations_per_agent = round((saturated.in_flight_client / saturated.concurrency).median(), 2)

    # By Little's law, the mean pause is the number of conversations that are pausing divided by the request rate.
    light_loads = rows[rows.concurrency <= MAX_AGENTS_WITHOUT_QUEUE]
    num_pausing = conversations_per_agent * light_loads.concurrency - light_loads.in_flight_client
    real_mean_pause = num_pausing.sum() / light_loads.requests_s.sum()
    pauses = workload.order.wait / SECOND
    matching_cap = brentq(lambda cap: np.minimum(pauses, cap).mean() - real_mean_pause, 0, AGENTX_MAX_PAUSE_SECONDS)

    unmatched = Experiment(
        name="AgentX, unmatched", measured=measured, workload=workload, max_pause_seconds=AGENTX_MAX_PAUSE_SECONDS
    )
    matched = replace(
        unmatched, name="AgentX", max_pause_seconds=round(matching_cap), conversations_per_agent=conversations_per_agent
    )
    return matched, unmatched


def inference_perf_experiments(folder: Path, trace: Trace) -> tuple[Experiment, Experiment]:
    """Return inference-perf's experiment twice: with our early prompts matched to the real ones, and without that."""
    rows = pd.read_csv(folder / "agents-offload.csv")
    seconds = 60 * rows.window_min
    measured = _measured_table(
        rows,
        throughput=rows.output_tok_s,
        tpot=1000 * rows.running / rows.output_tok_s,
        hit=rows.gpu_hit + rows.cpu_hit,
        start=0,
        end=seconds,
    )
    mean_output_tokens = (rows.output_tok_s * seconds).sum() / rows.requests.sum()

    # A benchmark without hits computes every prompt in full, and gets only through each session's first few requests.
    # Its computed tokens therefore give the mean length of those early prompts.
    has_no_hits = measured.hit == 0
    uncached = rows[has_no_hits]
    real_early_prompt = 1000 * (uncached.prefill_ktok_s * seconds[has_no_hits]).sum() / uncached.requests.sum()
    num_early_requests = round(uncached.requests.sum() / uncached.concurrency.sum())

    prompts_by_session = pd.Series(trace.input_tokens).groupby(trace.session)
    is_small_enough = prompts_by_session.max() <= INFERENCE_PERF_MAX_PROMPT_TOKENS
    is_short_enough = prompts_by_session.size() <= INFERENCE_PERF_MAX_SESSION_REQUESTS
    early_prompts = prompts_by_session.apply(lambda prompts: prompts.head(num_early_requests).mean())
    filtered = early_prompts[is_small_enough & is_short_enough].sort_values()
    matched = filtered[filtered.expanding().mean() <= real_early_prompt]

    def experiment(name: str, sessions: pd.Index) -> Experiment:
        requests = np.flatnonzero(np.isin(trace.session, sessions))
        subset = trace.take(requests, session=number_by_first_use(trace.session[requests]))
        return Experiment(
            name=name,
            measured=measured,
            workload=with_mean_output(subset, mean_output_tokens),
            max_pause_seconds=INFERENCE_PERF_MAX_PAUSE_SECONDS,
            starts_sessions=True,
            has_tpot=False,
        )

    return (
        experiment("inference-perf", matched.index),
        experiment("inference-perf, with longer prompts", filtered.index),
    )


def with_mean_output(trace: Trace, mean_tokens: float) -> Workload:
    """Return the trace with its outputs scaled to this mean. Requests keep their recorded ends, and so their pauses."""
    outputs = np.rint(trace.output_tokens * mean_tokens / trace.output_tokens.mean()).astype(trace.output_tokens.dtype)
    return Workload(trace.take(slice(None), output_tokens=outputs, duration=trace.end - trace.arrival))


@lru_cache(64)
def dealt_to_clients(workload: Workload, num_clients: int, seed: int) -> Workload:
    """Return the sessions shuffled and dealt out in turn. Each client's are joined into one, which starts at time 0."""
    trace = workload.trace
    # For each request, the position of its session in the shuffled order.
    position = np.random.default_rng(seed).permutation(trace.session.max() + 1)[trace.session]
    rows = pd.DataFrame({"client": position % num_clients, "round": position // num_clients, "arrival": trace.arrival})
    # Each round of sessions starts after the longest possible session of the round before.
    session_start = rows.groupby(position).arrival.transform("min")
    rows["arrival"] += rows["round"] * trace.end.max() - session_start
    rows = rows.sort_values("arrival", kind="stable").groupby("client").head(MAX_REQUESTS_PER_CLIENT)
    sessions = number_by_first_use(rows.client.to_numpy())
    joined = trace.take(
        rows.index.to_numpy(),
        arrival=rows.arrival.to_numpy(),
        session=sessions,
        session_start=np.zeros(sessions.max() + 1, np.int64),
        session_names=[],
    )
    return Workload(joined)


class Gate(ThunderAgent):
    """`thunderagent`, set up like the source's gate, which takes back the room of a session that is idle for 30 s."""

    def __init__(self, share: float) -> None:
        """Let the admitted sessions fill this share of the GPU cache and the host memory together."""
        super().__init__(release_after=GATE_IDLE_SECONDS, pause_above=share, pause_to=share, restore_to=share)
        # With so short a timeout, many agents seem to end after one request. That must not open the gate.
        self.lone_requests = -sys.maxsize


def admission_rule(gate: str, host_tokens: int) -> str | Gate:
    """Return the admission rule for a benchmark's `gate`."""
    if gate == "none":
        return "fcfs"
    return Gate(TOKENS_OF_GATE[gate] / (GPU_TOKENS + host_tokens))


def finished_requests(experiment: Experiment, benchmark: pd.Series, seed: int) -> np.ndarray:
    """Simulate one benchmark, and return the requests that end in its measured time. The source counts no others."""
    host_tokens = HOST_TOKENS if benchmark.host else 0
    setup = replace(
        SERVER,
        host_memory=f"{host_tokens}-tokens",
        admission=admission_rule(benchmark.gate, host_tokens),
        max_gap=experiment.max_pause_seconds,
    )
    if experiment.starts_sessions:
        workload = dealt_to_clients(experiment.workload, benchmark.agents, seed)
        setup = replace(setup, arrivals="closed")
    else:
        workload = experiment.workload
        duration = benchmark.end - benchmark.start
        agents = round(experiment.conversations_per_agent * benchmark.agents)
        setup = replace(setup, agents=agents, warmup_seconds=benchmark.start, duration=duration)
    jobs = serve_scenario(Scenario.of(workload, setup, seed, measurements.LOOKUPS)).jobs
    return jobs[(benchmark.start * SECOND <= jobs["finish"]) & (jobs["finish"] <= benchmark.end * SECOND)]


def simulate_benchmark(experiment: Experiment, benchmark: pd.Series, seed: int) -> dict[str, float]:
    """Return one simulation's `MEASURES`, worked out as the source does, and its median `prompt`."""
    jobs = finished_requests(experiment, benchmark, seed)
    if experiment.has_tpot:
        tpot = np.median((jobs["finish"] - jobs["first_token"]) / np.maximum(jobs["output"] - 1, 1))
    else:
        tpot = (jobs["finish"] - jobs["scheduled"]).sum() / jobs["output"].sum()
    # Where all sessions start cold, the source leaves the first third of the time out of the hit rate.
    warm_jobs = jobs[jobs["finish"] >= benchmark.end * SECOND / 3] if experiment.starts_sessions else jobs
    return {
        "throughput": jobs["output"].sum() / (benchmark.end - benchmark.start),
        "tpot": 1000 * tpot / SECOND,
        "ttft": np.median(jobs["first_token"] - jobs["arrival"]) / SECOND,
        "hit": warm_jobs["hit_tokens"].sum() / warm_jobs["prompt"].sum(),
        "prompt": np.median(jobs["prompt"]),
    }


def simulate(experiment: Experiment, seeds: int) -> pd.DataFrame:
    """Return a table like `experiment.measured`, with each benchmark's simulated figures averaged over seeds."""
    means = []
    for _, benchmark in experiment.measured.iterrows():
        by_seed = pd.DataFrame([simulate_benchmark(experiment, benchmark, seed) for seed in range(seeds)])
        means.append(by_seed.mean())
    return experiment.measured[SETTINGS].join(pd.DataFrame(means, experiment.measured.index))


def cliffs(benchmarks: pd.DataFrame) -> pd.Series:
    """Return the fewest agents at which the server is past the cliff, with and without host memory."""
    ungated = benchmarks[benchmarks.gate == "none"]
    return ungated.agents.where(ungated.hit < CLIFF_HIT_RATE).groupby(ungated.host).min().fillna(np.inf)


def before_cliff(measured: pd.DataFrame) -> pd.Series:
    """Return, by benchmark, whether it has fewer agents than the real cliff."""
    return measured.agents < measured.host.map(cliffs(measured))


def gains(benchmarks: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the factors by which host memory and a gate raise throughput, wherever a benchmark has a twin without."""
    throughput = benchmarks.set_index(SETTINGS).throughput
    ungated = throughput.xs("none", level="gate")
    gated = throughput.drop("none", level="gate")
    ungated_twins = ungated.reindex(gated.index.droplevel("gate")).to_numpy()
    return {
        "host memory": (ungated[True] / ungated[False]).dropna(),
        "a gate": (gated / ungated_twins).dropna(),
    }


def verdict_table(measured: pd.DataFrame, simulated: pd.DataFrame) -> TextTable:
    """Return a table that says, for each measure, how many simulated figures are as close as we aimed for."""
    is_before_cliff = before_cliff(measured)
    tpot_ratios = simulated.tpot / measured.tpot
    ttft_ratios = simulated.ttft / measured.ttft
    # Each check has its ratios of simulated to measured, and the lowest and highest ratio that meet the aim.
    checks = {
        "throughput": (simulated.throughput / measured.throughput, 0.75, 1.25),
        "TPOT": (tpot_ratios, 0.75, 1.25),
        "TPOT before the cliff": (tpot_ratios[is_before_cliff], 0.75, 1.25),
        "median TTFT before the cliff": (ttft_ratios[is_before_cliff], 1 / 1.5, 1.5),
    }
    simulated_gains = gains(simulated)
    for remedy, measured_gains in gains(measured).items():
        checks[f"gain of {remedy}"] = (simulated_gains[remedy] / measured_gains, 2 / 3, 4 / 3)

    rows = []
    for name, (ratios, lowest, highest) in checks.items():
        figures = [
            f"{ratios.median():.2f}",
            f"{ratios.min():.2f} to {ratios.max():.2f}",
            f"{lowest:.2f} to {highest:.2f}",
            f"{ratios.between(lowest, highest).sum()} of {len(ratios)}",
        ]
        rows.append([name, *map(Numeral, figures)])
    return TextTable(VERDICT_HEADINGS, rows)


def describe_cliffs(measured: pd.DataFrame, simulated: pd.DataFrame) -> str:
    """Return the sentences that say where the simulated and the real cliffs are."""
    simulated_cliffs = cliffs(simulated)
    return " ".join(
        f"{'With' if host else 'Without'} host memory, the simulated cliff is at {simulated_cliffs[host]:g} agents and "
        f"the real one at {real_cliff:g}."
        for host, real_cliff in cliffs(measured).items()
    )


def benchmark_table(measured: pd.DataFrame, simulated: pd.DataFrame) -> TextTable:
    """Return a table of every benchmark's simulated figures, with their errors in brackets."""
    rows = []
    for ours, real in zip(simulated.itertuples(), measured.itertuples(), strict=True):
        figures = [
            str(ours.agents),
            f"{ours.throughput:.0f} ({ours.throughput / real.throughput - 1:+z.0%})",
            f"{ours.tpot:.0f} ({ours.tpot / real.tpot - 1:+z.0%})",
            f"{ours.ttft:.1f} (× {ours.ttft / real.ttft:.2f})",
            f"{ours.hit:.0%} ({100 * (ours.hit - real.hit):+z.0f} points)",
            f"{ours.prompt / 1000:.0f}k",
        ]
        rows.append(["yes" if ours.host else "no", ours.gate, *map(Numeral, figures)])
    return TextTable(["host memory", "gate", "agents", *MEASURES.values(), "median prompt"], rows)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What the page says about one experiment."""

    experiment: Experiment
    verdicts: TextTable
    cliff_sentences: str
    benchmarks: TextTable

    @classmethod
    def of(cls, experiment: Experiment, simulated: pd.DataFrame) -> "Comparison":
        """Return the comparison of an experiment's measurements with their simulation."""
        return cls(
            experiment=experiment,
            verdicts=verdict_table(experiment.measured, simulated),
            cliff_sentences=describe_cliffs(experiment.measured, simulated),
            benchmarks=benchmark_table(experiment.measured, simulated),
        )

    def finding(self) -> str:
        """Return this experiment's bullet in the page's opening summary."""
        within_aim = {row[0]: row[-1] for row in self.verdicts.rows}
        return (
            f"- **{self.experiment.name}.** Throughput is within 25% in {within_aim['throughput']} benchmarks, and "
            f"TPOT in {within_aim['TPOT']}. {self.cliff_sentences}"
        )

    def section(self) -> list[str]:
        """Return the heading of this experiment's section, and the paragraphs up to its table of verdicts."""
        trace = self.experiment.workload.trace
        return [
            f"## {self.experiment.name}",
            f"The simulation uses {trace.session.max() + 1} sessions, with pauses capped at "
            f"{self.experiment.max_pause_seconds} s and outputs scaled to a mean of {trace.output_tokens.mean():.0f} "
            f"tokens. It has {text.count(self.experiment.conversations_per_agent, 'agent')} for each of the client's. "
            "The table divides each simulated figure by the measured one, so 1 is exact. Its last column counts the "
            "ratios that fall in the range that we aimed for.",
            self.verdicts.markdown(),
        ]


def burst_ttft_ratios(folder: Path, tokenizer_threads: int) -> np.ndarray:
    """Return simulated over measured TTFT for each request of burst.csv, which is replayed at its recorded times."""
    rows = pd.read_csv(folder / "burst.csv").sort_values("start_s")
    builder = Builder()
    chains = ChainBuilder()
    chain = EMPTY_CHAIN
    chain_of_agent = {}
    for row in rows.itertuples():
        # A new subagent's cached tokens are those that the one just before it had sent.
        earlier_chain = chain_of_agent.get(row.agent, chain)
        chain = chains.extend(earlier_chain, row.cached_tokens // BLOCK_SIZE, row.prompt_tokens // BLOCK_SIZE)
        chain_of_agent[row.agent] = chain
        builder.line += 1
        builder.add(round(row.start_s * SECOND), chain, row.prompt_tokens, 1, session=row.agent)
    workload = Workload(builder.finish(chains, BLOCK_SIZE, Origin("burst.csv", "benchmark")))
    setup = replace(SERVER, renderer_num_workers=tokenizer_threads)
    jobs = serve_scenario(Scenario.of(workload, setup, lookups=measurements.LOOKUPS)).jobs
    return (jobs["first_token"] - jobs["arrival"]) / 1000 / rows.ttft_ms.to_numpy()


def burst_section(folder: Path) -> list[str]:
    """Return the paragraphs that compare a queue for the tokenizer with a delay that all requests pass at once."""
    ratios = {
        "one prompt at a time, as on that server": burst_ttft_ratios(folder, measurements.OLD_TOKENIZER_THREADS),
        "all prompts at once": burst_ttft_ratios(folder, UNLIMITED_THREADS),
    }
    return [
        "## A burst of long prompts",
        "The source also lists the first requests of one benchmark, which came a few at a time. Their response headers "
        "show that they queued for the tokenizer. The table has the errors of their simulated TTFTs.",
        step_time_pages.error_table("tokenizing", ratios).markdown(),
    ]


def write_errors(folder: Path, matched: Mapping[Experiment, pd.DataFrame]) -> None:
    """Write the errors into the summary, and those of TPOT before the cliff into the file that `kvsim plan` reads."""
    summary = {}
    tpot_errors = []
    for experiment, simulated in matched.items():
        measured = experiment.measured
        is_before_cliff = before_cliff(measured)
        tpot_errors.append(TimeErrors.of((measured.tpot / simulated.tpot)[is_before_cliff].tolist()))
        for place, is_there in (("before", is_before_cliff), ("past", ~is_before_cliff)):
            for measure, figure_name in (("throughput", "throughput"), ("tpot", "TPOT"), ("ttft", "median TTFT")):
                ratios = simulated[measure] / measured[measure]
                summary[f"{experiment.name}, {place} the cliff", figure_name] = ratios[is_there].tolist()
    summary["a burst of long prompts", "TTFT"] = burst_ttft_ratios(folder, measurements.OLD_TOKENIZER_THREADS).tolist()
    error_summary.update("agents", summary)
    # A buyer's traffic may be like either client's, so plans allow for the one on which kvsim is faster.
    held_out_errors.write_errors(real_agents=GroupErrors(decode=max(tpot_errors, key=lambda errors: errors.median)))


def page(matched: Sequence[Comparison], unmatched: Sequence[Comparison], burst: list[str], seeds: int) -> list[str]:
    """Return the paragraphs of results/hardware/agents.md."""
    paragraphs = [
        "# Does kvsim predict a server that runs real agents?",
        "Past some number of agents, their contexts no longer fit in the KV cache, and throughput collapses. We call "
        "that the *cliff*: the fewest agents at which over a quarter of prompt tokens miss, if nothing holds "
        "sessions back. This page asks whether kvsim finds the cliff of a real server, and the gains of two remedies. "
        "One is host memory. The other is a *gate*, which holds sessions back until they fit. A *gain* is the "
        "throughput with the remedy divided by that without it. There are two sets of benchmarks, named after their "
        "clients:",
        "\n".join(comparison.finding() for comparison in matched),
        "In the figure, dots are measured and lines are simulated.",
        "![Measured beside simulated](agents.png)",
        METHOD.format(seeds=seeds),
    ]
    for comparison in matched:
        paragraphs += [
            *comparison.section(),
            "The next table has each benchmark's simulated figures. The brackets compare them with the measured ones: "
            "as an error, as a factor for TTFT, and as a difference for the hit rate. The column *gate* names the tier "
            "of the cache that the admitted sessions must fit in.",
            comparison.benchmarks.markdown(),
        ]
    paragraphs += burst
    for comparison in unmatched:
        paragraphs += [*comparison.section(), comparison.cliff_sentences]
    return paragraphs


def draw_measure(axes: Axes, measure: str, measured: pd.DataFrame, simulated: pd.DataFrame) -> None:
    """Draw one measure against the number of agents, with dots for the measurements and lines for the simulation."""
    for (host, gate), colour in COLOURS.items():
        in_series = (measured.host == host) & (measured.gate == gate)
        axes.plot(measured.agents[in_series], measured[measure][in_series], "o", color=colour, markersize=5)
        axes.plot(simulated.agents[in_series], simulated[measure][in_series], color=colour)
    figure.log_axis(axes.xaxis)
    if measure == "ttft":
        figure.log_axis(axes.yaxis)
    else:
        axes.set_ylim(bottom=0)
    if measure == "hit":
        figure.percent_axis(axes.yaxis)


def legend_label(host: bool, gate: str) -> str:
    """Return the legend's name for one series of the figure."""
    memory = "host memory" if host else "GPU only"
    return memory if gate == "none" else f"{memory}, gate sized to the {gate}"


def plot(simulations: dict[Experiment, pd.DataFrame], path: Path) -> None:
    """Save a figure with a row of panels for each experiment, and a column for each measure."""
    title = "Claude Code replays on two H100s: measured (dots) and simulated (lines)"
    with figure.figure(title, size=(13, 6.8)) as (canvas, (default_axes,)):
        default_axes.remove()
        panel_rows = canvas.subplots(len(simulations), len(MEASURES))
        for (experiment, simulated), panels in zip(simulations.items(), panel_rows, strict=True):
            for axes, (measure, label) in zip(panels, MEASURES.items(), strict=True):
                draw_measure(axes, measure, experiment.measured, simulated)
                axes.set(title=f"{experiment.name}: {label}", xlabel="agents")
        handles = [Line2D([], [], color=colour, marker="o") for colour in COLOURS.values()]
        labels = [legend_label(host, gate) for host, gate in COLOURS]
        canvas.legend(handles, labels, loc="outside lower center", ncols=len(handles))
        figure.save(canvas, path)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=5, show_default=True, help="Seeds to average over.")
@click.option("--write", is_flag=True, help="Replace results/hardware/agents.md and its figure.")
def main(folder: Path, seeds: int, write: bool) -> None:
    trace = load_dataset("claude-code")
    matched = {}
    unmatched = {}
    for load_experiments in (agentx_experiments, inference_perf_experiments):
        matched_experiment, unmatched_experiment = load_experiments(folder, trace)
        matched[matched_experiment] = simulate(matched_experiment, seeds)
        unmatched[unmatched_experiment] = simulate(unmatched_experiment, seeds)
    paragraphs = page(
        matched=[Comparison.of(experiment, simulated) for experiment, simulated in matched.items()],
        unmatched=[Comparison.of(experiment, simulated) for experiment, simulated in unmatched.items()],
        burst=burst_section(folder),
        seeds=seeds,
    )
    fit_outputs.publish_page("agents", paragraphs, make_target="agents", write=write)
    if write:
        write_errors(folder, matched)
        plot(matched, fit_outputs.PAGES_FOLDER / "agents.png")


if __name__ == "__main__":
    main()
