"""Stores which blocks each prompt has, in memory that grows with the requests and not with the blocks.

A *chain* is the sequence of a prompt's blocks: a path from the root of the prefix tree. The tree is stored as *lanes*.
A lane is a path without forks, which leaves its parent lane at some depth. A chain is then just two numbers: its last
lane and its length. Block ids are not kept, since only what is shared matters.

    lane 0:  a b c d e      "abcde" is (lane 0, length 5), and "abc" is (lane 0, length 3)
    lane 1:      x y        leaves lane 0 at depth 2, so "abxy" is (lane 1, length 4)

At each fork a lane follows the busiest child, so a chain crosses O(log n) lanes however many turns built it. That
takes knowledge of the whole trace, so lanes are never shown to a policy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.trace import _chains


class Nodes(NamedTuple):
    """The prefix tree as a radix tree, with a node wherever a chain ends or forks.

    Node 0 is the root, and a parent comes before its children.
    """

    parent: np.ndarray
    depth: np.ndarray
    """By node: the blocks from the root to its end."""
    of_chain: np.ndarray
    """By chain: the node at which it ends."""

    def chains(self) -> "Chains":
        """Return the chains, on lanes that follow the busiest child."""
        lane_parent, lane_start, lane = _chains.heavy_lanes(self.parent, self.depth, self.of_chain)
        return Chains(lane_parent, lane_start, lane, self.depth[self.of_chain])

    def least(self, value: np.ndarray) -> np.ndarray:
        """Return, by node, the least `value` among the chains that pass through it. `value` is by chain."""
        return _chains.subtree_minimum(self.parent, self.of_chain, value.astype(np.int32))

    def private_to(self, session: np.ndarray) -> np.ndarray:
        """Return, by node, whether the chains through it are all of one session. The root never counts as private."""
        lowest_session = self.least(session)
        highest_session = -self.least(-session)
        is_private: np.ndarray = lowest_session == highest_session
        is_private[0] = False
        return is_private

    def nearest(self, marked: np.ndarray) -> np.ndarray:
        """Return, by node, the deepest marked node at or above it. The root must be marked."""
        ancestor = np.where(marked, np.arange(len(marked)), self.parent)
        # Each round doubles the distance that has been climbed.
        while (ancestor != ancestor[ancestor]).any():
            ancestor = ancestor[ancestor]
        return ancestor


@dataclass(frozen=True)
class Reuse:
    """The prefix of each chain that earlier requests had sent, cut into spans by the request that used them last."""

    offsets: np.ndarray
    """Request r has the spans `offsets[r]:offsets[r + 1]`, with the shallowest first."""
    earlier: np.ndarray
    """By span: the request that used its blocks last."""
    stop: np.ndarray
    """By span: the depth at which it ends."""

    @cached_property
    def request(self) -> np.ndarray:
        """Return, by span, the request that reuses it."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))

    @cached_property
    def start(self) -> np.ndarray:
        """Return, by span, the depth at which it starts."""
        start = np.zeros_like(self.stop)
        start[1:] = np.where(self.request[1:] == self.request[:-1], self.stop[:-1], 0)
        return start

    @cached_property
    def seen_blocks(self) -> np.ndarray:
        """Return the blocks that each request would hit in an unlimited cache that never expires."""
        return self.deepest(self.stop, 0)

    def deepest(self, values_by_span: np.ndarray, default: int) -> np.ndarray:
        """Return, by request, the value of its deepest span; or `default` if it has none."""
        values = np.full(len(self.offsets) - 1, default, values_by_span.dtype)
        has_spans = np.diff(self.offsets) > 0
        values[has_spans] = values_by_span[self.offsets[1:][has_spans] - 1]
        return values


@dataclass(frozen=True)
class Chains:
    """A chain for each request. All arrays are int32. Lane -1 is the root, and the lane of an empty chain."""

    lane_parent: np.ndarray
    """By lane: the lane that it leaves, which has a lower number."""
    lane_start: np.ndarray
    """By lane: how many blocks lie before its first."""
    lane: np.ndarray
    """By request: the lane of its last block."""
    length: np.ndarray
    """By request: its blocks."""

    def take(self, requests: np.ndarray | slice) -> "Chains":
        """Return the chains of these requests, on the same lanes."""
        return replace(self, lane=self.lane[requests], length=self.length[requests])

    def cut(self, length: np.ndarray) -> "Chains":
        """Return each chain's prefix of the given length, which must not be longer than the chain."""
        length = length.astype(np.int32)
        lane = _chains.lanes_of_prefixes(self.lane_parent, self.lane_start, self.lane, length)
        return replace(self, lane=lane, length=length)

    def followed_by(self, other: "Chains") -> "Chains":
        """Return these chains and then those of `other`, which must lie on the same lanes."""
        lane = np.concatenate([self.lane, other.lane])
        length = np.concatenate([self.length, other.length])
        return replace(self, lane=lane, length=length)

    def nodes(self) -> Nodes:
        """Return the radix tree of these chains."""
        return Nodes(*_chains.nodes(self.lane_parent, self.lane_start, self.lane, self.length))

    def balanced(self) -> "Chains":
        """Return the same chains on new lanes, which follow the busiest child and have no unused part."""
        return self.nodes().chains()

    @cached_property
    def reuse(self) -> Reuse:
        """Return which earlier requests last used each chain's blocks."""
        return Reuse(*_chains.last_users(self.lane_parent, self.lane_start, self.lane, self.length))

    def shared_length(self, one: int, other: int) -> int:
        """Return how many blocks two requests' chains have in common."""
        lane, length = self.lane[one], self.length[one]
        other_lane, other_length = self.lane[other], self.length[other]
        # A lane's number is above its parent's, so the higher of two lanes is never the common ancestor.
        while lane != other_lane:
            if lane > other_lane:
                length = self.lane_start[lane]
                lane = self.lane_parent[lane]
            else:
                other_length = self.lane_start[other_lane]
                other_lane = self.lane_parent[other_lane]
        return int(min(length, other_length))

    def block_ids(self) -> Iterator[np.ndarray]:
        """Yield each chain spelled out, with one number for each distinct block, for tools that work by block."""
        # A lane goes as deep as the last chain that ends on it, or the last lane that leaves it.
        lane_stop = self.lane_start.copy()
        for lanes, depths in ((self.lane, self.length), (self.lane_parent, self.lane_start)):
            np.maximum.at(lane_stop, lanes[lanes >= 0], depths[lanes >= 0])
        # Blocks are numbered lane by lane. A block's id is its depth plus its lane's offset.
        id_offset = (np.cumsum(lane_stop - self.lane_start, dtype=np.int64) - lane_stop).tolist()
        lane_parent = self.lane_parent.tolist()
        lane_start = self.lane_start.tolist()
        for lane, stop in zip(self.lane.tolist(), self.length.tolist(), strict=True):
            ids = np.arange(stop, dtype=np.int64)
            while lane >= 0:
                ids[lane_start[lane] : stop] += id_offset[lane]
                stop = lane_start[lane]
                lane = lane_parent[lane]
            yield ids
