"""How a model's layers share one pool of equal slots."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kvsim.errors import KvsimError
from kvsim.models.layers import AttentionLayers, KvFormat
from kvsim.models.shape import Shape

# The one that a chunk reads and the one that it writes, and between them a fork's and that of the prompt's end.
_MOST_STATES_IN_A_CHUNK = 4
# Denser checkpoints save less than a short turn's tokens, and crowd out blocks.
_LEAST_INTERVAL_TOKENS = 1024


@dataclass(frozen=True)
class CacheLayout:
    """A slot holds a block of the layers that keep every token. The other layers' part of it is a side block."""

    block_size: int
    slot_bytes: float
    """Over all GPUs of the replica."""
    host_slot_bytes: float
    side_slots: int = 0
    """That a side block takes. 0 for a model with neither windows nor states."""
    window: int = 0
    """In tokens. 0 where side blocks hold a recurrent state."""

    @property
    def checkpoint_blocks(self) -> int:
        """The side blocks from which a prefix can be resumed."""
        if not self.side_slots:
            return 0
        return -(-(self.window - 1) // self.block_size) if self.window else 1

    @property
    def checkpoint_slots(self) -> int:
        return self.checkpoint_blocks * self.side_slots

    @property
    def retention_intervals(self) -> list[int]:
        """Worth trying, in tokens, the sparser first. A state is kept only where a chunk ends, so its are short."""
        if not self.window:
            return [4 * self.block_size, self.block_size]
        blocks = max(1 << (2 * self.checkpoint_slots).bit_length(), _LEAST_INTERVAL_TOKENS // self.block_size)
        return [4 * blocks * self.block_size, blocks * self.block_size]

    def slots_to_run(self, tokens: int, chunk: int) -> int:
        """The most that a request of this length holds at once, if it is prefilled in chunks of that."""
        blocks = -(-tokens // self.block_size)
        if not self.window:
            return blocks + self.side_slots * _MOST_STATES_IN_A_CHUNK
        # A chunk need not start on a block's boundary.
        return blocks + self.side_slots * min(self.checkpoint_blocks + -(-chunk // self.block_size) + 1, blocks)


def check_retention_interval(tokens: int, layout: CacheLayout | None) -> None:
    if tokens and not (layout and layout.side_slots):
        raise KvsimError(
            "--prefix-cache-retention-interval is for a --model with window or recurrent layers. Any other can "
            "resume at every block"
        )
    if layout and tokens % layout.block_size:
        raise KvsimError(
            f"--prefix-cache-retention-interval must be a multiple of this model's {layout.block_size}-token block, "
            f"such as {-(-tokens // layout.block_size) * layout.block_size}; not {tokens}"
        )


def windows_kept_whole(shape: Shape) -> bool:
    """Side blocks are of one kind, and stand beside a slot. Failing that, windows keep every token: never too few."""
    windowed = [bool(layers.window) for layers in shape.attention if not layers.shares_cache]
    return any(windowed) and (all(windowed) or bool(shape.recurrent))


def token_bytes(layers: Iterable[AttentionLayers], kv: KvFormat) -> float:
    """Over all GPUs."""
    return kv.gpus * sum(each.token_bytes(kv) for each in layers if not each.shares_cache)


def cache_layout(shape: Shape, kv: KvFormat, usual_block_size: int) -> CacheLayout:
    """Windows of several lengths all count as the longest."""
    whole = windows_kept_whole(shape)
    caching = [layers for layers in shape.attention if not layers.shares_cache]
    full = [layers for layers in caching if whole or not layers.window]
    windows = [layers for layers in caching if layers not in full]
    in_slot, block = token_bytes(full, kv), usual_block_size
    side_slots = _rounded_up(token_bytes(windows, kv) / in_slot)
    if shape.recurrent:
        attending = sum(layers.count for layers in full if layers.kind != "index")
        state = max(layers.state_bytes(1) / layers.count for layers in shape.recurrent)
        block *= max(_rounded_up(state / (in_slot / attending * block)), 1)
        side_slots = -(-sum(layers.count for layers in shape.recurrent) // attending)
    # A state is split between the GPUs, so a slot that may hold one has no copies to leave out.
    stored_once = all(layers.whole_on_every_gpu for layers in caching) and not shape.recurrent
    in_host = in_slot / kv.gpus if stored_once and not kv.host_keeps_copies else in_slot
    window = max((layers.window for layers in windows), default=0)
    return CacheLayout(block, block * in_slot, block * in_host, side_slots, window)


def _rounded_up(ratio: float) -> int:
    """A stated size scales both sides of a ratio, and the rounding in that must not cost a slot."""
    return math.ceil(round(ratio, 9))
