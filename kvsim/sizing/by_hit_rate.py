"""Finds how many agents a cache can hold at a given hit rate. `by_latency.py` sizes a whole service instead."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from kvsim.analysis.boundary import boundary
from kvsim.analysis.curve import parse_rate
from kvsim.analysis.driver import check_hardware_is_named, needs_simulation
from kvsim.analysis.evidence import check_evidence
from kvsim.errors import KvsimError
from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory, find_policy
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule
from kvsim.serving.config import Setup
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.settings import IntervalOptions, PriceOptions, ReplayOptions, TargetOptions, flags_for
from kvsim.sizes import blocks_or_none
from kvsim.stats import margin, ratio, total
from kvsim.trace.arrange import select
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, Starts, Trace

DEFAULT_TARGET = "90%"
# Each agent plays at least this many sessions in turn, so that the mix of live sessions varies as it really would.
_SESSIONS_PER_AGENT = 4
# The search tries no more agents than would make a replay this long.
_MAX_REQUESTS_IN_A_REPLAY = 1_000_000
# Before it is measured, each agent plays this share of its work again, to warm the cache.
_WARMUP_SHARE = 0.1
# A copy of a session gets new blocks only in place of those that no other session uses. If more than this share of a
# trace's blocks are shared between sessions, copies would hit each other, so no session is repeated.
_MAX_SHARED_BLOCKS = 0.1
# About how many replays one search takes. It decides only whether the policy is worth compiling.
_REPLAYS_PER_SEARCH = 10


@dataclass(frozen=True, kw_only=True)
class AgentFit:
    """What `kvsim fit --json` prints for a hit-rate target."""

    meta: Provenance = field(repr=False)
    agents: int
    """The most agents that keep the target. The next two fields are its 95% interval."""
    agents_low: int
    agents_high: int
    is_lower_bound: bool
    """True if even the most agents that could be tried kept the target."""
    block_hit_rate: float
    """The hit rate with that many agents, or with one if none fits."""
    target: float
    ceiling_block_hit_rate: float
    """The hit rate of an unlimited cache. No amount of memory reaches a target above it."""
    draws: int
    capacity_blocks: int | None
    policy: str
    max_gap: float | None


@dataclass(frozen=True, kw_only=True)
class LiveSessions:
    """Rearranges a trace's sessions so that a chosen number of them are live at all times."""

    scenario: ReplayScenario
    """The trace with every session starting at time 0, and its long pauses cut."""
    spans: np.ndarray
    """How long each session then lasts, in microseconds."""

    @classmethod
    def of(cls, scenario: ReplayScenario, max_gap: float) -> "LiveSessions":
        """Prepare a trace, cutting to `max_gap` seconds each period in which a session has no request in flight."""
        trace = scenario.schedule.trace
        # An infinite `max_gap` becomes a finite one that no pause can reach.
        longest_pause_us = round(min(max_gap, 100 * MAX_SECONDS) * SECOND)
        new_arrival = np.empty(len(trace), np.int64)
        spans = np.ones(trace.sessions, np.int64)

        by_session = np.argsort(trace.session, kind="stable")
        session_edges = np.flatnonzero(np.diff(trace.session[by_session])) + 1
        for requests in np.split(by_session, session_edges):
            arrival = trace.arrival[requests]
            busy_until = np.maximum.accumulate(trace.end[requests])
            excess_pauses = np.maximum(arrival[1:] - busy_until[:-1] - longest_pause_us, 0)
            shift = arrival[0] + np.cumsum(np.append(0, excess_pauses))
            new_arrival[requests] = arrival - shift
            spans[trace.session[requests[0]]] = busy_until[-1] - shift[-1] + 1

        moved = replace(trace, arrival=new_arrival, session_start=np.zeros(trace.sessions, np.int64))
        schedule = Schedule(moved.in_replay_order(), scenario.schedule.rules)
        return cls(scenario=replace(scenario, schedule=schedule, skip=0), spans=spans)

    def steady(self, sessions: np.ndarray, live: int, seed: int) -> tuple[Trace, int]:
        """Return a trace in which `live` of these sessions are live throughout, and its number of warm-up requests.

        The sessions are laid end to end in a ring, and each agent plays an equal arc of it. So agents start in
        mid-session, as in a service that has been up for long, and every request is measured equally often.
        """
        random = np.random.default_rng(seed)
        num_copies = math.ceil(_SESSIONS_PER_AGENT * live / len(sessions))
        ring = np.concatenate([random.permutation(sessions) for _ in range(num_copies)])
        ring_ends = np.cumsum(self.spans[ring])
        ring_starts = ring_ends - self.spans[ring]
        arc_us = (int(ring_ends[-1]) + live - 1) // live

        # A session is played, from its start, once by each agent whose arc or warm-up it touches.
        first_agent = ring_starts // arc_us
        last_agent = (ring_ends + int(_WARMUP_SHARE * arc_us)) // arc_us
        num_plays = last_agent - first_agent + 1
        # From here on, the arrays have one entry for each play of a session.
        ring_index = np.repeat(np.arange(len(ring)), num_plays)
        first_play = np.cumsum(num_plays) - num_plays
        agent = first_agent[ring_index] + np.arange(len(ring_index)) - first_play[ring_index]
        start_in_arc = ring_starts[ring_index] - agent * arc_us

        # All the arcs begin at the same moment, which is late enough for no session to start before time 0.
        measured_from = max(-int(start_in_arc.min()), 0)
        session_start = start_in_arc + measured_from
        trace = select(self.scenario.schedule.trace, ring[ring_index])
        arrival = trace.arrival + session_start[trace.session]
        trace = replace(trace, arrival=arrival, session_start=session_start, starts=Starts("concurrency", live))
        return trace.take(arrival < measured_from + arc_us).in_replay_order(), total(arrival < measured_from)

    def hit_rate(self, sessions: np.ndarray, live: int, factory: PolicyFactory, capacity: int, seed: int) -> float:
        """Return the block hit rate, after the warm-up, with `live` of these sessions live at all times."""
        trace, num_warmup_requests = self.steady(sessions, live, seed)
        schedule = self.scenario.on(trace).schedule
        hit_blocks = replay(schedule, factory, capacity, seed=seed).hit_blocks
        measured = slice(num_warmup_requests, None)
        return ratio(total(hit_blocks[measured]), total(schedule.chains.length[measured])) or 0.0


