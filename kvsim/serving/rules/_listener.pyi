from kvsim.policy._rule_caller import AdmissionCaller
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.rules._replica_views import Fleet
from kvsim.serving.rules._request_views import RequestViews

class ReplicaListener:
    def __init__(
        self, index: int, scheduler: Scheduler, views: RequestViews, fleet: Fleet, admission: AdmissionCaller | None
    ) -> None: ...
    def close(self) -> None: ...
