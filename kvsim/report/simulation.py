"""The output of `kvsim simulate`, and the list of assumptions that ends every report of a simulation."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from kvsim import text
from kvsim.report.export import write_table
from kvsim.report.simulation_wording import (
    TIER_BOUNDS_NOTE,
    SimulationColumns,
    describe_load,
    goodput_note,
    setting_columns,
    simulation_title,
    varied_settings,
)
from kvsim.report.table import TextTable
from kvsim.report.terminal import output_reuse_words, say
from kvsim.report.units import latency, value_range
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.measures import SourceMeasures, per_request_table
from kvsim.serving.run import SimulationRow
from kvsim.serving.sessions import STALL_SECONDS
from kvsim.serving.summary import Simulation, SimulationSummary
from kvsim.serving.tiers import TIERS

TTFT_AND_TPOT_NOTE = "TTFT is the time to the first token, and TPOT is the mean time for each later token."
_LABEL_WIDTH = 9


def write_outputs(
    simulation: Simulation, per_request: str | Path | None, plot: str | Path | None, unfinished: bool
) -> None:
    """Write the table of requests and the plot, each if its path is given.

    With `unfinished`, the table also lists the requests that had not finished when the simulation ended.
    """
    if per_request:
        labels = {"simulated": True, "output_reuse": simulation.meta.provenance.output_reuse}
        if simulation.meta.provenance.synthetic:
            labels["synthetic"] = True
        write_table(per_request, [{**per_request_table(simulation.results[0].arrivals, unfinished), **labels}])
    if plot:
        # Importing matplotlib takes longer than many simulations.
        from kvsim.report.simulation_plots import plot_simulation

        plot_simulation(simulation.meta, simulation.rows, plot)


def print_simulation(simulation: Simulation) -> None:
    """Print a row for each simulated set-up, what the columns mean, and what was assumed."""
    meta = simulation.meta
    rows = simulation.rows
    varied = varied_settings(meta, rows)
    say(simulation_title(meta, rows))
    say()
    _requests_table(meta, rows, varied).print()
    say()
    if rows[0].by_source:
        _sources_table(rows, varied).print()
        say()
    if meta.holds_requests:
        _sessions_table(rows, varied).print()
        say()
        say(
            "Start wait is how long a session waits to be admitted, and turn wait is how long each of its later "
            f"requests waits. A session has stalled if a turn waited for over {STALL_SECONDS} s. Slowdown compares a "
            "session's time with its time on an idle engine."
        )
    if rows[0].tier_bounds:
        _tier_bounds_table(rows, varied).print()
        say()
        say(TIER_BOUNDS_NOTE)
    say(TTFT_AND_TPOT_NOTE)
    if any(row.measures.compacted for row in rows):
        say("A compacted request also waits while its summary is written. The summary column is the mean of that wait.")
    if rows[0].measures.goodput_per_hour is not None:
        say(goodput_note(meta.target))
    if rows[0].intervals:
        say(f"Figures are means over {rows[0].intervals['seeds']} seeds, ± their 95% interval.")
    print_assumptions(meta, rows)


def _requests_table(meta: SimulationSummary, rows: Sequence[SimulationRow], varied: SimulationColumns) -> TextTable:
    """Return the main table: throughput, latency and hit rate."""
    columns = dict(varied)
    if not varied and rows[0].agents:
        columns["agents"] = setting_columns(meta)["agents"]
    columns["requests/h"] = _measure_column("requests_per_hour", text.number)
    if rows[0].measures.goodput_per_hour is not None:
        columns["goodput"] = _measure_column("goodput_per_hour", text.number)
    columns |= {
        "output tok/s": _measure_column("output_tokens_per_second", text.number),
        "TTFT p50": _measure_column("p50_ttft_seconds", latency),
        "p90": _measure_column("p90_ttft_seconds", latency),
        "p99": _measure_column("p99_ttft_seconds", latency),
        "TPOT": _measure_column("mean_tpot_seconds", latency),
        "token hits": _measure_column("token_hit_rate", text.percent),
    }
    if any(row.measures.rejected for row in rows):
        columns["rejected"] = lambda row: text.percent(row.measures.rejected / max(row.measures.requests, 1))
    if any(row.measures.compacted for row in rows):
        columns["compacted"] = lambda row: text.percent(row.measures.compacted / max(row.measures.requests, 1))
        columns["summary"] = _measure_column("mean_summary_seconds", latency)
    return TextTable.of(rows, columns, grouped=len(varied) > 1)


def _sources_table(rows: Sequence[SimulationRow], varied: SimulationColumns) -> TextTable:
    """Return the table of what each source's requests met, for a trace that was read from several."""
    columns: dict[str, Callable[[SourceMeasures], str]] = {
        "source": lambda source: source.source,
        "requests/h": lambda source: text.number(source.requests_per_hour),
    }
    if rows[0].measures.goodput_per_hour is not None:
        columns["goodput"] = lambda source: text.number(source.goodput_per_hour)
    columns |= {
        "output tok/s": lambda source: text.number(source.output_tokens_per_second),
        "TTFT p50": lambda source: latency(source.p50_ttft_seconds),
        "p90": lambda source: latency(source.p90_ttft_seconds),
        "p99": lambda source: latency(source.p99_ttft_seconds),
        "TPOT": lambda source: latency(source.mean_tpot_seconds),
        "token hits": lambda source: text.percent(source.token_hit_rate),
    }
    if any(row.measures.rejected for row in rows):
        columns["rejected"] = lambda source: text.percent(source.rejected / max(source.requests, 1))
    cells = []
    for row, setting_cells in zip(rows, TextTable.of(rows, varied).rows, strict=True):
        cells += [setting_cells + measure_cells for measure_cells in TextTable.of(row.by_source or [], columns).rows]
    return TextTable([*varied, *columns], cells, grouped=bool(varied))


