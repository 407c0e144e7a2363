"""A slow reference for the rules of docs/replay.md. It works a block at a time, and shares no code with kvsim.

A request is (arrival, duration, chain). A block is the tuple of ids from the root to it.
"""

import itertools
import math
from collections import Counter
from functools import cache


def blocks_of(chain):
    """Return each block of a chain."""
    return [tuple(chain[: depth + 1]) for depth in range(len(chain))]


def end_of(request):
    """Return when the request is released."""
    arrival, duration, _ = request
    return arrival + duration


def in_flight(requests, index):
    """Return the earlier requests that have not ended when this one arrives."""
    return [other for other in range(index) if end_of(requests[other]) > requests[index][0]]


def kept_blocks(requests, capacity):
    """Return, by request, the blocks that fit beside those of the requests in flight."""
    kept = []
    for index, (_, _, chain) in enumerate(requests):
        pinned = {block for other in in_flight(requests, index) for block in kept[other]}
        blocks = blocks_of(chain)
        while len(pinned | set(blocks)) > capacity:
            blocks.pop()
        kept.append(blocks)
    return kept


class SlowCache:
    """A replay's cache.

    `rank(cache, block)` orders the evictable blocks, lowest first, with ties in LRU order. `lifetime(index)` gives the
    seconds for which a request's blocks may stay idle. With `whole_nodes`, an eviction takes as much of the chosen
    block's node as is needed before anything is ranked again.
    """

    def __init__(self, requests, capacity, rank=None, lifetime=None, whole_nodes=False):
        self.requests = requests
        self.capacity = capacity
        self.rank = rank
        self.lifetime = lifetime
        self.whole_nodes = whole_nodes
        self.kept = kept_blocks(requests, capacity)
        self.resident = set()
        self.boundaries = {()}  # The blocks at which a node of the radix tree ends.
        self.pins = Counter()
        self.uses = Counter()
        self.recency = {}
        self.deadline = {}
        self.last_user = {}
        self.clock = itertools.count()
        self.hits = []
        self.seen = []

    def run(self):
        """Return each request's hit blocks."""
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
            self.recency[block] = next(self.clock)
            self.last_user[block] = index
            deadline = end + self.lifetime(index) if self.lifetime else math.inf
            self.deadline[block] = max(self.deadline.get(block, 0), deadline)

    def arrive(self, chain):
        kept = self.kept[self.index]
        self.hits.append(len(list(itertools.takewhile(self.resident.__contains__, blocks_of(chain)))))
        seen_before = [block for block in blocks_of(chain) if any(old[: len(block)] == block for old in self.seen)]
        self.boundaries |= {chain, *seen_before[-1:], *kept[-1:]}
        self.seen.append(chain)
        self.pins.update(kept)
        self.uses.update(kept)
        self.resident.update(kept)
        while len(self.resident) > self.capacity:
            leaves = [block for block in leaves_of(self.resident) if not self.pins[block]]
            block = min(leaves, key=lambda b: (self.rank(self, b) if self.rank else 0, self.recency[b]))
            size = self.leaf_size(block) if self.whole_nodes else 1
            for _ in range(min(size, len(self.resident) - self.capacity)):
                self.resident.remove(block)
                block = block[:-1]

    def leaf_size(self, block):
        """Return how many blocks its node has, down to and including this block."""
        return next(size for size in itertools.count(1) if block[:-size] in self.boundaries)

    def next_use(self, block):
        """Return the next request that keeps this block, or infinity."""
        later = range(self.index + 1, len(self.requests))
        return next((index for index in later if block in self.kept[index]), math.inf)


