from collections.abc import Callable

from numpy import ndarray

from kvsim.hardware.step_time import StepTime
from kvsim.serving.engine._replica import Replica, Timetable
from kvsim.serving.engine._workers import Workers

class Cluster:
    def __init__(
        self, replicas: list[Replica], timetable: Timetable, entry: Workers, rejected: ndarray, step_time: StepTime
    ) -> None: ...
    def run(self, until: int, most_jobs: int, report: Callable[[int, int], None]) -> bool: ...
    def totals(self, now: int) -> ndarray: ...
