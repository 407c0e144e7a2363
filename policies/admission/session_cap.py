"""A constant cap on live sessions, as any gateway can set: the baseline for a cleverer rule.

Rule: at most `sessions` are live on a replica, and the others wait to start, first come, first served. Nobody says
that a session has ended, so it is live until it has been silent for `silence` seconds: just over the default
`--max-gap`. One that comes back later waits again.
"""

import math

from kvsim import Admission, EngineRequest, ReplicaView


class SessionCap(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self, sessions: int = 8, silence: float = 310.0) -> None:
        if not (sessions >= 1 and 0 <= silence <= 1e8):
            raise ValueError("sessions must be at least 1, and silence from 0 to 1e8 seconds")
        self.sessions, self.silence = sessions, silence
        self.live: dict[int, int] = {}  # each session's waiting and running requests
        self.leaves: dict[int, float] = {}  # when each silent one stops being live, in order
        self.turns: list[EngineRequest] = []
        self.starts: dict[int, list[EngineRequest]] = {}  # by session, in order

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.forget_those_gone(replica.now)
        if request.session in self.live:
            self.live[request.session] += 1
            self.leaves.pop(request.session, None)
            self.turns.append(request)
        else:
            self.starts.setdefault(request.session, []).append(request)

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if requests := self.starts.pop(request.session, None):
            self.live[request.session] = len(requests)
            self.turns = sorted(self.turns + requests, key=lambda each: each.index)
        self.turns.remove(request)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.live[request.session] -= 1
        if not self.live[request.session]:
            self.leaves[request.session] = replica.now + self.silence

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        next_to_leave = self.forget_those_gone(replica.now)
        if len(self.live) + 1 <= self.sessions:
            return waiting[0]
        return self.turns[0] if self.turns else next_to_leave

    def forget_those_gone(self, now: float) -> float:
        """Returns when the next one goes."""
        while self.leaves:
            session = next(iter(self.leaves))
            if self.leaves[session] > now:
                return self.leaves[session]
            del self.leaves[session], self.live[session]
        return math.inf
