from collections.abc import Callable

from numpy import ndarray

from kvsim.serving.engine._replica import Replica
from kvsim.serving.rules._views import RouterCaller
from kvsim.serving.workload._traffic import Traffic

class Cluster:
    def __init__(
        self, traffic: Traffic, replicas: list[Replica], router: RouterCaller | None, rejected: ndarray
    ) -> None: ...
    def run(self, until: int, most_jobs: int, report: Callable[[int, int], None]) -> bool: ...
    def totals(self, now: int) -> ndarray: ...
