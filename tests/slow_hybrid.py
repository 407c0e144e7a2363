"""The rules for window and recurrent layers, a step and a side block at a time, under LRU.

A side block is ("side", the block at its position). Positions count blocks from 1.
"""

from collections import defaultdict
from functools import partial

from slow_engine import PlainLru, SlowReplica


class HybridLru(PlainLru):
    def __init__(self, slots_per_hybrid_block, capacity):
        super().__init__(capacity)
        self.slots_per_hybrid_block, self.sides = slots_per_hybrid_block, defaultdict(list)

    def room(self, entries):
        return sum(
            self.slots_per_hybrid_block if isinstance(each, tuple) and each[0] == "side" else 1 for each in entries
        )

    def available(self):
        return self.capacity - self.room(self.pins) - self.spare_slots

    def make_room(self):
        assert self.available() >= 0
        while self.room(self.idle) > self.available():
            self.idle.popitem(last=False)

    def pin_side(self, number, position, side):
        if (position, side) not in self.sides[number]:
            self.sides[number].append((position, side))
            self.idle.pop(side, None)
            self.pins[side] += 1

    def let_go(self, number, still_held=()):
        for position, side in sorted(self.sides[number], reverse=True):
            if position not in still_held:
                self.sides[number].remove((position, side))
                self.unpin(side)

    def release(self, now, number, outcome):
        self.let_go(number)
        super().release(now, number, outcome)


def side_of(job, position):
    chain = job.chain + job.answer
    return "side", chain[position - 1] if position <= len(chain) else (job, position)


