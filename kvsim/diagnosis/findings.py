"""Puts together the diagnosis of a cache: its verdict, the causes of its misses, and what each change would save."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kvsim.analysis.compare import overflow_warning
from kvsim.analysis.driver import check_hardware_is_named, needs_simulation
from kvsim.analysis.gaps import by_gap
from kvsim.analysis.levers.changes import BETTER_POLICY
from kvsim.billing.bill import Bill, ReportedRates, bills, price_warnings, reported_beside, requests_that_gain_by
from kvsim.billing.cache_plans import lifetimes_on_sale
from kvsim.billing.prices import load_prices
from kvsim.diagnosis import doubts, timeline
from kvsim.diagnosis.cache_levers import CACHE_LEVERS, CacheToday, Saving
from kvsim.diagnosis.causes import SessionCost, causes_by_request, costliest_sessions, split_causes
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import LOGGED, Ttl, lifetimes_in_use, replay_expiring
from kvsim.diagnosis.measured.comparison import (
    MeasuredComparison,
    compare_replay,
    compare_service,
    with_scraped_capacity,
)
from kvsim.diagnosis.measured.verdicts import UNEXPLAINED, contradicts_regime
from kvsim.diagnosis.regime import RegimeRange, judge, regime_ranges
from kvsim.diagnosis.service.findings import ServiceFindings, diagnose_service
from kvsim.errors import KvsimError
from kvsim.ingest.scrapes import ServerMetrics
from kvsim.plain import IF_SET, INLINE, UNLISTED
from kvsim.progress import progress
from kvsim.provenance import Provenance
from kvsim.replay.measures import Measures, ReplayScenario
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups
from kvsim.settings import PriceOptions, ReplayOptions, TargetOptions, WorkOptions, flags_for
from kvsim.sizes import UNLIMITED, blocks_or_none
from kvsim.stats import total
from kvsim.trace.trace import UNKNOWN, Trace

# Other eviction policies are tried only if one could save at least this share of the computed tokens.
POLICY_MATTERS = 0.01
POLICIES = ("adaptive", "arc", "fifo")


@dataclass(frozen=True, kw_only=True)
class LeverSaving:
    """What one of `CACHE_LEVERS` would save."""

    lever: str
    saving: Saving = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class GapCost:
    """The tokens recomputed by the requests that came after one band of idle gap."""

    idle_gap: str
    recomputed_tokens: int


@dataclass(frozen=True, kw_only=True)
class DiagnosisFindings:
    """What `kvsim diagnose --json` prints."""

    measured: MeasuredComparison | None = field(default=None, metadata=IF_SET)
    """What the real server measured, beside what was simulated, if the log or `--metrics` has any measurement."""
    regime: str
    """The verdict on the cache, or "unexplained". This and the next two fields are those of `regime.Verdict`."""
    parts: list[str]
    saved_share_if_lifted: dict[str, float]
    ranges: list[RegimeRange]
    """The verdict in each range of cache sizes. Empty if the user gave a capacity."""
    ttl_seconds: float | None
    logged_lifetimes_seconds: list[float]
    """The log's own cache lifetimes, if those were used."""
    measures: Measures = field(metadata=INLINE)
    hit_blocks: np.ndarray = field(metadata=UNLISTED, compare=False)
    """What each request hit in the replay."""
    capacity_blocks: int | None
    overflow_blocks: int
    causes: dict[str, int]
    """The computed tokens by cause."""
    policy_could_matter: bool
    levers: list[LeverSaving]
    """The changes that save anything, the largest saving first."""
    ttls_not_worth_buying: list[int]
    """The seconds of the longer lifetimes that the provider sells, but that no lever uses, because of their price."""
    gaps: list[GapCost]
    sessions: list[SessionCost]
    age_summary: timeline.AgeSummary = field(metadata=INLINE)
    reported: ReportedRates | None = field(metadata=INLINE)
    """The hit rates that the log itself reports, beside the replay's."""
    reported_computed_tokens: int | None
    bills: list[Bill]
    ages: list[timeline.AgeShares]
    occupancy: list[timeline.Occupancy]
    meta: Provenance
    serving: ServiceFindings | None = field(default=None, metadata=IF_SET)
    """The diagnosis of the simulated service, if the user described one."""

    @property
    def warnings(self) -> list[str]:
        """The warnings about the service if one was simulated, and otherwise those about the cache."""
        return (self.serving.meta.provenance if self.serving else self.meta).warnings


