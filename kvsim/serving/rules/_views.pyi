from collections.abc import Iterable

from numpy import ndarray

from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.rules._per_replica import PerReplica
from kvsim.serving.workload._traffic import Traffic

HELD: int

class EngineRequest:
    index: int
    arrival: float
    session: int
    agent: int
    turn: int
    kind: int
    input_tokens: int
    blocks: int
    hint: float | None
    started: bool
    hit_tokens: int | None
    finished: bool
    end: float
    output_tokens: int
    stop: int
    tool: int
    def column(self, name: str) -> float | None: ...

class ReplicaView:
    index: int
    now: float
    block_size: int
    capacity: int
    host_capacity: int
    available: int
    waiting: int
    running: int
    load: int
    blocks_to_compute: int
    def matched(self, request: EngineRequest) -> int: ...
    def matched_in_host(self, request: EngineRequest) -> int: ...
    def matched_on_disk(self, request: EngineRequest) -> int: ...
    def pinned(self, request: EngineRequest) -> int: ...
    def ever_sent(self, request: EngineRequest) -> int: ...
    def active_blocks_with(self, request: EngineRequest) -> int: ...
    def best_matched(self) -> EngineRequest | None: ...
    def cached_waiting(self, share: float) -> list[EngineRequest]: ...
    def new_record(self, tokens: float = ...) -> PrefixRecord: ...

class Replicas(tuple[ReplicaView, ...]):
    available: PerReplica
    waiting: PerReplica
    running: PerReplica
    load: PerReplica
    blocks_to_compute: PerReplica
    def ever_sent(self, request: EngineRequest) -> PerReplica: ...
    def active_blocks_with(self, request: EngineRequest) -> PerReplica: ...

class PrefixRecord:
    def matched(self, request: EngineRequest) -> int: ...
    def add(self, request: EngineRequest) -> None: ...

class RequestViews:
    def __init__(self, traffic: Traffic, columns: dict[str, ndarray]) -> None: ...
    def close(self) -> None: ...

class Fleet:
    def __init__(self, traffic: Traffic, replicas: int) -> None: ...

class RuleCaller:
    rule: object
    running: str | None
    calls: int
    request: int

class AdmissionCaller(RuleCaller):
    def __init__(self, rule: object, hooks: Iterable[str]) -> None: ...

class ReplicaListener:
    def __init__(
        self, number: int, scheduler: Scheduler, views: RequestViews, fleet: Fleet, admission: AdmissionCaller | None
    ) -> None: ...
    def close(self) -> None: ...

class RouterCaller(RuleCaller):
    def __init__(
        self, rule: object, hooks: Iterable[str], views: RequestViews, fleet: Fleet, listeners: list[ReplicaListener]
    ) -> None: ...
