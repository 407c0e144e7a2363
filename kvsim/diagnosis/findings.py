"""The whole diagnosis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvsim.analysis.compare import overflow_warning
from kvsim.analysis.driver import check_hardware_is_named, simulates
from kvsim.analysis.gaps import by_gap
from kvsim.analysis.levers.changes import BETTER_POLICY
from kvsim.billing.bill import Bill, ReportedRates, bills, reported_beside
from kvsim.billing.prices import load_prices
from kvsim.diagnosis import doubts, timeline
from kvsim.diagnosis.cache_levers import CACHE_LEVERS, CacheToday, Saving
from kvsim.diagnosis.causes import SessionCost, causes_by_request, costliest_sessions, split_causes
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import LOGGED, Ttl, lifetimes_in_use, replay_expiring
from kvsim.diagnosis.regime import RegimeRange, judge, regime_ranges
from kvsim.diagnosis.service.findings import ServiceFindings, diagnose_service
from kvsim.errors import KvsimError
from kvsim.plain import IF_SET, INLINE
from kvsim.progress import progress
from kvsim.provenance import Provenance
from kvsim.replay.measures import Measures, ReplayScenario
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups
from kvsim.settings import PriceOptions, ReplayOptions, TargetOptions, WorkOptions, flags_for
from kvsim.sizes import UNLIMITED, blocks_or_none
from kvsim.stats import total
from kvsim.trace.trace import UNKNOWN, Trace

POLICY_MATTERS = 0.01
POLICIES = ("adaptive", "arc", "fifo")


@dataclass(frozen=True)
class LeverSaving:
    lever: str
    saving: Saving = field(metadata=INLINE)


@dataclass(frozen=True)
class GapCost:
    idle_gap: str
    recomputed_tokens: int


@dataclass(frozen=True)
class DiagnosisFindings:
    """What `kvsim diagnose --json` prints."""

    regime: str
    parts: list[str]
    saved_share_if_lifted: dict[str, float]
    ranges: list[RegimeRange]
    ttl_seconds: float | None
    logged_lifetimes_seconds: list[float]
    measures: Measures = field(metadata=INLINE)
    capacity_blocks: int | None
    overflow_blocks: int
    causes: dict[str, int]
    policy_could_matter: bool
    levers: list[LeverSaving]
    gaps: list[GapCost]
    sessions: list[SessionCost]
    age_summary: timeline.AgeSummary = field(metadata=INLINE)
    reported: ReportedRates | None = field(metadata=INLINE)
    reported_computed_tokens: int | None
    bills: list[Bill]
    ages: list[timeline.AgeShares]
    occupancy: list[timeline.Occupancy]
    meta: Provenance
    serving: ServiceFindings | None = field(default=None, metadata=IF_SET)

    @property
    def warnings(self) -> list[str]:
        """Those of the answer that leads."""
        return (self.serving.meta.provenance if self.serving else self.meta).warnings


def diagnosed_scenario(trace: Trace, rules: ReplayOptions, setup: Setup) -> ReplayScenario:
    """Beside a service, a hybrid model's slots are the service's: how it is spread over GPUs changes them."""
    if setup.gpu and (model := Lookups().hardware(setup).model) and model.layout(trace.block_size).side_slots:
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
) -> DiagnosisFindings:
    """The cache is always replayed. Beside a simulated service, that replay takes all its caches as one."""
    service, capacity, given = None, setup.capacity, [*setup.given(), *costs.given(), *target.given()]
    flags = setup.given() | costs.given() | target.given() | flags_for(ttl=ttl, prices=prices)
    if ttl is not None and not ttl >= 0:
        raise KvsimError(f"--ttl is a number of seconds, 0 or more, not {ttl}")
    if simulates(given):
        check_hardware_is_named(setup, given)
        service = diagnose_service(scenario.given_trace, setup, work, costs.gpu_price, target)
        capacity = (service.today.capacity_blocks or UNLIMITED) * service.today.replicas
        if ttl is not None:
            service.meta.provenance.warnings.append(
                "--ttl holds for the replay of the cache alone: an engine has no TTL."
            )
        # A provider's lifetimes do not hold on one's own GPUs.
        ttl = math.inf if ttl is None else ttl
    elif "policy" in given:
        raise KvsimError("--policy is for a simulated service. The cache alone is LRU; `kvsim run` compares policies")
    # Beside a service the replay is an appendix, and the other policies would take longer than all the simulations.
    policies = [BETTER_POLICY] if service else None
    with progress("diagnosing", None):
        found = run_diagnosis(scenario, capacity, ttl, work.seed, prices, costs.input_price, policies)
    return replace(
        found, serving=service, meta=replace(found.meta, flags=scenario.provenance(work.seed, (), flags).flags)
    )


def run_diagnosis(
    scenario: ReplayScenario,
    capacity: float | str | None = None,
    ttl: float | None = None,
    seed: int = 0,
    prices: str | Path | None = None,
    input_price: float | None = None,
    policies: Sequence[str] | None = None,
) -> DiagnosisFindings:
    """The cache alone. With no `ttl`, the log's own lifetimes hold, where it has any."""
    schedule, replays = scenario.schedule, Counterfactuals(scenario)
    size = UNLIMITED if capacity is None else scenario.capacity(capacity)
    limit: Ttl = ttl if ttl is not None else LOGGED if schedule.trace.lifetime.any() else math.inf
    price_list, logged_hits = load_prices(prices), schedule.trace.reported_hit_tokens[scenario.skip :]

    actual = replay_expiring(schedule, replays.lru, size, limit, record=True)
    measures, hit_tokens = scenario.measure(actual.hit_blocks), scenario.hit_tokens(actual.hit_blocks)
    by_request = causes_by_request(replays, size, limit, actual)
    causes = split_causes(replays, size, limit, actual, by_request)
    age_summary, ages = timeline.ages(schedule, actual)
    occupancy, verdict = timeline.occupancy(schedule, size, actual), judge(replays, size, limit)
    overflow_blocks, reported = scenario.overflow_blocks(size), reported_beside(scenario, hit_tokens)

    warnings = overflow_warning({size: verdict.overflow_share}) + doubts.too_short(replays, size, limit, age_summary)
    if capacity is None or size < UNLIMITED:
        warnings += doubts.made_up_starts(replays, size, limit, verdict)
    recomputed = by_gap(schedule.trace, scenario.recomputed_tokens(actual.hit_blocks), scenario.skip)
    billed = bills(scenario.without_checkpoints(), price_list, input_price) if reported or input_price else []
    at_stake = causes["evicted_avoidable"] + (0 if schedule.rules.belady_is_a_bound else causes["evicted_unavoidable"])
    policy_could_matter = at_stake >= max(POLICY_MATTERS * measures.computed_tokens, 1)
    today = CacheToday(replays, size, limit, (policies or POLICIES) if policy_could_matter else (), seed)
    tried = {name: try_lever(today) for name, try_lever in CACHE_LEVERS.items()}
    savings = [LeverSaving(name, saving) for name, saving in tried.items() if saving and saving.saved_tokens > 0]
    return DiagnosisFindings(
        regime=verdict.regime,
        parts=verdict.parts,
        saved_share_if_lifted=verdict.shares,
        ranges=regime_ranges(replays, limit) if capacity is None else [],
        ttl_seconds=None if ttl == math.inf else ttl,
        logged_lifetimes_seconds=lifetimes_in_use(schedule.trace, limit) if limit == LOGGED else [],
        measures=measures,
        capacity_blocks=blocks_or_none(size),
        overflow_blocks=overflow_blocks,
        causes=causes,
        policy_could_matter=policy_could_matter,
        levers=sorted(savings, key=lambda each: -each.saving.saved_tokens),
        gaps=[GapCost(label, tokens) for label, tokens in recomputed.items()],
        sessions=costliest_sessions(replays, by_request),
        age_summary=age_summary,
        reported=reported,
        reported_computed_tokens=None if (logged_hits == UNKNOWN).any() else total(scenario.input_tokens - logged_hits),
        bills=[bill for bill in billed if bill.provider != "unknown" or input_price],
        ages=ages,
        occupancy=occupancy,
        meta=scenario.provenance(seed, warnings),
    )
