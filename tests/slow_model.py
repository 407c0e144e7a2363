"""The rules of docs/replay.md, a block at a time, sharing no code or idea with the engine.

A request is (arrival, duration, chain). A block is the tuple of ids from the root to it.
"""

import itertools
import math
from collections import Counter
from functools import cache


def blocks_of(chain):
    return [tuple(chain[: depth + 1]) for depth in range(len(chain))]


def in_flight(requests, index):
    return [other for other in range(index) if sum(requests[other][:2]) > requests[index][0]]


def kept_blocks(requests, capacity):
    kept = []
    for index, (_, _, chain) in enumerate(requests):
        pinned = {block for other in in_flight(requests, index) for block in kept[other]}
        blocks = blocks_of(chain)
        while len(pinned | set(blocks)) > capacity:
            blocks.pop()
        kept.append(blocks)
    return kept


class SlowCache:
    """`rank(cache, block)` orders the evictable blocks, lowest first, before recency does."""

    def __init__(self, requests, capacity, rank=None, lifetime=None, whole_runs=False):
        self.requests, self.capacity, self.rank, self.lifetime = requests, capacity, rank, lifetime
        self.whole_runs = whole_runs
        self.kept = kept_blocks(requests, capacity)
        self.resident, self.boundaries = set(), {()}
        self.pins, self.uses = Counter(), Counter()
        self.recency, self.deadline, self.last_user = {}, {}, {}
        self.clock = itertools.count()
        self.hits, self.seen = [], []

    def run(self):
        waiting = []
        for position, (now, duration, chain) in enumerate(self.requests):
            self.index = position
            for end, index in sorted(waiting):
                if end <= now:
                    waiting.remove((end, index))
                    self.release(index, end)
            self.resident -= {b for b in self.resident if not self.pins[b] and self.deadline[b] < now}
            self.arrive(tuple(chain))
            waiting.append((now + duration, self.index))
        return self.hits

    def release(self, index, end):
        for block in reversed(self.kept[index]):
            self.pins[block] -= 1
            self.recency[block], self.last_user[block] = next(self.clock), index
            deadline = end + self.lifetime(index) if self.lifetime else math.inf
            self.deadline[block] = max(self.deadline.get(block, 0), deadline)

    def arrive(self, chain):
        kept = self.kept[self.index]
        self.hits.append(len(list(itertools.takewhile(self.resident.__contains__, blocks_of(chain)))))
        known = [block for block in blocks_of(chain) if any(old[: len(block)] == block for old in self.seen)]
        self.boundaries |= {chain, *known[-1:], *kept[-1:]}
        self.seen.append(chain)
        self.pins.update(kept)
        self.uses.update(kept)
        self.resident.update(kept)
        while len(self.resident) > self.capacity:
            parents = {block[:-1] for block in self.resident}
            leaves = [block for block in self.resident - parents if not self.pins[block]]
            block = min(leaves, key=lambda b: (self.rank(self, b) if self.rank else 0, self.recency[b]))
            for _ in range(min(self.run_size(block) if self.whole_runs else 1, len(self.resident) - self.capacity)):
                self.resident.remove(block)
                block = block[:-1]

    def run_size(self, block):
        return next(size for size in itertools.count(1) if block[:-size] in self.boundaries)

    def next_use(self, block):
        later = range(self.index + 1, len(self.requests))
        return next((index for index in later if block in self.kept[index]), math.inf)


