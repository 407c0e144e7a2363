"""S3-FIFO: new blocks wait in a small FIFO queue, and only those that are hit there enter the main one.

Source: Yang et al., "FIFO queues are all you need for cache eviction", SOSP 2023.

The small queue has the share `small` of the cache. At its head, blocks with at least `promote` hits move to the main
queue, and the rest are evicted and remembered as "ghosts". A ghost that is requested again enters the main queue
directly. At the head of the main queue, a block goes round again once for each hit, up to three times.

In a prefix tree, a queue's size counts all its blocks, but only leaves can be evicted. If the right queue has no leaf,
the other gives one. A node moves as a whole, and a promoted leaf takes its ancestors along, with their hits unspent. An
evicted node stays a ghost until the small queue has lost as many further blocks as the main queue has room for.
"""

from kvsim import Leaf, Policy, Request

SMALL = 1
MAIN = 2
MAX_ROUNDS = 3


class S3FIFO(Policy):
    """Keeps three notes on each node.

    `tag` is its queue, and `value` is its position there. In the main queue, `stamp` is the number of hits that it has
    spent on going round again. For a ghost, `stamp` is what `num_evicted_from_small` was at its eviction.
    """

    compile_above = 50_000

    def __init__(self, small: float = 0.1, promote: int = 2) -> None:
        self.small_share = float(small)
        self.hits_to_promote = promote
        self.num_small_blocks = 0
        self.num_arriving = 0  # the blocks that the latest request is adding to the small queue
        self.num_evicted_from_small = 0
        self.tail_position = 0

    def on_arrival(self, request: Request) -> None:
        """Put each node that missed at the tail of a queue. One that is still partly cached keeps its place."""
        self.num_arriving = 0
        self.tail_position += 1
        node = request.leaf
        while node.id and node.depth > request.hit_blocks:
            num_missed = node.depth - max(node.start, request.hit_blocks)
            if num_missed == node.size:
                self.enqueue(node, MAIN if self.is_ghost(node) else SMALL)
            if node.tag == SMALL:
                self.num_arriving += num_missed
            node = node.parent
        self.num_small_blocks += self.num_arriving

    def is_ghost(self, node: Leaf) -> bool:
        """Return whether an uncached node was evicted from the small queue recently enough to be remembered."""
        main_capacity = (1 - self.small_share) * self.cache.capacity
        return node.tag == SMALL and self.num_evicted_from_small - node.stamp < main_capacity

    def enqueue(self, node: Leaf, queue: int) -> None:
        """Note that the node is at the tail of a queue, with none of its hits spent."""
        node.tag = queue
        node.value = self.tail_position
        node.stamp = 0

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        # A replay shows no node on arrival if a prompt has no full block, so its answer may have no queue yet.
        if not leaf.tag:
            self.enqueue(leaf, SMALL)
        if leaf.tag == SMALL:
            self.num_small_blocks += blocks

    def queue(self, leaf: Leaf) -> int:
        return leaf.tag

    def priority(self, leaf: Leaf) -> float:
        return leaf.value

    def choose(self) -> Leaf:
        while True:
            # In the paper, the blocks for which room is being made are not in the small queue yet.
            small_is_full = self.num_small_blocks - self.num_arriving >= self.small_share * self.cache.capacity
            if self.cache.count(SMALL) > 0 and (small_is_full or not self.cache.count(MAIN)):
                leaf = self.cache.first(SMALL)
                if leaf.hits < self.hits_to_promote:
                    return leaf
                self.send_to_main_tail(leaf, 0.0)
            else:
                leaf = self.cache.first(MAIN)
                rounds_left = min(leaf.hits - leaf.stamp, MAX_ROUNDS)
                if rounds_left <= 0:
                    return leaf
                self.send_to_main_tail(leaf, rounds_left - 1)

    def send_to_main_tail(self, leaf: Leaf, rounds_left: float) -> None:
        """Move a leaf to the tail of the main queue, along with any of its ancestors that are in the small one."""
        self.tail_position += 1
        node = leaf
        while node.id and node.tag == SMALL:
            self.num_small_blocks -= node.size
            self.enqueue(node, MAIN)
            node = node.parent
        leaf.value = self.tail_position
        leaf.stamp = leaf.hits - rounds_left
        leaf.place(MAIN, leaf.value)

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        if leaf.tag == SMALL:
            self.num_small_blocks -= blocks
            self.num_evicted_from_small += blocks
            leaf.stamp = self.num_evicted_from_small
