from collections.abc import Iterable

from kvsim.policy._rule_caller import RuleCaller
from kvsim.serving.rules._listener import ReplicaListener
from kvsim.serving.rules._replica_views import Fleet
from kvsim.serving.rules._request_views import RequestViews

HELD: int

class RouterCaller(RuleCaller):
    def __init__(
        self, rule: object, hooks: Iterable[str], views: RequestViews, fleet: Fleet, listeners: list[ReplicaListener]
    ) -> None: ...
