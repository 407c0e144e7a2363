"""The scheduler that `--scheduler-cls kvsim.vllm.Scheduler` loads: vLLM's own, followed by a `Tracker`.

It changes only two of vLLM's decisions: which idle blocks go first, and which waiting request is tried next.
Hits, reference counts and allocation remain vLLM's. Every override calls vLLM's method even if the plug-in fails.
"""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import BlockHash, make_block_hash_with_group_id
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from kvsim.policy.contract import CacheTier
from kvsim.policy.loader import PolicyFactory, find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm import support
from kvsim.vllm._free_blocks import idle_blocks
from kvsim.vllm.clients import Claims
from kvsim.vllm.config import PluginConfig
from kvsim.vllm.counters import Counters, Metric, logger
from kvsim.vllm.host import HostPolicy
from kvsim.vllm.recording import Recorder
from kvsim.vllm.served_policy import ServedPolicy, load_policy
from kvsim.vllm.tracked import TrackedRequest
from kvsim.vllm.tracker import Tracker

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_GROUP_SUFFIX = make_block_hash_with_group_id(BlockHash(b""), 0)


def _harmless(
    method: Callable[Concatenate["PluginScheduler", Parameters], Result],
) -> Callable[Concatenate["PluginScheduler", Parameters], Result | None]:
    """Make a method switch the plug-in off instead of raising, and do nothing once it is off.

    The failure of a policy or a rule never gets this far. This is for faults in the plug-in itself.
    """

    @wraps(method)
    def guarded(
        self: "PluginScheduler", /, *arguments: Parameters.args, **keywords: Parameters.kwargs
    ) -> Result | None:
        if self._is_off:
            return None
        try:
            return method(self, *arguments, **keywords)
        except Exception:
            logger.exception("kvsim: the plug-in failed, so vLLM carries on without it")
            self.counters.totals[Metric.INTERNAL_FAILURES] += 1
            self._switch_off()
            return None

    return guarded


class _ChosenRequest:
    """Stands in for the waiting queue, with only the request that the admission rule chose."""

    def __init__(self, scheduler: "PluginScheduler", request: Request) -> None:
        self._scheduler = scheduler
        self._request = request

    def peek_request(self) -> Request:
        return self._request

    def pop_request(self) -> Request:
        self._scheduler.waiting.remove_request(self._request)
        self._scheduler._note_start(self._request)
        return self._request


