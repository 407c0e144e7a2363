"""Keep the contexts of the busy agents in the cache, and let the other agents take turns by a deadline.

Source: kvsim's own, after the working sets of virtual memory (Denning, 1968). It has no parameters, and learns how
fast the replica prefills.

A request whose context is cached starts at once. Any other would push someone's context out. So it waits until it fits
beside the contexts that are worth keeping, or until the queue must move to meet its deadlines. The first of these
cases that applies decides:

1. Unless over half of the answers were followed within a minute by the same agent's next request, the traffic does not
   come from agents in a loop. Requests then start in order of arrival.
2. A request that is half cached, on the GPU or in the host tier, starts if the queue has the time to spare.
3. At the last moment at which all their prefills can still meet the deadline, requests start in order of arrival.
4. Otherwise the earliest request is next, where a long prefill counts as having come earlier. It starts once it fits
   beside the running requests and the *held* contexts of idle agents. A context is held for a multiple of its
   break-even time, which is its prefill time divided by its share of the cache.

The replica is *overloaded* when one turn for every agent would take most of a deadline. Cases 2 and 4 then consider
only the longest contexts that fit in the cache together, since those cost the most to bring back.

The constants were chosen on the two thirds of claude-code's sessions that `trace.split()` gives first, with seeds 0
to 5, for a wait of at most 15 minutes with 24 agents. That is an aim and not a bound: a few prefills of 800,000 tokens
take longer, and the cache then thrashes as it does under `fcfs`. These alternatives did worse:
- A plain cap on waiting, because the longest prefills ran far past it.
- Filling gaps with small requests.
- Always favouring the longest contexts (7% fewer requests), or never doing so (8% fewer).
- A later deadline where none can be met (waits of 25 minutes, for at best 2% more requests).
"""

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import accumulate

from kvsim import Admission, EngineRequest, ReplicaView

# The seconds from a request's arrival to its first token that the rule aims for.
DEADLINE = 830.0
# With more sessions than this, deadlines are later, because faster turns would bring the thrashing back.
CROWDED_SESSIONS = 24
# A moment that is this many seconds away need not be worked out exactly.
FAR_FUTURE = 3600.0
# The seconds allowed for the running requests to free a whole cache.
DRAIN_SECONDS = 45.0
# For each second of its prefill, a request counts as having arrived this many seconds earlier.
HEAD_START = 10.0
# Once the queue is due, a cached request overtakes only if its cache saves all but 1/5 of its prefill, and that whole
# prefill would take over 4 times as long as the first request's.
OVERTAKING_SPEEDUP = 5
OVERTAKING_COST_RATIO = 4

# A context is held for this multiple of its break-even time, while requests are running and while none is.
HOLD_FACTOR_WHEN_BUSY = 2.0
HOLD_FACTOR_WHEN_IDLE = 0.4
# An agent that is silent for this many seconds is taken to have left.
MAX_HOLD = 310.0
# An agent in a loop is usually back within this many seconds.
QUICK_RETURN = 60.0

# The replica is overloaded when one turn for every agent takes more than this share of a deadline.
OVERLOAD_SHARE = 0.6
# The favoured contexts may add up to this many caches, because they share prefixes and some agents will soon leave.
OVERBOOKING = 1.15
# A context must be this many times as long as a cached one to take its place among the favoured.
CACHED_ADVANTAGE = 1.3

# The context length, in tokens, at which a token's attention costs as much as the rest of the model.
ATTENTION_LENGTH = 50_000

# An idle agent's last request, as (the time it finished, its blocks, its `prefill_work`, the request).
IdleContext = tuple[float, int, float, EngineRequest]


def prefill_work(tokens: int) -> float:
    """Return the work of prefilling a prompt with nothing cached. The first token of a prompt is one unit."""
    return tokens * (1 + tokens / (2 * ATTENTION_LENGTH))


