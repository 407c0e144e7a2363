from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kvsim.engine._cache import Cache
from kvsim.engine.plan import Schedule

_T = TypeVar("_T")

Ask: Any

class ContractError(Exception): ...

class Window:
    def __init__(self, cache: Cache, schedule: Schedule) -> None: ...

class View: ...

class Field(Generic[_T]):
    what: int
    setter: int
    kind: type
    def __init__(self, what: int, kind: type[_T], setter: int = -1) -> None: ...
    def __get__(self, view: View, owner: type) -> _T: ...
    def __set__(self, view: View, value: _T) -> None: ...

class Query(Generic[_T]):
    what: int
    arity: int
    kind: type
    def __init__(self, what: int, kind: type[_T], arity: int = 1) -> None: ...
    def __get__(self, view: View, owner: type) -> Callable[..., _T]: ...

def cache_view(kind: type[_T], window: Window) -> _T: ...
