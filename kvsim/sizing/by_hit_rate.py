"""How many agents fit in this memory at this hit rate? With GPUs, sizing.py answers instead."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from kvsim.analysis.boundary import boundary
from kvsim.analysis.curve import parse_rate
from kvsim.analysis.driver import check_hardware_is_named, simulates
from kvsim.analysis.evidence import check_evidence
from kvsim.errors import KvsimError
from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory, find_policy
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.serving.config import Setup
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.settings import IntervalOptions, PriceOptions, ReplayOptions, TargetOptions, flags_for
from kvsim.sizes import blocks_or_none
from kvsim.stats import margin, ratio, total
from kvsim.trace.arrange import select
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, Starts, Trace

# Each agent plays at least this many sessions in turn, so that the mix of live sessions varies as it would.
TURNOVER = 4
MOST_REQUESTS = 1_000_000
_LEAD_IN = 0.1
# A repeated session gets new blocks only for those that it alone uses. This share of a trace's may be others.
_MOST_SHARED = 0.1
DEFAULT_TARGET = "90%"


@dataclass(frozen=True)
class AgentFit:
    """`ceiling_block_hit_rate` is what unlimited room hits. A target above it is no matter of memory."""

    meta: Provenance = field(repr=False)
    agents: int
    agents_low: int
    agents_high: int
    is_lower_bound: bool
    block_hit_rate: float
    target: float
    ceiling_block_hit_rate: float
    draws: int
    capacity_blocks: int | None
    policy: str
    max_gap: float | None


@dataclass(frozen=True)
class LiveSessions:
    """Keeps a number of a trace's sessions live. Each starts at 0 in `scenario`, and lasts its `spans`."""

    scenario: ReplayScenario
    spans: np.ndarray

    @classmethod
    def of(cls, scenario: ReplayScenario, max_gap: float) -> "LiveSessions":
        """A pause is a time in which a session has no request in flight."""
        trace = scenario.schedule.trace
        arrival, spans = np.empty(len(trace), np.int64), np.ones(trace.sessions, np.int64)
        longest = round(min(max_gap, 100 * MAX_SECONDS) * SECOND)
        rows = np.argsort(trace.session, kind="stable")
        for own in np.split(rows, np.flatnonzero(np.diff(trace.session[rows])) + 1):
            starts, busy_until = trace.arrival[own], np.maximum.accumulate(trace.end[own])
            cut = starts[0] + np.cumsum(np.append(0, np.maximum(starts[1:] - busy_until[:-1] - longest, 0)))
            arrival[own], spans[trace.session[own[0]]] = starts - cut, busy_until[-1] - cut[-1] + 1
        moved = replace(trace, arrival=arrival, session_start=np.zeros(trace.sessions, np.int64))
        return cls(
            replace(scenario, schedule=Schedule(moved.in_replay_order(), scenario.schedule.rules), skip=0), spans
        )

    def steady(self, sessions: np.ndarray, live: int, seed: int) -> tuple[Trace, int]:
        """A trace with `live` sessions live throughout, and the number of requests that only lead in to it.

        The sessions are laid end to end in a ring, and each agent plays an equal arc of it. So agents start in
        mid-session, as in a service that has run for long, and every request is measured just as often as any other.
        """
        random = np.random.default_rng(seed)
        ring = np.concatenate([random.permutation(sessions) for _ in range(math.ceil(TURNOVER * live / len(sessions)))])
        ends = np.cumsum(self.spans[ring])
        starts, arc = ends - self.spans[ring], -(-int(ends[-1]) // live)
        # A session is played, from its start, by each agent whose arc or lead-in it touches.
        first = starts // arc
        players = (ends + int(_LEAD_IN * arc)) // arc - first + 1
        played = np.repeat(np.arange(len(ring)), players)
        agent = first[played] + np.arange(len(played)) - (np.cumsum(players) - players)[played]
        start = starts[played] - agent * arc
        trace, zero = select(self.scenario.schedule.trace, ring[played]), max(-int(start.min()), 0)
        arrival = trace.arrival + start[trace.session] + zero
        trace = replace(trace, arrival=arrival, session_start=start + zero, starts=Starts("concurrency", live))
        return trace.take(arrival < zero + arc).in_replay_order(), total(arrival < zero)

    def hit_rate(self, sessions: np.ndarray, live: int, factory: PolicyFactory, capacity: int, seed: int) -> float:
        trace, lead_in = self.steady(sessions, live, seed)
        schedule = self.scenario.on(trace).schedule
        hits = replay(schedule, factory, capacity, seed=seed).hit_blocks
        return ratio(total(hits[lead_in:]), total(schedule.chains.length[lead_in:])) or 0.0


def fit_simulates(
    setup: Setup, rules: ReplayOptions, rate: float | str | None, latency: TargetOptions, price: PriceOptions
) -> bool:
    """Which question is asked. It must be whole."""
    # A replay that keeps sessions live caps their pauses too.
    given = [name for each in (replace(setup, max_gap=None), rules, latency, price) for name in each.given()]
    if not simulates(given + ["target"] * (rate is not None)):
        if setup.capacity is None:
            raise KvsimError("give --capacity, to fit a hit rate; or --gpu and --ttft, to fit a latency")
        return False
    check_hardware_is_named(setup, given)
    if not latency.given():
        raise KvsimError("with --gpu or --timing, give the latency to keep, in seconds: --ttft 5, or --tpot 0.05")
    if setup.agents and setup.replicas != 1:
        raise KvsimError("give --agents to find the replicas, or --replicas to find the agents; not both")
    return True


def _shared_between_sessions(trace: Trace) -> float:
    nodes = trace.chains.nodes()
    blocks = np.maximum(nodes.depth - nodes.depth[nodes.parent], 0)
    return ratio(total(blocks[~nodes.private_to(trace.session)]), total(blocks)) or 0.0


def agents_that_fit(
    trace: Trace, setup: Setup, rules: ReplayOptions, rate_to_keep: float | str | None, work: IntervalOptions
) -> AgentFit:
    """Of `setup`, a replay has only the capacity, the policy and the longest pause."""
    check_evidence(trace, "fit", plays_sessions=False)
    target = parse_rate(DEFAULT_TARGET if rate_to_keep is None else rate_to_keep)
    scenario, max_gap = ReplayScenario.of(trace, rules), DEFAULT_MAX_GAP if setup.max_gap is None else setup.max_gap
    capacity, load = scenario.capacity(setup.capacity), LiveSessions.of(scenario, max_gap)
    factory = prepare(find_policy(setup.policy), scenario.schedule, 10 * work.draws * len(trace), work.compile)
    pool, draws, seed = np.unique(trace.session), work.draws, work.seed
    most = max(MOST_REQUESTS * len(pool) // len(trace), len(pool)) // TURNOVER + 1
    if sessions_overlap := _shared_between_sessions(trace) > _MOST_SHARED:
        most = min(most, max(len(pool) // TURNOVER, 1))

    def search(sessions: np.ndarray, seed: int, guess: int) -> tuple[int, float]:
        rate = cache(lambda live: load.hit_rate(sessions, live, factory, capacity, seed))
        fits, _ = boundary(lambda live: rate(live) >= target, most, guess)
        return fits, rate(max(fits, 1))

    def drawn(draw: int) -> int:
        return search(np.random.default_rng([seed, draw]).choice(pool, len(pool)), seed + draw, agents)[0]

    agents, rate = search(pool, seed, 1)
    ceiling = ratio(total(scenario.schedule.ceiling_blocks), load.scenario.blocks) or 0.0
    spread = 0.0
    # Where the search ran out of agents to try, so would the draws, and slowly.
    if agents < most and (agents or target <= ceiling):
        counts = parallel_map(drawn, range(1, draws + 1), work.jobs, "searching")
        spread = margin(np.array(counts), min(draws, len(pool)) - 1)
    warnings = ["--warmup changes nothing here: the load is steady from its start."] if scenario.skip else []
    if sessions_overlap and agents == most:
        warnings.append("More agents would repeat sessions, which share so much that they would hit their own copies.")
    elif TURNOVER * agents > len(pool):
        warnings.append(f"The trace has only {len(pool):,} sessions, so they were repeated. Real ones would vary more.")
    return AgentFit(
        replace(scenario, skip=0).provenance(
            seed, warnings, setup.given() | flags_for(target=rate_to_keep) | work.draws_given()
        ),
        agents,
        agents_low=max(math.floor(agents - spread), 0),
        agents_high=math.ceil(agents + spread),
        is_lower_bound=agents == most,
        block_hit_rate=rate,
        target=target,
        ceiling_block_hit_rate=max(ceiling, rate),
        draws=draws,
        capacity_blocks=blocks_or_none(capacity),
        policy=factory.name,
        max_gap=max_gap if max_gap < math.inf else None,
    )
