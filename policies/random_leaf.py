"""Random eviction. Its name is `random`; the file has another so that it shadows no standard module.

Source: the textbook baseline.
Rule: evict a leaf drawn uniformly, by the replay's seed.
Leaf-only: the draw is over leaves and not over blocks, and the drawn leaf is trimmed as far as is needed.
"""

from kvsim import Leaf, Policy


class Random(Policy):
    compile_above = 1_000_000

    def choose(self) -> Leaf:
        return self.cache.sample(0)
