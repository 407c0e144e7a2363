"""Allow at most `sessions` live sessions on a replica. Others wait to begin, first come, first served.

Source: a limit that any gateway can set. It is the baseline against which cleverer rules are judged.

A rule is never told that a session has ended, so a session is live until it has been silent for `silence` seconds. The
default is just over that of `--max-gap`. A session that comes back after that has to wait again.
"""

import math

from kvsim import Admission, EngineRequest, ReplicaView


class SessionCap(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self, sessions: int = 8, silence: float = 310.0) -> None:
        if not (sessions >= 1 and 0 <= silence <= 1e8):
            raise ValueError("sessions must be at least 1, and silence from 0 to 1e8 seconds")
        self.max_sessions = sessions
        self.silence = silence
        self.live_sessions: dict[int, int] = {}  # the number of waiting and running requests of each
        self.expiry_times: dict[int, float] = {}  # when each silent session stops being live, soonest first
        self.live_requests: list[EngineRequest] = []  # the waiting requests of live sessions, in order of arrival
        self.new_sessions: dict[int, list[EngineRequest]] = {}  # the requests of each session that waits to begin

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.expire_sessions(replica.now)
        if request.session in self.live_sessions:
            self.live_sessions[request.session] += 1
            self.expiry_times.pop(request.session, None)
            self.live_requests.append(request)
        else:
            self.new_sessions.setdefault(request.session, []).append(request)

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request.session in self.new_sessions:
            requests = self.new_sessions.pop(request.session)
            self.live_sessions[request.session] = len(requests)
            self.live_requests = sorted(self.live_requests + requests, key=lambda waiting: waiting.index)
        self.live_requests.remove(request)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.live_sessions[request.session] -= 1
        if self.live_sessions[request.session] == 0:
            self.expiry_times[request.session] = replica.now + self.silence

    def on_abort(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request.session in self.new_sessions:
            self.new_sessions[request.session].remove(request)
            if not self.new_sessions[request.session]:
                del self.new_sessions[request.session]
        else:
            self.live_requests.remove(request)
            self.on_finish(request, replica)

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        next_expiry = self.expire_sessions(replica.now)
        if len(self.live_sessions) + 1 <= self.max_sessions:
            return waiting[0]
        return self.live_requests[0] if self.live_requests else next_expiry

    def expire_sessions(self, now: float) -> float:
        """Drop the sessions that have been silent for too long, and return when the next one will have been."""
        while self.expiry_times:
            session = next(iter(self.expiry_times))
            if self.expiry_times[session] > now:
                return self.expiry_times[session]
            del self.expiry_times[session]
            del self.live_sessions[session]
        return math.inf
