"""A trace as an engine meets it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kvsim.errors import KvsimError
from kvsim.serving.workload._traffic import Traffic
from kvsim.serving.workload.compaction import compact
from kvsim.serving.workload.load import DEFAULT_MAX_GAP, Load
from kvsim.serving.workload.order import SessionOrder
from kvsim.trace.block_size import coarsen
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, TIME_PER_OUTPUT_TOKEN, Trace

# Throughput varies with the sessions that are drawn, so the default time is long enough to play about this many.
_SESSIONS_MEASURED = 1500
_REQUESTS_MEASURED = (20_000, 150_000)
_SESSIONS_A_SEAT = 4
_WARMUP_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Workload:
    """What is worked out here serves every simulation of the trace."""

    trace: Trace
    compacts: np.ndarray | None = None
    """By request, whether it is the first after a compaction."""
    cut_short: np.ndarray | None = None
    joined_from: int | None = None
    _variants: dict[tuple[str, int], "Workload"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def chains(self) -> Chains:
        whole, full_blocks = self.trace.whole_chains, self.trace.input_tokens // self.trace.block_size
        return whole.cut(np.minimum(whole.length, full_blocks)) if (whole.length > full_blocks).any() else whole

    @cached_property
    def tokens(self) -> np.ndarray:
        """Of prompt and output together."""
        return self.trace.input_tokens + np.maximum(self.trace.output_tokens, 1)

    @cached_property
    def order(self) -> SessionOrder:
        return SessionOrder.of(self.trace)

    @cached_property
    def owned_lanes(self) -> tuple[Chains, np.ndarray]:
        """The chains on lanes that can be copied one by one, and for each lane the session that sent it first."""
        nodes = self.chains.nodes()
        owner = self.trace.session[nodes.least(np.arange(len(self.trace)))]
        lane, above = nodes._replace(of_chain=np.arange(len(owner), dtype=np.int32)).chains().lane, nodes.parent
        shared = ~nodes.private_to(self.trace.session)
        opens = (lane != lane[above]) | shared | shared[above]
        number = (np.cumsum(opens, dtype=np.int32) - 2)[nodes.nearest(opens)]
        first = np.flatnonzero(opens)[1:]
        lanes = number[above[first]], nodes.depth[above[first]]
        return Chains(*lanes, number[nodes.of_chain], self.chains.length), owner[first]

    def with_outputs(self, tokens: int) -> "Workload":
        """Where the log has no output length, or mostly stubs of one, the answers have this many tokens."""

        def make() -> Workload:
            unknown = (self.trace.output_tokens == 0) | (self.trace.origin.stub_output_share > 0.5)
            lengths = np.where(unknown, tokens, self.trace.output_tokens)
            origin = replace(self.trace.origin, stub_output_share=0)
            return replace(self, trace=self.trace.take(slice(None), output_tokens=lengths, origin=origin))

        return self._variant(("outputs", tokens), make)

    @property
    def usual_block_size(self) -> int:
        """The trace's own, which a recurrent model's is a multiple of."""
        return self.joined_from or self.trace.block_size

    def in_blocks_of(self, tokens: int) -> "Workload":
        if tokens == self.trace.block_size:
            return self
        usual = self.usual_block_size
        return self._variant(
            ("block", tokens), lambda: replace(self, trace=coarsen(self.trace, tokens), joined_from=usual)
        )

    def within(self, limit: int) -> "Workload":
        """As it would be on a model with that context, where agents compact."""
        if self.tokens.max() <= limit:
            return self
        return self._variant(
            ("limit", limit), lambda: Workload(*compact(self.trace, self.chains, limit), self.joined_from)
        )

    def _variant(self, key: tuple[str, int], make: Callable[[], "Workload"]) -> "Workload":
        if key not in self._variants:
            self._variants[key] = make()
        return self._variants[key]

    def steady(
        self, agents: int, max_gap: float | None = None, duration: float | None = None, warmup: float | None = None
    ) -> Load:
        max_gap, least_requests = DEFAULT_MAX_GAP if max_gap is None else max_gap, 0
        if duration is None:
            size, (fewest, most) = len(self.trace) / self.trace.sessions, _REQUESTS_MEASURED
            requests = min(max(_SESSIONS_MEASURED * size, fewest), most)
            seconds = self._cycle(max_gap) * max(requests / agents, _SESSIONS_A_SEAT * min(size, 100))
            unit = 3600 if seconds > 7200 else 600
            duration, least_requests = float(math.ceil(seconds / unit) * unit), round(requests * 2 / 3)
        lead_in = _WARMUP_SHARE * duration if warmup is None else warmup
        return Load(True, 1.0, max_gap, agents, duration, lead_in, least_requests, warmup is None)

    def _cycle(self, max_gap: float) -> float:
        """Roughly the seconds from one of an agent's requests to the next, on an engine that keeps up."""
        answer = 1 + self.trace.output_tokens.mean() * TIME_PER_OUTPUT_TOKEN / SECOND
        return float(np.minimum(self.order.wait / SECOND, max_gap).mean() + answer)

    def idle_share_cut(self, max_gap: float) -> float:
        """How much of the pauses between requests `max_gap` takes away."""
        pauses = self.order.wait / SECOND
        return float(np.maximum(pauses - max_gap, 0).sum() / max(pauses.sum(), 1e-9))

    def expected_requests(self, load: Load) -> int:
        if not load.agents:
            return len(self.trace)
        return round(load.agents * (load.warmup + load.duration) / self._cycle(load.max_gap or 0))

    def playable_sessions(self, rejected: np.ndarray) -> np.ndarray:
        """Return the sessions that agents may play: those with a request that is not `rejected`."""
        return np.flatnonzero(np.bincount(self.trace.session[~rejected])).astype(np.int32)

    def prepare_for(self, load: Load) -> None:
        """Work out now what simulations under this load share, so that forked processes need not each do so."""
        self.traffic(load, np.zeros(len(self.trace), bool), seed=0)

    def traffic(self, load: Load, rejected: np.ndarray, seed: int) -> Traffic:
        arrival = self.trace.arrival if load.arrivals is None else load.arrivals
        if load.speedup != 1:
            if arrival[-1] / load.speedup > 100 * MAX_SECONDS * SECOND:
                raise KvsimError(f"--speedup {load.speedup:g} spreads the trace over too long a time")
            arrival = np.rint(arrival / load.speedup).astype(np.int64)
        traffic = Traffic(self.trace, self.owned_lanes[0] if load.agents else self.chains, arrival)
        if not load.closed:
            return traffic
        traffic.close_loop(self.order, round(min(MAX_SECONDS if load.max_gap is None else load.max_gap, 1e11) * SECOND))
        if load.agents is None:
            traffic.play_each_session()
        else:
            # A longer list of seeds starts with the shorter one, so a seat does the same work however many there are.
            seeds = np.random.SeedSequence(seed).generate_state(load.agents, np.uint64)
            sessions = self.playable_sessions(rejected)
            if not load.repeats_sessions:
                sessions = np.random.default_rng(seed).permutation(sessions)
            traffic.fill_seats(seeds, sessions, self.owned_lanes[1], load.repeats_sessions)
        return traffic
