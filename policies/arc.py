"""Adaptive Replacement Cache: balance blocks that were used once against blocks that were used again.

Source: Megiddo and Modha, "ARC: a self-tuning, low overhead replacement cache", FAST 2003.

Blocks that were used once are in one LRU list (the paper's T1), and blocks that were used again are in another (T2).
Each list remembers the blocks that it recently lost, as "ghosts". A request for a ghost shows that its list was too
small, so the target size of T1 moves in that list's favour, and the block enters T2. Evictions come from T1 while it
is over its target.

In a prefix tree, a list's size counts all its blocks, but only leaves can be evicted. If the right list has no leaf,
the other gives one. A node changes list as a whole, and takes its ancestors to T2 with it. An evicted node stays a
ghost until its list has lost as many further blocks as it has ghosts.
"""

import numpy as np

from kvsim import Leaf, Policy, Request

# The two lists. A node's `tag` is its list, or 0 if it has never been cached.
ONCE = 1
AGAIN = 2


class ARC(Policy):
    compile_above = 50_000

    def __init__(self) -> None:
        self.target_size = 0.0  # of the list ONCE
        self.num_arriving = 0  # the blocks that the latest request is adding to ONCE
        # Numbers of blocks, indexed by list. An evicted node's `stamp` is its list's `num_evicted` at that time.
        self.num_cached = np.zeros(3)
        self.num_ghosts = np.zeros(3)
        self.num_evicted = np.zeros(3)

    def on_arrival(self, request: Request) -> None:
        """Put each node of the prompt in its list, from the deepest up to the first that is already cached in AGAIN."""
        self.num_arriving = 0
        used_again = False
        node = request.leaf
        while node.id and (node.depth > request.hit_blocks or node.tag == ONCE):
            num_hit = min(max(request.hit_blocks - node.start, 0), node.size)
            is_ghost_hit = num_hit < node.size and self.is_ghost(node)
            if is_ghost_hit:
                self.adapt_target(node.tag, node.size - num_hit)
            used_again = used_again or is_ghost_hit or num_hit > 0
            self.num_cached[node.tag] -= num_hit
            node.tag = AGAIN if used_again else ONCE
            self.num_cached[node.tag] += node.size
            if not used_again:
                self.num_arriving += node.size
            node = node.parent

    def is_ghost(self, node: Leaf) -> bool:
        """Return whether the node's list still remembers evicting it."""
        return node.tag > 0 and 0 <= self.num_evicted[node.tag] - node.stamp < self.num_ghosts[node.tag]

    def adapt_target(self, ghost_list: int, blocks: int) -> None:
        """Move the target size in favour of a list, after a request for that many of its ghosts."""
        other_list = AGAIN if ghost_list == ONCE else ONCE
        step = blocks * max(self.num_ghosts[other_list] / self.num_ghosts[ghost_list], 1.0)
        if ghost_list == AGAIN:
            step = -step
        self.target_size = min(max(self.target_size + step, 0.0), self.cache.capacity)
        self.num_ghosts[ghost_list] = max(self.num_ghosts[ghost_list] - blocks, 0.0)

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        # A replay shows no node on arrival if a prompt has no full block, so its answer may have no list yet.
        leaf.tag = leaf.tag or ONCE
        self.num_cached[leaf.tag] += blocks

    def queue(self, leaf: Leaf) -> int:
        return leaf.tag

    def choose(self) -> Leaf:
        # In the paper, the blocks for which room is being made are not in T1 yet.
        over_target = self.num_cached[ONCE] - self.num_arriving > self.target_size
        if self.cache.count(ONCE) and (over_target or not self.cache.count(AGAIN)):
            return self.cache.first(ONCE)
        return self.cache.first(AGAIN)

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        self.num_cached[leaf.tag] -= blocks
        self.num_ghosts[leaf.tag] += blocks
        self.num_evicted[leaf.tag] += blocks
        leaf.stamp = self.num_evicted[leaf.tag]
        # As in the paper, T1 with its ghosts is at most one cache's worth, and so are all the ghosts together.
        self.num_ghosts[ONCE] = min(self.num_ghosts[ONCE], max(self.cache.capacity - self.num_cached[ONCE], 0.0))
        self.num_ghosts[AGAIN] = min(self.num_ghosts[AGAIN], self.cache.capacity - self.num_ghosts[ONCE])
