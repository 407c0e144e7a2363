"""Makes random calls to two caches that share a trace, and compares every answer with the slow reference's."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache

import pytest
from helpers import trace_of
from slow_cache import SlowCache

from kvsim import Policy
from kvsim.cache._lanes import LaneTable
from kvsim.policies import ONLINE
from kvsim.policy.caches import CacheMaker
from kvsim.policy.compiler import compile_policy
from kvsim.policy.loader import find_policy, overridden_hooks

SEEDS = range(40)
SECOND = 1_000_000


class Nosy(Policy):
    """Chooses by a mix of everything that it can see, so that any wrong field changes what is evicted."""

    def __init__(self):
        self.mix = 0

    def on_reuse(self, request, earlier, start, stop):
        self.mix += 3 * earlier.index + start + 7 * stop

    def on_arrival(self, request):
        request.leaf.tag = request.turn + request.leaf.depth + request.hit_blocks + request.kept_blocks

    def on_resize(self, leaf, blocks):
        self.mix += leaf.id * blocks

    def lifetime(self, request):
        return 20 + request.index * 5 % 7

    def choose(self):
        best = 0
        lowest = 2**60
        for leaf in self.cache.all_leaves():
            seen = leaf.size + 3 * leaf.depth + 5 * leaf.hits + 7 * leaf.uses + 11 * leaf.admitted + leaf.parent.id
            seen += leaf.tag + leaf.session + leaf.last.kept_blocks + self.mix + self.cache.used
            score = seen % 13 * 1000 + leaf.id
            if score < lowest:
                best = leaf.id
                lowest = score
        return self.cache.leaf(best)


def random_chains(draw):
    """Return short prompts, a letter for each block, that share prefixes of many lengths."""
    chains = [""]
    for _ in range(14):
        base = draw.choice(chains)
        kept = len(base) - draw.choice([0, 0, 0, 1, 2, 4])
        chains.append((base[: max(kept, 0)] + "".join(draw.choices("abc", k=draw.randrange(5))))[:8])
    return chains


@dataclass(kw_only=True)
class Running:
    """A request that a cache has admitted and not yet released."""

    number: int
    row: int
    blocks: int
    slots: int
    most_blocks: float


class RandomDriver:
    """Makes random but legal calls to one cache, and appends its answers to `log`.

    `chains` are the prompts as strings, and `names` are the same prompts in the form that the cache takes.
    """

    def __init__(self, cache, draw, chains, names, log):
        self.cache = cache
        self.draw = draw
        self.chains = chains
        self.names = names
        self.log = log
        self.running = []
        self.preempted = []
        self.finished = []

    def admit(self, now):
        if self.preempted and self.draw.random() < 0.6:
            row, earlier = self.preempted.pop()
        else:
            row = self.draw.randrange(len(self.chains))
            earlier = -1
        hit = self.cache.match(now, self.names[row], earlier)
        length = len(self.chains[row])
        expected = max(hit, length + self.draw.choice([0, 0, 1, 2, -2]), min(length, 1))
        blocks = self.draw.choice([expected, self.draw.randint(hit, expected)])
        slots = blocks + self.draw.randrange(2)
        # An engine expects at least one block of every request, if only a part-filled one.
        if not expected or slots - self.cache.pinned_prefix(self.names[row]) > self.cache.available():
            return
        labels = {"session": row % 4, "agent": row % 8, "kind": row % 2, "row": row}
        arrival = labels | {"blocks": length, "input_tokens": 900 * length, "hint": 9.0 if row % 2 else math.nan}
        number = self.cache.admit(now, self.names[row], earlier, arrival, expected, blocks, slots)
        most_blocks = expected if expected < length else math.inf
        self.running.append(Running(number=number, row=row, blocks=blocks, slots=slots, most_blocks=most_blocks))
        self.log.append((number, hit))

    def extend(self, now):
        if not self.running:
            return
        request = self.draw.choice(self.running)
        blocks = min(request.blocks + self.draw.randrange(4), request.most_blocks)
        slots = max(request.slots, blocks + self.draw.randrange(2))
        if slots - request.blocks <= self.cache.available():
            request.blocks = blocks
            request.slots = slots
        self.cache.extend(now, request.number, request.blocks, request.slots)

    def release(self, now):
        if not self.running:
            return
        request = self.running.pop(self.draw.randrange(len(self.running)))
        row = request.row
        preempted = self.draw.random() < 0.4
        outcome = {"output_tokens": 50 * row, "tool": row % 3, "stop": row % 4, "preempted": preempted}
        self.cache.release(now, request.number, outcome)
        if preempted:
            self.preempted.append((row, request.number))
        elif request.most_blocks == math.inf:
            self.finished.append((row, request.number))

    def share_answer(self, now):
        """Say that some longer prompt holds the answer of a request that is running, preempted or finished."""
        unbounded = [request for request in self.running if request.most_blocks == math.inf]
        requests = self.draw.choice([unbounded, self.preempted, self.finished])
        if not requests:
            return
        index = self.draw.randrange(len(requests))
        request = requests[index]
        row, number = (request.row, request.number) if requests is unbounded else request
        longer = [other for other, chain in enumerate(self.chains) if chain.startswith(self.chains[row])]
        row = self.draw.choice(longer)
        self.cache.share_answer(now, number, self.names[row])
        if requests is unbounded:
            request.row = row
        else:
            requests[index] = (row, number)

    def match(self, now):
        self.log.append([self.cache.match(now, name, -1) for name in self.names])
        self.log.append([self.cache.match(now, self.names[row], earlier) for row, earlier in self.preempted])

    def call_at_random(self, now):
        calls = [self.admit, self.admit, self.extend, self.extend, self.release, self.match, self.share_answer]
        self.draw.choice(calls)(now)
        self.log.append((self.cache.available(), [self.cache.pinned_prefix(name) for name in self.names]))


def answers(seed, make_cache, name_chain):
    """Return every answer that two caches give to the calls that the seed picks."""
    draw = random.Random(seed)
    chains = random_chains(draw)
    trace = trace_of([(0, 0, chain) for chain in chains])
    names = [name_chain(trace, row, chain) for row, chain in enumerate(chains)]
    log = []
    drivers = [RandomDriver(make_cache(trace, draw.randint(6, 12)), draw, chains, names, log) for _ in range(2)]
    now = 0
    for _ in range(175):
        now += draw.choice([0, 0, 1, 3, 40]) * SECOND
        draw.choice(drivers).call_at_random(now)
    return log


def real_answers(seed, factory):
    """Return the real cache's answers."""

    def drive(maker):
        def make(trace, capacity):
            maker.layout = trace
            return maker.make(capacity, seed, lanes=LaneTable(trace.chains.lane_parent, trace.chains.lane_start))

        return answers(seed, make, lambda trace, row, chain: {"lane": trace.chains.lane[row], "length": len(chain)})

    return CacheMaker(factory, None, 50_000).drive(drive, seed)


