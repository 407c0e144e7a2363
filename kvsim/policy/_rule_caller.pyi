from collections.abc import Iterable

from kvsim.policy._waiting_queue import WaitingQueue
from kvsim.policy.rule_views import EngineRequest, ReplicaView

class RuleCaller:
    rule: object
    running: str | None
    request: int
    num_calls: int

class AdmissionCaller(RuleCaller):
    ask_again: int
    def __init__(self, rule: object, hooks: Iterable[str]) -> None: ...
    def notify(self, hook: str, request_id: int, request: EngineRequest, replica: ReplicaView) -> int: ...
    def choose(self, now: int, queue: WaitingQueue, replica: ReplicaView, engine_is_idle: bool) -> int: ...
