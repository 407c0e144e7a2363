"""NVIDIA Dynamo's KV router.

Source: the rule of Dynamo 1.6.1, from a second-hand description.
Rule: the least sum of the prompt blocks that the replica would have to compute, and the distinct blocks of its
requests with this one. A matched block is credited once, by the fastest tier that has it. Ties are random.
"""

import random

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class DynamoRouter(Router):
    def __init__(self, host_credit: float = 0.75, disk_credit: float = 0.25) -> None:
        self.host_credit, self.disk_credit = host_credit, disk_credit
        self.most_credit = max(1, host_credit, disk_credit)

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        loads = replicas.blocks_to_compute + replicas.active_blocks_with(request)
        # A replica holds no more than it was sent, which rules most of them out without a look at their caches.
        at_best = loads - self.most_credit * replicas.ever_sent(request)
        return replicas[random.choice(at_best.least(lambda at: loads[at] - self.credit(request, replicas[at])))]

    def credit(self, request: EngineRequest, replica: ReplicaView) -> float:
        credit: float
        credit = matched = replica.matched(request)
        if (in_host := replica.matched_in_host(request)) > matched:
            credit, matched = credit + self.host_credit * (in_host - matched), in_host
        if (on_disk := replica.matched_on_disk(request)) > matched:
            credit += self.disk_credit * (on_disk - matched)
        return credit
