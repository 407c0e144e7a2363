"""What the plug-in keeps about one request."""

from dataclasses import dataclass

from kvsim.vllm._mirror import Entry
from kvsim.vllm.clients import Claims


@dataclass(slots=True, eq=False, kw_only=True)
class TrackedRequest:
    """A request from its arrival on. Times are microseconds since the plug-in started.

    It holds nothing that grows with the prompt, since an admission rule may keep it long after it has finished.
    """

    index: int
    arrival_us: int
    input_tokens: int
    num_blocks: int
    claims: Claims
    session: int = 0
    agent: int = 0
    turn: int = 0

    entry: Entry | None = None
    """The request in the mirror of the GPU's cache. There is none if the plug-in only records."""
    host_entry: Entry | None = None
    quiet_until: int = 0
    """While it has room for fewer tokens than this, the mirror need not be told."""
    blocks_to_compute: int = 0

    hit_tokens: int | None = None
    first_token_us: int | None = None
    end_us: int | None = None
    output_tokens: int = 0
