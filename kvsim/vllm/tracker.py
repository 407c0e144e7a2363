"""Follows each request through an engine, and tells the mirror, the admission rule and the recording."""

import itertools
from collections.abc import Sequence

from kvsim.policy.loader import PolicyFactory
from kvsim.vllm._mirror import Mirror
from kvsim.vllm.admission import ServedAdmission
from kvsim.vllm.clients import NUMBER_LIMIT, Agents, Claims
from kvsim.vllm.counters import Counters, Metric
from kvsim.vllm.tracked import TrackedRequest


class Tracker:
    """The plug-in's state for one engine. It knows nothing of vLLM, and takes block hashes and counts of tokens.

    `gpu` is None if the engine's own choices stand. After any call, `gpu.victims` may list blocks to evict.
    """

    def __init__(
        self, *, block_size: int, gpu: Mirror | None, admission: PolicyFactory | None, counters: Counters
    ) -> None:
        self.block_size = block_size
        self.gpu = gpu
        self.now_us = 0
        self.requests: dict[str, TrackedRequest] = {}
        self.admission: ServedAdmission | None = None
        self._counters = counters
        self._indices = itertools.count()
        self._agents = Agents(gpu) if gpu else None
        if gpu and admission:
            self.admission = ServedAdmission(
                admission, gpu=gpu, block_size=block_size, unfinished=self.requests.values(), counters=counters
            )

    def advance(self, now_us: int) -> None:
        """Set the time of the calls that follow."""
        self.now_us = now_us
        if self.gpu:
            self.gpu.advance(now_us)

    def add(self, request_id: str, hashes: Sequence[bytes], input_tokens: int, claims: Claims) -> TrackedRequest:
        """Begin to follow a request. Call `enqueue` next."""
        tracked = TrackedRequest(
            index=next(self._indices) % NUMBER_LIMIT,
            arrival_us=self.now_us,
            input_tokens=input_tokens,
            num_blocks=min(input_tokens // self.block_size, len(hashes)),
            claims=claims,
        )
        self.requests[request_id] = tracked
        self._counters.totals[Metric.REQUESTS] += 1
        if self.gpu and self._agents:
            tracked.entry = self.gpu.add(hashes, tracked.num_blocks, input_tokens)
            agent = self._agents.sender_of(tracked.entry, tracked.num_blocks, claims)
            tracked.session = agent.session
            tracked.agent = agent.number
            tracked.turn = agent.num_requests
            agent.num_requests += 1
            tracked.entry.describe(agent.session, agent.number, claims.hint)
            tracked.blocks_to_compute = tracked.num_blocks - self.gpu.matched(tracked.entry)
        return tracked

    def enqueue(self, tracked: TrackedRequest) -> None:
        """Tell the admission rule of a request, once every mirror has it."""
        if self.admission:
            self.admission.arrive(tracked)

    def hold(self, tracked: TrackedRequest, num_tokens: int, num_hashes: int, num_known_tokens: int) -> None:
        """Give a request room for `num_tokens`, of the `num_known_tokens` that its prompt and answer have so far."""
        assert self.gpu and tracked.entry
        num_blocks = min(num_tokens // self.block_size, num_hashes)
        num_slots = -(-num_tokens // self.block_size)
        self.gpu.hold(tracked.entry, num_blocks, num_slots, -(-num_known_tokens // self.block_size))
        tracked.quiet_until = num_slots * self.block_size
        if num_blocks > tracked.num_blocks:
            # Nobody else can use a further block of its answer, so the mirror hears of that along with the next slot.
            tracked.quiet_until += 1

    def note_progress(self, tracked: TrackedRequest, num_computed_tokens: int) -> None:
        """Note how much of a request's prompt has been hit or computed."""
        tracked.blocks_to_compute = max(tracked.num_blocks - num_computed_tokens // self.block_size, 0)

    def preempt(self, tracked: TrackedRequest, hashes: Sequence[bytes], num_cached: int, output_tokens: int) -> None:
        """Release a request that will start again. The engine has cached `num_cached` of its blocks."""
        tracked.quiet_until = 0
        if self.gpu and tracked.entry and tracked.entry.is_running:
            self.gpu.hold(tracked.entry, num_cached, 0, 0)
            self.gpu.preempt(tracked.entry, hashes, output_tokens)

    def finish(self, request_id: str, hashes: Sequence[bytes], num_cached: int, output_tokens: int) -> TrackedRequest:
        """Stop following a request that has finished or been aborted, and return it."""
        tracked = self.requests.pop(request_id)
        tracked.end_us = self.now_us
        tracked.output_tokens = output_tokens
        if output_tokens and tracked.first_token_us is None:
            tracked.first_token_us = self.now_us
        if self.gpu and tracked.entry:
            if tracked.entry.is_running:
                # An asynchronous engine caches a block of the answer only once its tokens have come back.
                self.gpu.hold(tracked.entry, num_cached, 0, 0)
            self.gpu.finish(tracked.entry, hashes, output_tokens)
        if self.admission:
            self.admission.finish(tracked)
        return tracked
