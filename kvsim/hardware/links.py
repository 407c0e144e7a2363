"""Estimates how long cached tokens take to reach the GPUs from host memory, a disk or another machine.

The speeds here are published or assumed. None of them is fitted.
"""

from dataclasses import dataclass

from kvsim.hardware.placement import Placement
from kvsim.models.layout import cache_layout

# Under load, PCIe 5 was measured at 21 to 38 GB/s of its nominal 64.
_HOST_LINK_EFFICIENCY = 0.5
# Each GPU has a network card of 400 Gb/s. One card alone was measured at 42 to 49.5 GB/s, and the eight cards of a
# machine together at 190 to 194 GB/s.
CARD_GB_PER_SECOND = 46
_MACHINE_GB_PER_SECOND = 192
_CARDS_PER_MACHINE = 8


@dataclass(frozen=True, kw_only=True)
class LoadSeconds:
    """The seconds that it takes to load one token's KV cache onto the GPUs, from each place that may hold it."""

    host: float
    disk: float
    transfer: float
    """From a prefill worker's GPUs, over the network."""
    pool: float
    """From the pool that replicas share, over the network and through host memory."""


def load_seconds(placement: Placement) -> LoadSeconds:
    """Return the time to load one token from each source.

    Each GPU loads its part of the token over its own links, but all GPUs read from one disk. A load that crosses two
    links takes as long as the slower one.
    """
    gpu = placement.gpu
    num_gpus = placement.tensor_parallel_size
    layout = cache_layout(placement.shape, placement.kv, usual_block_size=1)
    gigabytes_per_gpu = layout.slot_bytes / layout.block_size / num_gpus / 1e9
    card_gb_per_second = min(CARD_GB_PER_SECOND, _MACHINE_GB_PER_SECOND / min(num_gpus, _CARDS_PER_MACHINE))

    host = gigabytes_per_gpu / (gpu.host_link_gb_per_second * _HOST_LINK_EFFICIENCY)
    disk = layout.host_slot_bytes / layout.block_size / (1e9 * gpu.disk_gb_per_second)
    network = gigabytes_per_gpu / card_gb_per_second
    return LoadSeconds(host=host, disk=max(host, disk), transfer=network, pool=max(host, network))
