"""Answers "what if?" questions about a cache, by replaying a trace with another size, TTL or set of prefixes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kvsim.diagnosis.lifetimes import Ttl, replay_expiring
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.replay.measures import ReplayScenario
from kvsim.stats import total
from kvsim.trace.builder import rebuilt_chains


@dataclass(eq=False)
class Counterfactuals:
    """Replays one trace under LRU with any capacity and TTL, and remembers the results."""

    scenario: ReplayScenario
    lru: PolicyFactory = field(default_factory=lambda: builtin("lru"))
    _computed_tokens: dict[tuple[int, Ttl], int] = field(default_factory=dict)

    def computed_tokens(self, capacity: int, ttl: Ttl) -> int:
        """Return the prompt tokens that miss a cache with this capacity and TTL."""
        if (capacity, ttl) not in self._computed_tokens:
            hit_blocks = replay_expiring(self.scenario.schedule, self.lru, capacity, ttl).hit_blocks
            self._computed_tokens[capacity, ttl] = self.computed_after(hit_blocks)
        return self._computed_tokens[capacity, ttl]

    def computed_after(self, hit_blocks: np.ndarray) -> int:
        """Return the prompt tokens that are left to compute when each request hits that many blocks."""
        return total(self.scenario.input_tokens - self.scenario.hit_tokens(hit_blocks))

    @cached_property
    def stable_blocks(self) -> np.ndarray:
        """For each request, the blocks that it would share with its agent's previous prompt if it only extended it."""
        trace = self.scenario.schedule.trace
        previous = trace.turns[0]
        blocks = trace.whole_chains.length
        # A request that overlaps the previous one is a separate call, and not that conversation's next turn.
        is_next_turn = (previous >= 0) & (trace.arrival >= trace.end[previous])
        return np.where(is_next_turn, np.minimum(blocks, blocks[previous]), 0)

    @cached_property
    def with_stable_prefixes(self) -> "Counterfactuals":
        """The same requests, rebuilt so that each prompt keeps as much of the previous one as its length allows."""
        trace = self.scenario.schedule.trace
        chains = trace.chains
        is_broken = self.stable_blocks > chains.reuse.seen_blocks
        if not is_broken.any():
            return self

        # A broken prompt now extends its agent's previous one. Any other still extends the prompt that it did.
        bases = np.where(is_broken, trace.turns[0], chains.reuse.deepest(chains.reuse.earlier, -1)).tolist()
        shared_blocks = np.maximum(self.stable_blocks, chains.reuse.seen_blocks).tolist()
        stable_chains = rebuilt_chains(bases, shared_blocks, chains.length)
        return Counterfactuals(self.scenario.on(trace.take(slice(None), chains=stable_chains)), self.lru)
