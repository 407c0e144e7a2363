from enum import IntEnum

from numpy import ndarray

from kvsim.cache._lanes import LaneTable

MAX_QUEUES: int

class Hook(IntEnum):
    PRIORITY = 0
    QUEUE = 1
    CHOOSE = 2
    KEEP_EVICTING = 3
    LIFETIME = 4
    ON_ARRIVAL = 5
    ON_REUSE = 6
    ON_RELEASE = 7
    ON_EVICT = 8
    ON_RESIZE = 9

class Departure(IntEnum):
    EVICTED = 0
    EXPIRED = 1
    TRACE_ENDED = 2
    FORGOTTEN = 3

class Hooks: ...

class Cache:
    current: int
    def __init__(self, capacity: int, hooks: Hooks, seed: int, ttl: float, lanes: LaneTable | None) -> None: ...
    def keep_records(self, watched_request: int, watched_depth: int) -> None: ...
    def departures(self) -> ndarray: ...
    def set_future(self, offsets: ndarray, request: ndarray, stop: ndarray, arrival: ndarray) -> None: ...
    def forget_hooks(self) -> None: ...
    def hits_and_expiries(self, requests: int) -> ndarray: ...
    def references(self) -> int: ...
