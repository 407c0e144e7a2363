"""ThunderAgent: pause whole agent programs while their contexts together exceed the cache.

Source: Kang et al., "ThunderAgent", arXiv 2602.13692. This follows the authors' scheduler, at
github.com/ThunderAgent-org/ThunderAgent. The paper itself is known here only at second hand.

A program is *reasoning* while it has a request on the replica, and *acting* between requests. There is a check every
`interval` seconds. First, paused programs are restored while they fit. Then, while the active programs' contexts exceed
the cache, programs are paused. A reasoning program is only marked, and is paused when its request ends. A program that
has waited for `timeout` seconds is restored whether it fits or not.

Where this differs from the original, or had to choose:
- A program is one agent, so a subagent is a program of its own. It stays on its replica, though the paper may move it.
- A program ends after `release_after` seconds of silence. The authors' clients say when it ends, but no rule here is
  told that. Where sessions are short, ended programs therefore fill the cache, so lower `release_after` there.
- A shared prefix counts once for each program. The authors count it once among all the reasoning programs.
- An acting program counts at its full size, which serves the most requests on long sessions. `half_life=1` gives the
  authors' optional decay, which applies only when restoring.
- Once the traffic proves not to come from agents, all of it is passed through from then on. Dynamo and llm-d pass
  through the requests that name no program.
- Dynamo's version is `pause_above=0.95:pause_to=0.8:restore_to=0.85`. Its soft demotion is not modelled.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from kvsim import Admission, EngineRequest, ReplicaView

# Each program counts as this many tokens more than its context.
BUFFER_TOKENS = 100
# Once this many more programs have ended after one request than after several, the traffic does not come from agents.
MAX_LONE_REQUESTS = 20


@dataclass(eq=False, slots=True)
class Program:
    """One agent, as the scheduler sees it."""

    agent: int
    tokens: int = 0  # the size of its context
    num_requests: int = 0  # waiting or running, so it is reasoning if this is above 0
    since: float = 0.0  # when it last began to reason, or to act
    turn: int = 0  # of its latest request
    is_new: bool = True  # whether none of its requests has finished yet
    pause_number: int = 0  # while it is paused, how many pauses there had been with this one; otherwise 0
    held_requests: list[EngineRequest] = field(default_factory=list)


class ThunderAgent(Admission):
    """`pause_above`, `pause_to` and `restore_to` are shares of the GPU's and the host tier's capacity together."""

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
        self.interval = interval
        self.half_life = half_life
        self.timeout = timeout
        self.release_after = release_after
        self.pause_above = pause_above
        self.pause_to = pause_to
        self.restore_to = restore_to

        self.programs: dict[int, Program] = {}  # by agent
        # Each program is in exactly one of these three. A dict whose values are None serves as an ordered set.
        self.active: dict[Program, None] = {}
        self.marked: set[Program] = set()
        self.paused: list[tuple[int, int, Program]] = []  # sorted by tokens, and then by pause number
        self.active_tokens = 0
        self.marked_tokens = 0
        # The acting programs, and the paused programs that have a request waiting. Both are in order of `since`.
        self.acting: OrderedDict[Program, None] = OrderedDict()
        self.blocked: OrderedDict[Program, None] = OrderedDict()
        # A heap of the waiting requests that may start, by their index.
        self.ready: list[tuple[int, EngineRequest]] = []

        self.num_checks = 0
        self.num_pauses = 0
        self.lone_requests = 0  # how many more programs have ended after one request than after several
        self.passes_through = False

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        if self.num_checks * self.interval <= replica.now:
            self.run_due_checks(replica)
        if self.passes_through:
            return waiting[0]
        if self.ready:
            _, earliest_request = self.ready[0]
            return earliest_request
        return self.num_checks * self.interval

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.run_due_checks(replica)
        if self.passes_through:
            return
        tokens = request.input_tokens + BUFFER_TOKENS
        program = self.programs.get(request.agent)
        if program is None:
            program = Program(request.agent)
            self.programs[request.agent] = program
            if self.blocked or self.active_tokens + self.marked_tokens + tokens > capacity_in_tokens(replica):
                self.add_to_paused(program)
            else:
                self.active[program] = None
        if not program.num_requests:
            program.since = replica.now
            self.acting.pop(program, None)
        self.resize(program, tokens)
        program.num_requests += 1
        program.turn = request.turn
        if program.pause_number:
            self.blocked[program] = None
            program.held_requests.append(request)
        else:
            heappush(self.ready, (request.index, request))

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if not self.passes_through:
            heappop(self.ready)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.run_due_checks(replica)
        if self.passes_through:
            return
        program = self.programs[request.agent]
        self.resize(program, request.input_tokens + request.output_tokens + BUFFER_TOKENS)
        program.is_new = False
        self.end_request(program, replica.now)

    def on_abort(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.run_due_checks(replica)
        if self.passes_through:
            return
        program = self.programs[request.agent]
        if request in program.held_requests:
            program.held_requests.remove(request)
            if not program.held_requests:
                del self.blocked[program]
        else:
            self.ready.remove((request.index, request))
            heapify(self.ready)
        self.end_request(program, replica.now)

    # Bookkeeping

    def end_request(self, program: Program, now: float) -> None:
        """Count one of a program's requests as over. After its last, it is acting, and is paused if it was marked."""
        program.num_requests -= 1
        program.since = now
        if not program.num_requests:
            self.acting[program] = None
            if program in self.marked:
                self.marked.remove(program)
                self.marked_tokens -= program.tokens
                self.add_to_paused(program)

    def resize(self, program: Program, tokens: int) -> None:
        """Set the size of a program's context, and update the total or the sorted list that it belongs to."""
        if program.pause_number:
            self.remove_from_paused(program)
            insort(self.paused, (tokens, program.pause_number, program))
        elif program in self.marked:
            self.marked_tokens += tokens - program.tokens
        else:
            self.active_tokens += tokens - program.tokens
        program.tokens = tokens

    def add_to_paused(self, program: Program) -> None:
        """Pause a program that is neither active nor marked."""
        self.num_pauses += 1
        program.pause_number = self.num_pauses
        insort(self.paused, (program.tokens, program.pause_number, program))

    def remove_from_paused(self, program: Program) -> None:
        """Take a program out of the sorted list of paused programs."""
        del self.paused[bisect_left(self.paused, (program.tokens, program.pause_number))]

    # The periodic check

    def run_due_checks(self, replica: ReplicaView) -> None:
        """Make every check that is due. Programs change only in the hooks, so a late check gives the same result."""
        now = replica.now
        capacity = capacity_in_tokens(replica)
        while (check_time := self.num_checks * self.interval) <= now and not self.passes_through:
            if self.acting:
                self.release(check_time)
            if self.paused and self.may_restore(check_time, capacity):
                self.restore(check_time, capacity)
            if self.active_tokens > self.pause_above * capacity:
                self.pause(capacity)
            self.num_checks += 1
            if not self.programs:
                self.num_checks = max(self.num_checks, math.floor(now / self.interval))

    def release(self, now: float) -> None:
        """End the programs that have been acting for `release_after` seconds."""
        while self.acting:
            program = next(iter(self.acting))
            if now - program.since < self.release_after:
                return
            del self.acting[program]
            del self.programs[program.agent]
            if program.pause_number:
                self.remove_from_paused(program)
            else:
                self.active_tokens -= program.tokens
                del self.active[program]
            self.lone_requests += 1 if program.turn == 0 else -1
            self.passes_through = self.lone_requests >= MAX_LONE_REQUESTS

    def may_restore(self, now: float, capacity: int) -> bool:
        """Return False where `restore` would surely do nothing. That is so at most checks, and this is much quicker."""
        room = self.restore_to * capacity - self.active_tokens - self.marked_tokens
        smallest_tokens = self.paused[0][0]
        if smallest_tokens <= room or not self.active or self.half_life < math.inf:
            return True
        return bool(self.blocked) and now - next(iter(self.blocked)).since >= self.timeout

    def restore(self, now: float, capacity: int) -> None:
        """Restore the paused programs that fit, and those that have waited too long."""
        active_tokens = self.active_tokens if self.half_life == math.inf else self.decayed_active_tokens(now)
        room = self.restore_to * capacity - active_tokens - self.marked_tokens
        # An empty replica takes one waiting program of any size.
        replica_is_empty = not self.active and not self.marked
        for program in self.restore_candidates(now, room, replica_is_empty):
            is_forced = program.num_requests and (replica_is_empty or now - program.since >= self.timeout)
            if program.tokens <= room or is_forced:
                self.activate(program)
                room -= program.tokens
                replica_is_empty = False

    def decayed_active_tokens(self, now: float) -> float:
        """Return the active programs' tokens, with an acting program's halved for each `half_life` of its silence."""
        return sum(
            program.tokens if program.num_requests else program.tokens * 0.5 ** ((now - program.since) / self.half_life)
            for program in self.active
        )

    def restore_candidates(self, now: float, room: float, replica_is_empty: bool) -> list[Program]:
        """Return the paused programs that might be restored.

        Reasoning programs come first, then new ones, and then acting ones. Within each group the smallest is first.
        """
        num_that_fit = bisect_left(self.paused, (room, math.inf))
        candidates = [program for _, _, program in self.paused[:num_that_fit]]
        for program in self.blocked:
            if not replica_is_empty and now - program.since < self.timeout:
                break
            if program.tokens > room:
                candidates.append(program)
        if len(candidates) > 1:
            candidates.sort(
                key=lambda program: (not program.num_requests, program.is_new, program.tokens, program.pause_number)
            )
        return candidates

    def activate(self, program: Program) -> None:
        """Make a paused program active, and let its held requests start."""
        self.remove_from_paused(program)
        self.blocked.pop(program, None)
        program.pause_number = 0
        self.active[program] = None
        self.active_tokens += program.tokens
        for request in program.held_requests:
            heappush(self.ready, (request.index, request))
        program.held_requests.clear()

    def pause(self, capacity: int) -> None:
        """Pause or mark active programs until the rest fit in `pause_to` of the capacity.

        Acting programs go first. The smallest goes first, since the cost of computing a context again is quadratic.
        """
        for program in sorted(self.active, key=lambda program: (program.num_requests > 0, program.tokens)):
            if self.active_tokens <= self.pause_to * capacity:
                return
            self.active_tokens -= program.tokens
            del self.active[program]
            if program.num_requests:
                self.marked.add(program)
                self.marked_tokens += program.tokens
            else:
                self.add_to_paused(program)


def capacity_in_tokens(replica: ReplicaView) -> int:
    """Return how many tokens the GPU's cache and the host tier hold together."""
    return (replica.capacity + replica.host_capacity) * replica.block_size
