"""The loops behind `chains.py`, which explains chains, lanes and nodes."""

from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport is_sorted, sort
from libcpp.vector cimport vector

import numpy as np


def grouped(const int32_t[::1] keys, Py_ssize_t num_keys):
    """Return the indices that sort `keys` stably, and where each key starts among them. It takes linear time.

    Keys are from 0 to `num_keys` - 1. The offsets have one more entry, which marks the end.
    """
    # Counts are stored two places on. Filling `order` then moves each offset back to its own key's place.
    cdef int64_t[::1] offsets = np.zeros(num_keys + 2, np.int64)
    cdef int64_t[::1] order = np.empty(keys.shape[0], np.int64)
    cdef Py_ssize_t index, key
    for index in range(keys.shape[0]):
        offsets[keys[index] + 2] += 1
    for key in range(num_keys):
        offsets[key + 2] += offsets[key + 1]
    for index in range(keys.shape[0]):
        order[offsets[keys[index] + 1]] = index
        offsets[keys[index] + 1] += 1
    return order.base, offsets.base[:num_keys + 1]


def renumbered(const int32_t[::1] labels, Py_ssize_t num_labels):
    """Return the labels, which are below `num_labels`, numbered anew in the order of their first use."""
    cdef vector[int32_t] new_label = vector[int32_t](num_labels, -1)
    cdef int32_t[::1] result = np.empty(labels.shape[0], np.int32)
    cdef int32_t num_used = 0
    cdef Py_ssize_t index
    for index in range(labels.shape[0]):
        if new_label[labels[index]] < 0:
            new_label[labels[index]] = num_used
            num_used += 1
        result[index] = new_label[labels[index]]
    return result.base


def lanes_of_prefixes(const int32_t[::1] lane_parent, const int32_t[::1] lane_start, const int32_t[::1] lane,
                      const int32_t[::1] length):
    """Return the lane that holds the last block of each chain, once it is cut to `length`."""
    cdef int32_t[::1] result = np.empty(lane.shape[0], np.int32)
    cdef Py_ssize_t request
    cdef int32_t current
    for request in range(lane.shape[0]):
        current = lane[request]
        while current >= 0 and lane_start[current] >= length[request]:
            current = lane_parent[current]
        result[request] = current
    return result.base


def lanes_from_sharing(const int32_t[::1] shared_with, const int32_t[::1] shared_blocks, const int32_t[::1] length):
    """Return the lanes' parents and starts, and each chain's lane.

    Each chain begins with the first `shared_blocks` of the earlier chain `shared_with`, and is new after them.
    """
    cdef int32_t[::1] lane = np.empty(length.shape[0], np.int32)
    cdef vector[int32_t] lane_parent, lane_start
    cdef Py_ssize_t request
    cdef int32_t current
    for request in range(length.shape[0]):
        current = lane[shared_with[request]] if shared_blocks[request] else -1
        while current >= 0 and lane_start[current] >= shared_blocks[request]:
            current = lane_parent[current]
        if length[request] > shared_blocks[request]:
            lane_parent.push_back(current)
            lane_start.push_back(shared_blocks[request])
            current = lane_parent.size() - 1
        lane[request] = current
    return as_array(lane_parent), as_array(lane_start), lane.base


def nodes(const int32_t[::1] lane_parent, const int32_t[::1] lane_start, const int32_t[::1] lane,
          const int32_t[::1] length):
    """Return the radix tree: each node's parent and depth, and each chain's node. Nodes go by lane, then by depth.

    A *cut* is a place on a lane that needs a node. The first cuts are the chains' ends. The others are the forks at
    which lanes leave their parents.
    """
    cdef Py_ssize_t num_chains = lane.shape[0]
    cdef Py_ssize_t num_lanes = lane_parent.shape[0]
    cdef Py_ssize_t num_cuts = num_chains + num_lanes
    cdef Py_ssize_t cut, group
    cdef int64_t depth

    # Group the cuts by lane, as `grouped` does. Group 0 is the root's, which is lane -1.
    cdef int64_t[::1] group_end = np.zeros(num_lanes + 2, np.int64)
    # An entry has a cut's depth in its high half and its number in the low, so that sorting goes by depth.
    cdef int64_t[::1] entries = np.empty(num_cuts + 1, np.int64)
    for cut in range(num_cuts):
        group = 1 + (lane[cut] if cut < num_chains else lane_parent[cut - num_chains])
        group_end[group + 1] += 1
    for group in range(num_lanes + 1):
        group_end[group + 1] += group_end[group]
    for cut in range(num_cuts):
        group = 1 + (lane[cut] if cut < num_chains else lane_parent[cut - num_chains])
        depth = length[cut] if cut < num_chains else lane_start[cut - num_chains]
        entries[group_end[group]] = depth << 32 | cut
        group_end[group] += 1

    # Walk down each lane from the node of its fork, and make a node at each new depth.
    cdef int32_t[::1] node_of_cut = np.empty(num_cuts, np.int32)
    cdef int32_t[::1] node_parent = np.empty(num_cuts + 1, np.int32)
    cdef int32_t[::1] node_depth = np.empty(num_cuts + 1, np.int32)
    cdef Py_ssize_t num_nodes = 1
    cdef Py_ssize_t index = 0
    cdef int32_t node = 0
    node_parent[0] = -1
    node_depth[0] = 0
    for group in range(num_lanes + 1):
        if not is_sorted(&entries[index], &entries[group_end[group]]):
            sort(&entries[index], &entries[group_end[group]])
        if group > 0:
            node = node_of_cut[num_chains + group - 1]
        while index < group_end[group]:
            depth = entries[index] >> 32
            cut = entries[index] & <int64_t>0xFFFFFFFFU
            if depth > node_depth[node]:
                node_parent[num_nodes] = node
                node_depth[num_nodes] = depth
                node = num_nodes
                num_nodes += 1
            node_of_cut[cut] = node
            index += 1
    return node_parent.base[:num_nodes], node_depth.base[:num_nodes], node_of_cut.base[:num_chains]


