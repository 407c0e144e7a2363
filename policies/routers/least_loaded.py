"""Least loaded: pick the replica with the fewest waiting and running requests, and the first of them on a tie."""

from kvsim import EngineRequest, Replicas, ReplicaView


def route(request: EngineRequest, replicas: Replicas) -> ReplicaView:
    return replicas[replicas.load.argmin()]
