"""The cache's four verbs, a block at a time, with views of its own for any policy to run on.

A block is the tuple of ids from the root to it. Every block of a request is pinned, counted and stamped, where
the real cache touches one run. A run is the list of blocks between two boundaries.
"""

import itertools
import math
from collections import Counter, defaultdict
from types import SimpleNamespace

from slow_model import blocks_of


class SlowRun:
    def __init__(self, cache, parent, blocks):
        self.cache, self.id, self.parent, self.blocks = cache, len(cache.runs), parent or self, blocks
        self.start = len(blocks[0]) - 1 if blocks else 0
        self.tag = self.value = self.stamp = self.admitted = self.uses_before = 0
        self.queue, self.priority, self.ranked_size = -1, 0, 0
        cache.runs.append(self)
        cache.run_of.update(dict.fromkeys(blocks, self))

    is_checkpoint = False
    size = property(lambda self: sum(b in self.cache.resident or b in self.cache.shown for b in self.blocks))
    depth = property(lambda self: self.start + self.size)
    evictable = property(lambda self: self.queue >= 0)
    uses = property(lambda self: self.cache.uses[self.blocks[0]])
    hits = property(lambda self: max(self.uses - self.uses_before - 1, 0))
    recency = property(lambda self: self.cache.recency[self.blocks[0]])
    last = property(lambda self: self.cache.released[self.recency - 1])
    last_used = property(lambda self: self.last.end)
    idle = property(lambda self: (self.cache.time - self.last.ended_at) / 1e6)
    session = property(lambda self: self.last.session)
    agent = property(lambda self: self.last.agent)
    turn = property(lambda self: self.last.turn)
    stop = property(lambda self: self.last.stop)

    @property
    def cost(self):
        return 1 + (self.depth * self.cache.block_size - (self.cache.block_size + 1) / 2) / 50_000

    def place(self, queue, priority):
        assert self.evictable
        self.queue, self.priority = queue, priority


class SlowRequest(SimpleNamespace):
    @property
    def leaf(self):
        return self.cache.run_of[self.path[self.showing - 1]] if self.showing else self.cache.runs[0]


