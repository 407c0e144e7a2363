"""llm-d's scheduler: pick the replica with the best weighted score for cached prefix, free room and queue length.

Source: llm-d's "precise" profile, from a second-hand description.

Each of the three scores is from 0 to 1, and the parameter of the same name is its weight:
- `prefix` is the share of the prompt's blocks that are on the replica's GPU.
- `room` is the share of the replica's slots that are available.
- `queue` is 1 for the shortest queue and 0 for the longest.

Ties are broken at random. With `estimated=true`, the prefix is the longest that was ever sent to the replica, as in
llm-d's profile of that name.
"""

import random

from kvsim import EngineRequest, PerReplica, Replicas, ReplicaView, Router


class LlmdRouter(Router):
    def __init__(self, prefix: float = 3, room: float = 2, queue: float = 2, estimated: bool = False) -> None:
        self.prefix_weight = prefix
        self.room_weight = room
        self.queue_weight = queue
        self.estimated = estimated

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        num_blocks = max(request.blocks, 1)
        room_scores = self.room_weight * replicas.available / replicas[0].capacity
        queue_scores = self.queue_weight * queue_shortness(replicas.waiting)

        def cost(index: int) -> float:
            replica = replicas[index]
            num_matched = replica.ever_sent(request) if self.estimated else replica.matched(request)
            return -(self.prefix_weight * num_matched / num_blocks + room_scores[index] + queue_scores[index])

        # A replica cannot have cached more than it was sent or wrote. That rules most out with no look at their caches.
        best_prefix_costs = -max(self.prefix_weight, 0) / num_blocks * replicas.ever_held(request)
        lower_bounds = best_prefix_costs - room_scores - queue_scores
        return replicas[random.choice(lower_bounds.least(cost))]


def queue_shortness(queue_lengths: PerReplica) -> PerReplica:
    """Return 1 for the shortest queue, 0 for the longest, and a linear scale between. Equal queues all get 1."""
    longest = queue_lengths.max()
    spread = longest - queue_lengths.min()
    if not spread:
        return queue_lengths * 0 + 1
    return (longest - queue_lengths) / spread
