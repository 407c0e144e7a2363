"""Keep the contexts of the agents at work in the cache, and let the others take turns by a deadline.

A request whose context is cached starts at once. Any other would push someone's context out, so it waits until it
fits beside those that are worth keeping, or until the queue must move to meet its deadlines. When giving every agent
a turn would take most of a deadline, the longest contexts stay in the cache, since they cost the most to bring back.

Source: kvsim's own. It has no parameters, and learns the speed of a prefill. It takes the first of these that applies.
1. Unless over half of the answers were followed by their agent's next request within a minute, it is `fcfs`.
2. A request that is half cached, on the GPU or in the host, starts if the queue has the time to spare.
3. At the last moment at which their prefills still meet the deadline, requests start in order of arrival.
4. Else the earliest is next, with a head start for its prefill, once it fits beside the running and the *held*
   contexts. The break-even hold is a context's prefill time divided by its share of the cache.

The constants were chosen on the two thirds of claude-code's sessions that `trace.split()` gives first, with seeds 0
to 5, for a wait of at most 15 minutes at 24 agents. That is an aim and no bound: a few prefills of 800,000 tokens take
longer, and it then thrashes as `fcfs` does. These did worse: a plain cap on waiting (the longest prefills ran far past
it); filling gaps with small requests; the longest contexts always staying (7% fewer requests) or never (8%); a later
deadline where none can be met (waits of 25 minutes, for 2% more at best).
"""

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import accumulate

from kvsim import Admission, EngineRequest, ReplicaView

DEADLINE = 830.0  # seconds from a request's arrival to its first token
CROWD = 24  # more sessions than this get later deadlines: faster turns would bring the thrashing back
DRAIN = 45.0  # seconds allowed for the running requests to give up a whole cache
HEAD_START = 10.0  # seconds in the queue that a request is credited for each second of its prefill
BUSY_HOLD, IDLE_HOLD = 2.0, 0.4  # times the break-even hold, while requests run and while none does
STRAIN = 0.6  # the share of a deadline that one turn for everybody may take, before the longest contexts stay
OVERBOOKING = 1.15  # contexts that stay may add up to this many caches: they share prefixes, and some soon leave
INCUMBENCY = 1.3  # a context must be this many times as long as a cached one to take its place
LONGEST_HOLD = 310.0  # an agent that is silent for over five minutes is taken to have left
SOON = 60.0  # an agent in a loop is mostly back within this many seconds
FAR_OFF = 3600.0  # a moment this many seconds away need not be known exactly
ATTENTION_LENGTH = 50_000  # the context at which a token's attention costs as much as the rest of it

Context = tuple[float, int, float, EngineRequest]  # an idle agent's last request, after its end, blocks and work


def work(tokens: int) -> float:
    """Of a prefill from nothing, counted in tokens at the start of a prompt."""
    return tokens * (1 + tokens / (2 * ATTENTION_LENGTH))


def held(contexts: Iterable[Context], patience: float, newcomer_blocks: int, now: float) -> tuple[int, float]:
    """The blocks that are still held, and when the first hold ends. One is shorter against a longer newcomer."""
    total, first_end = 0, math.inf
    for since, blocks, prefill, _ in contexts:
        hold = patience * prefill / (blocks or 1)
        if blocks < newcomer_blocks:
            hold *= (blocks + 1) / (newcomer_blocks + 1)
        if (end := since + (hold if hold < LONGEST_HOLD else LONGEST_HOLD)) > now:
            total += blocks
            if end < first_end:
                first_end = end
    return total, first_end


def longest_that_fit(contexts: list[EngineRequest], uncached: set[EngineRequest], room: float) -> list[EngineRequest]:
    staying = []
    for each in sorted(contexts, key=lambda each: each.blocks * (1 if each in uncached else INCUMBENCY), reverse=True):
        if each.blocks <= room:
            room -= each.blocks
            staying.append(each)
    return staying


