"""A block pool in a few lines, which drives the plug-in's tracker as vLLM's scheduler does, but needs no vLLM."""

import random
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm.clients import Claims
from kvsim.vllm.counters import Counters
from kvsim.vllm.served_policy import ServedPolicy
from kvsim.vllm.tracker import Tracker

BLOCK_SIZE = 16


def make_tracker(policy="lru", admission=None, *, capacity, **horizon):
    """Return a tracker, and its counters."""
    counters = Counters()
    served = ServedPolicy(factory=find_policy(policy), block_size=BLOCK_SIZE, counters=counters)
    tracker = Tracker(
        block_size=BLOCK_SIZE,
        gpu=served.mirror(capacity, **horizon),
        admission=admission and find_policy(admission, ADMISSION),
        counters=counters,
    )
    return tracker, counters.totals


@dataclass
class Turn:
    """A request: the hashes of its prompt's blocks and then of its answer's."""

    hashes: list
    num_prompt_blocks: int
    session: str | None
    gap_us: int = 10**6

    @property
    def input_tokens(self):
        return self.num_prompt_blocks * BLOCK_SIZE + 1

    @property
    def claims(self):
        return Claims.read(self.session, None, None)


def turns(count, *, agents=8, seed=0):
    """Yield the turns of conversations that grow, drop answers, take back blocks, fall silent and start afresh."""
    generator = random.Random(seed)

    def blocks(most):
        return [generator.randbytes(32) for _ in range(generator.randint(0, most))]

    system_prompts = [blocks(4) for _ in range(3)]
    histories = {}
    for number in range(count):
        # Agents with high numbers are rare, so they come back after the horizon.
        agent = int(generator.expovariate(1 / agents))
        session, history = histories.get(agent, (None, None))
        if history is None or len(history) > 25:
            session = f"s{number}"
            history = generator.choice(system_prompts)
        if generator.random() < 0.2:
            history = history[: max(len(history) - generator.randint(1, 4), 0)]
        prompt = history + blocks(3)
        hashes = prompt + blocks(3)
        histories[agent] = (session, hashes)
        yield Turn(hashes, len(prompt), session, generator.randrange(20 * 10**6))


@dataclass
class ToyEngine:
    """Keeps blocks by hash. It evicts the mirror's victims, and its own least recently used where those are too few."""

    tracker: Tracker
    idle: OrderedDict = field(default_factory=OrderedDict)
    references: Counter = field(default_factory=Counter)
    running: dict = field(default_factory=dict)
    num_requests: int = 0
    num_own_victims: int = 0
    obeys: bool = True

    def start(self, turn):
        """Admit a request with all its blocks. Return its id, and the blocks that the engine and the mirror hit."""
        request_id = str(self.num_requests)
        self.num_requests += 1
        self.tracker.advance(self.tracker.now_us + turn.gap_us)
        self._evict_victims()
        tracked = self.tracker.add(request_id, turn.hashes, turn.input_tokens, turn.claims)
        num_hit = 0
        while num_hit < turn.num_prompt_blocks and self._has(turn.hashes[num_hit]):
            num_hit += 1
        for block_hash in turn.hashes:
            self.idle.pop(block_hash, None)
            self.references[block_hash] += 1
        self.tracker.hold(tracked, len(turn.hashes) * BLOCK_SIZE, len(turn.hashes), turn.num_prompt_blocks * BLOCK_SIZE)
        self._evict_victims()
        while len(self.idle) + len(self.references) > self.tracker.gpu.capacity:
            self.idle.popitem(last=False)
            self.num_own_victims += 1
        self.running[request_id] = turn
        return request_id, num_hit, tracked.entry.num_hit

    def finish(self, request_id):
        turn = self.running.pop(request_id)
        for block_hash in reversed(turn.hashes):
            self.references[block_hash] -= 1
            if not self.references[block_hash]:
                del self.references[block_hash]
                self.idle[block_hash] = None
        self.tracker.finish(request_id, turn.hashes, len(turn.hashes), 1)

    def serve(self, all_turns):
        """Serve one request at a time. Return a list of the engine's hits, and one of the mirror's."""
        hits = []
        mirror_hits = []
        for turn in all_turns:
            request_id, num_hit, num_mirror_hit = self.start(turn)
            self.finish(request_id)
            hits.append(num_hit)
            mirror_hits.append(num_mirror_hit)
        return hits, mirror_hits

    def _has(self, block_hash):
        return block_hash in self.idle or block_hash in self.references

    def _evict_victims(self):
        for block_hash in self.tracker.gpu.victims if self.obeys else ():
            self.idle.pop(block_hash, None)
        self.tracker.gpu.victims.clear()
