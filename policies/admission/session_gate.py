"""Make new sessions wait to begin, so that the sessions already under way keep their contexts in the cache.

Source: kvsim's own. The bookkeeping is in `_gate.py`, which the router of the same name shares.

New sessions begin in their order of arrival. One may begin when no turn of another session is held, and the live
agents' contexts fit in the cache together with its prompt. They may add up to 1.15 caches, or to as much as they were
last measured to have cached, if that is more.

An agent is live while it has a request, and then for as long as most agents that were silent so long have come back.
That is at most 310 s, and at most six times as long as it takes to compute a whole cache (a "refill"). On traffic that
never comes back it is no time at all. Both the silences and the refill time are learned.

A later turn starts at once if half of it is cached. Otherwise it is held until it fits beside the running requests and
the agents that finished within the last 1.5 refills or two minutes, whichever is shorter. It is held for at most 100 s,
but can then still wait behind cached turns and for room in the engine.

The constants were chosen on synthetic sessions, and on the two thirds of claude-code's sessions that `trace.split()`
gives first, with seeds 0 to 3. On claude-code, never holding a turn served 13% fewer requests. Forgetting an agent
after 100 s served 23% fewer, even with no overbooking. These ideas gained at most 1%: a reserve for each session's
growth, more overbooking while the engine idles, longer protection for longer contexts, and taking held turns by size.

Limits: where misses are cheap, it gives up some throughput for hits. It does not count a disk or a shared pool as
room. Until it has seen 200 silences, it assumes that every agent comes back. It remembers the 65,536 sessions that
were last heard from, and an older one has to begin again.
"""

from collections import OrderedDict

from kvsim import Admission, EngineRequest, ReplicaView
from kvsim.policies._gate import Gate

REMEMBERED_SESSIONS = 1 << 16


class SessionGate(Admission):
    watches_slots = False
    shares_queue = True

    def __init__(self) -> None:
        self.gate: Gate  # made at the first arrival, when the replica is known
        self.begun_sessions: OrderedDict[int, None] = OrderedDict()  # in the order of their latest requests
        self.new_sessions: dict[int, list[EngineRequest]] = {}  # the requests of each session that waits to begin

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        is_first_arrival = not self.begun_sessions and not self.new_sessions
        if is_first_arrival:
            self.gate = Gate(replica)
        if request.session in self.begun_sessions:
            self.begun_sessions.move_to_end(request.session)
            self.gate.add_turn(request)
        else:
            self.new_sessions.setdefault(request.session, []).append(request)

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request in self.new_sessions.get(request.session, ()):
            self.begun_sessions[request.session] = None
            if len(self.begun_sessions) > REMEMBERED_SESSIONS:
                self.begun_sessions.popitem(last=False)
            for turn in self.new_sessions.pop(request.session):
                self.gate.add_turn(turn)
        self.gate.start(request)

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.gate.finish(request)

    def on_abort(self, request: EngineRequest, replica: ReplicaView) -> None:
        if request not in self.new_sessions.get(request.session, ()):
            self.gate.drop_turn(request)
            return
        self.new_sessions[request.session].remove(request)
        if not self.new_sessions[request.session]:
            del self.new_sessions[request.session]

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float:
        if self.gate.held_turns:
            return self.gate.next_turn()
        room, retry_time = self.gate.room_for_new_session()
        return waiting[0] if waiting[0].blocks <= room else retry_time
