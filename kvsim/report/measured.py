"""The sentences and tables of measured beside simulated, which the terminal and the HTML page share."""

from collections.abc import Callable
from typing import NamedTuple

from kvsim import text
from kvsim.diagnosis.measured.comparison import MeasuredComparison
from kvsim.diagnosis.measured.figures import Figure
from kvsim.diagnosis.measured.sessions import ShortSession
from kvsim.report.table import Columns, TextTable
from kvsim.report.units import latency

_MAX_SESSIONS_SHOWN = 10
# The sentence that sums up a disagreement names at most this many figures.
_MAX_FIGURES_NAMED = 2
_MAX_SESSION_NAME_LENGTH = 40


class _Wording(NamedTuple):
    label: str
    format_value: Callable[[float], str]


# By the figure's name, with those that say most about a disagreement first.
_WORDINGS = {
    "computed_tokens": _Wording("computed prompt tokens", text.compact),
    "p90_ttft_seconds": _Wording("p90 TTFT", latency),
    "mean_ttft_seconds": _Wording("mean TTFT", latency),
    "p50_ttft_seconds": _Wording("median TTFT", latency),
    "p90_tpot_seconds": _Wording("p90 TPOT", latency),
    "p90_latency_seconds": _Wording("p90 latency", latency),
    "p50_latency_seconds": _Wording("median latency", latency),
    "preemptions_per_1000_requests": _Wording("preemptions per 1,000 requests", text.number),
    "cache_tokens": _Wording("tokens of cache", text.compact),
    "token_hit_rate": _Wording("cache hits", text.percent),
}


def _measured_value(figure: Figure) -> text.Numeral:
    """Return a figure's measured value, or the range in which a histogram puts it."""
    format_value = _WORDINGS[figure.name].format_value
    if not figure.measured_range:
        return text.Numeral(format_value(figure.measured))
    low, high = figure.measured_range
    if high is None:
        return text.Numeral(f"over {format_value(low or 0)}")
    return text.Numeral(f"{format_value(low)} to {format_value(high)}" if low else f"under {format_value(high)}")


def _gap(figure: Figure) -> str:
    """Return how far a measured value is from the simulated one, or "" if the two agree."""
    if figure.gap == "none":
        return ""
    if figure.name == "token_hit_rate":
        return f"{100 * abs(figure.measured - figure.simulated):.1f} points {figure.gap}"
    smaller, larger = sorted((figure.measured, figure.simulated))
    if not smaller:
        return figure.gap
    factor = f"{larger / smaller:,.1f}× {figure.gap}"
    return f"at least {factor}" if figure.measured_range else factor


def figures_table(comparison: MeasuredComparison) -> TextTable:
    """Return the table of each measured figure beside the simulated one."""
    has_both_sources = len({figure.source for figure in comparison.figures}) > 1

    def label(figure: Figure) -> str:
        words = _WORDINGS[figure.name].label
        return f"{words} ({figure.source})" if has_both_sources else words

    columns: Columns[Figure] = {
        "figure": label,
        "measured": _measured_value,
        "simulated": lambda figure: _WORDINGS[figure.name].format_value(figure.simulated),
    }
    if not comparison.agrees:
        columns = {**columns, "the measurement is": _gap}
    return TextTable.of(comparison.figures, columns)


def headline(comparison: MeasuredComparison) -> str:
    """Return whether measured and simulated agree, in one line."""
    if comparison.agrees:
        return "Measured beside simulated: they agree"
    return "Measured beside simulated: they disagree"


def _main_gaps(comparison: MeasuredComparison) -> str:
    """Return a sentence that gives the main gaps, or "" if there is none."""
    clauses = []
    for name, wording in _WORDINGS.items():
        figure = next((figure for figure in comparison.figures if figure.name == name and figure.gap != "none"), None)
        if figure and name != "token_hit_rate":
            simulated = wording.format_value(figure.simulated)
            clauses.append(f"{wording.label} ({_measured_value(figure)} against {simulated})")
    return f"Measured and simulated differ in {' and in '.join(clauses[:_MAX_FIGURES_NAMED])}." if clauses else ""


def caution(comparison: MeasuredComparison) -> str:
    """Return the main gaps, and what they mean for the rest of the report. Call it only if there is a gap."""
    if comparison.withheld_verdict:
        consequence = "All that follows is simulated, and is not how your server behaves: explain the gap first."
    else:
        consequence = "That does not speak against the verdict, but the simulated figures that follow are off too."
    return f"{_main_gaps(comparison)} {consequence}".lstrip()


def scrapes_remark(comparison: MeasuredComparison) -> str:
    """Return what the scrapes cover, or "" if none was given."""
    if not comparison.scraped:
        return ""
    requests = text.count(comparison.scraped.requests, "request")
    if comparison.scraped.is_since_start:
        return f"The scrape covers the {requests} since the server started. Two scrapes pick a period."
    return f"The scrapes cover the {requests} between them."


def sessions_remark(comparison: MeasuredComparison) -> str:
    """Return a sentence that introduces `sessions_table`."""
    num_sessions = len(comparison.short_sessions)
    remark = f"In {text.count(num_sessions, 'session')}, the reported hits fall short of what the prompts allow."
    if num_sessions > _MAX_SESSIONS_SHOWN:
        remark += f" These {_MAX_SESSIONS_SHOWN} lose most, and --json lists them all."
    return remark


def sessions_table(comparison: MeasuredComparison) -> TextTable:
    """Return the table of the sessions whose reported hits fall furthest short."""
    columns: Columns[ShortSession] = {
        "session": lambda row: row.session[:_MAX_SESSION_NAME_LENGTH],
        "requests": lambda row: text.number(row.requests),
        "hits reported": lambda row: text.percent(row.reported_hit_rate),
        "hits allowed": lambda row: text.percent(row.allowed_hit_rate),
        "tokens lost": lambda row: text.compact(row.lost_tokens),
    }
    return TextTable.of(comparison.short_sessions[:_MAX_SESSIONS_SHOWN], columns)
