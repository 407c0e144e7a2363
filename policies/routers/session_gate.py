"""The admission rule `session-gate`, applied in the router, so that the engines behind it need no change.

Source: kvsim's own. `admission/session_gate.py` describes the rule, and `_gate.py` what a gateway must know for it.

New sessions wait in one queue. Each goes to the replica with the most room, and then stays there. The router looks at
a replica again when one of its requests is held or finishes, and at all the replicas every 5 s.
"""

import math
from collections import OrderedDict
from collections.abc import Collection

from kvsim import EngineRequest, Replicas, ReplicaView, Router
from kvsim.policies._gate import Gate

FULL_CHECK_SECONDS = 5.0


class SessionGateRouter(Router):
    def __init__(self) -> None:
        self.gates: list[Gate] = []  # one for each replica, made at the first arrival
        self.gate_of_session: dict[int, Gate] = {}
        # The requests of each session that waits to begin, in the order in which the sessions arrived.
        self.new_sessions: OrderedDict[int, list[EngineRequest]] = OrderedDict()
        self.gates_to_check: list[Gate] = []
        self.next_full_check = -math.inf

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView | None:
        if not self.gates:
            self.gates = [Gate(replica) for replica in replicas]
        gate = self.gate_of_session.get(request.session)
        if gate is None:
            if not self.new_sessions:
                self.gates_to_check += self.gates
            self.new_sessions.setdefault(request.session, []).append(request)
            return None
        gate.add_turn(request)
        if gate.is_cached(request):
            gate.start(request)
            return gate.replica
        self.gates_to_check.append(gate)
        return None

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        gate = self.gates[replica.index]
        gate.finish(request)
        if gate.held_turns or self.new_sessions:
            self.gates_to_check.append(gate)

    def route_held(
        self, held: Collection[EngineRequest], replicas: Replicas
    ) -> tuple[EngineRequest, ReplicaView] | float:
        now = replicas[0].now
        if now >= self.next_full_check:
            self.gates_to_check = list(self.gates)
            self.next_full_check = now + FULL_CHECK_SECONDS

        # A held turn goes before any new session.
        roomiest_gate = None
        most_room = -math.inf
        for gate in self.gates_to_check:
            if gate.held_turns:
                turn_or_time = gate.next_turn()
                if not isinstance(turn_or_time, float):
                    gate.start(turn_or_time)
                    return turn_or_time, gate.replica
            elif self.new_sessions:
                room, _ = gate.room_for_new_session()
                if room > most_room:
                    roomiest_gate = gate
                    most_room = room

        if roomiest_gate is not None:
            first_request = next(iter(self.new_sessions.values()))[0]
            if first_request.blocks <= most_room:
                self.begin_next_session(roomiest_gate)
                return first_request, roomiest_gate.replica
        self.gates_to_check.clear()
        return self.next_full_check

    def begin_next_session(self, gate: Gate) -> None:
        """Give the session that has waited longest to a replica's gate, and count its first request as started."""
        session, requests = self.new_sessions.popitem(last=False)
        self.gate_of_session[session] = gate
        for request in requests:
            gate.add_turn(request)
        gate.start(requests[0])
