"""The rules of a tier, a block at a time. It shares no code with the engine.

Each class wraps one of the reference caches, and has the calls that a reference engine makes of a tier.
"""

import math
from dataclasses import dataclass

from slow_cache import SlowCache


def as_tier(cache, written_back_from=None, keeps_answers=False):
    """Return a tier around a cache. It writes back from a GPU's cache if one is given, and else writes through."""
    if written_back_from is not None:
        return WriteBackLru(cache, keeps_answers, written_back_from)
    kind = WriteThroughPolicy if isinstance(cache, SlowCache) else WriteThroughLru
    return kind(cache, keeps_answers)


@dataclass
class Stored:
    """A request in a tier. `ticket` is its number there."""

    tier: "Tier"
    ticket: int
    chain: tuple
    has_answer: bool = False

    def release(self, now, outcome, gpu_ticket, blocks_on_gpu):
        writes_answer = self.tier.keeps_answers and not outcome["preempted"] and 0 < len(self.chain) < blocks_on_gpu
        self.tier.release(now, self, outcome, gpu_ticket, blocks_on_gpu if writes_answer else 0)

    def share_answer(self, now, answer):
        if self.has_answer and answer:
            self.tier.share_answer(now, self, self.chain + answer)


class Tier:
    def __init__(self, cache, keeps_answers):
        self.cache = cache
        self.keeps_answers = keeps_answers

    def __getattr__(self, name):
        return getattr(self.cache, name)

    def before_lookup(self):
        pass

    def blocks_to_write(self, chain, blocks_on_gpu):
        return min(len(chain), self.cache.available())

    def slots_beside(self, blocks):
        return self.cache.available() - blocks

    def store(self, now, chain, arrival, blocks):
        return Stored(self, self.write(now, chain, arrival, blocks), chain)

    def share_answer(self, now, stored, chain):
        self.cache.share_answer(now, stored.ticket, chain)


class WriteThroughLru(Tier):
    """vLLM's rule as it stands: no block is pinned. A write refreshes a prompt, and so does its request's release."""

    def write(self, now, chain, arrival, blocks):
        number = self.cache.admit(now, chain[:blocks], -1, arrival, 0, 0, 0)
        self.refresh(chain[:blocks])
        self.cache.make_room()
        return number

    def release(self, now, stored, outcome, gpu_ticket, answer_end):
        # This unpins a hybrid model's checkpoints, and no block.
        self.cache.release(now, stored.ticket, outcome)
        path = self.cache.requests[stored.ticket][0]
        cached = [block for block in path if block in self.cache.idle]
        if answer_end and len(cached) == len(stored.chain):
            path += [(stored.ticket, depth) for depth in range(len(path), answer_end)]
            cached = path
            stored.has_answer = True
        self.refresh(cached)
        self.cache.make_room()

    def refresh(self, blocks):
        for block in reversed(blocks):
            self.cache.idle[block] = None
            self.cache.idle.move_to_end(block)


class WriteBackLru(Tier):
    """`idle` is in the order of last use. The blocks that are on the GPU keep their place in it, but take no room."""

    def __init__(self, cache, keeps_answers, gpu_cache):
        super().__init__(cache, keeps_answers)
        self.gpu_cache = gpu_cache
        self.prefix_on_gpu = {}  # By block that the GPU holds: the chain that ends with it.
        self.answer_on_gpu = {}  # By ticket: the request's chain, its ticket on the GPU, and the end of its answer.
        self.evicted = set()  # The blocks that have left the GPU since the tier last looked.
        make_room_on_gpu = gpu_cache.make_room

        def make_room_and_watch():
            make_room_on_gpu()
            self.evicted |= {block for block, chain in self.prefix_on_gpu.items() if self.on_gpu(chain) < len(chain)}

        gpu_cache.make_room = make_room_and_watch
        cache.make_room = lambda: None

    def on_gpu(self, chain, gpu_ticket=-1):
        return self.gpu_cache.match(getattr(self.gpu_cache, "time", 0), chain, gpu_ticket)

    def before_lookup(self):
        self.take_in_evicted()
        self.make_room()

    def blocks_to_write(self, chain, blocks_on_gpu):
        return min(len(chain), blocks_on_gpu)

    def slots_beside(self, blocks):
        return self.cache.capacity - self.room(self.cache.pins)

    def write(self, now, chain, arrival, blocks):
        self.take_in_evicted()
        self.mark(chain[:blocks])
        number = self.cache.admit(now, chain, -1, arrival, blocks, blocks, blocks)
        self.make_room()
        return number

    def release(self, now, stored, outcome, gpu_ticket, answer_end):
        if answer_end and self.cache.requests[stored.ticket][1] == len(stored.chain):
            self.cache.extend(now, stored.ticket, answer_end, answer_end)
            self.answer_on_gpu[stored.ticket] = (stored.chain, gpu_ticket, answer_end)
            stored.has_answer = True
        self.cache.release(now, stored.ticket, outcome)

    def share_answer(self, now, stored, chain):
        self.answer_on_gpu.pop(stored.ticket, None)
        self.take_in_evicted()
        self.cache.share_answer(now, stored.ticket, chain)
        self.mark(chain[: min(self.on_gpu(chain), self.cache.match(now, chain))])
        self.make_room()

    def mark(self, chain):
        self.prefix_on_gpu.update({block: chain[:depth] for depth, block in enumerate(chain, 1)})

    def take_in_evicted(self):
        while self.evicted:
            del self.prefix_on_gpu[self.evicted.pop()]
        for ticket, (chain, gpu_ticket, answer_end) in list(self.answer_on_gpu.items()):
            if self.on_gpu(chain, gpu_ticket) < answer_end:
                del self.answer_on_gpu[ticket]

    def taking_room(self, entries):
        in_answers = {block for ticket in self.answer_on_gpu for block in self.answer_blocks(ticket)}
        return [entry for entry in entries if entry not in self.prefix_on_gpu and entry not in in_answers]

    def answer_blocks(self, ticket):
        return self.cache.requests[ticket][0][len(self.answer_on_gpu[ticket][0]) :]

    def room(self, entries):
        return getattr(self.cache, "room", len)(self.taking_room(entries))

    def make_room(self):
        while self.room([*self.cache.pins, *self.cache.idle]) > self.cache.capacity:
            del self.cache.idle[self.taking_room(self.cache.idle)[0]]


