"""Refuses, at start-up, the servers on which the plug-in could do harm or has never been tried."""

import os

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsim.errors import KvsimError
from kvsim.vllm.config import PluginConfig
from kvsim.vllm.recording import KEY_VARIABLE

_RECORDING_WORKS = 'Recording works here: give only "trace"'


def has_host_tier(vllm_config: VllmConfig) -> bool:
    """Return whether the server offloads to host memory, and to nothing else, with vLLM's own connector."""
    transfer = vllm_config.kv_transfer_config
    if transfer is None or transfer.kv_connector != "OffloadingConnector":
        return False
    return bool(transfer.kv_connector_extra_config.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec")


def check_server(vllm_config: VllmConfig, config: PluginConfig) -> None:
    """Raise KvsimError if the plug-in cannot even record on this server."""
    if not vllm_config.cache_config.enable_prefix_caching:
        raise KvsimError("kvsim's plug-in needs prefix caching, which is off for this server")
    if vllm_config.model_config.is_diffusion:
        raise KvsimError("kvsim's plug-in cannot serve a diffusion model, which needs a scheduler of its own")
    if config.host_policy is not None and not has_host_tier(vllm_config):
        raise KvsimError('"host_policy" needs a host tier in vLLM\'s own connector: give --kv-offloading-size')
    if config.trace and vllm_config.parallel_config.data_parallel_size > 1 and KEY_VARIABLE not in os.environ:
        raise KvsimError(
            f"to record with data parallelism, set {KEY_VARIABLE} to a secret, so that all ranks hash blocks alike"
        )


def check_cache(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, block_size: int, hash_block_size: int) -> None:
    """Raise KvsimError unless a mirror can follow this server's cache, as any policy or admission rule needs."""
    managers = [group.manager_config.manager_cls for group in kv_cache_config.kv_cache_groups]
    transfer = vllm_config.kv_transfer_config
    if managers != [FullAttentionManager]:
        obstacle = "a hybrid model, whose layers keep windows, states or more than one kind of cache"
    elif vllm_config.speculative_config is not None:
        obstacle = "speculative decoding"
    elif transfer is not None and transfer.kv_connector and not has_host_tier(vllm_config):
        obstacle = f"this use of {transfer.kv_connector}, but only with offloading to host memory"
    elif block_size != hash_block_size or vllm_config.parallel_config.decode_context_parallel_size > 1:
        obstacle = "context parallelism, or hashes that cover less than a block"
    else:
        return
    raise KvsimError(f"kvsim's policies and admission rules have not been tested with {obstacle}. {_RECORDING_WORKS}")


def check_queue(vllm_config: VllmConfig, admission: str) -> None:
    """Raise KvsimError if one of vLLM's own flags would also decide which waiting request starts next."""
    scheduler = vllm_config.scheduler_config
    is_given = {
        "--scheduling-policy priority": scheduler.policy != "fcfs",
        "--cache-aware-admission-window": scheduler.cache_aware_admission_window,
        "--max-num-inflight-kv-loads": scheduler.max_num_inflight_kv_loads,
        "--max-async-kv-loads-per-step": scheduler.max_async_kv_loads_per_step,
    }
    for flag, value in is_given.items():
        if value:
            raise KvsimError(f"admission rule {admission} and {flag} would both order the queue: leave one out")


def claim_host_tier(vllm_config: VllmConfig) -> None:
    """Name kvsim's `HostPolicy` to the connector. Raise KvsimError if the operator has named another."""
    settings = vllm_config.kv_transfer_config.kv_connector_extra_config
    named = settings.get("eviction_policy", "lru")
    if named not in ("lru", "HostPolicy"):
        raise KvsimError(
            f"the connector's eviction_policy is {named}, but kvsim's plug-in must run the host tier's: "
            'leave it out, and give "host_policy"'
        )
    settings.update(eviction_policy="HostPolicy", cache_policy_module_path="kvsim.vllm")
