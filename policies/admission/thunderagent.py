"""ThunderAgent (Kang et al., arXiv 2602.13692): pause whole programs while their contexts exceed the cache.

Source: the authors' scheduler, github.com/ThunderAgent-org/ThunderAgent. The paper's method is second-hand here.

Rule: a program is *reasoning* while it has a request here, and *acting* between requests. Every `interval`, paused
programs are restored while they fit. Then, while the active contexts exceed the cache, programs are paused; a
reasoning one when its request ends. A wait of `timeout` forces a restore.

What had to be chosen:
- A program is one agent, so a subagent is its own. It stays on its replica, where the paper may move it.
- It ends after `release_after` of silence. The authors' clients say when it ends, which no rule here is told. Ended
  programs thus fill the cache where sessions are short: lower `release_after` there.
- A shared prefix counts for each program. The authors count it once among the reasoning ones.
- An acting program keeps its size, which serves the most on long sessions. `half_life=1` is the authors' optional
  decay, for restoring only.
- Traffic that is not agents' is passed through for good. Dynamo and llm-d pass on requests that name no program.
- Dynamo's levels are `pause_above=0.95:pause_to=0.8:restore_to=0.85`. Its soft demotion is not modelled.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from heapq import heappop, heappush

from kvsim import Admission, EngineRequest, ReplicaView

BUFFER_TOKENS = 100
# Once this many more programs have ended at their first request than later, the traffic is not agents'.
MOST_LONE_REQUESTS = 20


@dataclass(eq=False, slots=True)
class Program:
    agent: int
    tokens: int = 0
    requests: int = 0
    since: float = 0.0  # when it began to reason, or to act
    turn: int = 0
    new: bool = True
    paused: int = 0  # the number of its pause, while it lasts
    held: list[EngineRequest] = field(default_factory=list)


class ThunderAgent(Admission):
    """Times are seconds, and levels are shares of the GPU's and the host's capacity together."""

    watches_slots = False
    shares_queue = True

    def __init__(
        self,
        interval: float = 5.0,
        half_life: float = math.inf,
        timeout: float = 1800.0,
        release_after: float = 300.0,
        pause_above: float = 1.0,
        pause_to: float = 1.0,
        restore_to: float = 1.0,
    ) -> None:
        if min(interval, half_life, timeout, release_after, pause_above, pause_to, restore_to) <= 0:
            raise ValueError("every parameter must be above 0")
        self.interval, self.half_life, self.timeout, self.release_after = interval, half_life, timeout, release_after
        self.pause_above, self.pause_to, self.restore_to = pause_above, pause_to, restore_to
        self.programs: dict[int, Program] = {}
        self.active: dict[Program, None] = {}  # in the order in which they became so
        self.marked: set[Program] = set()  # reasoning ones that are paused once they act, and so left out of `active`
        self.paused: list[tuple[int, int, Program]] = []  # sorted by tokens, and then by the number of the pause
        self.acting: OrderedDict[Program, None] = OrderedDict()  # by `since`
        self.blocked: OrderedDict[Program, None] = OrderedDict()  # the paused that are reasoning, by `since`
        self.ready: list[tuple[int, EngineRequest]] = []  # a heap of the waiting requests of all the others
        self.tokens = self.marked_tokens = 0  # of `active` and of `marked`
        self.checks = self.pauses = self.lone_requests = 0
        self.passes_through = False

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        if self.checks * self.interval <= replica.now:
            self.catch_up(replica)
        if self.passes_through:
            return waiting[0]
        return self.ready[0][1] if self.ready else self.checks * self.interval

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.catch_up(replica)
        if self.passes_through:
            return
        tokens = request.input_tokens + BUFFER_TOKENS
        if (program := self.programs.get(request.agent)) is None:
            program = self.programs[request.agent] = Program(request.agent)
            if self.blocked or self.tokens + self.marked_tokens + tokens > capacity_of(replica):
                self.set_aside(program)
            else:
                self.active[program] = None
        if not program.requests:
            program.since = replica.now
            self.acting.pop(program, None)
        self.resize(program, tokens)
        program.requests, program.turn = program.requests + 1, request.turn
        if program.paused:
            self.blocked[program] = None
            program.held.append(request)
        else:
            heappush(self.ready, (request.index, request))

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if not self.passes_through:
            heappop(self.ready)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.catch_up(replica)
        if self.passes_through:
            return
        program = self.programs[request.agent]
        self.resize(program, request.input_tokens + request.output_tokens + BUFFER_TOKENS)
        program.requests, program.since, program.new = program.requests - 1, replica.now, False
        if not program.requests:
            self.acting[program] = None
            if program in self.marked:
                self.marked.remove(program)
                self.marked_tokens -= program.tokens
                self.set_aside(program)

    def resize(self, program: Program, tokens: int) -> None:
        if program.paused:
            self.unlist(program)
            insort(self.paused, (tokens, program.paused, program))
        elif program in self.marked:
            self.marked_tokens += tokens - program.tokens
        else:
            self.tokens += tokens - program.tokens
        program.tokens = tokens

    def set_aside(self, program: Program) -> None:
        program.paused = self.pauses = self.pauses + 1
        insort(self.paused, (program.tokens, program.paused, program))

    def unlist(self, program: Program) -> None:
        del self.paused[bisect_left(self.paused, (program.tokens, program.paused))]

    def catch_up(self, replica: ReplicaView) -> None:
        """Make the periodic checks that are due. Programs change only in the hooks, so a late check is the same."""
        until, capacity = replica.now, capacity_of(replica)
        while (now := self.checks * self.interval) <= until and not self.passes_through:
            if self.acting:
                self.release(now)
            if self.paused and self.may_restore(now, capacity):
                self.restore(now, capacity)
            if self.tokens > self.pause_above * capacity:
                self.pause(capacity)
            self.checks += 1
            if not self.programs:
                self.checks = max(self.checks, math.floor(until / self.interval))

    def may_restore(self, now: float, capacity: int) -> bool:
        """Most checks end here: the shortest does not fit, and nobody has waited too long."""
        room = self.restore_to * capacity - self.tokens - self.marked_tokens
        if self.paused[0][0] <= room or not self.active or self.half_life < math.inf:
            return True
        return bool(self.blocked) and now - next(iter(self.blocked)).since >= self.timeout

    def release(self, now: float) -> None:
        while self.acting and now - (each := next(iter(self.acting))).since >= self.release_after:
            del self.acting[each], self.programs[each.agent]
            if each.paused:
                self.unlist(each)
            else:
                self.tokens -= each.tokens
                del self.active[each]
            self.lone_requests += -1 if each.turn else 1
            self.passes_through = self.lone_requests >= MOST_LONE_REQUESTS

    def restore(self, now: float, capacity: int) -> None:
        """Reasoning programs first, then new ones, then acting ones; and the shortest first."""
        used: float = self.tokens
        if self.half_life < math.inf:
            used = sum(
                each.tokens if each.requests else each.tokens * 0.5 ** ((now - each.since) / self.half_life)
                for each in self.active
            )
        room, unused = self.restore_to * capacity - used - self.marked_tokens, not (self.active or self.marked)
        candidates = []
        if self.paused[0][0] <= room:
            candidates = [each for _, _, each in self.paused[: bisect_left(self.paused, (room, math.inf))]]
        for each in self.blocked:
            if not unused and now - each.since < self.timeout:
                break
            candidates += [each] if each.tokens > room else []
        if len(candidates) > 1:
            candidates.sort(key=lambda each: (not each.requests, each.new, each.tokens, each.paused))
        for each in candidates:
            if each.tokens <= room or (each.requests and (unused or now - each.since >= self.timeout)):
                self.unlist(each)
                self.blocked.pop(each, None)
                room, unused, each.paused = room - each.tokens, False, 0
                self.active[each], self.tokens = None, self.tokens + each.tokens
                while each.held:
                    heappush(self.ready, ((request := each.held.pop()).index, request))

    def pause(self, capacity: int) -> None:
        """Acting programs first, and the shortest first, since the cost of computing a context again is quadratic."""
        for each in sorted(self.active, key=lambda each: (each.requests > 0, each.tokens)):
            if self.tokens <= self.pause_to * capacity:
                return
            self.tokens -= each.tokens
            del self.active[each]
            if each.requests:
                self.marked.add(each)
                self.marked_tokens += each.tokens
            else:
                self.set_aside(each)


def capacity_of(replica: ReplicaView) -> int:
    return (replica.capacity + replica.host_capacity) * replica.block_size