class Holds:
    """The idle contexts that are worth keeping in the cache, rather than making room for one waiting request.

    Going through all the idle contexts for each decision would take a third of the rule's time. So one of these is
    kept up to date for as long as the same request is next in line.
    """

    def __init__(self, contexts: Iterable[IdleContext], patience: float, newcomer_blocks: int) -> None:
        """`patience` times a context's work for each block is the seconds for which that context is held."""
        self.patience = patience
        self.newcomer_blocks = newcomer_blocks
        self.end_times: list[tuple[float, int, EngineRequest]] = []  # a heap, which may list requests no longer held
        self.blocks_by_request: dict[EngineRequest, int] = {}
        self.num_blocks = 0
        for context in contexts:
            self.add(context)

    def add(self, context: IdleContext) -> None:
        """Begin to hold the context of an agent that has gone idle."""
        _, num_blocks, _, request = context
        heappush(self.end_times, (hold_end(context, self.patience, self.newcomer_blocks), request.index, request))
        self.blocks_by_request[request] = num_blocks
        self.num_blocks += num_blocks

    def discard(self, request: EngineRequest) -> None:
        """Stop holding a request's context, if it is held."""
        self.num_blocks -= self.blocks_by_request.pop(request, 0)

    def expire(self, now: float) -> float:
        """End the holds whose time is up, and return when the next one ends."""
        while self.end_times:
            end_time, _, request = self.end_times[0]
            if end_time > now and request in self.blocks_by_request:
                return end_time
            heappop(self.end_times)
            self.num_blocks -= self.blocks_by_request.pop(request, 0)
        return math.inf


def hold_end(context: IdleContext, patience: float, newcomer_blocks: int) -> float:
    """Return when an idle context stops being held. That is sooner if the request that wants its room is longer."""
    idle_since, num_blocks, work, _ = context
    seconds = patience * work / (num_blocks or 1)
    if num_blocks < newcomer_blocks:
        seconds *= (num_blocks + 1) / (newcomer_blocks + 1)
    return idle_since + (seconds if seconds < MAX_HOLD else MAX_HOLD)


def longest_that_fit(requests: list[EngineRequest], uncached: set[EngineRequest], room: float) -> list[EngineRequest]:
    """Return the requests that fit in `room` blocks together, taking the longest first."""

    def length_with_advantage(request: EngineRequest) -> float:
        return request.blocks if request in uncached else request.blocks * CACHED_ADVANTAGE

    fitting = []
    for request in sorted(requests, key=length_with_advantage, reverse=True):
        if request.blocks <= room:
            room -= request.blocks
            fitting.append(request)
    return fitting


