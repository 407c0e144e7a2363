"""Puts together the comparison of a replay, or of a simulated service, with what the real server measured."""

from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.diagnosis.measured.explanations import GapExplanation, explain_gaps
from kvsim.diagnosis.measured.figures import (
    Figure,
    cache_size_figure,
    log_figures,
    scraped_engine_figures,
    scraped_hit_figures,
    time_gap,
)
from kvsim.diagnosis.measured.pairs import (
    Pairs,
    is_as_recorded,
    measured_outcomes,
    replayed_outcomes,
    simulate_the_log,
    simulated_outcomes,
)
from kvsim.diagnosis.measured.sessions import ShortSession, short_sessions
from kvsim.diagnosis.measured.verdicts import NOTICEABLE_SECONDS, UNEXPLAINED, contradicts_limit
from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.diagnosis.service.remedy import Remedy
from kvsim.ingest.scrapes import ServerMetrics
from kvsim.plain import IF_SET
from kvsim.replay.measures import ReplayScenario
from kvsim.serving.config import Setup
from kvsim.settings import WorkOptions
from kvsim.stats import total


@dataclass(frozen=True, kw_only=True)
class Scraped:
    """What the scrapes cover."""

    requests: int
    is_since_start: bool
    """Whether there was only one scrape, which counts all that the server has served since it started."""


@dataclass(frozen=True, kw_only=True)
class MeasuredComparison:
    """What a server measured, beside what kvsim simulated. It is `measured` in the JSON."""

    agrees: bool
    figures: list[Figure]
    withheld_verdict: str | None = None
    """The simulation's own verdict, if the measurements contradict it."""
    explanations: list[GapExplanation]
    short_sessions: list[ShortSession]
    scraped: Scraped | None = field(default=None, metadata=IF_SET)


def with_scraped_capacity(setup: Setup, scenario: ReplayScenario, metrics: ServerMetrics, is_service: bool) -> Setup:
    """Return the set-up with the size of cache that the server reports, unless the user gave one."""
    tokens = _scraped_cache_tokens(setup, scenario, metrics, is_service)
    if setup.capacity is not None or not tokens or tokens < scenario.schedule.trace.block_size:
        return setup
    return replace(setup, capacity=f"{tokens}-tokens")


def _scraped_cache_tokens(
    setup: Setup, scenario: ReplayScenario, metrics: ServerMetrics, is_service: bool
) -> int | None:
    """Return the server's size for what --capacity means: a replica's cache, or for a replay all caches together."""
    # An engine counts a hybrid model's room in its own way, and scrapes do not say which kind of worker they are of.
    if not metrics.cache_tokens or scenario.schedule.rules.layout or setup.prefill_replicas:
        return None
    return metrics.cache_tokens * (setup.data_parallel_size if is_service else metrics.caches)


def compare_replay(
    scenario: ReplayScenario,
    hit_blocks: np.ndarray,
    capacity_blocks: int | None,
    metrics: ServerMetrics | None,
    with_providers: bool,
) -> MeasuredComparison | None:
    """Set the measured hits beside a replay's. Return None if none were measured."""
    trace = scenario.schedule.trace
    measured = measured_outcomes(trace, with_providers)
    pairs = None
    if measured:
        pairs = Pairs(scenario=scenario, measured=measured, simulated=replayed_outcomes(scenario, hit_blocks))
    scraped_figures = []
    if metrics:
        hit_rate = total(scenario.hit_tokens(hit_blocks)) / max(total(scenario.input_tokens), 1)
        scraped_figures += scraped_hit_figures(metrics, hit_rate, trace.block_size)
        cache_tokens = _scraped_cache_tokens(Setup(), scenario, metrics, is_service=False)
        if cache_tokens and capacity_blocks:
            scraped_figures.append(cache_size_figure(cache_tokens, capacity_blocks * trace.block_size))
    return _comparison(scenario, pairs, metrics, scraped_figures)


