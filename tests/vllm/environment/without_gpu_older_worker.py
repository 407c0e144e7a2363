"""The stand-in for the model's forward pass in vLLM 0.31, which is the release that Dynamo's workers need."""

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from without_gpu_worker import NoGpuWorker


class OlderNoGpuWorker(NoGpuWorker):
    def output_of(self, request_ids, sampled):
        places = {request_id: place for place, request_id in enumerate(request_ids)}
        return ModelRunnerOutput(req_ids=request_ids, req_id_to_index=places, sampled_token_ids=sampled)

    def get_kv_cache_spec(self):
        block_size = self.cache_config.block_size
        return {"layer.0": FullAttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)}
