"""A trace as an engine gets it, with whatever can be worked out once for all of its simulations."""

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
from kvsim.trace.answers import repeated_answer_ends
from kvsim.trace.block_size import coarsen
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, TIME_PER_OUTPUT_TOKEN, Trace

# Throughput varies with the sessions that are drawn, so the default duration is long enough to play about this many,
_SESSIONS_MEASURED = 1500
# within these bounds on the requests,
_REQUESTS_MEASURED = (20_000, 150_000)
# and for each seat to play a few, of which a long one counts only up to a limit.
_SESSIONS_A_SEAT = 4
_MAX_REQUESTS_COUNTED_A_SESSION = 100
_WARMUP_SHARE = 0.25
_TYPICAL_TTFT_SECONDS = 1
_HOUR = 3600
_TEN_MINUTES = 600
# A longer gap would overflow the engine's clock.
_LONGEST_GAP_SECONDS = 1e11


@dataclass(frozen=True, eq=False)
class Workload:
    """A trace, and what its simulations share. Its variants, such as a compacted one, are made once and kept."""

    trace: Trace
    compacts: np.ndarray | None = None
    """By request, whether it is the first after a compaction. None unless the trace has been compacted."""
    cut_short: np.ndarray | None = None
    """By request, whether its output was cut to fit the context limit. None unless the trace has been compacted."""
    original_block_size: int | None = None
    """The trace's block size before its blocks were joined into larger ones, if they were."""
    _variants: dict[tuple[str, int], "Workload"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def chains(self) -> Chains:
        """Return each prompt's full blocks. An engine cannot share a partly filled one."""
        chains = self.trace.whole_chains
        full_blocks = self.trace.input_tokens // self.trace.block_size
        if (chains.length > full_blocks).any():
            return chains.cut(np.minimum(chains.length, full_blocks))
        return chains

    @cached_property
    def tokens(self) -> np.ndarray:
        """Return, by request, the tokens of its prompt and its output. Every request generates at least one."""
        return self.trace.input_tokens + np.maximum(self.trace.output_tokens, 1)

    @cached_property
    def repeated_answer_end(self) -> np.ndarray:
        """Return, by request, the depth to which its prompt repeats its agent's previous answer, or 0."""
        return repeated_answer_ends(self.trace, self.chains)

    @cached_property
    def order(self) -> SessionOrder:
        """Return which requests wait for which in a closed loop."""
        return SessionOrder.of(self.trace)

    @cached_property
    def owned_lanes(self) -> tuple[Chains, np.ndarray]:
        """Return the chains on lanes that each have one owner, and by lane that owner: the session that first sent it.

        A seat that plays a session makes new copies of the lanes that the session owns.
        """
        nodes = self.chains.nodes()
        parent = nodes.parent
        # A part of a trace keeps the whole's tree. No request passes through some nodes, and any owner does for those.
        owner = self.trace.session.take(nodes.least(np.arange(len(self.trace))), mode="clip")
        every_node = np.arange(len(owner), dtype=np.int32)
        usual_lane = nodes._replace(of_chain=every_node).chains().lane
        # A node that several sessions share gets a lane to itself.
        is_shared = ~nodes.private_to(self.trace.session)
        starts_lane = (usual_lane != usual_lane[parent]) | is_shared | is_shared[parent]
        # The root counts as the first of these nodes, and its lane is -1.
        lane = (np.cumsum(starts_lane, dtype=np.int32) - 2)[nodes.nearest(starts_lane)]
        first_nodes = np.flatnonzero(starts_lane)[1:]
        lane_parent = lane[parent[first_nodes]]
        lane_start = nodes.depth[parent[first_nodes]]
        return Chains(lane_parent, lane_start, lane[nodes.of_chain], self.chains.length), owner[first_nodes]

    @property
    def usual_block_size(self) -> int:
        """Return the block size that the trace came with. A recurrent model's is a multiple of it."""
        return self.original_block_size or self.trace.block_size

    # Variants

    def with_outputs(self, tokens: int) -> "Workload":
        """Return the workload with outputs of `tokens` wherever the log has no length, or mostly placeholders."""

        def make() -> Workload:
            is_unknown = (self.trace.output_tokens == 0) | self.trace.has_stub_output
            lengths = np.where(is_unknown, tokens, self.trace.output_tokens)
            sources = [replace(source, stub_output_share=0) for source in self.trace.sources]
            origin = replace(self.trace.origin, sources=sources)
            return replace(self, trace=self.trace.take(slice(None), output_tokens=lengths, origin=origin))

        return self._variant(("outputs", tokens), make)

    def in_blocks_of(self, tokens: int) -> "Workload":
        """Return the workload with its blocks joined into blocks of `tokens`."""

        def make() -> Workload:
            return replace(self, trace=coarsen(self.trace, tokens), original_block_size=self.usual_block_size)

        return self if tokens == self.trace.block_size else self._variant(("block size", tokens), make)

    def within(self, limit: int) -> "Workload":
        """Return the workload as agents would send it to a model with a context of `limit` tokens, by compacting."""

        def make() -> Workload:
            trace, compacts, cut_short = compact(self.trace, self.chains, limit)
            return replace(self, trace=trace, compacts=compacts, cut_short=cut_short)

        return self if self.tokens.max() <= limit else self._variant(("context limit", limit), make)

    def _variant(self, key: tuple[str, int], make: Callable[[], "Workload"]) -> "Workload":
        if key not in self._variants:
            self._variants[key] = make()
        return self._variants[key]

    # Loads

    def agents_load(
        self, agents: int, max_gap: float | None = None, duration: float | None = None, warmup: float | None = None
    ) -> Load:
        """Return the load of `agents` agents in a closed loop, with a default for each time that is None."""
        if max_gap is None:
            max_gap = DEFAULT_MAX_GAP
        least_requests = 0
        if duration is None:
            duration, least_requests = self._default_duration(agents, max_gap)
        return Load(
            closed=True,
            max_gap=max_gap,
            agents=agents,
            duration=duration,
            warmup=_WARMUP_SHARE * duration if warmup is None else warmup,
            least_requests=least_requests,
            warmup_grows=warmup is None,
        )

    def _default_duration(self, agents: int, max_gap: float) -> tuple[float, int]:
        """Return a round number of seconds over which seeds agree, and the least requests that should arrive in it."""
        requests_per_session = len(self.trace) / self.trace.sessions
        fewest, most = _REQUESTS_MEASURED
        requests = min(max(_SESSIONS_MEASURED * requests_per_session, fewest), most)
        least_per_seat = _SESSIONS_A_SEAT * min(requests_per_session, _MAX_REQUESTS_COUNTED_A_SESSION)
        seconds = self._seconds_per_request(max_gap) * max(requests / agents, least_per_seat)
        unit = _HOUR if seconds > 2 * _HOUR else _TEN_MINUTES
        # The estimate is rough, so two thirds of it are enough.
        least_requests = round(requests * 2 / 3)
        return float(math.ceil(seconds / unit) * unit), least_requests

    def _seconds_per_request(self, max_gap: float) -> float:
        """Return roughly the time from one of an agent's requests to the next, on an engine that keeps up."""
        answer_seconds = _TYPICAL_TTFT_SECONDS + self.trace.output_tokens.mean() * TIME_PER_OUTPUT_TOKEN / SECOND
        pause_seconds = np.minimum(self.order.wait / SECOND, max_gap).mean()
        return float(pause_seconds + answer_seconds)

    def idle_share_cut(self, max_gap: float) -> float:
        """Return the share of the time between requests that is lost by capping each pause at `max_gap` seconds."""
        pauses = self.order.wait / SECOND
        return float(np.maximum(pauses - max_gap, 0).sum() / max(pauses.sum(), 1e-9))

    def expected_requests(self, load: Load) -> int:
        """Return about how many requests a simulation under this load will have, if the engine keeps up."""
        if not load.agents:
            return len(self.trace)
        return round(load.agents * (load.warmup + load.duration) / self._seconds_per_request(load.max_gap or 0))

    def playable_sessions(self, rejected: np.ndarray) -> np.ndarray:
        """Return the sessions that agents may play: those with a request that is not `rejected`."""
        return np.flatnonzero(np.bincount(self.trace.session[~rejected])).astype(np.int32)

    # Traffic

    def prepare_for(self, load: Load) -> None:
        """Work out now what simulations under this load share, so that forked processes need not each do so."""
        self.traffic(load, np.zeros(len(self.trace), bool), seed=0, reuses_outputs=True)

    def traffic(self, load: Load, rejected: np.ndarray, seed: int, reuses_outputs: bool) -> Traffic:
        """Return the source of one simulation's requests. `rejected` marks those that the engine will turn away."""
        chains = self.owned_lanes[0] if load.agents else self.chains
        traffic = Traffic(
            self.trace, chains, self._arrivals(load), self.repeated_answer_end if reuses_outputs else None
        )
        if not load.closed:
            return traffic
        max_gap = MAX_SECONDS if load.max_gap is None else load.max_gap
        traffic.close_loop(self.order, round(min(max_gap, _LONGEST_GAP_SECONDS) * SECOND))
        if load.agents is None:
            traffic.play_each_session()
            return traffic

        # A longer list of seeds starts with the shorter one, so a seat does the same work however many there are.
        seeds = np.random.SeedSequence(seed).generate_state(load.agents, np.uint64)
        sessions = self.playable_sessions(rejected)
        if not load.repeats_sessions:
            sessions = np.random.default_rng(seed).permutation(sessions)
        traffic.fill_seats(seeds, sessions, self.owned_lanes[1], load.repeats_sessions)
        return traffic

    def _arrivals(self, load: Load) -> np.ndarray:
        """Return each request's recorded arrival under this load, in microseconds."""
        arrivals = self.trace.arrival if load.arrivals is None else load.arrivals
        if load.speedup == 1:
            return arrivals
        if arrivals[-1] / load.speedup > 100 * MAX_SECONDS * SECOND:
            raise KvsimError(f"--speedup {load.speedup:g} spreads the trace over too long a time")
        return np.rint(arrivals / load.speedup).astype(np.int64)
