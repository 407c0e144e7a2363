"""Runs a policy for vLLM's host tier, through the connector's `CachePolicy` hook.

The tier keeps *chunks*, of one block or more. The scheduler names this class to the connector, and attaches a mirror.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_offload.base import OffloadKey, ReqContext, make_offload_key
from vllm.v1.kv_offload.cpu.policies.base import ChunkStatus
from vllm.v1.kv_offload.cpu.policies.lru import LRUCachePolicy

from kvsim.vllm._mirror import Entry, Mirror
from kvsim.vllm.counters import Counters, Metric, logger
from kvsim.vllm.served_policy import ServedPolicy
from kvsim.vllm.tracked import TrackedRequest


@dataclass(slots=True, kw_only=True)
class _HostRequest:
    """A request that the connector has not finished with. That may be a step after the GPU has."""

    tracked: TrackedRequest
    entry: Entry
    block_hashes: Sequence[bytes]


class HostPolicy(LRUCachePolicy):
    """vLLM's LRU, except that it first evicts the chunks that a mirror has evicted. Without a mirror it is only LRU."""

    def __init__(self, cache_capacity: int) -> None:
        super().__init__(cache_capacity)
        self.mirror: Mirror | None = None
        self._counters = Counters()
        self._blocks_per_chunk = 1
        self._tokens_per_chunk = 1
        self._requests: dict[str, _HostRequest] = {}
        # An ordered set of the chunks that the mirror has evicted and the tier has not. It evicts only to make room.
        self._doomed: dict[OffloadKey, None] = {}

    # Called by the scheduler

    def attach(self, policy: ServedPolicy, blocks_per_chunk: int) -> Mirror:
        """Begin to follow a policy, whose `block_size` is the tokens in a chunk. Return the tier's mirror."""
        self.mirror = policy.mirror(self.cache_capacity)
        self._counters = policy.counters
        self._blocks_per_chunk = blocks_per_chunk
        self._tokens_per_chunk = policy.block_size
        return self.mirror

    def detach(self) -> None:
        """Carry on as plain LRU."""
        self.mirror = None
        self._requests.clear()
        self._doomed.clear()

    def add_request(self, request_id: str, tracked: TrackedRequest, block_hashes: Sequence[bytes]) -> None:
        """Hear of a request that has arrived. `block_hashes` is vLLM's own list, which grows with the answer."""
        if self.mirror is None:
            return
        num_chunks = tracked.num_blocks // self._blocks_per_chunk
        entry = self.mirror.add(self._chunk_hashes(block_hashes), num_chunks, tracked.input_tokens)
        entry.describe(tracked.session, tracked.agent, tracked.claims.hint)
        tracked.host_entry = entry
        self._requests[request_id] = _HostRequest(tracked=tracked, entry=entry, block_hashes=block_hashes)

    def hold(self, request_id: str, num_chunks: int) -> None:
        """Let a request hold that many chunks, or as many as the tier has of its prompt if that is more."""
        if self.mirror is None or request_id not in self._requests:
            return
        self.mirror.hold(self._requests[request_id].entry, num_chunks, num_chunks, 0)

    # Called by the connector

    def on_request_access(self, keys: Iterable[OffloadKey], req_context: ReqContext) -> None:
        keys = list(keys)
        super().on_request_access(keys, req_context)
        try:
            self._take_victims()
            for key in keys:
                self._doomed.pop(key, None)
            num_tokens = req_context.get_offload_key_position(keys[-1]) or 0
            self.hold(req_context.req_id, num_tokens // self._tokens_per_chunk)
        except Exception:
            self._give_up()

    def on_request_finished(
        self, key_groups: Any, insertion_only_keys: Any, reused_keys: Any, req_context: ReqContext
    ) -> None:
        super().on_request_finished(key_groups, insertion_only_keys, reused_keys, req_context)
        try:
            self._finish(req_context.req_id)
        except Exception:
            self._give_up()

    def evict(self, n: int, protected: set[OffloadKey]) -> list[tuple[OffloadKey, ChunkStatus]] | None:
        self._take_victims()
        chosen: list[OffloadKey] = []
        for key in self._doomed:
            if len(chosen) >= n:
                break
            if key not in protected and self.chunks[key].ref_cnt == 0 and not self.chunks[key].retained:
                chosen.append(key)
        # Nothing may change unless all n can be evicted.
        others = super().evict(n - len(chosen), protected.union(chosen))
        if others is None:
            return None
        for key, _ in others:
            self._doomed.pop(key, None)
        evicted = [(key, self.chunks[key]) for key in chosen]
        for key in chosen:
            self.remove(key)
        self._counters.totals[Metric.HOST_EVICTED_CHUNKS] += len(chosen)
        return [*evicted, *others]

    def remove(self, key: OffloadKey) -> None:
        super().remove(key)
        self._doomed.pop(key, None)

    def clear(self) -> None:
        super().clear()
        self._doomed.clear()
        if self.mirror is None:
            return
        try:
            self._empty_mirror(self.mirror)
        except Exception:
            self._give_up()

    def _empty_mirror(self, mirror: Mirror) -> None:
        """Release every request, since the connector has dropped their chunks, and start with an empty cache."""
        for request_id, request in list(self._requests.items()):
            if request.tracked.end_us is not None:
                self._finish(request_id)
            elif request.entry.is_running:
                mirror.preempt(request.entry, self._chunk_hashes(request.block_hashes), 0)
        mirror.reset()
        mirror.victims.clear()

    def _finish(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        if self.mirror is not None and request is not None:
            self.mirror.finish(request.entry, self._chunk_hashes(request.block_hashes), request.tracked.output_tokens)

    def _chunk_hashes(self, block_hashes: Sequence[bytes]) -> Sequence[bytes]:
        """Return the hash of each chunk, which is that of its last block."""
        if self._blocks_per_chunk == 1:
            return block_hashes
        return block_hashes[self._blocks_per_chunk - 1 :: self._blocks_per_chunk]

    def _take_victims(self) -> None:
        """Move the mirror's victims to `_doomed`."""
        if self.mirror is None:
            return
        for chunk_hash in self.mirror.victims:
            key = make_offload_key(chunk_hash, 0)
            if key in self.chunks:
                self._doomed[key] = None
        self.mirror.victims.clear()

    def _give_up(self) -> None:
        """Log and count the error that is being handled, which is the plug-in's own, and carry on as LRU."""
        logger.exception("kvsim: the plug-in failed, so the host's cache is LRU from now on")
        self._counters.totals[Metric.INTERNAL_FAILURES] += 1
        self.detach()
