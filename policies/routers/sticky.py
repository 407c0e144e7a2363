"""The replica that was least loaded at the session's first request. Subagents follow their session."""

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class Sticky(Router):
    def __init__(self) -> None:
        self.home: dict[int, ReplicaView] = {}

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        if request.session not in self.home:
            self.home[request.session] = replicas[replicas.load.argmin()]
        return self.home[request.session]
