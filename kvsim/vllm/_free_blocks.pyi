from collections.abc import Callable
from typing import Any

def idle_blocks(hashes: list[bytes], find: Callable[[bytes], Any]) -> dict[int, Any]: ...
