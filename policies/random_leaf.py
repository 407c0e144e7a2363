"""Random eviction: evict a leaf drawn uniformly at random, by `--seed`.

Source: the textbook baseline.

The draw is over leaves, not blocks, and the drawn leaf gives up as many blocks as are needed. The policy's name is
`random`. The file has another name so that it does not shadow Python's `random` module.
"""

from kvsim import Leaf, Policy


class Random(Policy):
    compile_above = 1_000_000

    def choose(self) -> Leaf:
        return self.cache.sample(0)
