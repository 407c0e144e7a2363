"""Random routing: pick a replica uniformly at random, by `--seed`.

The router's name is `random`. The file has another name so that it does not shadow Python's `random` module.
"""

import random

from kvsim import EngineRequest, Replicas, ReplicaView


def route(request: EngineRequest, replicas: Replicas) -> ReplicaView:
    return random.choice(replicas)