class WorkingSet(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self) -> None:
        self.idle: dict[int, Context] = {}  # by agent, in the order of their ends
        self.starts: dict[EngineRequest, tuple[float, float]] = {}  # when each running one began, and on what work
        self.work: dict[EngineRequest, float] = {}  # of the whole prompt, for every waiting, running and idle request
        self.cost: dict[EngineRequest, float] = {}  # the seconds that each waiting one would take, in order
        self.line: list[tuple[float, int, EngineRequest]] = []  # a heap of those, by arrival less the head start
        self.sessions: dict[int, int] = {}  # the waiting and running requests of each that has any
        self.all_work = self.backlog = 0.0  # the sums of `work` and of `cost`
        self.pace = math.inf  # seconds for a unit of work: the best seen, since every request also decodes
        self.finished = self.back_soon = 0

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        last = self.idle.get(request.agent)
        self.back_soon += last is not None and replica.now < last[0] + SOON
        self.work[request] = own = work(request.input_tokens)
        self.all_work += own
        self.sessions[request.session] = self.sessions.get(request.session, 0) + 1
        self.line_up(request, replica)

    def line_up(self, request: EngineRequest, replica: ReplicaView) -> None:
        cost = self.cost[request] = self.pace * self.work[request] + DRAIN / replica.capacity * request.blocks
        self.backlog += cost
        heappush(self.line, (request.arrival - HEAD_START * cost, request.index, request))

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.forget(request.agent)
        self.starts[request] = replica.now, self.work[request] - work(request.hit_tokens or 0)
        self.backlog -= self.cost.pop(request)
        while self.line and self.line[0][2].started:
            heappop(self.line)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        now, (start, done) = replica.now, self.starts.pop(request)
        if (now - start) / done < self.pace:
            self.pace, self.backlog, self.line = (now - start) / done, 0.0, []
            for each in self.cost:
                self.line_up(each, replica)
        self.forget(request.agent)
        self.idle[request.agent] = now, request.blocks, self.work[request], request
        while self.idle[oldest := next(iter(self.idle))][0] + LONGEST_HOLD < now:
            self.forget(oldest)
        if others := self.sessions.pop(request.session) - 1:
            self.sessions[request.session] = others
        self.finished += 1

    def forget(self, agent: int) -> None:
        if agent in self.idle:
            self.all_work -= self.work.pop(self.idle.pop(agent)[-1])

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        if 2 * self.back_soon <= self.finished:  # These are not agents in a loop, so there is no working set to keep.
            return waiting[0]
        now, first, cost = replica.now, waiting[0], self.cost
        due, strained = self.due_and_strained(waiting, now)
        cached = replica.cached_waiting(0.5)
        idle: Iterable[Context] = self.idle.values()
        capacity = replica.host_capacity if replica.host_capacity > replica.capacity else replica.capacity
        # Holding its share of the cache this long costs as much as computing it again with the whole engine.
        patience = self.pace * capacity * (BUSY_HOLD if replica.running else IDLE_HOLD)

        # Long sessions go early: while they linger they pile up, until no order can meet the deadlines.
        chosen: EngineRequest | None = self.line[0][2]
        wake = math.inf
        if strained:
            latest = self.latest(waiting)
            ends = {each: held([self.idle[each.agent]], patience, 0, now)[1] for each in latest if each.finished}
            live = [each for each in latest if ends.get(each, now) < math.inf]
            wake = min(ends.values(), default=wake)
            uncached = cost.keys() - cached
            staying = longest_that_fit(live, uncached, OVERBOOKING * capacity)
            waiting = [each for each in staying if each in cost]
            idle = [self.idle[each.agent] for each in staying if each.finished]
            cached = [each for each in waiting if each not in uncached]
            chosen = min(waiting, key=lambda each: each.arrival - HEAD_START * cost[each], default=None)

        # Once the queue is due, a cached request overtakes only if losing its context would cost far more.
        for each in cached:
            if each.blocks - replica.pinned(each) < replica.available:
                found = max(replica.matched(each), replica.matched_in_host(each)) * replica.block_size
                left = self.pace * (self.work[each] - work(found))
                if now + left < due or (left < cost[each] / 5 and cost[each] > 4 * cost[first]):
                    return each

        if chosen is not None and chosen is not first:
            if not strained:
                due -= cost[chosen]
            elif now + cost[chosen] >= due:  # Hurrying the others' turns would push out the contexts that stay.
                chosen = None
        if now >= due:
            return first
        if chosen is not None:
            blocks, end = held(idle, patience, chosen.blocks, now)
            if chosen.blocks + blocks <= capacity - replica.capacity + replica.available:
                return chosen
            wake = end if end < wake else wake
        return (due if due < wake else wake) if wake < math.inf or replica.running else chosen or first

    def latest(self, waiting: list[EngineRequest]) -> list[EngineRequest]:
        """Each agent's request."""
        idle = {agent: context[-1] for agent, context in self.idle.items()}
        return list((idle | {each.agent: each for each in (*self.starts, *waiting)}).values())

    def due_and_strained(self, waiting: list[EngineRequest], now: float) -> tuple[float, bool]:
        """The last moment at which serving the queue in order would still meet every deadline, and whether a turn
        for everybody would take most of a deadline. Running sums settle both where the deadlines are far off."""
        crowding = (len(self.sessions) / CROWD) ** 2
        deadline = (DEADLINE if self.backlog < DEADLINE else self.backlog) * crowding if crowding > 1 else DEADLINE
        due = deadline + waiting[0].arrival - self.backlog
        if due > now + self.backlog + FAR_OFF and self.pace * self.all_work < STRAIN * deadline:
            return due, False
        deadline = max(DEADLINE, sum(self.cost.values())) * crowding if crowding > 1 else DEADLINE
        ahead = accumulate(self.cost.values())
        due = deadline + min([each.arrival - seconds for each, seconds in zip(waiting, ahead, strict=True)])
        if self.pace * self.all_work < STRAIN * deadline:
            return due, False
        return due, self.pace * sum([self.work[each] for each in self.latest(waiting)]) > STRAIN * deadline