def diagnosed_scenario(trace: Trace, rules: ReplayOptions, setup: Setup) -> ReplayScenario:
    """Return the replay to diagnose.

    If the user named a GPU, a hybrid model is laid out as it would be in that service, since the room that its
    checkpoints take depends on how it is spread over GPUs.
    """
    model = Lookups().hardware(setup).model if setup.gpu else None
    if model and model.layout(trace.block_size).slots_per_hybrid_block:
        return ReplayScenario.of(trace, rules, model)
    return ReplayScenario.of(trace, rules)


def diagnose_all(
    scenario: ReplayScenario,
    ttl: float | None,
    setup: Setup,
    work: WorkOptions,
    costs: PriceOptions,
    target: TargetOptions,
    prices: str | Path | None = None,
    metrics: ServerMetrics | None = None,
) -> DiagnosisFindings:
    """Do the work of `kvsim diagnose`: diagnose the cache and, if the user described one, the service too.

    With a service, the replay treats the caches of all its replicas as one.
    """
    if ttl is not None and not ttl >= 0:
        raise KvsimError(f"--ttl is a number of seconds, 0 or more, not {ttl}")
    if metrics:
        is_service = needs_simulation(setup.given() | costs.given() | target.given())
        setup = with_scraped_capacity(setup, scenario, metrics, is_service)
    given_options = setup.given() | costs.given() | target.given()
    flags = given_options | flags_for(ttl=ttl, prices=prices)

    service = None
    comparison = None
    capacity = setup.capacity
    policies = None
    if needs_simulation(given_options):
        check_hardware_is_named(setup, given_options)
        service = diagnose_service(scenario.given_trace, setup, work, costs.gpu_price, target)
        comparison, service = compare_service(scenario, service, setup, work, metrics)
        capacity = (service.today.capacity_blocks or UNLIMITED) * service.today.replicas
        # The replay is only an appendix here, and trying every policy would take longer than all the simulations.
        policies = [BETTER_POLICY]
        if ttl is None:
            # A provider's lifetimes, which the log may give, do not apply on one's own GPUs.
            ttl = math.inf
        else:
            warning = "--ttl applies only to the replay of the cache, since an engine has no TTL."
            service.meta.provenance.warnings.append(warning)
    elif "policy" in given_options:
        raise KvsimError("--policy is for a simulated service. The cache alone is LRU; `kvsim run` compares policies")

    with progress("diagnosing", None):
        findings = run_diagnosis(scenario, capacity, ttl, work.seed, prices, costs.input_price, policies)
        if service:
            service.meta.provenance.warnings.extend(price_warnings(findings.bills))
        else:
            # With a size or a TTL, the user asks about another cache than the provider's.
            with_providers = capacity is None and ttl is None
            comparison = compare_replay(
                scenario, findings.hit_blocks, findings.capacity_blocks, metrics, with_providers
            )
    if comparison and contradicts_regime(comparison.figures, findings.parts):
        if not service:
            comparison = replace(comparison, withheld_verdict=findings.regime)
        findings = replace(findings, regime=UNEXPLAINED, parts=[])
    meta = replace(findings.meta, flags=scenario.provenance(work.seed, (), flags).flags)
    return replace(findings, measured=comparison, serving=service, meta=meta)


