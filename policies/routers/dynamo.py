"""NVIDIA Dynamo's KV router: pick the replica that would have the least work with this request added.

Source: the rule of Dynamo 1.6.1, from a second-hand description.

A replica's cost is the prompt blocks that it would have to compute, plus the distinct blocks of its requests with this
one. A cached block is credited once, by the fastest tier that has it: in full on the GPU, and by `host_credit` or
`disk_credit` below that. Ties are broken at random.
"""

import random

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class DynamoRouter(Router):
    def __init__(self, host_credit: float = 0.75, disk_credit: float = 0.25) -> None:
        self.host_credit = host_credit
        self.disk_credit = disk_credit
        self.max_credit = max(1, host_credit, disk_credit)

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        loads = replicas.blocks_to_compute + replicas.active_blocks_with(request)

        def cost(index: int) -> float:
            return loads[index] - self.credit(request, replicas[index])

        # A replica cannot have cached more than it was sent or wrote. That rules most out with no look at their caches.
        lower_bounds = loads - self.max_credit * replicas.ever_held(request)
        return replicas[random.choice(lower_bounds.least(cost))]

    def credit(self, request: EngineRequest, replica: ReplicaView) -> float:
        """Return the blocks of computation that the replica's caches are taken to save the request."""
        num_matched = replica.matched(request)
        credit: float = num_matched
        num_in_host = replica.matched_in_host(request)
        if num_in_host > num_matched:
            credit += self.host_credit * (num_in_host - num_matched)
            num_matched = num_in_host
        num_on_disk = replica.matched_on_disk(request)
        if num_on_disk > num_matched:
            credit += self.disk_credit * (num_on_disk - num_matched)
        return credit
