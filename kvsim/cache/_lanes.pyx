"""Questions about whole chains, answered by lane. `_lanes.pxd` explains the idea."""

cimport cython
from libc.stdint cimport int32_t
from libcpp.algorithm cimport upper_bound
from libcpp.vector cimport vector

from kvsim.cache._number_map cimport look_up, number_of


@cython.final
cdef class LaneTable:
    def __init__(self, const int32_t[::1] parent=None, const int32_t[::1] start=None):
        cdef Py_ssize_t lane
        if parent is not None:
            self.lanes.resize(parent.shape[0])
            for lane in range(parent.shape[0]):
                self.lanes[lane] = Lane(parent[lane], start[lane])


@cython.final
cdef class PinnedBlocks:
    """The union of the pinned chains, as sorted depths on each lane.

    A lane is pinned down to its deepest mark, and a pinned lane holds one mark on its parent.
    """

    def __init__(self, LaneTable table):
        self.table = table

    cdef int32_t overlap(self, Chain chain) noexcept:
        while chain.lane >= 0 and (<size_t>chain.lane >= self.marks.size() or self.marks[chain.lane].empty()):
            chain = above(self.table, chain)
        return min(chain.length, self.marks[chain.lane].back()) if chain.lane >= 0 else 0

    cdef int add(self, Chain chain) except -1:
        cdef vector[int32_t]* marks
        if self.marks.size() < self.table.lanes.size():
            self.marks.resize(self.table.lanes.size())
        while chain.lane >= 0:
            marks = &self.marks[chain.lane]
            if not marks.empty():
                self.blocks += max(chain.length - marks.back(), 0)
                marks.insert(upper_bound(marks.begin(), marks.end(), chain.length), chain.length)
                break
            # Room for a second mark, which a chain that grows sets before it lifts the first.
            marks.reserve(4)
            marks.push_back(chain.length)
            self.blocks += chain.length - self.table.lanes[chain.lane].start
            chain = above(self.table, chain)
        return 0

    cdef void remove(self, Chain chain) noexcept:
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
cdef class RunIndex:
    """Finds the run that holds a block. `known` and `add` take the driver's lanes, and the rest the index's own."""

    def __init__(self, LaneTable named):
        self.named, self.table = named, LaneTable()

    cdef Chain known(self, Chain named) noexcept:
        """The longest prefix that has been added."""
        cdef int32_t lane
        while named.lane >= 0:
            lane = look_up(&self.own_lane, named.lane)
            if lane >= 0:
                return Chain(lane, min(named.length, self.pieces[lane].back().stop))
            named = above(self.named, named)
        return named

    cdef int32_t add(self, Chain named, int32_t fork, int32_t run) except -2:
        """Give the blocks past `fork`, where the known prefix ends, to `run`. Returns the index's own lane."""
        if named.length <= fork:
            return look_up(&self.own_lane, named.lane) if named.lane >= 0 else -1
        cdef int32_t parent = self.add(above(self.named, named), fork, run)
        cdef int32_t lane = number_of(&self.own_lane, named.lane)
        if <size_t>lane == self.pieces.size():
            self.table.lanes.push_back(Lane(parent, self.named.lanes[named.lane].start))
            self.pieces.resize(lane + 1)
        self.pieces[lane].push_back(Piece(named.length, run))
        return lane

    cdef inline size_t piece_at(self, Chain chain) noexcept:
        cdef const Piece* pieces = self.pieces[chain.lane].data()
        cdef size_t low = 0, high = self.pieces[chain.lane].size() - 1, middle
        while low < high:
            middle = (low + high) // 2
            if pieces[middle].stop < chain.length:
                low = middle + 1
            else:
                high = middle
        return low

    cdef int32_t run_at(self, Chain chain) noexcept:
        return self.pieces[chain.lane][self.piece_at(chain)].run if chain.lane >= 0 else 0

    cdef int32_t resident(self, Chain chain, const Run* runs) noexcept:
        """The length of the resident prefix."""
        while chain.lane >= 0 and runs[self.pieces[chain.lane][0].run].top <= self.table.lanes[chain.lane].start:
            chain = above(self.table, chain)
        if chain.lane < 0:
            return 0
        cdef const Piece* pieces = self.pieces[chain.lane].data()
        cdef size_t low = 0, high = self.pieces[chain.lane].size() - 1, middle
        while low < high:
            middle = (low + high + 1) // 2
            if runs[pieces[middle].run].top > pieces[middle - 1].stop:
                low = middle
            else:
                high = middle - 1
        return min(chain.length, runs[pieces[low].run].top)

    cdef int split(self, Chain chain, int32_t start, int32_t upper) except -1:
        """Give the chain's blocks past `start`, all of one run, to `upper`."""
        cdef vector[Piece]* pieces = &self.pieces[chain.lane]
        cdef size_t at = self.piece_at(chain)
        if pieces[0][at].stop > chain.length:
            pieces.insert(pieces.begin() + at, Piece(chain.length, upper))
        else:
            pieces[0][at].run = upper
        chain = above(self.table, chain)
        while chain.length > start:
            # A run that leaves a lane is its last piece: anything further along would have split it there.
            self.pieces[chain.lane].back().run = upper
            chain = above(self.table, chain)
        return 0
