"""What `session-gate` tracks and decides about one replica. Its admission rule and its router both use this.

It needs only what a gateway has: each request's session, agent and length, when it arrived and finished, the size of
the cache, and how much of a prompt is cached. It is never told that a session has ended.

A *turn* is a request of a session that has already begun. An agent's *context* is its latest prompt. A *refill* is the
time that the replica takes to compute a whole cache's worth of tokens. Sizes are in blocks, and times in seconds.
"""

import math
from collections import deque

from kvsim import EngineRequest, ReplicaView

# Live contexts may add up to this many caches, because they share prefixes and some of their agents have already left.
OVERBOOKING = 1.15
# The longest that a turn is held back.
MAX_HOLD = 100.0
# A held turn may not push out the context of an agent that has been silent for less than both of these. Keeping room
# for longer would cost more than the miss that it prevents.
PROTECTED_REFILLS = 1.5
MAX_PROTECTION = 120.0
# An agent that has been silent for longer than either of these is taken to have left.
LIVE_REFILLS = 6.0
MAX_SILENCE = 310.0
# How many of the latest silences are learned from, and how often.
SILENCES_KEPT = 2000
SILENCES_PER_UPDATE = 200
# How often to measure how much of the live contexts the cache really holds.
FINISHES_PER_MEASUREMENT = 20


class Silences:
    """Learns `patience`: for how long a silent agent is still more likely to come back than not."""

    def __init__(self) -> None:
        self.patience = MAX_SILENCE
        self.lengths: deque[float] = deque(maxlen=SILENCES_KEPT)
        self.num_seen = 0

    def learn(self, seconds: float) -> None:
        """Note the length of a silence, which is infinite if the agent never came back."""
        self.lengths.append(seconds)
        self.num_seen += 1
        if self.num_seen % SILENCES_PER_UPDATE == 0:
            lengths = sorted(self.lengths)
            num_left = lengths.count(math.inf)
            # Of the agents that were silent for longer than the one at this position, no more came back than left.
            break_even = len(lengths) - 2 * num_left - 1
            self.patience = min(lengths[break_even] + 1, MAX_SILENCE) if break_even >= 0 else 0.0


