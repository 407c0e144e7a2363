"""What `session-gate` knows and decides about one replica, whether it runs there or in the router.

It uses what a gateway has: each request's session, agent and length, when it came and finished, the size of the
cache, and how much of a prompt is cached. It is never told that a session has ended.
"""

import math
from collections import deque

from kvsim import EngineRequest, ReplicaView

OVERBOOKING = 1.15  # live contexts may add up to this many caches: they share prefixes, and some have left unseen
LONGEST_HOLD = 100.0  # seconds for which a turn may be held
# In refills, which is the time to compute a whole cache. Holding room for longer than that costs more than a miss.
PROTECTED_REFILLS, LIVE_REFILLS = 1.5, 6.0
LONGEST_PROTECTION = 120.0  # seconds of silence during which no held turn may push an agent's context out
LONGEST_SILENCE = 310.0  # an agent that is silent for over five minutes is taken to have left
SILENCES_KEPT, SILENCES_A_LESSON = 2000, 200
FINISHES_A_CENSUS = 20


class Silences:
    """Learns `patience`: how long a silent agent is more likely to come back than not."""

    def __init__(self) -> None:
        self.patience = LONGEST_SILENCE
        self.lengths: deque[float] = deque(maxlen=SILENCES_KEPT)  # infinite where the agent left
        self.count = 0

    def learn(self, seconds: float) -> None:
        self.lengths.append(seconds)
        self.count += 1
        if self.count % SILENCES_A_LESSON == 0:
            lengths = sorted(self.lengths)
            # Past this one, fewer came back than left.
            last = len(lengths) - 2 * lengths.count(math.inf) - 1
            self.patience = min(lengths[last] + 1, LONGEST_SILENCE) if last >= 0 else 0.0


class Gate:
    """Sizes are blocks. The cache is the larger of the GPU's and the host's."""

    def __init__(self, replica: ReplicaView) -> None:
        self.replica, self.capacity = replica, max(replica.capacity, replica.host_capacity)
        self.holds = self.capacity  # the contexts that fit, which is more where they share long prefixes
        self.bookable = OVERBOOKING * self.capacity
        self.turns: list[EngineRequest] = []  # those of its sessions that have not been let go, in order
        self.running: dict[EngineRequest, float] = {}  # and since when
        self.running_blocks = self.finishes = 0
        self.silent: dict[int, tuple[float, int, EngineRequest]] = {}  # by agent, in order: since when, its context
        self.silences = Silences()
        # The seconds to compute a token, and the whole cache: the best seen, since every request also decodes.
        self.pace = self.refill = math.inf

    def add_turn(self, request: EngineRequest) -> None:
        self.turns.append(request)
        if last := self.silent.pop(request.agent, None):
            self.silences.learn(request.arrival - last[0])

    def start(self, request: EngineRequest) -> None:
        self.turns.remove(request)
        self.running[request] = self.replica.now
        self.running_blocks += request.blocks

    def finish(self, request: EngineRequest) -> None:
        silent, now, blocks = self.silent, request.end, request.blocks
        if (pace := (now - self.running.pop(request)) / (request.input_tokens - (request.hit_tokens or 0))) < self.pace:
            self.pace, self.refill = pace, pace * self.replica.block_size * self.capacity
        self.running_blocks -= blocks
        silent.pop(request.agent, None)
        silent[request.agent] = now, blocks, request
        while silent[oldest := next(iter(silent))][0] + LONGEST_SILENCE < now:
            del silent[oldest]
            self.silences.learn(math.inf)
        self.finishes += 1
        if self.finishes % FINISHES_A_CENSUS == 0:
            self.holds = max(self.capacity, self.live_blocks_cached())
            self.bookable = max(OVERBOOKING * self.capacity, self.holds)

    def live_for(self) -> float:
        """The seconds of silence for which an agent still counts."""
        patience, most = self.silences.patience, LIVE_REFILLS * self.refill
        return patience if patience < most else most

    def live_blocks_cached(self) -> int:
        replica, since = self.replica, self.replica.now - self.live_for()
        live = [*self.running, *[last for end, _, last in self.silent.values() if end > since]]
        if not replica.host_capacity:
            return sum(map(replica.matched, live))
        return sum(map(max, map(replica.matched, live), map(replica.matched_in_host, live)))

    def taken(self, silent_for_under: float) -> tuple[int, float]:
        """The blocks of the running requests and of those agents, and when the first of them stops counting."""
        total, lapses, now = self.running_blocks, math.inf, self.replica.now
        for since, blocks, _ in reversed(self.silent.values()):
            if (ends := since + silent_for_under) <= now:
                break
            total += blocks
            lapses = ends
        return total, lapses

    def room(self) -> tuple[float, float]:
        """For a new session's first prompt, and when that may next grow of itself. An unused replica takes any."""
        if self.turns:
            return -math.inf, math.inf
        live, lapses = self.taken(self.live_for())
        return self.bookable - live if live else math.inf, lapses

    def is_cached(self, request: EngineRequest) -> bool:
        half = request.blocks / 2
        return self.replica.matched(request) >= half or self.replica.matched_in_host(request) >= half

    def next_turn(self) -> EngineRequest | float:
        """The turn to let go, or when to ask again."""
        for request in self.turns:
            if self.is_cached(request):
                return request
        if self.replica.now >= (due := self.turns[0].arrival + LONGEST_HOLD):
            return self.turns[0]
        # Each miss would push out a context that is about to be used, and so cause the next miss.
        taken, lapses = self.taken(min(LONGEST_PROTECTION, PROTECTED_REFILLS * self.refill, self.silences.patience))
        for request in self.turns:
            if not taken or taken + request.blocks <= self.holds:
                return request
        return min(due, lapses)