def run_diagnosis(
    scenario: ReplayScenario,
    capacity: float | str | None = None,
    ttl: float | None = None,
    seed: int = 0,
    prices: str | Path | None = None,
    input_price: float | None = None,
    policies: Sequence[str] | None = None,
) -> DiagnosisFindings:
    """Diagnose an LRU cache by replaying the trace.

    With no `capacity`, the cache is unlimited, and the verdict is also given for each range of sizes. With no `ttl`,
    the log's own lifetimes apply, if it has any. `policies` are tried instead of the usual `POLICIES`.
    """
    schedule = scenario.schedule
    replays = Counterfactuals(scenario)
    size = UNLIMITED if capacity is None else scenario.capacity(capacity)
    expiry = _ttl_in_effect(schedule.trace, ttl)
    price_list = load_prices(prices)

    actual = replay_expiring(schedule, replays.lru, size, expiry, record=True)
    measures = scenario.measure(actual.hit_blocks)
    by_request = causes_by_request(replays, size, expiry, actual)
    causes = split_causes(replays, size, expiry, actual, by_request)
    age_summary, ages = timeline.ages(schedule, actual)
    occupancy = timeline.occupancy(schedule, size, actual)
    verdict = judge(replays, size, expiry)
    overflow_blocks = scenario.overflow_blocks(size)
    recomputed_by_gap = by_gap(schedule.trace, scenario.recomputed_tokens(actual.hit_blocks), scenario.skip)

    warnings = overflow_warning({size: verdict.overflow_share}) + doubts.too_short(replays, size, expiry, age_summary)
    if capacity is None or size < UNLIMITED:
        warnings += doubts.made_up_starts(replays, size, expiry, verdict)

    reported = reported_beside(scenario, scenario.hit_tokens(actual.hit_blocks))
    # The log's own lifetimes are a provider's. With a --ttl, the user asks about a cache of their own.
    on_sale = lifetimes_on_sale(schedule.trace, price_list) if expiry == LOGGED else {}
    all_bills = bills(scenario.at_a_provider(), price_list, input_price) if reported or input_price or on_sale else []
    all_bills = [bill for bill in all_bills if bill.provider != "unknown" or input_price]
    warnings += price_warnings(all_bills)
    # A provider's customer pays in dollars, and a lifetime that saves tokens can cost more, through dearer writes.
    worth_buying = {
        seconds: can_buy & requests_that_gain_by(seconds, schedule.trace, price_list, all_bills)
        for seconds, can_buy in on_sale.items()
    }

    tokens_a_policy_could_save = causes["evicted_avoidable"]
    if not schedule.rules.belady_is_a_bound:
        tokens_a_policy_could_save += causes["evicted_unavoidable"]
    policy_could_matter = tokens_a_policy_could_save >= max(POLICY_MATTERS * measures.computed_tokens, 1)
    policies_to_try = (policies or POLICIES) if policy_could_matter else ()
    today = CacheToday(
        replays=replays,
        capacity=size,
        ttl=expiry,
        lifetimes_on_sale=worth_buying,
        policies=policies_to_try,
        seed=seed,
    )
    levers = _try_levers(today)
    ttls_on_sale = replace(today, lifetimes_on_sale=on_sale).longer_ttls() if on_sale else []

    return DiagnosisFindings(
        regime=verdict.regime,
        parts=verdict.parts,
        saved_share_if_lifted=verdict.shares,
        ranges=regime_ranges(replays, expiry) if capacity is None else [],
        ttl_seconds=None if ttl == math.inf else ttl,
        logged_lifetimes_seconds=lifetimes_in_use(schedule.trace, expiry) if expiry == LOGGED else [],
        measures=measures,
        hit_blocks=actual.hit_blocks,
        capacity_blocks=blocks_or_none(size),
        overflow_blocks=overflow_blocks,
        causes=causes,
        policy_could_matter=policy_could_matter,
        levers=levers,
        ttls_not_worth_buying=[seconds for seconds in ttls_on_sale if seconds not in today.longer_ttls()],
        gaps=[GapCost(idle_gap=label, recomputed_tokens=tokens) for label, tokens in recomputed_by_gap.items()],
        sessions=costliest_sessions(replays, by_request),
        age_summary=age_summary,
        reported=reported,
        reported_computed_tokens=_reported_computed_tokens(scenario),
        bills=all_bills,
        ages=ages,
        occupancy=occupancy,
        meta=scenario.provenance(seed, warnings),
    )


def _ttl_in_effect(trace: Trace, ttl: float | None) -> Ttl:
    """Return the user's TTL, or else the log's own lifetimes if it has any, or else no expiry at all."""
    if ttl is not None:
        return ttl
    return LOGGED if trace.lifetime.any() else math.inf


def _try_levers(today: CacheToday) -> list[LeverSaving]:
    """Return the levers that save anything, the largest saving first."""
    levers = []
    for name, try_lever in CACHE_LEVERS.items():
        saving = try_lever(today)
        if saving and saving.saved_tokens > 0:
            levers.append(LeverSaving(lever=name, saving=saving))
    return sorted(levers, key=lambda lever: -lever.saving.saved_tokens)


def _reported_computed_tokens(scenario: ReplayScenario) -> int | None:
    """Return the prompt tokens that the log says were computed, or None unless it reports hits for every request."""
    reported_hits = scenario.schedule.trace.reported_hit_tokens[scenario.skip :]
    if (reported_hits == UNKNOWN).any():
        return None
    return total(scenario.input_tokens - reported_hits)
