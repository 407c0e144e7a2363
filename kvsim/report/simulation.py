"""The output of `kvsim simulate`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from kvsim import text
from kvsim.report.export import write_table
from kvsim.report.table import TextTable
from kvsim.report.terminal import say
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.measures import listed
from kvsim.serving.run import SimulationRow
from kvsim.serving.sessions import STALL_SECONDS
from kvsim.serving.summary import Simulation, SimulationSummary
from kvsim.serving.tiers import TIERS
from kvsim.settings import TargetOptions

Show = Callable[[SimulationRow], str]


def varied_settings(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> dict[str, Show]:
    """The columns that tell the rows apart."""
    return {name: show for name, show in _settings(meta).items() if len(set(map(show, rows))) > 1}


def _settings(meta: SimulationSummary) -> dict[str, Show]:
    def show(name: str, row: SimulationRow) -> str:
        value = row.settings[SIZES.get(name, name)]
        if name not in SIZES:
            return value if isinstance(value, str) else text.number(value)
        if name == "capacity" and not meta.provenance.slot_bytes_per_token:
            return text.capacity(value)
        return text.Numeral("none" if value == 0 else text.memory(value, meta.provenance))

    names = (each.name for each in Setup.declared() if each.lists)
    return {"cache" if name == "capacity" else name.replace("_", " "): partial(show, name) for name in names}


def latency(seconds: float | None) -> text.Numeral:
    if seconds is not None and seconds < 0.9995:
        return text.Numeral(f"{1000 * seconds:.3g} ms")
    return text.duration(seconds)


def goal_words(ttft: float | None, tpot: float | None) -> str:
    limits = {"mean and p90 TTFT": ttft, "p90 TPOT": tpot}
    return " and ".join(f"{name} within {latency(most)}" for name, most in limits.items() if most)


def hardware_words(meta: SimulationSummary) -> str:
    """One replica, and the prefill workers."""
    setup, model = meta.setup, meta.provenance.model

    def layout(gpus: int | None, ranks: int | None) -> str:
        of_gpus = f"{(gpus or 1) * (ranks or 1)} × {setup.gpu}" if setup.gpu else "the given step times"
        return of_gpus + (f" in {ranks} ranks" if ranks and ranks > 1 else "")

    replica = layout(setup.tensor_parallel_size, setup.data_parallel_size)
    words = [f"{model} on {replica}" if model else replica]
    words += ["expert parallelism"] * setup.enable_expert_parallel + ["SGLang"] * (setup.engine == "sglang")
    words += [f"{setup.speculative_tokens} drafts"] * (setup.speculative_tokens > 0)
    if setup.prefill_replicas:
        theirs = layout(setup.prefill_tensor_parallel_size, setup.prefill_data_parallel_size)
        words.append("prefill workers" + (f" on {theirs}" if theirs != replica else ""))
    return ", ".join(words)


def title_of(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    """With the replicas and GPUs, where all rows have as many."""
    (replicas, gpus), *others = {(row.replicas, row.gpus) for row in rows}
    many = not others and (replicas > 1 or meta.setup.prefill_replicas)
    size = f"; {replicas:,} replica{'s' * (replicas > 1)}" + (f", {gpus:,} GPUs in all" if gpus else "") if many else ""
    return f"{meta.provenance.trace}, simulated with {hardware_words(meta)}{size}"


def load_words(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    if not rows[0].agents:
        gap = "" if meta.setup.max_gap is None else f", with pauses of at most {meta.setup.max_gap:g} s"
        speed = "" if meta.setup.speedup == 1 else f", at {meta.setup.speedup:g} times the speed"
        arrivals = "each agent waits for its answers" if meta.setup.arrivals == "closed" else "recorded arrivals"
        return f"{arrivals}{gap}{speed}; {meta.provenance.session_starts}"

    def times(name: str) -> str:
        seconds = [getattr(row, name) for row in rows]
        return " to ".join(dict.fromkeys(text.duration(each) for each in (min(seconds), max(seconds))))

    seed, count = meta.provenance.seed, rows[0].intervals.get("seeds")
    seeds = f"seeds {seed} to {seed + count - 1}" if count else f"seed {seed}"
    return (
        f"agents play random sessions ({seeds}) with pauses of at most {meta.setup.max_gap:g} s, "
        f"for {times('duration_seconds')} after a warm-up of {times('warmup_seconds')}"
    )


def _plays_words(rows: Sequence[SimulationRow]) -> str:
    most = max(row.max_plays_per_session for row in rows)
    if most == 1:
        return "No session was played twice."
    means = [row.mean_plays_per_session for row in rows]
    mean = " to ".join(dict.fromkeys(f"{each:,.1f}" for each in (min(means), max(means))))
    return (
        f"Each session was played {mean} times on average, and {most:,} at most. A policy that learns can gain from "
        "that, so judge it with `kvsim evaluate`, which plays each only once."
    )


def write_outputs(
    simulation: Simulation, per_request: str | Path | None, plot: str | Path | None, unfinished: bool
) -> None:
    if per_request:
        label = {"simulated": True} | ({"synthetic": True} if simulation.meta.provenance.synthetic else {})
        write_table(per_request, [{**listed(simulation.results[0].arrivals, unfinished), **label}])
    if plot:
        from kvsim.report.simulation_plots import plot_simulation

        plot_simulation(simulation.meta, simulation.rows, plot)


def print_simulation(simulation: Simulation) -> None:
    meta, rows = simulation.meta, simulation.rows
    varied, first = varied_settings(meta, rows), rows[0]
    say(title_of(meta, rows))
    say()
    columns: dict[str, Show] = {
        **({"agents": _settings(meta)["agents"]} if first.agents and not varied else varied),
        "requests/h": _figure("requests_per_hour", text.number),
        **({} if first.measures.goodput_per_hour is None else {"goodput": _figure("goodput_per_hour", text.number)}),
        "output tok/s": _figure("output_tokens_per_second", text.number),
        "TTFT p50": _figure("p50_ttft_seconds", latency),
        "p90": _figure("p90_ttft_seconds", latency),
        "p99": _figure("p99_ttft_seconds", latency),
        "TPOT": _figure("mean_tpot_seconds", latency),
        "token hits": _figure("token_hit_rate", text.percent),
    }
    if any(row.measures.rejected for row in rows):
        columns["rejected"] = lambda row: text.percent(row.measures.rejected / max(row.measures.requests, 1))
    if any(row.measures.compacted for row in rows):
        columns["compacted"] = lambda row: text.percent(row.measures.compacted / max(row.measures.requests, 1))
        columns["summary"] = _figure("mean_summary_seconds", latency)
    TextTable.of(rows, columns, grouped=len(varied) > 1).print()
    say()
    if meta.holds_requests:
        _sessions_table(rows, varied).print()
        say()
        say(
            "A session starts with its first admission, and its later requests are turns. It has stalled if one waited "
            f"for over {STALL_SECONDS} s. Its slowdown is against an idle engine."
        )
    say("TTFT is the time to the first token, and TPOT the mean time for each later one.")
    if "summary" in columns:
        say("A compacted request also waits while its summary is written. That mean time is under summary.")
    if first.measures.goodput_per_hour is not None:
        say(f"Goodput is the requests an hour with {target_words(meta.target)}.")
    if first.intervals:
        say(f"Figures are means over {first.intervals['seeds']} seeds, ± their 95% interval.")
    print_assumptions(meta, rows)


def target_words(target: TargetOptions) -> str:
    limits = {"TTFT": target.ttft, "TPOT": target.tpot}
    return " and ".join(f"a {name} of at most {latency(seconds)}" for name, seconds in limits.items() if seconds)


def _sessions_table(rows: Sequence[SimulationRow], varied: dict[str, Show]) -> TextTable:
    columns = varied | {
        "start wait mean": _figure("mean_start_wait_seconds", latency),
        "turn wait mean": _figure("mean_turn_wait_seconds", latency),
        "p99": _figure("p99_turn_wait_seconds", latency),
        "longest": _figure("max_turn_wait_seconds", latency),
        "stalled": _figure("stalled_session_share", text.percent),
        "slowdown mean": _figure("mean_session_slowdown", text.times),
    }
    return TextTable.of(rows, columns, grouped=len(varied) > 1)


def _figure(name: str, show: Callable[[float | None], str]) -> Show:
    def cell(row: SimulationRow) -> str:
        value, reach = row.figure(name)
        return show(value) if reach is None else text.Numeral(f"{show(value)} ± {show(reach)}")

    return cell


def print_assumptions(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> None:
    varied, first = varied_settings(meta, rows), rows[0]
    say(f"All times are simulated. {meta.timing}")
    unsaid = {*varied, "agents", "cache", *(["router", "replicas"] if max(row.replicas for row in rows) == 1 else [])}
    unsaid -= {"router"} if meta.setup.data_parallel_size > 1 else set()
    unsaid |= {"prefill replicas"} if not first.settings["prefill_replicas"] else set()
    unsaid |= {kind.words for kind in TIERS if first.settings[SIZES[kind.setting]] == 0}
    engine = [
        *([] if "cache" in varied else [f"a cache of {text.size(first.capacity_blocks, meta.provenance)}"]),
        f"{meta.provenance.block_size}-token blocks",
        *(f"{name} {show(first)}" for name, show in _settings(meta).items() if name not in unsaid),
        f"at most {meta.setup.max_num_batched_tokens:,} tokens and {meta.setup.max_num_seqs:,} requests a step"
        + " on each rank" * (meta.setup.data_parallel_size > 1 and meta.setup.engine == "vllm"),
    ]
    say(", ".join(engine) + ".", "Engine:  ")
    say(
        f"{meta.provenance.requests:,} requests in {meta.provenance.sessions:,} sessions; {load_words(meta, rows)}.",
        "Load:    ",
    )
    if first.agents:
        say(_plays_words(rows), " " * 9)
    if meta.idle_share_cut:
        person = " So an agent is a session at work, not a person with one open." if first.agents else ""
        cut = text.percent(meta.idle_share_cut, 0 if meta.idle_share_cut > 0.01 else 2)
        say(f"--max-gap {meta.setup.max_gap:g} takes away {cut} of the trace's idle time.{person}", " " * 9)
    if meta.assumptions:
        say("; ".join(meta.assumptions) + ".", "Assumed: ")
