"""Stands in for the model's forward pass, and for nothing else.

A request's answer is the list of token ids that it sends as "answer" in `vllm_xargs`. Past the end of that list, every
token is TOKEN. Each step takes STEP_SECONDS, an environment variable. Copies to and from a host tier end in the step
that starts them. With "sliding_window" in `--additional-config`, the model has a layer with a window as well.
"""

import os
import time
from dataclasses import dataclass

import torch
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

TOKEN = 260
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0))


@dataclass
class Script:
    """What the stand-in knows of one request."""

    num_prompt_tokens: int
    # A request that was preempted comes back as a new one, with its output so far in its prefill.
    num_prefill_tokens: int
    answer: list[int]

    def sample(self, num_computed_tokens):
        """Return the tokens that a step gives if it ends with this many computed: none until the prefill is over."""
        if num_computed_tokens < self.num_prefill_tokens:
            return []
        position = num_computed_tokens - self.num_prompt_tokens
        return [self.answer[position] if position < len(self.answer) else TOKEN]


def finished_copies(copies):
    """Return the report that all of a step's copies to and from the host tier have ended."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

    return KVConnectorOutput(
        finished_recving={job.req_id for job in copies.load_jobs.values() if not job.sync},
        kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys([*copies.load_jobs, *copies.store_jobs], 1)),
    )


class NoGpuWorker(WorkerBase):
    def init_device(self):
        self.scripts = {}

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self.scripts.pop(request_id, None)
        running = step.scheduled_cached_reqs
        num_computed_tokens = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            answer = (request.sampling_params.extra_args or {}).get("answer", [])
            prefill = request.prefill_token_ids or request.prompt_token_ids
            self.scripts[request.req_id] = Script(len(request.prompt_token_ids), len(prefill), answer)
            num_computed_tokens[request.req_id] = request.num_computed_tokens
        sampled = [
            self.scripts[request_id].sample(num_computed_tokens[request_id] + num_new_tokens)
            for request_id, num_new_tokens in step.num_scheduled_tokens.items()
        ]
        self.output = self.output_of(list(step.num_scheduled_tokens), sampled)
        if hasattr(step.kv_connector_metadata, "store_jobs"):
            self.output.kv_connector_output = finished_copies(step.kv_connector_metadata)
        if not sampled:
            return self.output
        if STEP_SECONDS:
            time.sleep(STEP_SECONDS)
        # vLLM then calls sample_tokens.
        return None

    def sample_tokens(self, grammar_output):
        return self.output

    def output_of(self, request_ids, sampled):
        return ModelRunnerOutput(req_ids=request_ids, sampled_token_ids=sampled)

    def get_kv_cache_layer_configs(self):
        # Dynamo's older vLLM lacks these.
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
        from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig

        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
        managers = [ManagerConfig(FullAttentionManager, FullAttentionManager.Params())]
        if window := self.vllm_config.additional_config.get("sliding_window"):
            managers.append(ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(window)))
        return {f"layer.{index}": KVCacheLayerConfig(manager, spec) for index, manager in enumerate(managers)}

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 1 << 34

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def do_nothing(self, *args, **kwargs):
        pass

    load_model = initialize_from_config = reset_encoder_cache = update_max_model_len = take_draft_token_ids = do_nothing
    get_kv_connector_handshake_metadata = do_nothing
