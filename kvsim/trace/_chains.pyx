"""The loops behind `chains.py`, which documents the layout."""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

import numpy as np


def climb(const int32_t[::1] parent, const int32_t[::1] start, const int32_t[::1] lane,
          const int32_t[::1] length):
    """The lane that holds the last block of each chain, once it is cut to `length`."""
    cdef int32_t[::1] result = np.empty(lane.shape[0], np.int32)
    cdef Py_ssize_t request
    cdef int32_t at
    for request in range(lane.shape[0]):
        at = lane[request]
        while at >= 0 and start[at] >= length[request]:
            at = parent[at]
        result[request] = at
    return result.base


def heavy_lanes(const int32_t[::1] parent, const int32_t[::1] depth, const int32_t[::1] node):
    """Join nodes into lanes along their busiest child, dropping the nodes that no chain uses."""
    cdef Py_ssize_t count = parent.shape[0], at, request
    cdef vector[int32_t] weight = vector[int32_t](count, 0)
    cdef vector[int32_t] busiest = vector[int32_t](count, 0)
    cdef int32_t[::1] lane = np.full(count, -1, np.int32)
    cdef int32_t[::1] lane_parent = np.empty(count, np.int32)
    cdef int32_t[::1] lane_start = np.empty(count, np.int32)
    cdef int32_t above, lanes = 0
    for request in range(node.shape[0]):
        weight[node[request]] += 1
    for at in range(count - 1, 0, -1):
        above = parent[at]
        weight[above] += weight[at]
        if above and (not busiest[above] or weight[at] >= weight[busiest[above]]):
            busiest[above] = at
    for at in range(1, count):
        above = parent[at]
        if weight[at] and busiest[above] == at:
            lane[at] = lane[above]
        elif weight[at]:
            lane_parent[lanes] = lane[above]
            lane_start[lanes] = depth[above]
            lane[at] = lanes
            lanes += 1
    return lane_parent.base[:lanes].copy(), lane_start.base[:lanes].copy(), lane.base[node]


def subtree_minimum(const int32_t[::1] parent, const int32_t[::1] node, const int32_t[::1] value):
    """For each node, the least `value` among the chains that pass through it."""
    cdef int32_t[::1] least = np.full(parent.shape[0], np.iinfo(np.int32).max, np.int32)
    cdef Py_ssize_t at
    for at in range(node.shape[0]):
        least[node[at]] = min(least[node[at]], value[at])
    for at in range(parent.shape[0] - 1, 0, -1):
        least[parent[at]] = min(least[parent[at]], least[at])
    return least.base


cdef struct Owner:
    int32_t depth
    int32_t request
    int64_t deeper


cdef inline void add_stretch(vector[int32_t]& earlier, vector[int32_t]& stop, size_t first,
                             int32_t request, int32_t depth) except *:
    if earlier.size() > first and earlier.back() == request:
        stop[stop.size() - 1] = depth
    else:
        earlier.push_back(request)
        stop.push_back(depth)


cdef object as_array(vector[int32_t]& values):
    if values.empty():
        return np.empty(0, np.int32)
    return np.array(<int32_t[:values.size()]>values.data())


def last_users(const int32_t[::1] parent, const int32_t[::1] start, const int32_t[::1] lane,
               const int32_t[::1] length):
    """Cut each chain into stretches by the request that used them last.

    Each lane keeps a stack of owners, shallowest (and so newest) on top. A request pops those it covers.
    """
    cdef int64_t[::1] offsets = np.zeros(lane.shape[0] + 1, np.int64)
    cdef vector[int64_t] top = vector[int64_t](parent.shape[0], -1)
    cdef vector[Owner] owners
    cdef vector[int32_t] path, earlier, stop
    cdef Py_ssize_t request, step
    cdef int32_t at, depth, covered
    cdef int64_t owner, spare
    for request in range(lane.shape[0]):
        path.clear()
        at = lane[request]
        while at >= 0:
            path.push_back(at)
            at = parent[at]
        for step in range(<Py_ssize_t>path.size() - 1, -1, -1):
            at = path[step]
            depth = start[path[step - 1]] if step else length[request]
            covered, owner, spare = start[at], top[at], -1
            while owner >= 0 and owners[owner].depth <= depth:
                covered = owners[owner].depth
                add_stretch(earlier, stop, offsets[request], owners[owner].request, covered)
                spare, owner = owner, owners[owner].deeper
            if owner >= 0 and covered < depth:
                add_stretch(earlier, stop, offsets[request], owners[owner].request, depth)
            if spare < 0:
                spare = owners.size()
                owners.resize(spare + 1)
            owners[spare] = Owner(depth, request, owner)
            top[at] = spare
        offsets[request + 1] = earlier.size()
    return offsets.base, as_array(earlier), as_array(stop)
