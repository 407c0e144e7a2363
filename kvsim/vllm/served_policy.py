"""An eviction policy as a server runs it: checked and compiled at start-up, and replaced by LRU if it ever fails."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvsim.cache._cache import Cache, Hook, Hooks
from kvsim.cache._lanes import LaneTable
from kvsim.errors import PolicyError
from kvsim.policy._gateway import Needs
from kvsim.policy._hooks import PolicyHooks
from kvsim.policy.caches import CacheMaker, WithoutColumns
from kvsim.policy.contract import CacheTier
from kvsim.policy.loader import PolicyFactory, builtin, describe, find_policy
from kvsim.policy.prepare import compiled_if_it_pays
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.vllm._mirror import Mirror
from kvsim.vllm.counters import Counters, Metric, logger

# The horizon is this many requests, or fewer if those have missed more blocks than both of the next two allow.
HORIZON_REQUESTS = 1 << 16
HORIZON_BLOCKS = 1 << 23
HORIZON_CACHES = 16

_REHEARSAL_AGENTS = 12
_REHEARSAL_CAPACITY = 200


@dataclass(kw_only=True)
class ServedPolicy:
    """Makes the caches of one mirror, which follow `factory` until it fails."""

    factory: PolicyFactory
    block_size: int
    tier: CacheTier = CacheTier.GPU
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    counters: Counters = field(default_factory=Counters)
    _hooks: Hooks = field(default_factory=Hooks, init=False)

    def mirror(
        self, capacity: int, horizon_requests: int = HORIZON_REQUESTS, horizon_blocks: int | None = None
    ) -> Mirror:
        """Return a mirror of a cache of `capacity` blocks."""
        horizon_blocks = horizon_blocks or max(HORIZON_BLOCKS, HORIZON_CACHES * capacity)
        return Mirror(self, capacity=capacity, horizon_requests=horizon_requests, horizon_blocks=horizon_blocks)

    def new_cache(self, capacity: int, lanes: LaneTable, needs_of: Callable[[Cache], Needs]) -> Cache:
        """Return an empty cache with a new instance of the policy."""
        maker = CacheMaker(self.factory, WithoutColumns(self.block_size), self.attention_length)
        try:
            cache = maker.make(capacity, seed=0, lanes=lanes, tier=self.tier)
        except PolicyError as error:
            self.fail(error)
            return self.new_cache(capacity, lanes, needs_of)
        maker.show_queues([needs_of])
        self._hooks = maker.made[0].hooks
        return cache

    def fail(self, error: BaseException) -> None:
        """Log and count the policy's failure, and make later caches LRU. Raise the error if they are already."""
        if not self.factory.overridden:
            raise error
        logger.error(
            "kvsim: policy %s failed%s, so the %s cache is LRU from now on: %s",
            self.factory.name,
            self._failing_hook(),
            "GPU's" if self.tier == CacheTier.GPU else "host's",
            describe(error),
        )
        self.counters.totals[Metric.POLICY_FAILURES] += 1
        self.factory = builtin("lru")

    def _failing_hook(self) -> str:
        """Return the words that name the hook at fault, if one is."""
        if isinstance(self._hooks, PolicyHooks) and self._hooks.running >= 0:
            return f" in {Hook(self._hooks.running).name.lower()}()"
        return ""


def load_policy(name: str, compile: bool | None = False) -> PolicyFactory:
    """Return the policy that a setting names, compiled now if it ever will be. Raise if a server cannot run it."""
    factory = find_policy(name)
    if factory.offline:
        raise PolicyError(f"policy {name} is offline: it reads the future, which a server does not know")
    try:
        return compiled_if_it_pays(factory, HORIZON_REQUESTS, compile, _rehearse)
    except PolicyError as error:
        if compile:
            raise
        logger.warning("kvsim: policy %s runs in Python, and not compiled: %s", name, error)
        return factory


class _Rehearsed(ServedPolicy):
    """A policy whose failure is an error, since no request depends on it yet."""

    def fail(self, error: BaseException) -> None:
        raise PolicyError(f"policy {self.factory.name} failed{self._failing_hook()}: {describe(error)}")


def _rehearse(factory: PolicyFactory, num_requests: int) -> np.ndarray:
    """Serve made-up conversations, and return a row for each request with its number and its hits."""
    block_size = 16
    mirror = _Rehearsed(factory=factory, block_size=block_size).mirror(_REHEARSAL_CAPACITY)
    generator = random.Random(0)
    prompts: list[list[bytes]] = [[] for _ in range(_REHEARSAL_AGENTS)]
    rows = []
    for request in range(num_requests):
        agent = generator.randrange(_REHEARSAL_AGENTS)
        hashes = prompts[agent]
        if len(hashes) > _REHEARSAL_CAPACITY // 4:
            hashes.clear()
        hashes += [generator.randbytes(8) for _ in range(generator.randint(1, 8))]
        mirror.advance(mirror.now + generator.randrange(10**7))
        entry = mirror.add(hashes, len(hashes), len(hashes) * block_size)
        entry.describe(agent, agent, None)
        mirror.hold(entry, len(hashes), len(hashes), len(hashes))
        mirror.finish(entry, hashes, generator.randint(1, block_size))
        rows.append((request, entry.num_hit))
    return np.array(rows)
