"""A server's implementations of `EngineRequest` and `ReplicaView`, which `kvsim.policy.rule_views` documents."""

import math
from collections.abc import Collection

from kvsim.policy._gateway import ContractError, no_such_column
from kvsim.policy.loader import builtin
from kvsim.policy.rule_views import EngineRequest
from kvsim.vllm._mirror import Entry, Mirror
from kvsim.vllm.served_policy import ServedPolicy
from kvsim.vllm.tracked import TrackedRequest


class ServerRequest:
    """A read-only view of a request. A server knows no request's kind, stop reason, tool or columns."""

    __slots__ = ("_started", "_tracked")
    kind = 0

    def __init__(self, tracked: TrackedRequest) -> None:
        self._tracked = tracked
        self._started = False

    def __repr__(self) -> str:
        return f"<EngineRequest {self.index}>"

    @property
    def index(self) -> int:
        return self._tracked.index

    @property
    def arrival(self) -> float:
        return self._tracked.arrival_us / 1e6

    @property
    def session(self) -> int:
        return self._tracked.session

    @property
    def agent(self) -> int:
        return self._tracked.agent

    @property
    def turn(self) -> int:
        return self._tracked.turn

    @property
    def input_tokens(self) -> int:
        return self._tracked.input_tokens

    @property
    def blocks(self) -> int:
        return self._tracked.num_blocks

    @property
    def hint(self) -> float | None:
        return self._tracked.claims.hint

    def column(self, name: str) -> float | None:
        raise ContractError(no_such_column(name, {}))

    @property
    def started(self) -> bool:
        return self._started

    @property
    def hit_tokens(self) -> int | None:
        return (self._tracked.hit_tokens or 0) if self._started else None

    @property
    def finished(self) -> bool:
        return self._started and self._tracked.end_us is not None

    @property
    def end(self) -> float:
        return (self._outcome("end").end_us or 0) / 1e6

    @property
    def output_tokens(self) -> int:
        return self._outcome("output_tokens").output_tokens

    @property
    def stop(self) -> int:
        self._outcome("stop")
        return 0

    @property
    def tool(self) -> int:
        self._outcome("tool")
        return 0

    def _outcome(self, attribute: str) -> TrackedRequest:
        """Return the request's record. Raise, naming `attribute`, if the request has not finished."""
        if not self.finished:
            raise ContractError(f"request {self.index} has not finished: its {attribute} is hidden until then")
        return self._tracked


def _tracked_of(request: EngineRequest) -> TrackedRequest:
    """Return the record behind a view. Raise if a rule passed anything but a request."""
    if not isinstance(request, ServerRequest):
        raise ContractError(f"expected a request of this server, not {request!r:.60}")
    return request._tracked


def _entry_of(request: EngineRequest) -> Entry:
    """Return a request's entry in the GPU's mirror, which every server with an admission rule has."""
    entry = _tracked_of(request).entry
    assert entry
    return entry


class ServerReplica:
    """A live, read-only view of one vLLM engine."""

    index = 0

    def __init__(
        self,
        *,
        gpu: Mirror,
        block_size: int,
        unfinished: Collection[TrackedRequest],
        waiting: Collection[ServerRequest],
    ) -> None:
        """`unfinished` and `waiting` are live views of the engine's requests, and of those that have never started."""
        self._gpu = gpu
        self._block_size = block_size
        self._unfinished = unfinished
        self._waiting = waiting
        self._host: Mirror | None = None
        self._blocks_per_chunk = 1

    def __repr__(self) -> str:
        return f"<ReplicaView {self.index}>"

    def _attach_host(self, host: Mirror, blocks_per_chunk: int) -> None:
        """Show the rule a host tier, whose mirror counts chunks of that many blocks."""
        self._host = host
        self._blocks_per_chunk = blocks_per_chunk

    @property
    def now(self) -> float:
        return self._gpu.now / 1e6

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def capacity(self) -> int:
        return self._gpu.capacity

    @property
    def host_capacity(self) -> int:
        return 0 if self._host is None else self._host.capacity * self._blocks_per_chunk

    @property
    def available(self) -> int:
        return self._gpu.available

    @property
    def waiting(self) -> int:
        return self._gpu.num_waiting

    @property
    def running(self) -> int:
        return self._gpu.num_running

    @property
    def load(self) -> int:
        return self.waiting + self.running

    @property
    def blocks_to_compute(self) -> int:
        return sum(tracked.blocks_to_compute for tracked in self._unfinished)

    def matched(self, request: EngineRequest) -> int:
        return self._gpu.matched(_entry_of(request))

    def matched_in_host(self, request: EngineRequest) -> int:
        host_entry = _tracked_of(request).host_entry
        if self._host is None or host_entry is None:
            return 0
        return self._host.matched(host_entry) * self._blocks_per_chunk

    def matched_on_disk(self, request: EngineRequest) -> int:
        return 0

    def pinned(self, request: EngineRequest) -> int:
        return self._gpu.pinned(_entry_of(request))

    def ever_sent(self, request: EngineRequest) -> int:
        # An admission rule sees only requests that were sent here themselves.
        return request.blocks

    def active_blocks_with(self, request: EngineRequest) -> int:
        return self._gpu.active_blocks_with(_entry_of(request))

    def best_matched(self) -> EngineRequest | None:
        return max(self._waiting, key=self.matched, default=None)

    def cached_waiting(self, share: float) -> list[EngineRequest]:
        return [
            request
            for request in self._waiting
            if max(self.matched(request), self.matched_in_host(request)) >= share * request.blocks
        ]

    def new_record(self, tokens: float = math.inf) -> "ServerPrefixRecord":
        if not tokens >= 0:
            raise ContractError(f"a record covers 0 or more tokens of a prompt, not {tokens:g}")
        return ServerPrefixRecord(self._gpu, self._block_size, int(min(tokens / self._block_size, self.capacity)))


class ServerPrefixRecord:
    """A rule's own estimate of the cache: an LRU cache of the same size, over each prompt's first blocks."""

    def __init__(self, gpu: Mirror, block_size: int, max_blocks: int) -> None:
        self._gpu = gpu
        self._max_blocks = max_blocks
        self._record = ServedPolicy(factory=builtin("lru"), block_size=block_size).mirror(gpu.capacity)

    def matched(self, request: EngineRequest) -> int:
        return self._record.matched_hashes(self._recorded_hashes(request))

    def add(self, request: EngineRequest) -> None:
        hashes = self._recorded_hashes(request)
        entry = self._record.add(hashes, len(hashes), request.input_tokens)
        self._record.hold(entry, len(hashes), len(hashes), len(hashes))
        self._record.finish(entry, hashes, 0)

    def _recorded_hashes(self, request: EngineRequest) -> list[bytes]:
        return self._gpu.prompt_hashes(_entry_of(request))[: self._max_blocks]