class SlowCache:
    """`samples` are the leaves that `sample` is to give, since a random pick among equals has no right answer."""

    def __init__(self, capacity, policy, block_size=1, samples=()):
        self.capacity, self.policy, self.block_size, self.samples = capacity, policy, block_size, iter(samples)
        policy.cache = self
        self.resident, self.shown, self.spare_slots, self.time = set(), set(), 0, 0
        self.pins, self.uses, self.deadline = Counter(), Counter(), Counter()
        self.recency, self.last_user, self.run_of, self.latest = {}, {}, {}, {}
        self.runs, self.requests, self.released = [], [], []
        self.numbers = defaultdict(dict)
        SlowRun(self, None, [])

    # What a policy sees

    now = property(lambda self: self.time / 1e6)
    used = property(lambda self: len(self.resident) + self.spare_slots)
    leaves = property(lambda self: len(self.all_leaves()))

    def all_leaves(self):
        return sorted((run for run in self.runs if run.evictable), key=lambda run: (run.priority, run.recency))

    def count(self, queue):
        return sum(run.queue == queue for run in self.runs)

    def first(self, queue):
        return next(run for run in self.all_leaves() if run.queue == queue)

    def last(self, queue):
        return [run for run in self.all_leaves() if run.queue == queue][-1]

    def sample(self, queue):
        return self.runs[next(self.samples)]

    def leaf(self, number):
        return self.runs[number]

    def request(self, number):
        return self.requests[number]

    # The verbs

    def path(self, chain, earlier):
        own = self.requests[earlier].path[len(chain) :] if earlier >= 0 else []
        return blocks_of(chain) + own

    def match(self, now, chain, earlier=-1):
        self.expire(now)
        return len(list(itertools.takewhile(self.resident.__contains__, self.path(chain, earlier))))

    def pinned_prefix(self, chain):
        return sum(self.pins[block] > 0 for block in blocks_of(chain))

    def available(self):
        return self.capacity - len(+self.pins) - self.spare_slots

    def admit(self, now, chain, earlier, arrival, expected, blocks, slots):
        hit, path = self.match(now, chain, earlier), self.path(chain, earlier)
        known = [block for block in path[: len(chain)] if block in self.run_of]
        parent = self.cut_after(known)
        if len(known) < len(chain):
            SlowRun(self, parent, path[len(known) : len(chain)])
        reused = path[: min(expected, len(chain))]
        self.cut_after(reused)

        labels = {key: self.numbered(key, arrival[key]) for key in ("session", "agent", "kind")}
        previous = self.latest.get(labels["agent"])
        request = self.latest[labels["agent"]] = SlowRequest(
            **labels,
            **{key: arrival[key] for key in ("blocks", "input_tokens")},
            cache=self,
            index=len(self.requests),
            arrival=self.now,
            hint=None if math.isnan(arrival["hint"]) else arrival["hint"],
            previous=previous,
            turn=previous.turn + 1 if previous else 0,
            kept_blocks=expected,
            hit_blocks=hit,
            finished=False,
            path=path,
            shared=len(chain),
            held=0,
            slots=0,
        )
        self.requests.append(request)
        self.hold(request, blocks, slots)

        self.lengthen(request, expected)
        self.shown, request.showing = set(path[:expected]), expected
        users = [(self.last_user[block], len(block)) for block in reused if block in self.last_user]
        for user, stretch in itertools.groupby(users, lambda pair: pair[0]):
            depths = [depth for _, depth in stretch]
            self.policy.on_reuse(request, self.requests[user], depths[0] - 1, depths[-1])
        self.last_user.update(dict.fromkeys(reused, request.index))
        self.policy.on_arrival(request)
        self.shown, request.showing = set(), blocks
        self.make_room()
        return request.index

    def extend(self, now, number, blocks, slots):
        if slots > self.requests[number].slots:
            self.expire(now)
        self.time = now
        self.hold(self.requests[number], blocks, slots)
        self.make_room()

    def release(self, now, number, outcome):
        self.time, request = now, self.requests[number]
        held = request.path[: request.held]
        if request.held < request.shared:
            self.cut_after(held)
        self.spare_slots -= request.slots - request.held
        told, request.kept_blocks = request.kept_blocks, request.held
        between = request.path[min(told, request.held) : max(told, request.held)]
        for run, blocks in Counter(self.run_of[block] for block in reversed(between)).items():
            self.policy.on_resize(run, blocks if request.held > told else -blocks)
        vars(request).update(outcome, finished=True, ended_at=now, end=self.now)
        request.duration = (now - round(request.arrival * 1e6)) / 1e6
        request.hint = None if outcome["preempted"] else request.hint
        self.released.append(request)
        self.recency.update(dict.fromkeys(held, len(self.released)))
        self.policy.on_release(request)
        lifetime = self.policy.lifetime(request)
        for block in held:
            self.deadline[block] = max(self.deadline[block], now + lifetime * 1e6)
            self.pins[block] -= 1
        self.settle()

    # Behind them

    def numbered(self, kind, label):
        return self.numbers[kind].setdefault(label, len(self.numbers[kind]))

    def lengthen(self, request, blocks):
        """Give the request own blocks down to that depth."""
        path = request.path
        while len(path) < blocks:
            above = self.run_of[path[-1]] if path else self.runs[0]
            path.append((*(path[-1] if path else ()), ("own", request.index)))
            if len(path) > request.shared + 1:
                above.blocks.append(path[-1])
                self.run_of[path[-1]] = above
                continue
            own = SlowRun(self, above, path[-1:])
            if blocks > request.kept_blocks:
                own.tag, own.value, own.stamp = above.tag, above.value, above.stamp

    def hold(self, request, blocks, slots):
        shared = request.path[: min(blocks, request.shared)]
        cached = [block for block in shared if block in self.resident]
        # A pin's end is a boundary once the run holds more below it than the request does.
        others_stop_here = any(
            other is not request and not other.finished and other.path[: other.held] == cached
            for other in self.requests
        )
        if cached and len(cached) < len(shared) and others_stop_here:
            self.cut_after(cached)
        if request.held < blocks < request.shared and self.run_of[shared[-1]].depth > blocks:
            self.cut_after(shared)
        self.lengthen(request, blocks)
        for block in request.path[request.held : blocks]:
            run = self.run_of[block]
            if not run.size:
                run.admitted, run.uses_before = request.index, run.uses
            self.resident.add(block)
            self.pins[block] += 1
            self.uses[block] += 1
        self.spare_slots += slots - blocks - (request.slots - request.held)
        request.held, request.showing, request.slots = blocks, blocks, slots
        assert self.available() >= 0
        self.settle()

    def cut_after(self, path):
        if not path:
            return self.runs[0]
        lower = self.run_of[path[-1]]
        if lower.blocks[-1] == path[-1]:
            return lower
        at = len(path) - lower.start
        upper = SlowRun(self, lower.parent, lower.blocks[:at])
        for note in ("tag", "value", "stamp", "admitted", "uses_before"):
            setattr(upper, note, getattr(lower, note))
        lower.parent, lower.blocks, lower.start = upper, lower.blocks[at:], len(path)
        self.settle()
        return upper

    def settle(self):
        """Rank the leaves that have become evictable, or changed size."""
        parents = {block[:-1] for block in self.resident}
        free = {self.run_of[block] for block in self.resident - parents if not self.pins[block]}
        for run in self.runs:
            if run not in free:
                run.queue = -1
        for run in free:
            if not run.evictable or run.ranked_size != run.size:
                queue, run.priority = self.policy.queue(run), self.policy.priority(run)
                run.queue, run.ranked_size = queue, run.size

    def trim(self, run, blocks):
        assert run.evictable
        self.policy.on_evict(run, blocks)
        self.resident -= set(run.blocks[run.size - blocks : run.size])
        self.settle()

    def expire(self, now):
        self.time = now
        while late := [run for run in self.all_leaves() if self.deadline[run.blocks[0]] < now]:
            run = min(late, key=lambda run: (self.deadline[run.blocks[0]], run.recency))
            self.trim(run, run.size)

    def make_room(self):
        if self.used <= self.capacity:
            return
        while self.used > self.capacity:
            run = self.policy.choose()
            self.trim(run, min(run.size, self.used - self.capacity))
        while self.leaves and self.policy.keep_evicting():
            run = self.policy.choose()
            self.trim(run, run.size)