def heavy_lanes(const int32_t[::1] parent, const int32_t[::1] depth, const int32_t[::1] node_of_chain):
    """Join a radix tree's nodes into lanes along their busiest child, and drop the nodes that no chain uses.

    Return the lanes' parents and starts, and each chain's lane.
    """
    cdef Py_ssize_t num_nodes = parent.shape[0]
    cdef vector[int32_t] chains_through = vector[int32_t](num_nodes, 0)
    cdef vector[int32_t] busiest_child = vector[int32_t](num_nodes, 0)    # 0 for none
    cdef Py_ssize_t node, request
    cdef int32_t above
    for request in range(node_of_chain.shape[0]):
        chains_through[node_of_chain[request]] += 1
    for node in range(num_nodes - 1, 0, -1):
        above = parent[node]
        chains_through[above] += chains_through[node]
        # Every child of the root starts a lane.
        if above and (not busiest_child[above] or chains_through[node] >= chains_through[busiest_child[above]]):
            busiest_child[above] = node

    cdef int32_t[::1] lane_of_node = np.full(num_nodes, -1, np.int32)
    cdef int32_t[::1] lane_parent = np.empty(num_nodes, np.int32)
    cdef int32_t[::1] lane_start = np.empty(num_nodes, np.int32)
    cdef int32_t num_lanes = 0
    for node in range(1, num_nodes):
        if chains_through[node] == 0:
            continue
        above = parent[node]
        if busiest_child[above] == node:
            lane_of_node[node] = lane_of_node[above]
        else:
            lane_parent[num_lanes] = lane_of_node[above]
            lane_start[num_lanes] = depth[above]
            lane_of_node[node] = num_lanes
            num_lanes += 1
    return lane_parent.base[:num_lanes].copy(), lane_start.base[:num_lanes].copy(), lane_of_node.base[node_of_chain]


def subtree_minimum(const int32_t[::1] parent, const int32_t[::1] node_of_chain, const int32_t[::1] value):
    """Return, by node, the least `value` among the chains that pass through it."""
    cdef int32_t[::1] least = np.full(parent.shape[0], np.iinfo(np.int32).max, np.int32)
    cdef Py_ssize_t chain, node
    for chain in range(node_of_chain.shape[0]):
        node = node_of_chain[chain]
        least[node] = min(least[node], value[chain])
    for node in range(parent.shape[0] - 1, 0, -1):
        least[parent[node]] = min(least[parent[node]], least[node])
    return least.base


# A request that was the last to use a lane's blocks, from where the use above it ends down to `depth`.
cdef struct LastUse:
    int32_t depth
    int32_t request
    int64_t next_deeper    # an index into the uses, or -1


def last_users(const int32_t[::1] lane_parent, const int32_t[::1] lane_start, const int32_t[::1] lane,
               const int32_t[::1] length):
    """Cut each chain's known prefix into spans by the request that used them last. Return the fields of `Reuse`.

    Each lane keeps a stack of its last uses. The top one is the newest, and so the shallowest. A request pops the
    uses that it covers, and pushes its own.
    """
    cdef int64_t[::1] offsets = np.zeros(lane.shape[0] + 1, np.int64)
    cdef vector[int32_t] span_user, span_stop
    cdef vector[LastUse] uses
    cdef vector[int64_t] top_use = vector[int64_t](lane_parent.shape[0], -1)
    cdef vector[int32_t] path    # a chain's lanes, from its last up to its first
    cdef Py_ssize_t request, index
    cdef int32_t current, depth, covered_depth
    cdef int64_t use, free_entry
    for request in range(lane.shape[0]):
        path.clear()
        current = lane[request]
        while current >= 0:
            path.push_back(current)
            current = lane_parent[current]

        for index in range(<Py_ssize_t>path.size() - 1, -1, -1):
            current = path[index]
            # The chain follows this lane down to where its next lane leaves, or to its own end.
            depth = lane_start[path[index - 1]] if index else length[request]
            covered_depth = lane_start[current]
            use = top_use[current]
            free_entry = -1
            while use >= 0 and uses[use].depth <= depth:
                covered_depth = uses[use].depth
                add_span(span_user, span_stop, offsets[request], uses[use].request, covered_depth)
                free_entry = use
                use = uses[use].next_deeper
            if use >= 0 and covered_depth < depth:
                add_span(span_user, span_stop, offsets[request], uses[use].request, depth)
            if free_entry < 0:
                free_entry = uses.size()
                uses.resize(free_entry + 1)
            uses[free_entry] = LastUse(depth, request, use)
            top_use[current] = free_entry
        offsets[request + 1] = span_user.size()
    return offsets.base, as_array(span_user), as_array(span_stop)


cdef inline void add_span(vector[int32_t]& span_user, vector[int32_t]& span_stop, size_t first_span,
                          int32_t user, int32_t stop) except *:
    """Add a span to a chain's, which begin at `first_span`. If its last has the same user, lengthen that one."""
    if span_user.size() > first_span and span_user.back() == user:
        span_stop[span_stop.size() - 1] = stop
    else:
        span_user.push_back(user)
        span_stop.push_back(stop)


cdef object as_array(vector[int32_t]& values):
    if values.empty():
        return np.empty(0, np.int32)
    return np.array(<int32_t[:values.size()]>values.data())
