"""The rows of the table of measured beside simulated, and the test of whether each row's two values agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvsim.diagnosis.measured.pairs import Pairs
from kvsim.ingest.scrapes import ServerMetrics
from kvsim.plain import IF_SET
from kvsim.serving.measures import ServingMeasures
from kvsim.stats import nearest_rank, ratio
from kvsim.trace.measured import computes_far_more

Source = Literal["log", "metrics"]
# Whether the measured value is far higher than the simulated one, far lower, or near it.
Gap = Literal["higher", "lower", "none"]

# Two times disagree if one is over this many times the other. An uncalibrated simulation is often off by a quarter.
MAX_TIME_RATIO = 1.5
# They must also be this many seconds apart, so that the delay of a network does not count.
_MIN_GAP_SECONDS = {"ttft_seconds": 0.05, "tpot_seconds": 0.002, "latency_seconds": 0.05}
# The percentiles that are compared, for each time of a request.
_PERCENTILES = {"ttft_seconds": (50, 90), "tpot_seconds": (90,), "latency_seconds": (50, 90)}
# A time is compared only if this many requests have it.
FEWEST_TIMED_REQUESTS = 10
# Preemptions come in bursts, so only a gap of this factor, and of this many in a thousand requests, counts.
_MAX_PREEMPTION_RATIO = 3
_MIN_PREEMPTION_GAP = 10
_MAX_SIZE_RATIO = 1.1


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One quantity, as a server measured it and as kvsim simulated it."""

    name: str
    source: Source
    measured: float
    simulated: float
    gap: Gap
    measured_range: list[float | None] | None = field(default=None, metadata=IF_SET)
    """The bucket of a histogram that the percentile lies in; the last has no end. `measured` is then the value in the
    bucket that is nearest to the simulated one."""


def first_with_gap(figures: Sequence[Figure], quantity: str, gap: Gap) -> Figure | None:
    """Return the first figure that has `quantity` in its name, such as "ttft", and has this gap."""
    return next((figure for figure in figures if quantity in figure.name and figure.gap == gap), None)


def gap_between(measured: float, simulated: float, max_ratio: float, min_difference: float = 0) -> Gap:
    """Return the direction of a gap that exceeds both the ratio and the difference, and otherwise "none"."""
    if measured > max(max_ratio * simulated, simulated + min_difference):
        return "higher"
    if simulated > max(max_ratio * measured, measured + min_difference):
        return "lower"
    return "none"


def time_gap(time: str, measured: float, simulated: float) -> Gap:
    """Return the gap between two values of "ttft_seconds", "tpot_seconds" or "latency_seconds"."""
    return gap_between(measured, simulated, MAX_TIME_RATIO, _MIN_GAP_SECONDS[time])


def hit_figures(source: Source, input_tokens: int, measured: int, simulated: int, rounding_tokens: int) -> list[Figure]:
    """Return the hit rate and the computed tokens, given the latter. The computed tokens decide the gap of both."""
    if not input_tokens:
        return []
    gap: Gap = "none"
    hit_gap: Gap = "none"
    if computes_far_more(measured, simulated, rounding_tokens):
        gap = "higher"
        hit_gap = "lower"
    elif computes_far_more(simulated, measured, rounding_tokens):
        gap = "lower"
        hit_gap = "higher"
    hit_rate = Figure(
        name="token_hit_rate",
        source=source,
        measured=1 - measured / input_tokens,
        simulated=1 - simulated / input_tokens,
        gap=hit_gap,
    )
    return [hit_rate, Figure(name="computed_tokens", source=source, measured=measured, simulated=simulated, gap=gap)]


def log_figures(pairs: Pairs) -> list[Figure]:
    """Return the figures that a log has. Each covers the requests for which it was both measured and simulated."""
    figures = hit_figures(
        "log",
        input_tokens=pairs.sum_with_hits(pairs.trace.input_tokens),
        measured=pairs.sum_with_hits(pairs.measured.computed_tokens),
        simulated=pairs.sum_with_hits(pairs.simulated.computed_tokens),
        rounding_tokens=pairs.rounding_tokens,
    )
    for time, percents in _PERCENTILES.items():
        measured_times, simulated_times = pairs.times(time)
        if len(measured_times) < FEWEST_TIMED_REQUESTS:
            continue
        for percent in percents:
            measured = nearest_rank(measured_times, percent) or 0
            simulated = nearest_rank(simulated_times, percent) or 0
            gap = time_gap(time, measured, simulated)
            figures.append(
                Figure(name=f"p{percent}_{time}", source="log", measured=measured, simulated=simulated, gap=gap)
            )
    return figures


def scraped_hit_figures(metrics: ServerMetrics, simulated_hit_rate: float | None, block_size: int) -> list[Figure]:
    """Return the hit rate and computed tokens of scrapes, with the simulated hit rate applied to the same tokens."""
    if metrics.token_hit_rate is None or simulated_hit_rate is None:
        return []
    return hit_figures(
        "metrics",
        input_tokens=metrics.input_tokens,
        measured=round((1 - metrics.token_hit_rate) * metrics.input_tokens),
        simulated=round((1 - simulated_hit_rate) * metrics.input_tokens),
        rounding_tokens=metrics.requests * block_size,
    )


def scraped_engine_figures(metrics: ServerMetrics, measures: ServingMeasures) -> list[Figure]:
    """Return the figures of scrapes that only a simulated engine has too: TTFT and preemptions."""
    figures = []
    if metrics.requests >= FEWEST_TIMED_REQUESTS:
        mean = metrics.mean_ttft_seconds or 0
        figures.append(_scraped_ttft("mean_ttft_seconds", (mean, mean), measures.mean_ttft_seconds or 0))
        for percent, simulated in ((50, measures.p50_ttft_seconds), (90, measures.p90_ttft_seconds)):
            if bounds := metrics.ttft_bounds(percent):
                figures.append(_scraped_ttft(f"p{percent}_ttft_seconds", bounds, simulated or 0))
    if metrics.preemptions is not None and metrics.requests:
        measured = 1000 * metrics.preemptions / metrics.requests
        simulated = ratio(1000 * measures.preemptions, measures.requests) or 0
        gap = gap_between(measured, simulated, _MAX_PREEMPTION_RATIO, _MIN_PREEMPTION_GAP)
        name = "preemptions_per_1000_requests"
        figures.append(Figure(name=name, source="metrics", measured=measured, simulated=simulated, gap=gap))
    return figures


def _scraped_ttft(name: str, bounds: tuple[float, float], simulated: float) -> Figure:
    """Return a figure of TTFT whose measured value is known only to lie within bounds."""
    low, high = bounds
    nearest = min(max(simulated, low), high)
    return Figure(
        name=name,
        source="metrics",
        measured=nearest,
        simulated=simulated,
        gap=time_gap("ttft_seconds", nearest, simulated),
        measured_range=None if low == high else [low, None if high == math.inf else high],
    )


def cache_size_figure(measured: int, simulated: int) -> Figure:
    """Return the figure of a cache's size in tokens."""
    gap = gap_between(measured, simulated, _MAX_SIZE_RATIO)
    return Figure(name="cache_tokens", source="metrics", measured=measured, simulated=simulated, gap=gap)
