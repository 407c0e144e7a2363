"""Lays prompts out on lanes, from their block hashes. `_prompts.pxd` explains how."""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport int32_t, uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport Lane, above, prefix


@cython.final
cdef class PromptIndex:
    """The tree of the prompts that a server remembers."""

    def __init__(self):
        self.table = LaneTable()
        self.last_users = []
        self.cached_hashes = []

    cdef Chain known_prefix(self, list hashes, int32_t length) except *:
        """Return the longest prefix of the first `length` hashes that some remembered prompt has."""
        cdef Chain chain = Chain(-1, 0)
        cdef unordered_map[uint64_t, int32_t].iterator entry
        cdef int32_t lane, start, low, high, middle
        while chain.length < length:
            entry = self.lane_by_first_id.find(id_at(hashes, chain.length))
            if entry == self.lane_by_first_id.end():
                break
            lane = dereference(entry).second
            start = self.table.lanes[lane].start
            if self.table.lanes[lane].parent != chain.lane or start != chain.length:
                # Another block has the same id.
                break
            low = start + 1
            high = min(length, start + <int32_t>self.ids[lane].size())
            while low < high:
                middle = (low + high + 1) // 2
                if self.ids[lane][middle - 1 - start] == id_at(hashes, middle - 1):
                    low = middle
                else:
                    high = middle - 1
            chain = Chain(lane, low)
        return chain

    cdef Chain add(self, Chain known, list hashes, int32_t length) except *:
        """Remember a prompt whose `known_prefix` is `known`, and return its chain."""
        if known.length == length:
            return known
        cdef int32_t lane = known.lane
        cdef int32_t position
        if lane < 0 or self.table.lanes[lane].start + <int32_t>self.ids[lane].size() > known.length:
            lane = new_lane(self, known)
            self.lane_by_first_id[id_at(hashes, known.length)] = lane
            self.ids[lane].reserve(length - known.length)
        for position in range(known.length, length):
            self.ids[lane].push_back(id_at(hashes, position))
        return Chain(lane, length)

    cdef uint64_t last_id(self, Chain chain) noexcept:
        """Return the id of the chain's last block, or 0 if it is empty."""
        return self.ids[chain.lane][chain.length - 1 - self.table.lanes[chain.lane].start] if chain.lane >= 0 else 0

    cdef bint still_has(self, Chain chain, uint64_t last_id) noexcept:
        """Return whether a chain from long ago, which ended with this id, still stands for the same blocks."""
        if chain.lane < 0:
            return True
        cdef int32_t num_on_lane = chain.length - self.table.lanes[chain.lane].start
        return 0 < num_on_lane <= <int32_t>self.ids[chain.lane].size() and self.last_id(chain) == last_id

    cdef list short_hashes(self, Chain chain):
        """Return the id of each of the chain's blocks, as 8 bytes."""
        cdef list hashes = []
        cdef uint64_t block_id
        while chain.length:
            block_id = self.last_id(chain)
            hashes.append((<char*>&block_id)[:sizeof(block_id)])
            chain = prefix(self.table, chain, chain.length - 1)
        hashes.reverse()
        return hashes

    cdef int keep_hashes(self, Chain chain, list hashes) except -1:
        """Note the hashes of the chain's last blocks, which have been cached."""
        cdef int32_t start = chain.length - len(hashes)
        cdef int32_t lane_start, first
        cdef list kept
        while chain.length > start:
            if self.cached_hashes[chain.lane] is None:
                self.cached_hashes[chain.lane] = []
            kept = self.cached_hashes[chain.lane]
            lane_start = self.table.lanes[chain.lane].start
            first = max(start, lane_start)
            kept += [None] * (first - lane_start - len(kept))
            kept[first - lane_start:chain.length - lane_start] = hashes[first - start:chain.length - start]
            chain = above(self.table, chain)
        return 0

    cdef list take_hashes(self, Chain chain, int32_t start):
        """Remove the hashes of the chain's blocks past depth `start`, which were evicted. Return them deepest first."""
        cdef list hashes = []
        cdef list kept
        while chain.length > start:
            kept = self.cached_hashes[chain.lane]
            while kept and self.table.lanes[chain.lane].start + len(kept) > start:
                block_hash = kept.pop()
                if block_hash is not None:
                    hashes.append(block_hash)
            chain = above(self.table, chain)
        return hashes

    cdef int drop_all_hashes(self) except -1:
        """Note that no block is cached."""
        self.cached_hashes = [None] * self.ids.size()
        return 0

    cdef tuple replace_last_user(self, Chain chain, object user):
        """Make `user` the last user of the chain's blocks.

        Return how many leading blocks had a user before, and the last user of the deepest of those, or None.
        """
        cdef int32_t num_shared = 0
        cdef list users
        last_user = None
        while chain.lane >= 0:
            if self.last_users[chain.lane] is None:
                self.last_users[chain.lane] = []
            users = self.last_users[chain.lane]
            if users and not num_shared:
                num_shared = min(chain.length, users[0][0])
                while users[len(users) - 1][0] < num_shared:
                    users.pop()
                last_user = users[len(users) - 1][1]
            while users and users[len(users) - 1][0] <= chain.length:
                users.pop()
            users.append((chain.length, user))
            chain = above(self.table, chain)
        return num_shared, last_user

    cdef int keep_only(self, const vector[Chain]& chains) except -1:
        """Forget every block that is on none of these chains. Later prompts take over the lanes that this empties."""
        cdef vector[int32_t] kept_depth = vector[int32_t](self.ids.size())
        cdef Chain chain
        cdef bint was_reached
        cdef size_t index
        for index in range(chains.size()):
            chain = chains[index]
            while chain.lane >= 0:
                was_reached = kept_depth[chain.lane] > 0
                kept_depth[chain.lane] = max(kept_depth[chain.lane], chain.length)
                if was_reached:
                    break
                chain = above(self.table, chain)
        for index in range(self.ids.size()):
            if kept_depth[index]:
                shorten_lane(self, index, kept_depth[index])
            elif not self.ids[index].empty():
                free_lane(self, index)
        return 0


cdef int32_t new_lane(PromptIndex index, Chain fork) except -1:
    """Return an empty lane that branches off at the end of this chain."""
    if index.free_lanes.empty():
        index.free_lanes.push_back(index.ids.size())
        index.ids.resize(index.ids.size() + 1)
        index.table.lanes.resize(index.ids.size())
        index.last_users.append(None)
        index.cached_hashes.append(None)
    cdef int32_t lane = index.free_lanes.back()
    index.free_lanes.pop_back()
    index.table.lanes[lane] = Lane(fork.lane, fork.length)
    return lane


cdef int shorten_lane(PromptIndex index, int32_t lane, int32_t depth) except -1:
    """Forget a lane's blocks past this depth, and who used them."""
    cdef size_t num_kept = depth - index.table.lanes[lane].start
    if num_kept == index.ids[lane].size():
        return 0
    index.ids[lane].resize(num_kept)
    index.ids[lane].shrink_to_fit()
    cdef list users = index.last_users[lane]
    if users:
        while len(users) > 1 and users[1][0] >= depth:
            del users[0]
        users[0] = (min(users[0][0], depth), users[0][1])
    return 0


cdef int free_lane(PromptIndex index, int32_t lane) except -1:
    """Forget a whole lane."""
    index.lane_by_first_id.erase(index.ids[lane][0])
    index.ids[lane].clear()
    index.ids[lane].shrink_to_fit()
    index.last_users[lane] = None
    index.cached_hashes[lane] = None
    index.free_lanes.push_back(lane)
    return 0
