"""Works out how a model's layers share one pool of equally sized cache slots, as they do in vLLM.

A *slot* holds one block of tokens for all the layers that keep every token. That is all that an ordinary model needs.

A hybrid model also has sliding-window or recurrent layers. What those store for one block is a *window or state
block*, which takes a whole number of further slots. To resume from a cached prefix, the engine needs the prefix's
ordinary blocks and a *checkpoint*: the window blocks just before the prefix's end, or the state at its end.

If a model has both windows and recurrent layers, its state block also holds the window that ends there. If it has no
layer that keeps every token, its ordinary blocks hold nothing, and so its slots are made very small.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kvsim.errors import KvsimError
from kvsim.models.layers import AttentionLayers, KvFormat
from kvsim.models.rounding import divide_up, round_up
from kvsim.models.shape import Shape

# A prefill chunk holds the state that it starts from and the state that it ends with. In between it may save one where
# the prompt branches off a cached prefix, and one at the prompt's end.
_MAX_STATES_PER_CHUNK = 4
# Checkpoints that are closer together than this save less than a short turn's tokens, and crowd out ordinary blocks.
_MIN_RETENTION_INTERVAL_TOKENS = 1024
# The sparse retention interval is this many times the dense one.
_SPARSE_INTERVAL_FACTOR = 4
# A block in the tree always takes one slot. With slots this small, a context of 8 windows wastes 3% of one window.
_SLOTS_PER_BLOCK_WITHOUT_FULL_ATTENTION = 256


@dataclass(frozen=True)
class CacheLayout:
    """The size of a model's slots, and how many of them its window or state blocks take."""

    block_size: int
    """The tokens in a block."""
    slot_bytes: float
    """The GPU memory that one slot takes, summed over the replica's GPUs."""
    host_slot_bytes: float
    """The host memory that one slot takes. It is less than `slot_bytes` if the host stores the GPUs' copies once."""
    slots_per_hybrid_block: int = 0
    """The slots that one window or state block takes. It is 0 for a model that has neither."""
    window: int = 0
    """The tokens in the sliding window. It is 0 for a recurrent model, and for an ordinary one."""
    slots_per_block: int = 1
    """The slots that hold one block's keys and values. It is 1, unless the model has no full-attention layer."""

    @property
    def checkpoint_blocks(self) -> int:
        """The number of window or state blocks in one checkpoint."""
        if not self.slots_per_hybrid_block:
            return 0
        if not self.window:
            return 1
        return _blocks_in_window(self.window, self.block_size)

    @property
    def checkpoint_slots(self) -> int:
        """The number of slots that one checkpoint takes."""
        return self.checkpoint_blocks * self.slots_per_hybrid_block

    @property
    def retention_intervals(self) -> list[int]:
        """Two values of `--prefix-cache-retention-interval` that are worth trying, in tokens, the larger first."""
        if self.window:
            # At this power of two, checkpoints take less than half as many slots as the blocks between them.
            num_blocks = 1 << (2 * self.checkpoint_slots).bit_length()
            num_blocks = max(num_blocks, _MIN_RETENTION_INTERVAL_TOKENS // self.block_size)
        else:
            # A state is saved only where a chunk happens to end, so a short interval still keeps few of them.
            num_blocks = 1
        dense_interval = num_blocks * self.block_size
        return [_SPARSE_INTERVAL_FACTOR * dense_interval, dense_interval]

    def peak_slots(self, tokens: int, chunk: int) -> int:
        """Return the most slots that a request of `tokens` holds at once, if it is prefilled `chunk` tokens a step."""
        num_blocks = divide_up(tokens, self.block_size)
        if not self.window:
            return num_blocks + self.slots_per_hybrid_block * _MAX_STATES_PER_CHUNK
        # A chunk need not start on a block's boundary, so it can touch one more block.
        blocks_in_chunk = divide_up(chunk, self.block_size) + 1
        num_window_blocks = min(self.checkpoint_blocks + blocks_in_chunk, num_blocks)
        return num_blocks + self.slots_per_hybrid_block * num_window_blocks


def check_retention_interval(tokens: int, layout: CacheLayout | None) -> None:
    """Raise unless `tokens` is 0, or a valid `--prefix-cache-retention-interval` for a model with this layout."""
    if tokens and not (layout and layout.slots_per_hybrid_block):
        raise KvsimError(
            "--prefix-cache-retention-interval is for a --model with window or recurrent layers. Any other model can "
            "resume at every block"
        )
    if layout and tokens % layout.block_size:
        raise KvsimError(
            f"--prefix-cache-retention-interval must be a multiple of this model's {layout.block_size}-token block, "
            f"such as {round_up(tokens, layout.block_size)}; not {tokens}"
        )


def token_bytes(layer_groups: Iterable[AttentionLayers], kv: KvFormat) -> float:
    """Return the bytes that these layers store for one token, summed over all GPUs."""
    return kv.gpus * sum(layers.token_bytes(kv) for layers in layer_groups if not layers.shares_cache)


def cache_layout(shape: Shape, kv: KvFormat, usual_block_size: int) -> CacheLayout:
    """Return the layout of a model's cache. If it has windows of several lengths, all count as the longest."""
    caching_layers = [layers for layers in shape.attention if not layers.shares_cache]
    full_layers = [layers for layers in caching_layers if not layers.window]
    window_layers = [layers for layers in caching_layers if layers.window]
    if kv.needs_full_layers_to_drop_tokens and not full_layers:
        full_layers = window_layers
        window_layers = []
    window = max((layers.window for layers in window_layers), default=0)

    # These are the layers that give a slot its size.
    slot_layers = full_layers or window_layers
    slots_per_block = 1 if full_layers else _SLOTS_PER_BLOCK_WITHOUT_FULL_ATTENTION
    bytes_per_token = token_bytes(slot_layers, kv) / slots_per_block
    slots_per_window_block = _ceil_without_noise(token_bytes(window_layers, kv) / bytes_per_token)

    if shape.recurrent:
        # vLLM enlarges the block until one attention layer's part of it can hold one recurrent layer's state.
        num_attention_layers = sum(layers.count for layers in slot_layers if layers.kind != "index")
        block_bytes_per_layer = token_bytes(slot_layers, kv) / num_attention_layers * usual_block_size
        state_bytes_per_layer = max(layers.state_bytes(1) / layers.count for layers in shape.recurrent)
        block_size = usual_block_size * max(_ceil_without_noise(state_bytes_per_layer / block_bytes_per_layer), 1)
        blocks_per_state = divide_up(sum(layers.count for layers in shape.recurrent), num_attention_layers)
        blocks_per_window = _blocks_in_window(window, block_size)
        slots_per_hybrid_block = blocks_per_state * slots_per_block + blocks_per_window * slots_per_window_block
    else:
        block_size = usual_block_size
        slots_per_hybrid_block = slots_per_window_block

    # A recurrent state is split between the GPUs, so a slot that may hold one is not the same on all of them.
    gpus_hold_copies = all(layers.whole_on_every_gpu for layers in caching_layers) and not shape.recurrent
    host_bytes_per_token = bytes_per_token
    if gpus_hold_copies and not kv.host_keeps_copies:
        host_bytes_per_token = bytes_per_token / kv.gpus
    return CacheLayout(
        block_size=block_size,
        slot_bytes=block_size * bytes_per_token,
        host_slot_bytes=block_size * host_bytes_per_token,
        slots_per_hybrid_block=slots_per_hybrid_block,
        window=0 if shape.recurrent else window,
        slots_per_block=slots_per_block,
    )


def _blocks_in_window(window: int, block_size: int) -> int:
    """Return the blocks that must be cached to resume with a window of this many tokens, which may be 0."""
    # The window includes the token that is being computed, which is not in the cache yet.
    return divide_up(max(window - 1, 0), block_size)


def _ceil_without_noise(ratio: float) -> int:
    """Return a ratio of sizes rounded up. `KvFormat.scale` can turn 6 into 6.000000000001, which must stay 6."""
    return math.ceil(round(ratio, 9))
