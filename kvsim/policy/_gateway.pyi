from collections.abc import Callable
from typing import Any, Generic, TypeVar

from numpy import ndarray

from kvsim.cache._cache import Cache

_T = TypeVar("_T")

Question: Any

class ContractError(Exception): ...
class Needs: ...

class Gateway:
    needs: Needs
    tier: int
    def __init__(
        self, cache: Cache, block_size: float, attention_length: float, columns: dict[str, ndarray]
    ) -> None: ...

class View: ...
class OptionalFloat: ...

NO_VALUE: float

def column_key(name: str) -> int: ...
def no_such_column(name: str, columns: dict[str, ndarray]) -> str: ...

class ViewAttribute(Generic[_T]):
    question: int
    setter: int
    result_type: type
    def __init__(self, question: int, result_type: type[_T], setter: int = -1) -> None: ...
    def __get__(self, view: View, owner: type) -> _T: ...
    def __set__(self, view: View, value: _T) -> None: ...

class ViewMethod(Generic[_T]):
    question: int
    arity: int
    result_type: type
    def __init__(self, question: int, result_type: type[_T], arity: int = 1) -> None: ...
    def __get__(self, view: View, owner: type) -> Callable[..., _T]: ...

def cache_view(view_class: type[_T], gateway: Gateway) -> _T: ...