class WriteThroughPolicy(Tier):
    """Write-through under any policy. It does not see a running request's blocks, which go when LRU would take them."""

    def __init__(self, cache, keeps_answers):
        super().__init__(cache, keeps_answers)
        self.releases_before = {}  # By running request that still pins blocks, the earliest first.
        cache.available = lambda: math.inf
        cache.make_room = lambda: None

    def blocks_to_write(self, chain, blocks_on_gpu):
        return min(len(chain), self.cache.capacity)

    def write(self, now, chain, arrival, blocks):
        number = self.cache.admit(now, chain, -1, arrival, blocks, blocks, blocks)
        self.releases_before[number] = len(self.cache.released)
        self.make_room()
        return number

    def release(self, now, stored, outcome, gpu_ticket, answer_end):
        cache = self.cache
        request = cache.requests[stored.ticket]
        self.releases_before.pop(stored.ticket, None)
        if request.held < request.kept_blocks:
            blocks = min(cache.match(now, stored.chain), request.kept_blocks)
            cache.extend(now, stored.ticket, blocks, blocks)
            request.counted = blocks
        if answer_end and request.held == len(stored.chain):
            cache.extend(now, stored.ticket, answer_end, answer_end)
            stored.has_answer = True
        cache.release(now, stored.ticket, outcome)
        self.make_room()

    def make_room(self):
        cache = self.cache
        if cache.used <= cache.capacity:
            return
        while cache.used > cache.capacity:
            number, releases_before = next(iter(self.releases_before.items()), (None, math.inf))
            if any(leaf.recency <= releases_before for leaf in cache.all_leaves()):
                leaf = cache.policy.choose()
                cache.trim(leaf, min(leaf.size, cache.used - cache.capacity))
            else:
                self.give_up_blocks(cache.requests[number], releases_before)
        while cache.leaves and cache.policy.keep_evicting():
            leaf = cache.policy.choose()
            cache.trim(leaf, leaf.size)

    def give_up_blocks(self, request, releases_before):
        """Drop the end of the request's last node. If a later request has used that, unpin its whole prompt instead."""
        cache = self.cache
        held = request.path[: request.held]
        if held and not self.is_used_by_others(held[-1], releases_before):
            depth = max(cache.node_of[held[-1]].start, len(held) - (cache.used - cache.capacity))
            cache.split_after(held[:depth])
            cache.policy.on_resize(cache.node_of[held[-1]], depth - len(held))
            cache.resident -= set(held[depth:])
        else:
            depth = 0
            del self.releases_before[request.index]
        cache.pins.subtract(held[depth:])
        cache.uses.subtract(held[depth:])
        request.held = request.slots = request.shown_blocks = depth
        cache.rank_leaves()

    def is_used_by_others(self, block, releases_before):
        cache = self.cache
        has_cached_child = any(other[:-1] == block for other in cache.resident)
        return has_cached_child or cache.pins[block] > 1 or cache.recency.get(block, 0) > releases_before
