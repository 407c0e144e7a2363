"""Sticky sessions: send all of a session's requests to the replica that was least loaded when the session began.

Subagents belong to their parent's session, so they go to the same replica.
"""

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class Sticky(Router):
    def __init__(self) -> None:
        self.replica_of_session: dict[int, ReplicaView] = {}

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        if request.session not in self.replica_of_session:
            self.replica_of_session[request.session] = replicas[replicas.load.argmin()]
        return self.replica_of_session[request.session]
