"""The output of `kvsim simulate`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from kvsim import text
from kvsim.report.export import write_table
from kvsim.report.table import TextTable
from kvsim.report.terminal import say
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.summary import Simulation, SimulationSummary
from kvsim.serving.tiers import TIERS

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


def hardware_words(meta: SimulationSummary) -> str:
    if not meta.setup.gpu:
        return meta.provenance.model or "the given step times"
    return f"{meta.provenance.model} on {meta.setup.tensor_parallel_size} × {meta.setup.gpu}"


def load_words(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    if not rows[0].agents:
        gap = "" if meta.setup.max_gap is None else f", with pauses of at most {meta.setup.max_gap:g} s"
        speed = "" if meta.setup.speedup == 1 else f", at {meta.setup.speedup:g} times the speed"
        arrivals = "each agent waits for its answers" if meta.setup.arrivals == "closed" else "recorded arrivals"
        return f"{arrivals}{gap}{speed}; {meta.provenance.session_starts}"

    def times(name: str) -> str:
        seconds = [getattr(row, name) for row in rows]
        return " to ".join(dict.fromkeys(text.duration(each) for each in (min(seconds), max(seconds))))

    return (
        f"agents play random sessions (seed {meta.provenance.seed}) with pauses of at most {meta.setup.max_gap:g} s, "
        f"for {times('duration_seconds')} after a warm-up of {times('warmup_seconds')}"
    )


def write_outputs(simulation: Simulation, per_request: str | Path | None, plot: str | Path | None) -> None:
    if per_request:
        label = {"simulated": True} | ({"synthetic": True} if simulation.meta.provenance.synthetic else {})
        write_table(per_request, [{**simulation.results[0].requests, **label}])
    if plot:
        from kvsim.report.simulation_plots import plot_simulation

        plot_simulation(simulation.meta, simulation.rows, plot)


def print_simulation(simulation: Simulation) -> None:
    meta, rows = simulation.meta, simulation.rows
    varied, first = varied_settings(meta, rows), rows[0]
    say(f"{meta.provenance.trace}, simulated with {hardware_words(meta)}")
    say()
    columns: dict[str, Show] = {
        **({"agents": _settings(meta)["agents"]} if first.agents and not varied else varied),
        "requests/h": lambda row: text.number(row.measures.requests_per_hour),
        "output tok/s": lambda row: text.number(row.measures.output_tokens_per_second),
        "TTFT p50": lambda row: latency(row.measures.p50_ttft_seconds),
        "p90": lambda row: latency(row.measures.p90_ttft_seconds),
        "p99": lambda row: latency(row.measures.p99_ttft_seconds),
        "TPOT": lambda row: latency(row.measures.mean_tpot_seconds),
        "token hits": lambda row: text.percent(row.measures.token_hit_rate),
    }
    if any(row.measures.rejected for row in rows):
        columns["rejected"] = lambda row: text.percent(row.measures.rejected / max(row.measures.requests, 1))
    if any(row.measures.compacted for row in rows):
        columns["compacted"] = lambda row: text.percent(row.measures.compacted / max(row.measures.requests, 1))
    TextTable.of(rows, columns, grouped=len(varied) > 1).print()
    say()
    say("TTFT is the time to the first token, and TPOT the mean time for each later one.")
    print_assumptions(meta, rows)


def print_assumptions(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> None:
    varied, first = varied_settings(meta, rows), rows[0]
    say(f"All times are simulated. {meta.timing}")
    unsaid = {*varied, "agents", "cache", *(["router", "replicas"] if max(row.replicas for row in rows) == 1 else [])}
    unsaid |= {kind.words for kind in TIERS if first.settings[SIZES[kind.setting]] == 0}
    engine = [
        *([] if "cache" in varied else [f"a cache of {text.size(first.capacity_blocks, meta.provenance)}"]),
        f"{meta.provenance.block_size}-token blocks",
        *(f"{name} {show(first)}" for name, show in _settings(meta).items() if name not in unsaid),
        f"at most {meta.setup.max_num_batched_tokens:,} tokens and {meta.setup.max_num_seqs:,} requests a step",
    ]
    say(", ".join(engine) + ".", "Engine:  ")
    say(
        f"{meta.provenance.requests:,} requests in {meta.provenance.sessions:,} sessions; {load_words(meta, rows)}.",
        "Load:    ",
    )
    if meta.assumptions:
        say("; ".join(meta.assumptions) + ".", "Assumed: ")