class WorkingSet(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self) -> None:
        # For each waiting request, in order of arrival: the seconds that it would take with nothing cached.
        self.cost: dict[EngineRequest, float] = {}
        self.total_cost = 0.0
        # A heap of the waiting requests, by their arrival less their head start. Started ones are removed lazily.
        self.next_in_line: list[tuple[float, int, EngineRequest]] = []
        # For each running request: when it started, and the work that it had to do.
        self.running: dict[EngineRequest, tuple[float, float]] = {}
        # By agent, in the order in which they went idle.
        self.idle: dict[int, IdleContext] = {}
        self.holds: Holds | None = None
        # For every waiting, running and idle request: the `prefill_work` of its whole prompt.
        self.work: dict[EngineRequest, float] = {}
        self.total_work = 0.0
        # For each session that has any: the number of its waiting and running requests.
        self.session_requests: dict[int, int] = {}

        # This comes from the quickest request so far, since each request's time also includes its decoding.
        self.seconds_per_work = math.inf
        self.num_finished = 0
        self.num_quick_returns = 0

    # Bookkeeping

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        context = self.idle.get(request.agent)
        if context is not None and replica.now < context[0] + QUICK_RETURN:
            self.num_quick_returns += 1
        work = prefill_work(request.input_tokens)
        self.work[request] = work
        self.total_work += work
        self.session_requests[request.session] = self.session_requests.get(request.session, 0) + 1
        self.add_to_line(request, replica)

    def add_to_line(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Estimate a waiting request's cost, and give it its place in line."""
        cost = self.seconds_per_work * self.work[request] + DRAIN_SECONDS / replica.capacity * request.blocks
        self.cost[request] = cost
        self.total_cost += cost
        heappush(self.next_in_line, (request.arrival - HEAD_START * cost, request.index, request))

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request.agent in self.idle:
            self.forget_idle(request.agent)
        self.running[request] = (replica.now, self.work[request] - prefill_work(request.hit_tokens or 0))
        self.total_cost -= self.cost.pop(request)
        while self.next_in_line and self.next_in_line[0][-1].started:
            heappop(self.next_in_line)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        now = replica.now
        self.num_finished += 1
        start_time, work_done = self.running.pop(request)
        # A request that was aborted before its first token says nothing of the replica's speed.
        if request.output_tokens and (now - start_time) / work_done < self.seconds_per_work:
            self.seconds_per_work = (now - start_time) / work_done
            self.estimate_costs_again(replica)

        if request.agent in self.idle:
            self.forget_idle(request.agent)
        context = (now, request.blocks, self.work[request], request)
        self.idle[request.agent] = context
        if self.holds is not None:
            self.holds.add(context)
        while self.idle[oldest_agent := next(iter(self.idle))][0] + MAX_HOLD < now:
            self.forget_idle(oldest_agent)
        self.leave_session(request)

    def on_abort(self, request: EngineRequest, replica: ReplicaView) -> None:
        del self.cost[request]
        self.total_work -= self.work.pop(request)
        self.estimate_costs_again(replica)
        self.leave_session(request)

    def leave_session(self, request: EngineRequest) -> None:
        """Stop counting a request among its session's waiting and running ones."""
        num_other_requests = self.session_requests.pop(request.session) - 1
        if num_other_requests:
            self.session_requests[request.session] = num_other_requests

    def estimate_costs_again(self, replica: ReplicaView) -> None:
        """Rebuild the line of waiting requests, after an abort or a change in the estimate of the replica's speed."""
        self.total_cost = 0.0
        self.next_in_line = []
        for request in self.cost:
            self.add_to_line(request, replica)

    def forget_idle(self, agent: int) -> None:
        """Drop an agent's idle context, because the agent has a newer one or has left."""
        _, _, _, request = self.idle.pop(agent)
        self.total_work -= self.work.pop(request)
        if self.holds is not None:
            self.holds.discard(request)

    # Deciding

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        first = waiting[0]
        if 2 * self.num_quick_returns <= self.num_finished:
            self.holds = None
            return first
        now = replica.now
        due_time, is_overloaded = self.due_time_and_overload(waiting, now)
        if is_overloaded:
            self.holds = None
            return self.choose_when_overloaded(waiting, replica, due_time)

        for request in replica.cached_waiting(0.5):
            if self.may_overtake(request, first, replica, due_time):
                return request

        # Long sessions go early. While they linger they pile up, until no order can meet the deadlines.
        candidate = self.next_in_line[0][-1]
        if candidate is not first:
            due_time -= self.cost[candidate]
        if now >= due_time:
            return first
        patience = self.patience(replica)
        holds = self.holds
        if holds is None or holds.patience != patience or holds.newcomer_blocks != candidate.blocks:
            holds = Holds(self.idle.values(), patience, candidate.blocks)
            self.holds = holds
        return start_or_wait(candidate, holds, replica, due_time, math.inf)

    def choose_when_overloaded(
        self, waiting: list[EngineRequest], replica: ReplicaView, due_time: float
    ) -> EngineRequest | float:
        """Choose as `choose` does, but only among the longest contexts that fit in the cache together."""
        now = replica.now
        first = waiting[0]
        patience = self.patience(replica)
        uncached = self.cost.keys() - replica.cached_waiting(0.5)

        live_requests = []
        next_hold_end = math.inf
        for request in self.latest_requests(waiting):
            if request.finished:
                end_time = hold_end(self.idle[request.agent], patience, 0)
                if end_time <= now:
                    continue
                next_hold_end = min(next_hold_end, end_time)
            live_requests.append(request)
        favoured = longest_that_fit(live_requests, uncached, OVERBOOKING * largest_capacity(replica))
        favoured_waiting = [request for request in favoured if request in self.cost]

        for request in favoured_waiting:
            if request not in uncached and self.may_overtake(request, first, replica, due_time):
                return request
        if now >= due_time:
            return first

        candidate = min(
            favoured_waiting, key=lambda request: request.arrival - HEAD_START * self.cost[request], default=None
        )
        # A candidate that would make the queue late must wait. Hurrying the others' turns to make time for it would
        # push out the favoured contexts.
        if candidate is None or (candidate is not first and now + self.cost[candidate] >= due_time):
            return wait_or_start(first, replica, due_time, next_hold_end)
        favoured_idle = [self.idle[request.agent] for request in favoured if request.finished]
        holds = Holds(favoured_idle, patience, candidate.blocks)
        return start_or_wait(candidate, holds, replica, due_time, next_hold_end)

    def may_overtake(self, request: EngineRequest, first: EngineRequest, replica: ReplicaView, due_time: float) -> bool:
        """Return whether a cached request should start now, ahead of the `first` in the queue."""
        if request.blocks - replica.pinned(request) >= replica.available:
            return False
        num_cached_tokens = max(replica.matched(request), replica.matched_in_host(request)) * replica.block_size
        prefill_seconds = self.seconds_per_work * (self.work[request] - prefill_work(num_cached_tokens))
        if replica.now + prefill_seconds < due_time:
            return True
        cost = self.cost[request]
        return prefill_seconds < cost / OVERTAKING_SPEEDUP and cost > OVERTAKING_COST_RATIO * self.cost[first]

    def patience(self, replica: ReplicaView) -> float:
        """Return the seconds for which to hold a context, for each unit of work that one of its blocks saves.

        At the break-even time, holding a share of the cache has cost as much as computing the context again would.
        """
        hold_factor = HOLD_FACTOR_WHEN_BUSY if replica.running else HOLD_FACTOR_WHEN_IDLE
        return self.seconds_per_work * largest_capacity(replica) * hold_factor

    def latest_requests(self, waiting: list[EngineRequest]) -> list[EngineRequest]:
        """Return one request for each agent: a waiting one if it has any, else a running one, else its last."""
        latest = {agent: context[-1] for agent, context in self.idle.items()}
        latest |= {request.agent: request for request in (*self.running, *waiting)}
        return list(latest.values())

    def due_time_and_overload(self, waiting: list[EngineRequest], now: float) -> tuple[float, bool]:
        """Return when the queue must start moving to meet every deadline, and whether the replica is overloaded."""
        crowding = (len(self.session_requests) / CROWDED_SESSIONS) ** 2
        # The running totals give an upper bound on a round of turns, and a lower bound on the due time. Where the
        # deadlines are far off, those settle both questions without a pass over the queue.
        max_round_seconds = self.seconds_per_work * self.total_work
        deadline = deadline_for(self.total_cost, crowding)
        due_time = deadline + waiting[0].arrival - self.total_cost
        if due_time > now + self.total_cost + FAR_FUTURE and max_round_seconds < OVERLOAD_SHARE * deadline:
            return due_time, False

        deadline = deadline_for(sum(self.cost.values()), crowding)
        seconds_to_serve = zip(waiting, accumulate(self.cost.values()), strict=True)
        due_time = deadline + min([request.arrival - seconds for request, seconds in seconds_to_serve])
        if max_round_seconds < OVERLOAD_SHARE * deadline:
            return due_time, False
        round_work = sum([self.work[request] for request in self.latest_requests(waiting)])
        return due_time, self.seconds_per_work * round_work > OVERLOAD_SHARE * deadline


def deadline_for(total_cost: float, crowding: float) -> float:
    """Return the seconds that a request may wait for its first token, given the seconds of work in the queue."""
    if crowding <= 1:
        return DEADLINE
    return (DEADLINE if total_cost < DEADLINE else total_cost) * crowding


def largest_capacity(replica: ReplicaView) -> int:
    """Return the size of the GPU's cache or of the host tier, whichever is larger."""
    return replica.host_capacity if replica.host_capacity > replica.capacity else replica.capacity


def start_or_wait(
    candidate: EngineRequest, holds: Holds, replica: ReplicaView, due_time: float, next_hold_end: float
) -> EngineRequest | float:
    """Return the candidate if it fits beside the running requests and the held contexts, or else when to ask again."""
    end_time = holds.expire(replica.now)
    num_running_blocks = replica.capacity - replica.available
    if candidate.blocks + holds.num_blocks + num_running_blocks <= largest_capacity(replica):
        return candidate
    return wait_or_start(candidate, replica, due_time, end_time if end_time < next_hold_end else next_hold_end)


def wait_or_start(
    request: EngineRequest, replica: ReplicaView, due_time: float, next_hold_end: float
) -> EngineRequest | float:
    """Return when to ask again. If nothing is running or held, waiting cannot make room, so return the request."""
    if next_hold_end == math.inf and not replica.running:
        return request
    return due_time if due_time < next_hold_end else next_hold_end
