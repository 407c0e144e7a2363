from kvsim.serving.engine._replica import Replica
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules._router_caller import RouterCaller
from kvsim.serving.workload._traffic import Traffic

class Workers:
    def __init__(
        self,
        *,
        traffic: Traffic,
        schedulers: list[Scheduler],
        replica_by_rank: list[Replica],
        router: RouterCaller | None,
        engine: Engine,
    ) -> None: ...
