"""Trust every hint: evict the leaf whose predicted time of reuse is furthest from now.

Source: kvsim's own, as the simplest way to use hints. It learns nothing.

A leaf is due at the end of its last request, plus that request's hint. A leaf that is long overdue counts as far from
now too, so blocks that never came back are evicted. With no hints this is LRU.
"""

from kvsim import Leaf, Policy


class TrustHint(Policy):
    compile_above = 200_000

    def priority(self, leaf: Leaf) -> float:
        """Return the time at which the leaf is due to be reused."""
        hint = leaf.last.hint
        return leaf.last_used if hint is None else leaf.last_used + hint

    def choose(self) -> Leaf:
        earliest = self.cache.first(0)
        latest = self.cache.last(0)
        seconds_overdue = self.cache.now - self.priority(earliest)
        seconds_until_due = self.priority(latest) - self.cache.now
        return earliest if seconds_overdue >= seconds_until_due else latest