def compare_service(
    scenario: ReplayScenario, service: ServiceFindings, setup: Setup, work: WorkOptions, metrics: ServerMetrics | None
) -> tuple[MeasuredComparison | None, ServiceFindings]:
    """Set the measurements beside a simulated service. Return that, and the findings without what it contradicts.

    A log is compared with a simulation of its own requests. So are scrapes, unless the user named another load.
    """
    trace = scenario.given_trace
    block_size = scenario.schedule.trace.block_size
    names_a_load = bool(setup.agents or setup.speedup)
    measured = measured_outcomes(trace, with_providers=False)
    pairs = None
    row = service.today
    if measured or (metrics and is_as_recorded(trace) and not names_a_load):
        simulated = simulate_the_log(trace, setup, work)
        if measured:
            pairs = Pairs(scenario=scenario, measured=measured, simulated=simulated_outcomes(trace, simulated))
        if not names_a_load:
            row = simulated.row

    scraped_figures = []
    if metrics:
        scraped_figures += scraped_hit_figures(metrics, row.measures.token_hit_rate, block_size)
        scraped_figures += scraped_engine_figures(metrics, row.measures)
        cache_tokens = _scraped_cache_tokens(setup, scenario, metrics, is_service=True)
        if cache_tokens and row.capacity_blocks:
            scraped_figures.append(cache_size_figure(cache_tokens, row.capacity_blocks * block_size))
    comparison = _comparison(scenario, pairs, metrics, scraped_figures)
    if comparison is None:
        return None, service

    # The log tells of its own load only, and scrapes of whichever load the user says that they were taken under.
    at_todays_load = [figure for figure in comparison.figures if figure.source == "metrics" or not names_a_load]
    if service.remedy:
        service = replace(service, remedy=_checked_remedy(service.remedy, at_todays_load))
    is_contradicted = contradicts_limit(comparison.figures, service.limit)
    if not is_contradicted and (explanation := _uneven_load(service, at_todays_load)):
        comparison = replace(comparison, explanations=[*comparison.explanations, explanation])
        is_contradicted = True
    if is_contradicted:
        comparison = replace(comparison, withheld_verdict=service.limit)
        service = replace(service, limit=UNEXPLAINED, recommended_lever=None)
    return comparison, service


def _comparison(
    scenario: ReplayScenario, pairs: Pairs | None, metrics: ServerMetrics | None, scraped_figures: list[Figure]
) -> MeasuredComparison | None:
    """Return the comparison of the log's figures and the scrapes', or None if there are none of either."""
    figures = [*(log_figures(pairs) if pairs else []), *scraped_figures]
    if not figures:
        return None
    sessions = short_sessions(pairs) if pairs else []
    return MeasuredComparison(
        agrees=all(figure.gap == "none" for figure in figures),
        figures=figures,
        explanations=explain_gaps(figures, scenario.schedule.trace, pairs, metrics, sessions),
        short_sessions=sessions,
        scraped=Scraped(requests=metrics.requests, is_since_start=metrics.is_since_start) if metrics else None,
    )


def _uneven_load(service: ServiceFindings, figures: list[Figure]) -> GapExplanation | None:
    """Return an explanation if steady agents find nothing wrong, and yet the server's users waited far longer."""
    steady_p90 = service.today.measures.p90_ttft_seconds or 0
    if service.limit != "nothing" or not service.today.agents:
        return None
    for figure in figures:
        is_noticeable = figure.name == "p90_ttft_seconds" and figure.measured > steady_p90 + NOTICEABLE_SECONDS
        if is_noticeable and time_gap("ttft_seconds", figure.measured, steady_p90) == "higher":
            return GapExplanation(
                cause="uneven_load",
                words="The log's requests come in bursts, and wait longer than those of the steady agents that the "
                "verdict rests on. Give --arrivals closed to diagnose the log's own load.",
            )
    return None


def _checked_remedy(remedy: Remedy, figures: list[Figure]) -> Remedy:
    """Return the remedy, but not the claim that today's service keeps a target which the server was seen to miss."""
    targets = {
        "mean_ttft_seconds": remedy.ttft_seconds,
        "p90_ttft_seconds": remedy.ttft_seconds,
        "p90_tpot_seconds": remedy.tpot_seconds,
    }
    for figure in figures:
        target = targets.get(figure.name)
        least_measured = (figure.measured_range[0] or 0) if figure.measured_range else figure.measured
        if remedy.is_met_today and target and least_measured > target:
            return replace(remedy, is_met_today=False, is_met=False, is_missed_as_measured=True)
    return remedy