class SlowHybrid(SlowReplica):
    keeps_answers = False

    def __init__(self, slots_per_hybrid_block, window, interval, *settings):
        super().__init__(partial(HybridLru, slots_per_hybrid_block), *settings)
        self.slots_per_hybrid_block, self.window, self.interval = slots_per_hybrid_block, window, interval // self.size
        self.width = self.ceil(window - 1) if window else 1

    def checkpoint(self, position):
        return range(max(position - self.width, 0) + 1, position + 1)

    def deepest(self, cache, job, limit):
        def is_whole(position):
            sides = (side_of(job, each) for each in self.checkpoint(position))
            return all(side in cache.pins or side in cache.idle for side in sides)

        return next(filter(is_whole, range(limit, -1, -1)))

    def kept(self, job, computed, tokens):
        """The positions in checkpoints that these tokens fill."""
        filled = range(computed // self.size + 1, (computed + tokens) // self.size + 1)
        places = {(job.prompt - 1) // self.size, job.fork}
        if not self.window:
            places.add((job.prompt + job.output - 1) // self.size)
        if self.interval:
            reach = range(filled.stop + self.width) if self.window else filled[-1:]
            places |= {each for each in reach if each % self.interval == 0}
        return [each for each in filled if any(each in self.checkpoint(place) for place in places)]

    def held(self, job, computed, tokens):
        if self.window:
            return {token // self.size + 1 for token in range(max(computed - self.window + 1, 0), computed + tokens)}
        return {self.ceil(computed), self.ceil(computed + tokens), *self.kept(job, computed, tokens)} - {0}

    def total(self, job, tokens):
        side = self.slots_per_hybrid_block * len(self.held(job, job.computed, tokens))
        return max(job.blocks, self.ceil(job.computed + tokens)) + job.copies + side

    def could_run(self, job):
        prompt, last = self.ceil(job.prompt), self.ceil(job.prompt + job.output - 1)
        in_prefill = min(prompt, self.width + (self.ceil(self.budget) if self.window else 1))
        needs = (
            prompt + self.slots_per_hybrid_block * in_prefill,
            last + self.slots_per_hybrid_block * min(last, self.width + 1),
        )
        return max(needs) <= self.capacity

    def chunk(self, job, tokens, room=None):
        while tokens > 1 and self.total(job, tokens) > (room or self.capacity):
            tokens //= 2
        return tokens

    def has_room(self, job):
        known = job.prompt + job.sampled
        job.fork = min(self.match(job), (known - 1) // self.size)
        resumed = self.deepest(self.cache, job, job.fork)
        most = len(self.held(job, resumed * self.size, known - resumed * self.size))
        if self.window:
            most = min(most, self.width + self.ceil(min(self.budget, known)) + 1)
        else:
            most = min(max(most + (not resumed and known > self.budget), 2), self.ceil(known))
        needed = self.ceil(known) - min(self.pinned_prefix(job), resumed) + self.slots_per_hybrid_block * most
        return min(needed, self.capacity) <= self.cache.available()

    def admit(self, job, budget, loaded):
        known, size = job.prompt + job.sampled, self.size
        usable, present = (known - 1) // size, self.match(job)
        fork, gains, source = min(present, usable), [0, 0], None
        resumed = self.deepest(self.cache, job, fork)
        if self.host:
            self.host.before_lookup()
        for number, tier in enumerate((self.host, self.disk)):
            matched = min(tier.match(self.now, job.chain), usable) if tier else 0
            fork, reach = max(fork, matched), self.deepest(tier, job, matched)
            blocks, side = max(reach - present, 0), self.slots_per_hybrid_block * len(self.checkpoint(reach))
            costs = size * (reach - resumed), size * resumed, size * (blocks + side)
            if reach > resumed and not (tier is self.disk and self.computing_is_faster(*costs)):
                loaded[number] += blocks
                gains[number], present, resumed, source = size * (reach - resumed), present + blocks, reach, number
        if source is not None:
            loaded[source] += self.slots_per_hybrid_block * len(self.checkpoint(resumed))

        pinned = self.pinned_prefix(job)
        job.computed, job.blocks, job.copies = size * resumed, present, max(pinned - resumed, 0)
        job.fork, job.checkpoints = fork if fork > resumed else 0, [resumed]
        if job.scheduled is None:
            job.scheduled, job.hits = self.now, (job.computed, *gains)
        tokens, number = (
            self.chunk(job, min(known - job.computed, budget), self.cache.available() + pinned),
            len(self.cache.requests),
        )
        for position in self.checkpoint(resumed):
            self.cache.pin_side(number, position, side_of(job, position))
        self.keep(job, number, tokens)
        self.take(job)
        self.waiting.remove(job)
        self.running.append(job)
        self.given.append((job, tokens))
        return tokens

    def share_answer(self, job):
        """Share the answer's side blocks too. One that the cache has from another request stays private."""
        super().share_answer(job)
        cache = self.cache
        new_names = {}
        for position in range(len(job.chain) + 1, len(job.chain + job.answer) + 1):
            shared = side_of(job, position)
            if shared not in cache.pins and shared not in cache.idle:
                new_names["side", (job, position)] = shared
        cache.rename(new_names)
        cache.sides[job.ticket] = [(position, new_names.get(side, side)) for position, side in cache.sides[job.ticket]]

    def keep(self, job, number, tokens):
        for position in self.kept(job, job.computed, tokens):
            self.cache.pin_side(number, position, side_of(job, position))
            if position in ((job.prompt - 1) // self.size, job.fork) or (
                self.interval and position % self.interval == 0
            ):
                job.checkpoints.append(position)
        job.slots = self.total(job, tokens) - self.slots_per_hybrid_block * len(self.cache.sides[number])
        job.blocks = max(job.blocks, (job.computed + tokens) // self.size)

    def allocate(self, job, tokens):
        self.cache.let_go(job.ticket, self.held(job, job.computed, tokens))
        taken = job.slots + self.slots_per_hybrid_block * len(self.cache.sides[job.ticket])
        if self.total(job, tokens) - taken > self.cache.available():
            return False
        self.keep(job, job.ticket, tokens)
        self.cache.extend(self.now, job.ticket, job.blocks, job.slots)
        return True

    def store(self, tier, job):
        kept = tier.blocks_to_write(job.chain, job.blocks)
        room = tier.slots_beside(kept)
        fitting = []
        for place in (each for each in reversed(job.checkpoints) if each <= kept):
            room -= self.slots_per_hybrid_block * sum(
                side_of(job, each) not in tier.pins for each in self.checkpoint(place)
            )
            if room < 0:
                break
            fitting += self.checkpoint(place)
        for position in fitting:
            tier.pin_side(len(tier.requests), position, side_of(job, position))
        return tier.store(self.now, job.chain, self.told(job), kept)
