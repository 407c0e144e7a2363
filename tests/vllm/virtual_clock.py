"""Drives vLLM's real engine core in this process, under a virtual clock on which every step takes the same time.

That makes a concurrent workload repeatable, so it can be compared with a simulation on every request.
"""

import gc
from collections import deque
from dataclasses import dataclass

from real_server import BLOCK_SIZE, MODEL
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request
from workloads import STEP_US


@dataclass
class Outcome:
    """What became of one request. Times are microseconds on the virtual clock."""

    hit_tokens: int | None = None
    first_token_us: int | None = None
    finish_us: int | None = None
    preemptions: int = 0


class Engine:
    """An engine with a cache of `capacity` blocks. The other keywords are vLLM's own engine arguments."""

    def __init__(self, capacity, *, async_scheduling=False, **arguments):
        arguments.setdefault("max_model_len", capacity * BLOCK_SIZE)
        config = EngineArgs(
            model=MODEL,
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=BLOCK_SIZE,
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

    def add(self, call, **fields):
        """Send a `workloads.Call` now, with any further fields of vLLM's `Request`. Return the request's id."""
        request_id = str(len(self.outcomes))
        parameters = SamplingParams(max_tokens=len(call.answer), ignore_eos=True, extra_args=call.xargs)
        self.requests[request_id] = Request(
            request_id,
            call.prompt,
            parameters,
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
            session_id=call.session,
            **fields,
        )
        self.outcomes[request_id] = Outcome()
        self.scheduler.add_request(self.requests[request_id])
        return request_id

    def step(self):
        """Take one step of the engine."""
        outputs_by_client, has_computed = self.core.step_fn()
        if has_computed:
            self.now_us += STEP_US
        for outputs in (outputs_by_client or {}).values():
            for output in outputs.outputs:
                self._note(output)

    def _note(self, output):
        outcome = self.outcomes[output.request_id]
        if output.prefill_stats is not None:
            outcome.hit_tokens = output.prefill_stats.num_cached_tokens
            outcome.first_token_us = self.now_us
        if output.finished:
            outcome.finish_us = self.now_us
            outcome.preemptions = self.requests.pop(output.request_id).num_preemptions

    def play(self, calls):
        """Send each call at its arrival, and step until all have finished. Return their outcomes, in order."""
        pending = deque(calls)
        request_ids = []
        while pending or self.scheduler.has_requests():
            if not self.scheduler.has_requests():
                self.now_us = max(self.now_us, pending[0].arrival_us)
            while pending and pending[0].arrival_us <= self.now_us:
                request_ids.append(self.add(pending.popleft()))
            self.step()
        return [self.outcomes[request_id] for request_id in request_ids]
