"""Makes a cache forget what lies past a horizon. `_horizon.pxd` says what is kept."""

from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport Lane, NodeIndex
from kvsim.cache._number_map cimport MapEntry, NumberMap, exchange
from kvsim.cache._records cimport Holding, Node

# Flags by node, or by request counted from the cache's `first_request`.
ctypedef vector[char] Flags


cdef int forget_before(Cache cache, int32_t first_release) except -1:
    # The shortcut for plain LRU leaves recencies out of date, and a cache that logs its departures never takes it.
    if cache.hybrid_info or not cache.recording:
        raise NotImplementedError("only a cache that logs its departures, and has no hybrid blocks, can forget")
    drop_old_leaves(cache, first_release)

    cdef Flags is_remembered = remembered_requests(cache, first_release)
    cdef Flags is_kept = nodes_to_keep(cache, is_remembered)
    free_other_nodes(cache, is_kept, first_release)
    cdef vector[int32_t] new_lanes = drop_other_pieces(cache.index, is_kept)
    move_pinned_marks(cache, new_lanes)
    keep_remembered(&cache.latest_of_session, is_remembered, cache.first_request)
    keep_remembered(&cache.latest_of_agent, is_remembered, cache.first_request)

    # The arrays by release begin at the same number as those by request.
    cdef int32_t first_needed = min(first_release, cache.num_requests)
    cdef int32_t request
    cdef Chain* chain
    for request in range(cache.first_request, cache.num_requests):
        if not is_kept[cache.pins[request].node]:
            cache.pins[request].node = 0
        if not is_remembered[request - cache.first_request]:
            continue
        chain = &cache.holdings[request].chain
        if chain.lane >= 0:
            chain.lane = new_lanes[chain.lane]
        first_needed = min(first_needed, request)
        if cache.requests and cache.requests[request].previous >= 0:
            first_needed = min(first_needed, cache.requests[request].previous)
    cache.oldest_recency = max(cache.oldest_recency, first_release)
    return cache.drop_requests_before(max(first_needed, cache.first_request))


cdef vector[Chain] remembered_chains(Cache cache) except *:
    cdef vector[Chain] chains
    cdef MapEntry lanes
    for lanes in cache.index.own_lane.entries:
        if lanes.key >= 0:
            chains.push_back(Chain(lanes.key, cache.index.pieces[lanes.value].back().stop))
    return chains


cdef int drop_old_leaves(Cache cache, int32_t first_release) except -1:
    """Evict every idle block that was last used before this release."""
    cdef int32_t leaf, node
    for leaf in range(cache.num_nodes):
        node = leaf
        while cache.nodes[node].recency < first_release and cache.forget_leaf(node):
            node = cache.nodes[node].parent
    return 0


cdef Flags remembered_requests(Cache cache, int32_t first_release) except *:
    """Return which requests are running, or were released no earlier than `first_release`."""
    cdef Flags is_remembered = Flags(cache.num_requests - cache.first_request)
    cdef int32_t request, release
    for request in range(cache.first_request, cache.num_requests):
        is_remembered[request - cache.first_request] = not cache.holdings[request].is_released
    for release in range(first_release, cache.num_releases + 1):
        is_remembered[cache.request_by_recency[release] - cache.first_request] = True
    return is_remembered


cdef Flags nodes_to_keep(Cache cache, const Flags& is_remembered) except *:
    """Return which nodes are on the path of a remembered request. Every node that still has a block is."""
    cdef Flags is_kept = Flags(cache.num_nodes)
    cdef Holding* holding
    cdef int32_t request
    is_kept[0] = True
    for request in range(cache.first_request, cache.num_requests):
        if is_remembered[request - cache.first_request]:
            holding = &cache.holdings[request]
            keep_path(cache, &is_kept, cache.index.node_at(holding.chain))
            keep_path(cache, &is_kept, holding.private_node)
    return is_kept


cdef inline void keep_path(Cache cache, Flags* is_kept, int32_t node) noexcept:
    """Flag a node and its ancestors."""
    while not is_kept[0][node]:
        is_kept[0][node] = True
        node = cache.nodes[node].parent


cdef int free_other_nodes(Cache cache, const Flags& is_kept, int32_t first_release) except -1:
    """List the nodes that are not kept as free, and leave no node with the recency of a forgotten release."""
    cdef int32_t node
    cache.free_nodes.clear()
    for node in range(cache.num_nodes):
        if not is_kept[node]:
            cache.nodes[node] = Node(parent=0, start=0, end=0, cached_end=0, children=0, pins=0, recency=0)
            cache.index.set_last_lane(node, -1)
            cache.free_nodes.push_back(node)
        elif cache.nodes[node].recency < first_release:
            # It is no leaf, and gets a later recency before it becomes one.
            cache.nodes[node].recency = 0
    return 0


cdef vector[int32_t] drop_other_pieces(NodeIndex index, const Flags& is_kept) except *:
    """Remove the nodes that are not kept from the index, and renumber its lanes. Return each one's number, or -1."""
    cdef vector[int32_t] new_lanes = vector[int32_t](index.pieces.size(), -1)
    cdef int32_t num_lanes = 0
    cdef Lane old
    cdef size_t lane
    for lane in range(index.pieces.size()):
        while not index.pieces[lane].empty() and not is_kept[index.pieces[lane].back().node]:
            index.pieces[lane].pop_back()
        if index.pieces[lane].empty():
            continue
        # A lane's parent has a lower number, so it has been moved already.
        old = index.table.lanes[lane]
        index.table.lanes[num_lanes] = Lane(new_lanes[old.parent] if old.parent >= 0 else -1, old.start)
        index.pieces[num_lanes].swap(index.pieces[lane])
        new_lanes[lane] = num_lanes
        num_lanes += 1
    index.table.lanes.resize(num_lanes)
    index.pieces.resize(num_lanes)

    cdef MapEntry lanes
    cdef vector[MapEntry] old_entries = take_entries(&index.own_lane)
    for lanes in old_entries:
        if lanes.key >= 0 and new_lanes[lanes.value] >= 0:
            exchange(&index.own_lane, lanes.key, new_lanes[lanes.value])
    return new_lanes


cdef int move_pinned_marks(Cache cache, const vector[int32_t]& new_lanes) except -1:
    """Move the marks of the pinned chains to their lanes' new numbers. A lane that was dropped had none."""
    cdef size_t lane
    for lane in range(cache.pinned.marks.size()):
        if new_lanes[lane] >= 0:
            cache.pinned.marks[new_lanes[lane]].swap(cache.pinned.marks[lane])
    cache.pinned.marks.resize(cache.index.pieces.size())
    return 0


cdef int keep_remembered(NumberMap* latest_requests, const Flags& is_remembered, int32_t first_request) except -1:
    """Remove the sessions or agents whose latest request is not remembered."""
    cdef MapEntry entry
    cdef vector[MapEntry] old_entries = take_entries(latest_requests)
    for entry in old_entries:
        if entry.key >= 0 and is_remembered[entry.value - first_request]:
            exchange(latest_requests, entry.key, entry.value)
    return 0


cdef vector[MapEntry] take_entries(NumberMap* table) except *:
    """Empty a table, and return the entries that it had, the unused ones included."""
    cdef vector[MapEntry] entries
    entries.swap(table.entries)
    table.count = 0
    return entries
