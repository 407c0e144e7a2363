"""Past the cliff somebody must wait, so let it be a session that has not begun.

Source: kvsim's own. `_gate.py` has the accounts, which the router of the same name shares.

Rule: sessions begin in their order of arrival, while no turn waits and the live contexts, with the new one, fit in
1.15 caches, or in as much as they were last seen to have cached. An agent is live while it has a request, and then
for as long as most agents that were silent so long came back: up to 310 s or six *refills*, and not at all on one-off
traffic. A refill is the time to compute a whole cache. Both are learned. A turn that is half cached starts at once.
Any other waits until it fits beside the running requests and the agents that finished in the last 1.5 refills or two
minutes, for at most 100 s. Cached turns and the engine's own queue come on top of that.

The constants were chosen on the two thirds of claude-code's sessions that `trace.split()` gives first, with seeds 0
to 3, and on synthetic sessions. On the first, holding no turn served 13% fewer requests, and forgetting an agent
after 100 s served 23% fewer even with no overbooking. These gained at most 1%: a reserve for each session's growth,
more overbooking while the engine idles, longer protection for longer contexts, and taking held turns by size.

Limits: where misses are cheap it still gives up some throughput for hits, and it does not count a disk or a shared
pool as room. Until it has seen 200 silences it takes every agent to come back.
"""

from kvsim import Admission, EngineRequest, ReplicaView
from kvsim.policies._gate import Gate


class SessionGate(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self) -> None:
        self.gate: Gate  # made at the first arrival, when the replica is known
        self.begun: set[int] = set()
        self.starts: dict[int, list[EngineRequest]] = {}  # by session, in order

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        if not (self.begun or self.starts):
            self.gate = Gate(replica)
        if request.session in self.begun:
            self.gate.add_turn(request)
        else:
            self.starts.setdefault(request.session, []).append(request)

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request.session not in self.begun:
            self.begun.add(request.session)
            for each in self.starts.pop(request.session):
                self.gate.add_turn(each)
        self.gate.start(request)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.gate.finish(request)

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        if self.gate.turns:
            return self.gate.next_turn()
        room, grows = self.gate.room()
        return waiting[0] if waiting[0].blocks <= room else grows
