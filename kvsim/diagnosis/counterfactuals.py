"""Counterfactual replays of one trace under LRU."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kvsim.diagnosis.lifetimes import Ttl, replay_expiring
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.replay.measures import ReplayScenario
from kvsim.stats import total
from kvsim.trace.builder import EMPTY_CHAIN, ChainBuilder
from kvsim.trace.chains import Chains


@dataclass(eq=False)
class Counterfactuals:
    scenario: ReplayScenario
    lru: PolicyFactory = field(default_factory=lambda: builtin("lru"))
    _computed: dict[tuple[int, Ttl], int] = field(default_factory=dict)

    def computed(self, capacity: int, ttl: Ttl) -> int:
        if (capacity, ttl) not in self._computed:
            hits = replay_expiring(self.scenario.schedule, self.lru, capacity, ttl).hit_blocks
            self._computed[capacity, ttl] = self.computed_after(hits)
        return self._computed[capacity, ttl]

    def computed_after(self, hit_blocks: np.ndarray) -> int:
        return total(self.scenario.input_tokens - self.scenario.hit_tokens(hit_blocks))

    @cached_property
    def stable_blocks(self) -> np.ndarray:
        """How much of each prompt would have been seen before, had it extended its agent's previous one."""
        trace = self.scenario.schedule.trace
        previous, whole = trace.turns[0], trace.whole_chains.length
        # A request that overlaps its predecessor is a side call, and not that conversation's next turn.
        follows = (previous >= 0) & (trace.arrival >= trace.end[previous])
        return np.where(follows, np.minimum(whole, whole[previous]), 0)

    @cached_property
    def with_stable_prefixes(self) -> "Counterfactuals":
        """The same requests, where every prompt keeps as much of its predecessor as its length allows."""
        trace, chains = self.scenario.schedule.trace, self.scenario.schedule.trace.chains
        seen = chains.reuse.seen_blocks
        broken = self.stable_blocks > seen
        if not broken.any():
            return self
        base = np.where(broken, trace.turns[0], chains.reuse.deepest(chains.reuse.earlier, -1))
        builder, built = ChainBuilder(), [EMPTY_CHAIN] * (len(trace) + 1)
        links = zip(base.tolist(), np.maximum(self.stable_blocks, seen).tolist(), chains.length.tolist(), strict=True)
        for index, (earlier, shared, length) in enumerate(links):
            built[index] = builder.extend(built[earlier], shared, length)
        parent, start = builder.arrays()
        stable = Chains(parent, start, np.array([path for path, _ in built[:-1]], np.int32), chains.length)
        return Counterfactuals(self.scenario.on(trace.take(slice(None), chains=stable.balanced())), self.lru)
