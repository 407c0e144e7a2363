"""`cost`, evicting a session at a time. The third of the study's three policies.

Rule: choose a leaf as `cost` does, then evict its session's whole private tail, even past the shortfall.
The tail ends at a block that another session has used, that is pinned, or that has another cached branch.
"""

import numpy as np

from kvsim import Leaf, Request
from kvsim.policies.cost import Cost

REMEMBERED_SESSIONS = 1 << 16


class Session(Cost):
    def __init__(self) -> None:
        super().__init__()
        self.shared_depth = np.zeros(REMEMBERED_SESSIONS, np.int64)
        self.sessions = 0
        self.victim_session = -1
        self.tail = 0

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        while self.sessions <= request.session:
            self.shared_depth[self.sessions % REMEMBERED_SESSIONS] = 0
            self.sessions += 1
        if earlier.session != request.session:
            for session in (earlier.session, request.session):
                slot = session % REMEMBERED_SESSIONS
                self.shared_depth[slot] = max(self.shared_depth[slot], stop)

    def choose(self) -> Leaf:
        if self.tail_remains():
            return self.cache.leaf(self.tail)
        return self.least_worth()

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        self.victim_session = leaf.session
        self.tail = leaf.id if blocks < leaf.size else leaf.parent.id

    def keep_evicting(self) -> bool:
        return self.tail_remains()

    def on_release(self, request: Request) -> None:
        # A tail that stopped at a pin must not resume when that pin is released.
        self.tail = 0
        self.count_finished(request)

    def tail_remains(self) -> bool:
        leaf = self.cache.leaf(self.tail)
        if not leaf.evictable or leaf.session != self.victim_session:
            return False
        return leaf.start >= self.shared_depth[self.victim_session % REMEMBERED_SESSIONS]