class PluginScheduler(VllmScheduler):
    """vLLM's scheduler with kvsim's policies. Where vLLM would schedule asynchronously, so does this."""

    def __new__(cls, vllm_config: VllmConfig, *arguments: Any, **keywords: Any) -> "PluginScheduler":
        is_asynchronous = vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncPluginScheduler if is_asynchronous else PluginScheduler)

    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        *,
        block_size: int,
        hash_block_size: int | None = None,
        **keywords: Any,
    ) -> None:
        config = PluginConfig.parse(vllm_config.additional_config)
        support.check_server(vllm_config, config)
        admission = find_policy(config.admission, ADMISSION)
        policy = load_policy(config.policy, config.compile)
        host_policy = policy if config.host_policy is None else load_policy(config.host_policy, config.compile)
        decides = bool(policy.overridden or host_policy.overridden or admission.overridden)
        if decides:
            support.check_cache(vllm_config, kv_cache_config, block_size, hash_block_size or block_size)
        if admission.overridden:
            support.check_queue(vllm_config, admission.name)
        follows_host = support.has_host_tier(vllm_config) and bool(host_policy.overridden or admission.overridden)
        if follows_host:
            support.claim_host_tier(vllm_config)

        super().__init__(
            vllm_config, kv_cache_config, block_size=block_size, hash_block_size=hash_block_size, **keywords
        )
        self.counters = Counters()
        self._is_off = False
        self._started_ns = time.monotonic_ns()
        self._recorder = Recorder(config.trace, self.hash_block_size, self.counters) if config.trace else None
        self._pool = self.kv_cache_manager.block_pool
        self._block_tables = self.kv_cache_manager.coordinator.single_type_managers[0]
        # By index: vLLM's ids of the requests that the admission rule may choose.
        self._request_ids: dict[int, str] = {}
        # By vLLM's id: the time that the front end took, and the requests that are computing their prompts.
        self._front_end_us: dict[str, int] = {}
        self._prefilling: dict[str, TrackedRequest] = {}

        gpu = None
        if decides:
            served = self._served(policy, config, CacheTier.GPU, block_size)
            # vLLM keeps one block for itself.
            gpu = served.mirror(self._pool.num_gpu_blocks - 1)
            self._watch_allocations()
        self.tracker = Tracker(
            block_size=self.hash_block_size,
            gpu=gpu,
            admission=admission if admission.overridden else None,
            counters=self.counters,
        )
        self._host = self._attach_host(host_policy, config) if follows_host else None
        logger.info(
            "kvsim: policy %s%s, admission %s, %s",
            policy.name,
            f", host policy {host_policy.name}" if follows_host else "",
            admission.name,
            f"recording to {config.trace}" if config.trace else "not recording",
        )

    def _served(self, factory: PolicyFactory, config: PluginConfig, tier: CacheTier, block_size: int) -> ServedPolicy:
        return ServedPolicy(
            factory=factory,
            block_size=block_size,
            tier=tier,
            attention_length=config.attention_length,
            counters=self.counters,
        )

    def _attach_host(self, factory: PolicyFactory, config: PluginConfig) -> HostPolicy:
        """Give the policy object that the connector has made a mirror, and return it."""
        connector = self.connector.scheduler
        host: HostPolicy = connector.manager._policy
        blocks_per_chunk = connector.config.kv_group_configs[0].hashes_per_chunk
        served = self._served(factory, config, CacheTier.HOST, self.block_size * blocks_per_chunk)
        mirror = host.attach(served, blocks_per_chunk)
        if self.tracker.admission:
            self.tracker.admission.replica._attach_host(mirror, blocks_per_chunk)
        return host

    def _switch_off(self) -> None:
        """Leave every later decision to vLLM."""
        self._is_off = True
        self.tracker.requests.clear()
        if self._host is not None:
            self._host.detach()

    def now_us(self) -> int:
        """Return the microseconds since the scheduler started."""
        return (time.monotonic_ns() - self._started_ns) // 1000

    # vLLM's methods

    def add_request(self, request: Request) -> None:
        # A streaming request is added again for each piece of its input.
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            self._note_arrival(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if self.waiting:
            # Blocks must expire before vLLM looks for hits.
            self._advance()
        output = super().schedule(throttle_prefills)
        if output.scheduled_new_reqs:
            self._note_scheduled(output)
        return output

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._prefilling:
            self._note_prefills()
        return outputs

    def _preempt_request(self, request: Request, *arguments: Any, **keywords: Any) -> None:
        self._note_preemption(request)
        super()._preempt_request(request, *arguments, **keywords)

    def _free_request(self, request: Request, *arguments: Any, **keywords: Any) -> Any:
        self._note_end(request)
        return super()._free_request(request, *arguments, **keywords)

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        queue = self._ask_admission_rule() if self.waiting and self.tracker.admission else None
        return super()._next_waiting_queue(take_async_kv) if queue is None else queue

    def reset_prefix_cache(self, *arguments: Any, **keywords: Any) -> bool:
        try:
            return bool(super().reset_prefix_cache(*arguments, **keywords))
        finally:
            # The result is also false if only the connector could not be reset.
            if not len(self._pool.cached_block_hash_to_block):
                self._note_reset()

    def make_stats(self, *arguments: Any, **keywords: Any) -> Any:
        stats = super().make_stats(*arguments, **keywords)
        if stats is not None and self.counters.totals != self.counters.reported:
            # vLLM has no field for a plug-in's figures. It passes on any key of this one, and reads only its own.
            stats.num_kv_fetch_reqs_by_stage.update(self.counters.take_increases())
        return stats

    def shutdown(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        super().shutdown()

    # Following requests

    @_harmless
    def _advance(self) -> None:
        """Read the clock. Most steps tell the plug-in nothing, so this waits until there is something to tell."""
        now_us = self.now_us()
        self.tracker.advance(now_us)
        if self._host is not None and self._host.mirror is not None:
            self._host.mirror.advance(now_us)
        self._evict_victims()

    @_harmless
    def _note_arrival(self, request: Request) -> None:
        self._advance()
        xargs = request.sampling_params.extra_args if request.sampling_params else None
        claims = Claims.read(request.session_id, request.cache_salt, xargs)
        tracked = self.tracker.add(request.request_id, request.block_hashes, request.num_prompt_tokens, claims)
        self._request_ids[tracked.index] = request.request_id
        self._front_end_us[request.request_id] = max(round((time.time() - request.arrival_time) * 1e6), 0)
        if self._host is not None:
            self._host.add_request(request.request_id, tracked, request.block_hashes)
        self.tracker.enqueue(tracked)

    @_harmless
    def _note_scheduled(self, output: SchedulerOutput) -> None:
        for scheduled in output.scheduled_new_reqs:
            request = self.requests[scheduled.req_id]
            tracked = self.tracker.requests[scheduled.req_id]
            self._prefilling[scheduled.req_id] = tracked
            if request.prefill_stats is not None:
                tracked.hit_tokens = request.prefill_stats.num_cached_tokens

    @_harmless
    def _note_prefills(self) -> None:
        for request_id, tracked in list(self._prefilling.items()):
            request = self.requests[request_id]
            if request.status == RequestStatus.RUNNING:
                self.tracker.note_progress(tracked, request.num_computed_tokens - request.num_in_flight_tokens)
            if request.num_output_tokens and tracked.first_token_us is None:
                tracked.first_token_us = self.now_us()
            if request.num_output_tokens and not tracked.blocks_to_compute:
                del self._prefilling[request_id]

    @_harmless
    def _note_preemption(self, request: Request) -> None:
        self._advance()
        tracked = self.tracker.requests[request.request_id]
        self.tracker.preempt(tracked, request.block_hashes, self._num_cached_blocks(request), request.num_output_tokens)

    @_harmless
    def _note_end(self, request: Request) -> None:
        self._advance()
        request_id = request.request_id
        num_cached = self._num_cached_blocks(request)
        tracked = self.tracker.finish(request_id, request.block_hashes, num_cached, request.num_output_tokens)
        del self._request_ids[tracked.index]
        self._prefilling.pop(request_id, None)
        front_end_us = self._front_end_us.pop(request_id)
        if self._recorder is not None:
            self._recorder.record(
                tracked,
                request.block_hashes,
                received_at=request.arrival_time,
                front_end_us=front_end_us,
                aborted=request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR),
            )

    @_harmless
    def _note_reset(self) -> None:
        if self.tracker.gpu and not self.tracker.gpu.num_running:
            self.tracker.gpu.reset()

    def _num_cached_blocks(self, request: Request) -> int:
        return int(self._block_tables.num_cached_block.get(request.request_id, 0))

    # Choosing victims

    def _watch_allocations(self) -> None:
        """Run the mirror just before vLLM takes blocks for a request, when the blocks that it hit are safe already."""
        allocate = self._block_tables.allocate_new_blocks
        allocate_for_load = self._block_tables.allocate_external_computed_blocks

        def allocate_new_blocks(request_id: str, num_tokens: int, num_tokens_main_model: int) -> Any:
            # This runs for every request in every step, and most decodes have room in their last block.
            tracked = self.tracker.requests.get(request_id)
            if tracked is not None and num_tokens >= tracked.quiet_until:
                self._make_room(request_id, num_tokens)
            return allocate(request_id, num_tokens, num_tokens_main_model)

        def allocate_external_computed_blocks(request_id: str, num_local: int, num_loaded: int, **keywords: Any) -> Any:
            self._make_room(request_id, num_local + num_loaded)
            return allocate_for_load(request_id, num_local, num_loaded, **keywords)

        self._block_tables.allocate_new_blocks = allocate_new_blocks
        self._block_tables.allocate_external_computed_blocks = allocate_external_computed_blocks

    @_harmless
    def _make_room(self, request_id: str, num_tokens: int) -> None:
        """Let the mirror give a request room for that many tokens, and evict what it evicts."""
        request = self.requests[request_id]
        tracked = self.tracker.requests[request_id]
        assert tracked.entry
        was_running = tracked.entry.is_running
        if was_running:
            # An admission keeps the time at which vLLM looked for its hits.
            self._advance()
        self.tracker.hold(tracked, num_tokens, len(request.block_hashes), request.num_tokens)
        if not was_running:
            self._note_admission(request, tracked, num_tokens)
        self._evict_victims()

    def _note_admission(self, request: Request, tracked: TrackedRequest, num_tokens: int) -> None:
        """Compare what vLLM and the mirror found cached, and tell the host tier that the request has started."""
        assert self.tracker.gpu and tracked.entry
        num_hit = len(self._block_tables.req_to_blocks.get(request.request_id, ()))
        self.tracker.note_progress(tracked, num_hit * self.block_size)
        if num_hit != min(tracked.entry.num_hit, request.get_max_cache_hit_length() // self.block_size):
            self.counters.totals[Metric.MISMATCHED_HITS] += 1
        if self.tracker.gpu.names_victims and num_hit < tracked.entry.num_hit:
            # vLLM computes the last block of a wholly cached prompt again. The mirror has no room for a second copy.
            self._evict(request.block_hashes[num_hit : min(tracked.entry.num_hit, num_tokens // self.block_size)])
        if self._host is not None:
            self._host.hold(request.request_id, 0)

    def _evict_victims(self) -> None:
        gpu = self.tracker.gpu
        if gpu and gpu.victims:
            self.counters.totals[Metric.EVICTED_BLOCKS] += self._evict(gpu.victims)
            gpu.victims.clear()

    def _evict(self, block_hashes: list[bytes]) -> int:
        """Empty those of these blocks that are cached and idle, so that they are taken next. Return how many."""
        idle = idle_blocks(block_hashes, self._find_block)
        self._pool.deprioritize_blocks(idle.values())
        self._pool.evict_blocks(idle.keys())
        return len(idle)

    def _find_block(self, block_hash: bytes) -> Any:
        return self._pool.cached_block_hash_to_block.get_one_block(block_hash + _GROUP_SUFFIX)

    # Choosing the next request

    @_harmless
    def _ask_admission_rule(self) -> _ChosenRequest | tuple[()] | None:
        """Return a queue with the request that the rule chooses, or an empty one. Return None if it has no say."""
        admission = self.tracker.admission
        assert admission
        # Requests that the rule has let go are at the front: the preempted, and those that vLLM could not start yet.
        if not admission.holds(self.tracker.requests[self.waiting.peek_request().request_id]):
            return None
        chosen = admission.choose()
        if chosen is None:
            return None if admission.has_failed else ()
        return _ChosenRequest(self, self.requests[self._request_ids[chosen.index]])

    @_harmless
    def _note_start(self, request: Request) -> None:
        """Tell the rule that vLLM has taken its choice.

        vLLM may only have put the request aside, until its grammar is compiled or its adapter has a place. It then
        starts without the rule being asked again, so that it holds up no other.
        """
        assert self.tracker.admission and self.tracker.gpu
        tracked = self.tracker.requests[request.request_id]
        assert tracked.entry
        if tracked.entry.is_running:
            tracked.hit_tokens = request.prefill_stats.num_cached_tokens
        else:
            tracked.hit_tokens = min(self.tracker.gpu.matched(tracked.entry) * self.block_size, request.num_tokens - 1)
        self.tracker.admission.start(tracked)


class _AsyncPluginScheduler(PluginScheduler, AsyncScheduler):
    """The same, where a step is scheduled before the last one's tokens have come back."""
