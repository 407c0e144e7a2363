"""How fast cached tokens reach a rank's GPUs. These speeds are quoted or assumed, and none is fitted."""

from typing import NamedTuple

from kvsim.hardware.placement import Placement
from kvsim.models.layout import cache_layout

# Under load, PCIe 5 gave 21 to 38 GB/s of its 64.
_HOST_LINK_EFFICIENCY = 0.5
# A GPU has a card of 400 Gb/s. One alone gave 42 to 49.5 GB/s, and a machine's eight together 190 to 194.
CARD_GB_PER_SECOND, _MACHINE_GB_PER_SECOND, _CARDS_IN_A_MACHINE = 46, 192, 8


class LoadSeconds(NamedTuple):
    """For a token of a slot, by where it comes from."""

    host: float
    disk: float
    transfer: float
    pool: float


def load_seconds(placement: Placement) -> LoadSeconds:
    """Each GPU loads its own share over its own links, but all read from one disk."""
    gpu, gpus = placement.gpu, placement.tensor_parallel_size
    layout = cache_layout(placement.shape, placement.kv, 1)
    gigabytes_on_one_gpu = layout.slot_bytes / layout.block_size / gpus / 1e9
    host = gigabytes_on_one_gpu / (gpu.host_link_gb_per_second * _HOST_LINK_EFFICIENCY)
    disk = layout.host_slot_bytes / layout.block_size / (1e9 * gpu.disk_gb_per_second)
    network = gigabytes_on_one_gpu / min(CARD_GB_PER_SECOND, _MACHINE_GB_PER_SECOND / min(gpus, _CARDS_IN_A_MACHINE))
    return LoadSeconds(host, max(host, disk), network, max(host, network))
