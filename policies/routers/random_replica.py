"""A replica at random, by `--seed`. Its name is `random`; the file has another so that it shadows no module."""

import random

from kvsim import EngineRequest, Replicas, ReplicaView


def route(request: EngineRequest, replicas: Replicas) -> ReplicaView:
    return random.choice(replicas)
