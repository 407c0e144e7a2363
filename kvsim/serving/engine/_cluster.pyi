from collections.abc import Callable

from numpy import ndarray

from kvsim.serving.engine._replica import Replica, Timetable
from kvsim.serving.engine._workers import Workers
from kvsim.serving.engine.spec import Engine

class Cluster:
    def __init__(
        self,
        *,
        replicas: list[Replica],
        timetable: Timetable,
        entry_workers: Workers,
        decode_workers: Workers,
        rejected: ndarray,
        engine: Engine,
    ) -> None: ...
    @property
    def num_jobs(self) -> int: ...
    def reserve_jobs(self, count: int) -> None: ...
    def take_jobs(self) -> ndarray: ...
    def run(self, until: int, max_jobs: int, report_progress: Callable[[int, int], None]) -> bool: ...
    def totals(self, now: int) -> dict[str, int]: ...