def _sessions_table(rows: Sequence[SimulationRow], varied: SimulationColumns) -> TextTable:
    """Return the table of how long an admission rule made sessions wait."""
    columns = varied | {
        "start wait mean": _measure_column("mean_start_wait_seconds", latency),
        "turn wait mean": _measure_column("mean_turn_wait_seconds", latency),
        "p99": _measure_column("p99_turn_wait_seconds", latency),
        "longest": _measure_column("max_turn_wait_seconds", latency),
        "stalled": _measure_column("stalled_session_share", text.percent),
        "slowdown mean": _measure_column("mean_session_slowdown", text.times),
    }
    return TextTable.of(rows, columns, grouped=len(varied) > 1)


def _tier_bounds_table(rows: Sequence[SimulationRow], varied: SimulationColumns) -> TextTable:
    """Return the table of what each tier held, beside what Belady's policy would have."""

    def format_share(name: str, row: SimulationRow) -> str:
        return text.percent(row.tier_bounds[name])

    columns = dict(varied)
    for tier in TIERS:
        if any(row.settings[SIZES[tier.setting]] != 0 for row in rows):
            columns[f"{tier.name} held"] = partial(format_share, f"{tier.name}_held_share")
            columns[f"{tier.name} Belady"] = partial(format_share, f"{tier.name}_belady_share")
    return TextTable.of(rows, columns, grouped=len(varied) > 1)


def _measure_column(measure: str, format_value: Callable[[float | None], str]) -> Callable[[SimulationRow], str]:
    """Return a function that formats a row's measure, with its margin if several seeds were simulated."""

    def format_cell(row: SimulationRow) -> str:
        value, margin = row.figure(measure)
        if margin is None:
            return format_value(value)
        return text.Numeral(f"{format_value(value)} ± {format_value(margin)}")

    return format_cell


def print_assumptions(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> None:
    """Print where the step times come from, the engine's settings, the load, and the defaults that were used."""
    no_label = " " * _LABEL_WIDTH
    has_agents = bool(rows[0].agents)
    say(f"All times are simulated. {meta.timing}")
    say(f"{_describe_engine(meta, rows)}.", "Engine:".ljust(_LABEL_WIDTH))
    say(
        f"{meta.provenance.requests:,} requests in {meta.provenance.sessions:,} sessions; {describe_load(meta, rows)}.",
        "Load:".ljust(_LABEL_WIDTH),
    )
    if has_agents:
        say(_repeated_sessions_note(rows), no_label)
    if meta.idle_share_cut:
        share_cut = text.percent(meta.idle_share_cut, 0 if meta.idle_share_cut > 0.01 else 2)
        note = f"--max-gap {meta.setup.max_gap:g} takes away {share_cut} of the trace's idle time."
        if has_agents:
            note += " So an agent stands for a session at work, not for a person who has one open."
        say(note, no_label)
    if meta.assumptions:
        say(f"{'; '.join(meta.assumptions)}.", "Assumed:".ljust(_LABEL_WIDTH))


def _describe_engine(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    """Return the engine's settings that all rows share. Those that differ are columns of the table."""
    setup = meta.setup
    varied = varied_settings(meta, rows)
    parts = []
    if "cache" not in varied:
        parts.append(f"a cache of {text.size(rows[0].capacity_blocks, meta.provenance)}")
    parts.append(f"{meta.provenance.block_size}-token blocks")
    parts.append(output_reuse_words(meta.provenance))
    omitted = {"agents", "cache", *varied, *_unused_settings(meta, rows)}
    for heading, format_cell in setting_columns(meta).items():
        if heading not in omitted:
            parts.append(f"{heading} {format_cell(rows[0])}")
    step_limits = f"at most {setup.max_num_batched_tokens:,} tokens and {setup.max_num_seqs:,} requests a step"
    if setup.data_parallel_size > 1 and setup.engine == "vllm":
        step_limits += " on each rank"
    return ", ".join([*parts, step_limits])


def _unused_settings(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> set[str]:
    """Return the headings of the settings that have no effect here, such as the router of a single replica."""
    settings = rows[0].settings
    unused = {tier.words for tier in TIERS if settings[SIZES[tier.setting]] == 0}
    unused |= {f"{tier.name} policy" for tier in TIERS if tier.words in unused or not settings[tier.policy_setting]}
    if settings["write_policy"] == Setup.write_policy or all(row.settings["host_blocks"] == 0 for row in rows):
        unused.add("write policy")
    if not settings["prefill_replicas"]:
        unused.add("prefill replicas")
    if max(row.replicas for row in rows) == 1:
        unused.add("replicas")
        # The router also chooses among the data-parallel ranks of one replica.
        if meta.setup.data_parallel_size <= 1:
            unused.add("router")
    return unused


def _repeated_sessions_note(rows: Sequence[SimulationRow]) -> str:
    """Return how often agents played the same session, with a warning if any was played more than once."""
    max_plays = max(row.max_plays_per_session for row in rows)
    if max_plays == 1:
        return "No session was played twice."
    means = [row.mean_plays_per_session for row in rows]
    mean_plays = value_range(f"{min(means):,.1f}", f"{max(means):,.1f}")
    return (
        f"Each session was played {mean_plays} times on average, and {max_plays:,} at most. A policy that learns can "
        "gain from such repeats, so judge it with `kvsim evaluate`, which plays each session only once."
    )
