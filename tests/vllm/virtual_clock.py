"""Drives vLLM's real engine core in this process, under a virtual clock that advances only by each step's stated time.

That makes a concurrent workload repeatable, so it can be compared with a simulation on every request.
"""

import gc
import heapq
import mmap
from collections import defaultdict
from dataclasses import dataclass

from real_server import BLOCK_SIZE, MODEL
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request
from workloads import STEP_US

from kvsim.vllm import CONFIG_KEY, SCHEDULER_CLASS


@dataclass
class Outcome:
    """What became of one request. Times are microseconds on the virtual clock."""

    arrival_us: int
    hit_tokens: int | None = None
    host_hit_tokens: int | None = None
    first_token_us: int | None = None
    finish_us: int | None = None
    preemptions: int = 0


def host_tier(num_blocks, **settings):
    """Return the `kv_transfer_config` of a host tier that holds that many blocks."""
    # The stand-in's blocks are so small that vLLM pads each chunk to a page.
    num_bytes = num_blocks // settings.get("blocks_per_chunk", 1) * mmap.PAGESIZE
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": num_bytes, **settings},
    )


class Engine:
    """An engine with a cache of `capacity` blocks. The other keywords are vLLM's own engine arguments.

    `plugin` has the settings of kvsim's plug-in, and is None for stock vLLM. `step_us` takes a step's list of
    (computed tokens, new tokens), with an entry for each request, and returns the step's time.
    """

    def __init__(self, capacity, *, plugin=None, step_us=lambda batch: STEP_US, async_scheduling=False, **arguments):
        arguments.setdefault("block_size", BLOCK_SIZE)
        arguments.setdefault("max_model_len", capacity * arguments["block_size"])
        if plugin is not None:
            arguments["scheduler_cls"] = SCHEDULER_CLASS
            arguments.setdefault("additional_config", {})[CONFIG_KEY] = {"compile": False} | plugin
        config = EngineArgs(
            model=MODEL,
            skip_tokenizer_init=True,
            enforce_eager=True,
            # vLLM keeps one block for itself.
            num_gpu_blocks_override=capacity + 1,
            async_scheduling=async_scheduling,
            **arguments,
        ).create_engine_config()
        self.core = EngineCore(config, Executor.get_class(config), collect_stats=True)
        # vLLM has just exempted all that exists from garbage collection, which would keep every test's engine.
        gc.unfreeze()
        self.scheduler = self.core.scheduler
        self.now_us = 0
        self.requests = {}
        self.outcomes = {}
        self._step_us = step_us
        # For `play`: a heap of (time, index, call), and the calls that wait for each request, by its call's index.
        self._arrivals = []
        self._waiting_for = defaultdict(list)
        self._call_index = {}

        self.scheduler.now_us = lambda: self.now_us
        self._update_from_output = self.scheduler.update_from_output
        self.scheduler.update_from_output = self._end_step

    def add(self, call, **fields):
        """Send a `workloads.Call` now, with any further fields of vLLM's `Request`. Return the request's id."""
        request_id = str(len(self.outcomes))
        parameters = SamplingParams(max_tokens=len(call.answer), ignore_eos=True, extra_args=call.xargs)
        self.requests[request_id] = Request(
            request_id,
            call.prompt,
            fields.pop("sampling_params", parameters),
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
            session_id=call.session,
            **fields,
        )
        self.outcomes[request_id] = Outcome(arrival_us=self.now_us)
        self.scheduler.add_request(self.requests[request_id])
        return request_id

    def step(self):
        """Take one step of the engine. Return whether it computed anything."""
        outputs_by_client, has_computed = self.core.step_fn()
        for outputs in (outputs_by_client or {}).values():
            for output in outputs.outputs:
                self._note(output)
        return has_computed

    def play(self, calls):
        """Send each call at its arrival, and step until all have finished. Return their outcomes, in order."""
        self._call_index.clear()
        for index, call in enumerate(calls):
            arrival = (self.now_us + call.arrival_us, index, call)
            if call.after is None:
                heapq.heappush(self._arrivals, arrival)
            else:
                self._waiting_for[call.after].append(arrival)
        while self._arrivals or self.scheduler.has_requests():
            self._send_arrivals_before(self.now_us + 1)
            if not self.step() and self._is_idle():
                self.now_us = max(self.now_us, self._next_event_us())
        return [self.outcomes[request_id] for request_id in sorted(self._call_index, key=self._call_index.get)]

    def _is_idle(self):
        """Return whether only the passing of time can give the engine work."""
        scheduler = self.scheduler
        # While a rule holds requests, the asynchronous scheduler always has an empty step under way.
        is_computing = any(step.total_num_scheduled_tokens for _, step, _ in self.core.batch_queue or ())
        if scheduler.running or scheduler.kv_holding_waiting or scheduler.finished_req_ids or is_computing:
            return False
        return self._rule_holds_queue() if scheduler.waiting else not scheduler.has_requests()

    def _rule_holds_queue(self):
        admission = getattr(self.scheduler, "tracker", None) and self.scheduler.tracker.admission
        return bool(admission) and admission.is_resting

    def _next_event_us(self):
        times = [arrival_us for arrival_us, _, _ in self._arrivals[:1]]
        if self.scheduler.waiting:
            times.append(self.scheduler.tracker.admission.ask_again_us)
        return min(times, default=self.now_us)

    def _send_arrivals_before(self, time_us):
        while self._arrivals and self._arrivals[0][0] < time_us:
            arrival_us, index, call = heapq.heappop(self._arrivals)
            self.now_us = max(self.now_us, arrival_us)
            self._call_index[self.add(call)] = index

    def _end_step(self, step, model_output):
        """Let a step's time pass before vLLM sees its tokens. Requests arrive meanwhile, as they do on a server."""
        if step.total_num_scheduled_tokens:
            running = step.scheduled_cached_reqs
            num_computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
            num_computed |= {request.req_id: request.num_computed_tokens for request in step.scheduled_new_reqs}
            batch = [(num_computed[request_id], num_new) for request_id, num_new in step.num_scheduled_tokens.items()]
            end_us = self.now_us + self._step_us(batch)
            self._send_arrivals_before(end_us)
            self.now_us = end_us
        return self._update_from_output(step, model_output)

    def _note(self, output):
        outcome = self.outcomes[output.request_id]
        if output.prefill_stats is not None:
            outcome.hit_tokens = output.prefill_stats.num_cached_tokens
            outcome.host_hit_tokens = output.prefill_stats.num_external_cached_tokens
            outcome.first_token_us = self.now_us
        if output.finished:
            outcome.finish_us = self.now_us
            outcome.preemptions = self.requests.pop(output.request_id).num_preemptions
            for arrival_us, index, call in self._waiting_for.pop(self._call_index.get(output.request_id), ()):
                heapq.heappush(self._arrivals, (max(arrival_us, self.now_us + call.wait_us), index, call))