class Gate:
    """Decides when one replica has room for a new session, and when a held turn may start."""

    def __init__(self, replica: ReplicaView) -> None:
        self.replica = replica
        self.capacity = max(replica.capacity, replica.host_capacity)
        # The total size of the contexts that fit. It is above the capacity where they share long prefixes.
        self.effective_capacity = self.capacity
        self.bookable_capacity = OVERBOOKING * self.capacity

        self.held_turns: list[EngineRequest] = []  # in the order in which they were added
        self.start_times: dict[EngineRequest, float] = {}  # of the running requests
        self.num_running_blocks = 0
        self.num_finished = 0
        # By agent, in the order in which they fell silent: that time, the context's size, and the last request.
        self.silent_agents: dict[int, tuple[float, int, EngineRequest]] = {}
        self.silences = Silences()

        # These come from the quickest request so far, since each request's time also includes its decoding.
        self.seconds_per_token = math.inf
        self.refill_seconds = math.inf

    def add_turn(self, request: EngineRequest) -> None:
        """Hold a request of a session that has begun, until `start` is called for it."""
        self.held_turns.append(request)
        silent_agent = self.silent_agents.pop(request.agent, None)
        if silent_agent:
            silent_since, _, _ = silent_agent
            self.silences.learn(request.arrival - silent_since)

    def start(self, request: EngineRequest) -> None:
        """Note that a held turn has been let through."""
        self.held_turns.remove(request)
        self.start_times[request] = self.replica.now
        self.num_running_blocks += request.blocks

    def drop_turn(self, request: EngineRequest) -> None:
        """Forget a held turn that its client has aborted."""
        self.held_turns.remove(request)

    def finish(self, request: EngineRequest) -> None:
        """Note that a request has finished, and that its agent is now silent."""
        now = request.end
        num_computed_tokens = request.input_tokens - (request.hit_tokens or 0)
        seconds_per_token = (now - self.start_times.pop(request)) / num_computed_tokens
        # A request that was aborted before its first token says nothing of the replica's speed.
        if request.output_tokens and seconds_per_token < self.seconds_per_token:
            self.seconds_per_token = seconds_per_token
            self.refill_seconds = seconds_per_token * self.replica.block_size * self.capacity
        self.num_running_blocks -= request.blocks

        # Removing the agent first moves it to the end of the order.
        self.silent_agents.pop(request.agent, None)
        self.silent_agents[request.agent] = (now, request.blocks, request)
        while True:
            oldest_agent = next(iter(self.silent_agents))
            silent_since, _, _ = self.silent_agents[oldest_agent]
            if silent_since + MAX_SILENCE >= now:
                break
            del self.silent_agents[oldest_agent]
            self.silences.learn(math.inf)

        self.num_finished += 1
        if self.num_finished % FINISHES_PER_MEASUREMENT == 0:
            self.effective_capacity = max(self.capacity, self.live_blocks_cached())
            self.bookable_capacity = max(OVERBOOKING * self.capacity, self.effective_capacity)

    def live_seconds(self) -> float:
        """Return for how long a silent agent still counts as live."""
        return min(self.silences.patience, LIVE_REFILLS * self.refill_seconds)

    def live_blocks_cached(self) -> int:
        """Return the sum, over the live agents, of the blocks of their context that are cached."""
        replica = self.replica
        cutoff = replica.now - self.live_seconds()
        live = list(self.start_times)
        live += [request for silent_since, _, request in self.silent_agents.values() if silent_since > cutoff]
        if not replica.host_capacity:
            return sum(map(replica.matched, live))
        return sum(max(replica.matched(request), replica.matched_in_host(request)) for request in live)

    def blocks_in_use(self, max_silence: float) -> tuple[int, float]:
        """Return the blocks of the running requests and recently silent agents, and when that total will next fall."""
        now = self.replica.now
        total_blocks = self.num_running_blocks
        next_expiry = math.inf
        for silent_since, num_blocks, _ in reversed(self.silent_agents.values()):
            expiry = silent_since + max_silence
            if expiry <= now:
                break
            total_blocks += num_blocks
            next_expiry = expiry
        return total_blocks, next_expiry

    def room_for_new_session(self) -> tuple[float, float]:
        """Return the largest first prompt that may start now, and the time at which that limit will next rise.

        No session may start while a turn is held. A replica with no live agent takes a prompt of any size.
        """
        if self.held_turns:
            return -math.inf, math.inf
        num_live_blocks, next_expiry = self.blocks_in_use(self.live_seconds())
        if not num_live_blocks:
            return math.inf, next_expiry
        return self.bookable_capacity - num_live_blocks, next_expiry

    def is_cached(self, request: EngineRequest) -> bool:
        """Return whether at least half of the prompt is on the GPU, or in the host tier."""
        half = request.blocks / 2
        return self.replica.matched(request) >= half or self.replica.matched_in_host(request) >= half

    def next_turn(self) -> EngineRequest | float:
        """Return the held turn that should start now, or else the time at which to ask again."""
        for request in self.held_turns:
            if self.is_cached(request):
                return request
        deadline = self.held_turns[0].arrival + MAX_HOLD
        if self.replica.now >= deadline:
            return self.held_turns[0]
        # A miss that does not fit would push out a context that is about to be used, and so cause the next miss.
        protection = min(MAX_PROTECTION, PROTECTED_REFILLS * self.refill_seconds, self.silences.patience)
        num_protected, next_expiry = self.blocks_in_use(protection)
        for request in self.held_turns:
            if not num_protected or num_protected + request.blocks <= self.effective_capacity:
                return request
        return min(deadline, next_expiry)
