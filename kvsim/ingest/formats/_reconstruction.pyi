from collections import Counter
from collections.abc import Callable

from numpy import ndarray

from kvsim.ingest.formats.calls import Call
from kvsim.trace.builder import Builder, Chain, ChainBuilder

class ChainReconstruction:
    block_size: int
    lanes: ChainBuilder
    def __init__(
        self, builder: Builder, cache_key: ndarray, calls: list[Call], block_size: int, row_counts: Counter[str]
    ) -> None: ...
    def link(self, call: Call, earlier: Call | None) -> None: ...
    def previous(self, call: Call) -> Call | None: ...
    def from_counts(self, call: Call) -> Chain: ...
    def build(self, order: ndarray, chain_from_text: Callable[[Call], Chain]) -> None: ...
