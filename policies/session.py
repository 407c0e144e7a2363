"""Evict a session at a time: choose a leaf as `cost` does, and then evict all of its session's private tail.

Source: "LRU is harder to beat than the KV-cache papers suggest". This is the third of that study's three policies.

The whole tail is evicted, even if that frees more room than is needed. It ends at a block that another session has
used, that is pinned, or that has another cached branch.
"""

import numpy as np

from kvsim import Leaf, Request
from kvsim.policies.cost import Cost

REMEMBERED_SESSIONS = 1 << 16


class Session(Cost):
    def __init__(self) -> None:
        super().__init__()
        # By session: the number of leading blocks that it shares with other sessions.
        self.shared_depth = np.zeros(REMEMBERED_SESSIONS, np.int64)
        self.num_sessions = 0
        # The session whose tail is being evicted, and the id of that tail's next leaf.
        self.victim_session = -1
        self.next_leaf_id = 0

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        # A new session takes over the entry of one that is long gone.
        while self.num_sessions <= request.session:
            self.shared_depth[self.num_sessions % REMEMBERED_SESSIONS] = 0
            self.num_sessions += 1
        if earlier.session != request.session:
            for session in (earlier.session, request.session):
                slot = session % REMEMBERED_SESSIONS
                self.shared_depth[slot] = max(self.shared_depth[slot], stop)

    def choose(self) -> Leaf:
        if self.tail_remains():
            return self.cache.leaf(self.next_leaf_id)
        return self.least_worth()

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        self.victim_session = leaf.session
        self.next_leaf_id = leaf.id if blocks < leaf.size else leaf.parent.id

    def keep_evicting(self) -> bool:
        return self.tail_remains()

    def on_release(self, request: Request) -> None:
        # An eviction that stopped at a pinned block must not resume when that block is released.
        self.next_leaf_id = 0
        self.count_finished(request)

    def tail_remains(self) -> bool:
        """Return whether the session that lost blocks last has more of its private tail to evict."""
        leaf = self.cache.leaf(self.next_leaf_id)
        if not leaf.evictable or leaf.session != self.victim_session:
            return False
        return leaf.start >= self.shared_depth[self.victim_session % REMEMBERED_SESSIONS]
