"""Counts pinned blocks and finds tree nodes, a lane at a time. `_lanes.pxd` explains what a lane is."""

cimport cython
from libc.stdint cimport int32_t
from libcpp.algorithm cimport upper_bound
from libcpp.vector cimport vector

from kvsim.cache._number_map cimport look_up, number_of


@cython.final
cdef class LaneTable:
    """The parent and the start of each lane."""

    def __init__(self, const int32_t[::1] parent=None, const int32_t[::1] start=None):
        cdef Py_ssize_t lane
        if parent is not None:
            self.lanes.resize(parent.shape[0])
            for lane in range(parent.shape[0]):
                self.lanes[lane] = Lane(parent[lane], start[lane])


@cython.final
cdef class PinnedBlocks:
    """Counts the distinct blocks of a set of pinned chains.

    Each chain puts a mark on its last lane, and each marked lane puts one mark on its parent where it branches off.
    A lane is pinned down to its deepest mark.
    """

    def __init__(self, LaneTable table):
        self.table = table

    cdef int32_t overlap(self, Chain chain) noexcept:
        """Return how many leading blocks of the chain are pinned."""
        while chain.lane >= 0 and (<size_t>chain.lane >= self.marks.size() or self.marks[chain.lane].empty()):
            chain = above(self.table, chain)
        return min(chain.length, self.marks[chain.lane].back()) if chain.lane >= 0 else 0

    cdef int add(self, Chain chain) except -1:
        """Pin a chain."""
        cdef vector[int32_t]* marks
        if self.marks.size() < self.table.lanes.size():
            self.marks.resize(self.table.lanes.size())
        while chain.lane >= 0:
            marks = &self.marks[chain.lane]
            if not marks.empty():
                self.blocks += max(chain.length - marks.back(), 0)
                marks.insert(upper_bound(marks.begin(), marks.end(), chain.length), chain.length)
                break
            # A growing request adds its new mark before it removes the old one, so avoid a reallocation then.
            marks.reserve(4)
            marks.push_back(chain.length)
            self.blocks += chain.length - self.table.lanes[chain.lane].start
            chain = above(self.table, chain)
        return 0

    cdef void remove(self, Chain chain) noexcept:
        """Undo one `add` of this chain."""
        cdef vector[int32_t]* marks
        while chain.lane >= 0:
            marks = &self.marks[chain.lane]
            marks.erase(upper_bound(marks.begin(), marks.end(), chain.length) - 1)
            if not marks.empty():
                self.blocks -= max(chain.length - marks.back(), 0)
                break
            self.blocks -= chain.length - self.table.lanes[chain.lane].start
            chain = above(self.table, chain)


@cython.final
cdef class NodeIndex:
    """Finds the tree node that holds a block.

    `known_prefix` and `add` take chains on the driver's lanes. The other methods take chains on the index's own.
    """

    def __init__(self, LaneTable driver_table):
        self.driver_table = driver_table
        self.table = LaneTable()

    cdef Chain known_prefix(self, Chain driver_chain) noexcept:
        """Return the longest prefix of the chain that has been added, on the index's own lanes."""
        cdef int32_t lane
        while driver_chain.lane >= 0:
            lane = look_up(&self.own_lane, driver_chain.lane)
            if lane >= 0:
                return Chain(lane, min(driver_chain.length, self.pieces[lane].back().stop))
            driver_chain = above(self.driver_table, driver_chain)
        return driver_chain

    cdef Chain driver_chain(self, Chain chain) noexcept:
        """Return the same chain on the driver's lanes."""
        return self.driver_chain_to(self.node_at(chain), chain.length)

    cdef Chain driver_chain_to(self, int32_t node, int32_t depth) noexcept:
        """Return the driver's chain that ends at this depth of a node, or an empty one if no chain has the node."""
        if <size_t>node >= self.last_lane.size() or self.last_lane[node] < 0:
            return Chain(-1, 0)
        return prefix(self.driver_table, Chain(self.last_lane[node], depth), depth)

    cdef int set_last_lane(self, int32_t node, int32_t driver_lane) except -1:
        """Record on which of the driver's lanes a node ends."""
        if <size_t>node >= self.last_lane.size():
            self.last_lane.resize(node + 1, -1)
        self.last_lane[node] = driver_lane
        return 0

    cdef int32_t add(self, Chain driver_chain, int32_t fork, int32_t node) except -2:
        """Record that the blocks past `fork`, where the known prefix ends, belong to `node`.

        Return the index's own number for the chain's lane.
        """
        if driver_chain.length <= fork:
            return look_up(&self.own_lane, driver_chain.lane) if driver_chain.lane >= 0 else -1
        cdef int32_t parent = self.add(above(self.driver_table, driver_chain), fork, node)
        cdef int32_t lane = number_of(&self.own_lane, driver_chain.lane)
        if <size_t>lane == self.pieces.size():
            self.table.lanes.push_back(Lane(parent, self.driver_table.lanes[driver_chain.lane].start))
            self.pieces.resize(lane + 1)
        self.pieces[lane].push_back(Piece(driver_chain.length, node))
        self.set_last_lane(node, driver_chain.lane)
        return lane

    cdef inline size_t piece_at(self, Chain chain) noexcept:
        """Return which piece of its lane holds the chain's last block."""
        cdef const Piece* pieces = self.pieces[chain.lane].data()
        cdef size_t low = 0
        cdef size_t high = self.pieces[chain.lane].size() - 1
        cdef size_t middle
        while low < high:
            middle = (low + high) // 2
            if pieces[middle].stop < chain.length:
                low = middle + 1
            else:
                high = middle
        return low

    cdef int32_t node_at(self, Chain chain) noexcept:
        """Return the node that holds the chain's last block, or the root for an empty chain."""
        return self.pieces[chain.lane][self.piece_at(chain)].node if chain.lane >= 0 else 0

    cdef int32_t resident(self, Chain chain, const Node* nodes) noexcept:
        """Return how many leading blocks of the chain are cached."""
        # Climb to the deepest lane whose first block is cached, and then search its pieces.
        while chain.lane >= 0:
            if nodes[self.pieces[chain.lane][0].node].cached_end > self.table.lanes[chain.lane].start:
                break
            chain = above(self.table, chain)
        if chain.lane < 0:
            return 0
        cdef const Piece* pieces = self.pieces[chain.lane].data()
        cdef size_t low = 0
        cdef size_t high = self.pieces[chain.lane].size() - 1
        cdef size_t middle
        while low < high:
            middle = (low + high + 1) // 2
            if nodes[pieces[middle].node].cached_end > pieces[middle - 1].stop:
                low = middle
            else:
                high = middle - 1
        return min(chain.length, nodes[pieces[low].node].cached_end)

    cdef int split(self, Chain chain, int32_t start, int32_t upper) except -1:
        """Record that the chain's blocks past depth `start`, which were all in one node, now belong to `upper`."""
        cdef vector[Piece]* pieces = &self.pieces[chain.lane]
        cdef size_t piece = self.piece_at(chain)
        self.set_last_lane(upper, self.driver_chain_to(pieces[0][piece].node, chain.length).lane)
        if pieces[0][piece].stop > chain.length:
            pieces.insert(pieces.begin() + piece, Piece(chain.length, upper))
        else:
            pieces[0][piece].node = upper
        chain = above(self.table, chain)
        while chain.length > start:
            # A node that continues on another lane is this lane's last piece: a later piece would have split it.
            self.pieces[chain.lane].back().node = upper
            chain = above(self.table, chain)
        return 0