class SlowHybridCache:
    """The rules of docs/hybrid.md, for a replay under LRU.

    An entry of the cache is a block, or a hybrid block: ("hybrid", the block at its position). `prompts` are in tokens,
    and `interval` is in blocks.
    """

    CHUNK_TOKENS = 8192

    def __init__(self, requests, prompts, capacity, layout, interval=0, ttl=math.inf):
        self.requests = requests
        self.prompts = prompts
        self.capacity = capacity
        self.layout = layout
        self.interval = interval
        self.ttl = ttl
        self.pins = Counter()
        self.idle = {}  # The deadline of each idle entry, in LRU order.
        # By request in flight:
        self.kept = {}
        self.hybrid_blocks = {}
        self.reserved_slots = {}

    def run(self):
        """Return the position that each request resumes from."""
        hits = []
        waiting = []
        for index, (now, duration, _) in enumerate(self.requests):
            for end, other in sorted(waiting):
                if end <= now:
                    waiting.remove((end, other))
                    self.release(other, end)
            self.idle = {entry: deadline for entry, deadline in self.idle.items() if deadline >= now}
            hits.append(self.arrive(index))
            waiting.append((now + duration, index))
        return hits

    def checkpoint(self, position):
        """Return the positions of the hybrid blocks that a request needs to resume from this position."""
        return range(max(position - self.layout.checkpoint_blocks, 0) + 1, position + 1)

    def arrive(self, index):
        """Admit a request, and return the position that it resumes from."""
        blocks = self.fit(index)
        hybrid_at = {position: ("hybrid", block) for position, block in enumerate(blocks, 1)}

        def can_resume(position):
            return all(self.has(hybrid_at[part]) for part in self.checkpoint(position))

        prompt_end = max(self.prompts[index] - 1, 0) // self.layout.block_size
        fork = min(len(list(itertools.takewhile(self.has, blocks))), prompt_end)
        resumed = max(filter(can_resume, range(fork + 1)))
        checkpoints = {prompt_end, fork} | self.interval_positions(index, len(blocks), resumed)
        parts = {part for position in checkpoints for part in self.checkpoint(position)}
        new_parts = sorted(part for part in parts if resumed < part <= len(blocks))

        self.kept[index] = blocks
        self.hybrid_blocks[index] = []
        for block in blocks:
            self.pin(block)
        if self.reserved_slots[index]:
            for position in [*self.checkpoint(resumed), *new_parts]:
                self.unpin_hybrid_blocks(index, keep=self.checkpoint(position))
                self.pin(hybrid_at[position])
                self.hybrid_blocks[index].append(hybrid_at[position])
        while self.used_slots() > self.capacity:
            del self.idle[next(iter(self.idle))]
        return resumed

    def fit(self, index):
        """Reserve a checkpoint's slots for the request if they fit, and return those of its blocks that then do."""
        blocks = blocks_of(self.requests[index][2])
        pinned = {block for kept in self.kept.values() for block in kept}
        room = self.capacity - sum(self.reserved_slots.values())
        has_room = len(pinned) + self.layout.checkpoint_slots <= room
        self.reserved_slots[index] = self.layout.checkpoint_slots if has_room else 0
        while len(pinned | set(blocks)) > room - self.reserved_slots[index]:
            blocks.pop()
        return blocks

    def interval_positions(self, index, num_blocks, resumed):
        """Return the positions at which the retention interval keeps a checkpoint."""
        if not self.interval:
            return set()
        if self.layout.window:
            return set(range(0, num_blocks + self.layout.checkpoint_blocks, self.interval))
        size = self.layout.block_size
        chunk_ends = [*range(resumed * size, self.prompts[index], self.CHUNK_TOKENS), self.prompts[index]]
        return {end // size for end in chunk_ends if end // size % self.interval == 0}

    def used_slots(self):
        pinned = [entry for entry, count in self.pins.items() if count]
        return sum(self.layout.slots_per_hybrid_block if entry[0] == "hybrid" else 1 for entry in [*pinned, *self.idle])

    def has(self, entry):
        return self.pins[entry] > 0 or entry in self.idle

    def pin(self, entry):
        self.idle.pop(entry, None)
        self.pins[entry] += 1

    def unpin(self, entry, deadline):
        self.pins[entry] -= 1
        if not self.pins[entry]:
            self.idle[entry] = deadline

    def unpin_hybrid_blocks(self, index, keep=()):
        """Unpin the request's hybrid blocks, except at the positions in `keep`. Their TTL starts at its release."""
        for entry in self.hybrid_blocks[index][::-1]:
            if len(entry[1]) not in keep:
                self.hybrid_blocks[index].remove(entry)
                self.unpin(entry, end_of(self.requests[index]) + self.ttl)

    def release(self, index, end):
        self.unpin_hybrid_blocks(index)
        for block in reversed(self.kept.pop(index)):
            self.unpin(block, end + self.ttl)
        del self.reserved_slots[index]


def belady(cache, block):
    """Rank first the block whose next use is furthest away, and among those the deepest."""
    return -cache.next_use(block), -len(block)


def leaves_of(blocks):
    """Return those of the blocks that have no child among them."""
    return blocks - {block[:-1] for block in blocks}


def most_hits_possible(requests, capacity):
    """Return the most blocks that any policy can hit, by trying every legal way to evict."""
    kept = kept_blocks(requests, capacity)

    @cache
    def best(index, resident):
        if index == len(requests):
            return 0
        hits = sum(block in resident for block in kept[index])
        pinned = {block for other in [*in_flight(requests, index), index] for block in kept[other]}
        options = {resident | frozenset(kept[index])}
        while len(next(iter(options))) > capacity:
            options = {option - {block} for option in options for block in leaves_of(option) - pinned}
        return hits + max(best(index + 1, option) for option in options)

    return best(0, frozenset())
