"""The rules of docs/model.md, a block at a time, sharing no code or idea with the engine.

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