class SlowHybridCache:
    """The rules of docs/hybrid.md for a replay under LRU. A side block is ("side", the block at its position).

    `prompts` are in tokens. `interval` is in blocks.
    """

    CHUNK_TOKENS = 8192

    def __init__(self, requests, prompts, capacity, layout, interval=0, ttl=math.inf):
        self.requests, self.prompts, self.capacity, self.layout = requests, prompts, capacity, layout
        self.interval, self.ttl = interval, ttl
        self.pins, self.idle = Counter(), {}
        self.kept, self.sides, self.set_aside = {}, {}, {}

    def run(self):
        hits, waiting = [], []
        for index, (now, duration, _) in enumerate(self.requests):
            for end, other in sorted(each for each in waiting if each[0] <= now):
                waiting.remove((end, other))
                self.release(other, end)
            self.idle = {entry: deadline for entry, deadline in self.idle.items() if deadline >= now}
            hits.append(self.arrive(index))
            waiting.append((now + duration, index))
        return hits

    def checkpoint(self, position):
        return range(max(position - self.layout.checkpoint_blocks, 0) + 1, position + 1)

    def arrive(self, index):
        blocks, size = blocks_of(self.requests[index][2]), self.layout.block_size
        others = {block for kept in self.kept.values() for block in kept}
        room = self.capacity - sum(self.set_aside.values())
        self.set_aside[index] = self.layout.checkpoint_slots * (len(others) + self.layout.checkpoint_slots <= room)
        while len(others | set(blocks)) > room - self.set_aside[index]:
            blocks.pop()
        sides = {position: ("side", block) for position, block in enumerate(blocks, 1)}
        prompt_end = max(self.prompts[index] - 1, 0) // size
        fork = min(len(list(itertools.takewhile(self.has, blocks))), prompt_end)
        resumed = max(at for at in range(fork + 1) if all(self.has(sides[each]) for each in self.checkpoint(at)))

        places = {prompt_end, fork}
        if self.interval and self.layout.window:
            places |= set(range(0, len(blocks) + self.layout.checkpoint_blocks, self.interval))
        elif self.interval:
            chunk_ends = [*range(resumed * size, self.prompts[index], self.CHUNK_TOKENS), self.prompts[index]]
            places |= {end // size for end in chunk_ends if end // size % self.interval == 0}
        made = {each for place in places for each in self.checkpoint(place) if resumed < each <= len(blocks)}

        self.kept[index], self.sides[index] = blocks, []
        for block in blocks:
            self.pin(block)
        for position in [*self.checkpoint(resumed), *sorted(made)] if self.set_aside[index] else []:
            self.let_go(index, lambda side, position=position: len(side[1]) not in self.checkpoint(position))
            self.pin(sides[position])
            self.sides[index].append(sides[position])
        while (
            sum(self.layout.side_slots if each[0] == "side" else 1 for each in [*+self.pins, *self.idle])
            > self.capacity
        ):
            del self.idle[next(iter(self.idle))]
        return resumed

    def has(self, entry):
        return self.pins[entry] > 0 or entry in self.idle

    def pin(self, entry):
        self.idle.pop(entry, None)
        self.pins[entry] += 1

    def unpin(self, entry, deadline):
        self.pins[entry] -= 1
        if not self.pins[entry]:
            self.idle[entry] = deadline

    def let_go(self, index, is_passed):
        """A side block's time to live starts with the release of the request that let it go."""
        for side in [side for side in reversed(self.sides[index]) if is_passed(side)]:
            self.sides[index].remove(side)
            self.unpin(side, sum(self.requests[index][:2]) + self.ttl)

    def release(self, index, end):
        self.let_go(index, lambda side: True)
        for block in reversed(self.kept.pop(index)):
            self.unpin(block, end + self.ttl)
        del self.set_aside[index]


def belady(cache, block):
    return -cache.next_use(block), -len(block)


def most_hits_possible(requests, capacity):
    """Try every legal way to evict."""
    kept = kept_blocks(requests, capacity)

    @cache
    def best(index, resident):
        if index == len(requests):
            return 0
        hits = sum(block in resident for block in kept[index])
        pinned = {block for other in [*in_flight(requests, index), index] for block in kept[other]}
        options = {resident | frozenset(kept[index])}
        while len(next(iter(options))) > capacity:
            options = {
                option - {block} for option in options for block in option - pinned - {other[:-1] for other in option}
            }
        return hits + max(best(index + 1, option) for option in options)

    return best(0, frozenset())
