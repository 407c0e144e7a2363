"""The admission rule `session-gate`, run in the router, in front of engines that know nothing of it.

Source: kvsim's own. `admission/session_gate.py` has the rule, and `_gate.py` what a gateway must know for it.
Rule: new sessions wait in one queue, for the replica with the most room, and stay there. A replica is looked at when
one of its requests is held or finishes, and all of them every 5 s.
"""

import math
from collections import OrderedDict
from collections.abc import Collection

from kvsim import EngineRequest, Replicas, ReplicaView, Router
from kvsim.policies._gate import Gate

INTERVAL = 5.0


class SessionGateRouter(Router):
    def __init__(self) -> None:
        self.gates: list[Gate] = []
        self.homes: dict[int, Gate] = {}  # by session
        self.starts: OrderedDict[int, list[EngineRequest]] = OrderedDict()  # by session
        self.changed: list[Gate] = []
        self.next_round = -math.inf

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView | None:
        self.gates = self.gates or [Gate(replica) for replica in replicas]
        if (gate := self.homes.get(request.session)) is None:
            self.changed += [] if self.starts else self.gates
            self.starts.setdefault(request.session, []).append(request)
            return None
        gate.add_turn(request)
        if gate.is_cached(request):
            gate.start(request)
            return gate.replica
        self.changed.append(gate)
        return None

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        gate = self.gates[replica.index]
        gate.finish(request)
        if gate.turns or self.starts:
            self.changed.append(gate)

    def route_held(
        self, held: Collection[EngineRequest], replicas: Replicas
    ) -> tuple[EngineRequest, ReplicaView] | float:
        if replicas[0].now >= self.next_round:
            self.changed, self.next_round = list(self.gates), replicas[0].now + INTERVAL
        roomiest, most = None, -math.inf
        for gate in self.changed:
            if gate.turns:
                if not isinstance(turn := gate.next_turn(), float):
                    return self.let_go(turn, gate)
            elif self.starts and (room := gate.room()[0]) > most:
                roomiest, most = gate, room
        if roomiest and next(iter(self.starts.values()))[0].blocks <= most:
            session, requests = self.starts.popitem(last=False)
            self.homes[session] = roomiest
            for request in requests:
                roomiest.add_turn(request)
            return self.let_go(requests[0], roomiest)
        self.changed.clear()
        return self.next_round

    @staticmethod
    def let_go(request: EngineRequest, gate: Gate) -> tuple[EngineRequest, ReplicaView]:
        gate.start(request)
        return request, gate.replica