@cache
def slow_answers(seed, policy):
    """Return the slow reference's answers. For the random policy, it is given the real cache's choices."""
    factory = find_policy(policy)
    samples = []
    if policy == "random":

        class Watched(type(factory.make())):
            def __init__(self):
                samples.append([])
                self.chosen = samples[-1]

            def on_evict(self, leaf, blocks):
                self.chosen.append(leaf.id)

        real_answers(seed, replace(factory, source=Watched))

    def make(trace, capacity):
        return SlowCache(capacity, factory.make(), samples=samples.pop(0) if samples else ())

    return answers(seed, make, lambda trace, row, chain: chain)


@pytest.mark.parametrize("policy", [*(name for name in ONLINE if name != "ttl"), "ttl:seconds=30", Nosy], ids=str)
def test_random_calls_get_the_answers_of_the_slow_reference(policy):
    policy = f"{policy}:memory=256" if policy == "adaptive" else policy
    in_python = find_policy(policy)
    instance = in_python.make()
    compiled = replace(in_python, compiled=compile_policy(instance) if overridden_hooks(instance) else None)
    for seed in SEEDS:
        assert real_answers(seed, in_python) == slow_answers(seed, policy), seed
        assert real_answers(seed, compiled) == slow_answers(seed, policy), seed


def test_the_calls_tell_policies_apart():
    differing = sum(slow_answers(seed, "lru") != slow_answers(seed, "lfu") for seed in SEEDS)
    assert differing > len(SEEDS) / 2


def test_an_answer_cannot_be_shared_with_a_prompt_that_does_not_continue_its_own():
    trace = trace_of([(0, 0, "ab"), (0, 0, "axc")])
    lanes = LaneTable(trace.chains.lane_parent, trace.chains.lane_start)
    cache = CacheMaker(find_policy("lru"), trace, 1).make(9, 0, lanes=lanes)
    arrival = dict.fromkeys(("session", "agent", "kind", "row", "blocks", "input_tokens", "hint"), 0)
    request = cache.admit(0, {"lane": trace.chains.lane[0], "length": 2}, -1, arrival, 3, 3, 3)
    with pytest.raises(ValueError, match="does not begin with the prompt of request 0"):
        cache.share_answer(0, request, {"lane": trace.chains.lane[1], "length": 3})


def test_a_driver_cannot_pin_more_than_fits():
    trace = trace_of([(0, 0, "abc")])
    lanes = LaneTable(trace.chains.lane_parent, trace.chains.lane_start)
    small = CacheMaker(find_policy("lru"), trace, 1).make(2, 0, lanes=lanes)
    arrival = dict.fromkeys(("session", "agent", "kind", "row", "blocks", "input_tokens", "hint"), 0)
    with pytest.raises(OverflowError):
        small.admit(0, {"lane": 0, "length": 3}, -1, arrival, 3, 3, 3)