def fit_needs_simulation(
    setup: Setup, rules: ReplayOptions, rate: float | str | None, latency: TargetOptions, price: PriceOptions
) -> bool:
    """Return True to size by latency, and False to size by hit rate. Raise KvsimError if a needed flag is missing."""
    # --max-gap applies to both questions, so it does not decide between them.
    given = [*replace(setup, max_gap=None).given(), *rules.given(), *latency.given(), *price.given()]
    if rate is not None:
        given.append("target")
    if not needs_simulation(given):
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
    """Return the share of the trace's distinct blocks that more than one session uses."""
    nodes = trace.chains.nodes()
    blocks_by_node = np.maximum(nodes.depth - nodes.depth[nodes.parent], 0)
    return ratio(total(blocks_by_node[~nodes.private_to(trace.session)]), total(blocks_by_node)) or 0.0


def _most_agents_to_try(num_requests: int, num_sessions: int, can_repeat_sessions: bool) -> int:
    """Return the limit of the search, which is set by the length of a replay or by the trace's supply of sessions."""
    max_sessions = max(_MAX_REQUESTS_IN_A_REPLAY * num_sessions // num_requests, num_sessions)
    max_agents = max_sessions // _SESSIONS_PER_AGENT + 1
    if can_repeat_sessions:
        return max_agents
    return min(max_agents, max(num_sessions // _SESSIONS_PER_AGENT, 1))


def agents_that_fit(
    trace: Trace, setup: Setup, rules: ReplayOptions, rate_to_keep: float | str | None, work: IntervalOptions
) -> AgentFit:
    """Find the most agents that keep a block hit rate. Only `capacity`, `policy` and `max_gap` of `setup` are used."""
    check_evidence(trace, "fit", plays_sessions=False)
    target = parse_rate(DEFAULT_TARGET if rate_to_keep is None else rate_to_keep)
    max_gap = DEFAULT_MAX_GAP if setup.max_gap is None else setup.max_gap
    scenario = ReplayScenario.of(trace, rules)
    capacity = scenario.capacity(setup.capacity)
    live_sessions = LiveSessions.of(scenario, max_gap)
    num_replayed_requests = _REPLAYS_PER_SEARCH * work.draws * len(trace)
    factory = prepare(find_policy(setup.policy), scenario.schedule, num_replayed_requests, work.compile)

    all_sessions = np.unique(trace.session)
    can_repeat_sessions = _shared_between_sessions(trace) <= _MAX_SHARED_BLOCKS
    max_agents = _most_agents_to_try(len(trace), len(all_sessions), can_repeat_sessions)

    def search(sessions: np.ndarray, seed: int, guess: int) -> tuple[int, float]:
        """Return the most agents that keep the target on these sessions, and their hit rate."""
        hit_rate_with = cache(lambda live: live_sessions.hit_rate(sessions, live, factory, capacity, seed))
        most_that_fit, _ = boundary(lambda live: hit_rate_with(live) >= target, max_agents, guess)
        return most_that_fit, hit_rate_with(max(most_that_fit, 1))

    agents, hit_rate = search(all_sessions, work.seed, guess=1)

    def agents_in_draw(draw: int) -> int:
        """Repeat the search on sessions that are drawn with replacement."""
        sessions = np.random.default_rng([work.seed, draw]).choice(all_sessions, len(all_sessions))
        return search(sessions, work.seed + draw, guess=agents)[0]

    ceiling = ratio(total(scenario.schedule.ceiling_blocks), live_sessions.scenario.blocks) or 0.0
    half_width = 0.0
    # If the search ran out of agents to try, so would the draws, and slowly.
    if agents < max_agents and (agents or target <= ceiling):
        drawn_agents = parallel_map(agents_in_draw, range(1, work.draws + 1), work.jobs, "searching")
        half_width = margin(np.array(drawn_agents), min(work.draws, len(all_sessions)) - 1)

    warnings = []
    if scenario.skip:
        warnings.append("--warmup changes nothing here: the load is steady from its start.")
    if not can_repeat_sessions and agents == max_agents:
        warnings.append("More agents would repeat sessions, which share so much that they would hit their own copies.")
    elif _SESSIONS_PER_AGENT * agents > len(all_sessions):
        warnings.append(
            f"The trace has only {len(all_sessions):,} sessions, so they were repeated. Real ones would vary more."
        )

    flags = setup.given() | flags_for(target=rate_to_keep) | work.draws_given()
    return AgentFit(
        meta=replace(scenario, skip=0).provenance(work.seed, warnings, flags),
        agents=agents,
        agents_low=max(math.floor(agents - half_width), 0),
        agents_high=math.ceil(agents + half_width),
        is_lower_bound=agents == max_agents,
        block_hit_rate=hit_rate,
        target=target,
        ceiling_block_hit_rate=max(ceiling, hit_rate),
        draws=work.draws,
        capacity_blocks=blocks_or_none(capacity),
        policy=factory.name,
        max_gap=max_gap if max_gap < math.inf else None,
    )
