"""Works out how a model's layers share one pool of equally sized cache slots, as they do in vLLM.

A *slot* holds one block of tokens for all the layers that keep every token. That is all that an ordinary model needs.

A hybrid model also has sliding-window or recurrent layers. What those store for one block is a *window or state
block*, which takes a whole number of further slots. To resume from a cached prefix, the engine needs the prefix's
ordinary blocks and a *checkpoint*: the window blocks just before the prefix's end, or the state at its end.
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

    @property
    def checkpoint_blocks(self) -> int:
        """The number of window or state blocks in one checkpoint."""
        if not self.slots_per_hybrid_block:
            return 0
        if not self.window:
            return 1
        # The window includes the token that is being computed, which is not in the cache yet.
        return divide_up(self.window - 1, self.block_size)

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


def windows_keep_every_token(shape: Shape) -> bool:
    """Return True if the model has sliding windows that kvsim must treat as full attention.

    kvsim models windows only beside full-attention layers, and not together with recurrent states. In the other cases
    it counts them as keeping every token, which never underestimates the memory.
    """
    has_window = [bool(layers.window) for layers in shape.attention if not layers.shares_cache]
    return any(has_window) and (all(has_window) or bool(shape.recurrent))


def token_bytes(layer_groups: Iterable[AttentionLayers], kv: KvFormat) -> float:
    """Return the bytes that these layers store for one token, summed over all GPUs."""
    return kv.gpus * sum(layers.token_bytes(kv) for layers in layer_groups if not layers.shares_cache)


def cache_layout(shape: Shape, kv: KvFormat, usual_block_size: int) -> CacheLayout:
    """Return the layout of a model's cache. If it has windows of several lengths, all count as the longest."""
    caching_layers = [layers for layers in shape.attention if not layers.shares_cache]
    if windows_keep_every_token(shape):
        full_layers = caching_layers
        window_layers = []
    else:
        full_layers = [layers for layers in caching_layers if not layers.window]
        window_layers = [layers for layers in caching_layers if layers.window]
    bytes_per_token = token_bytes(full_layers, kv)

    if shape.recurrent:
        # vLLM enlarges the block until one attention layer's part of a slot can hold one recurrent layer's state.
        num_attention_layers = sum(layers.count for layers in full_layers if layers.kind != "index")
        block_bytes_per_layer = bytes_per_token / num_attention_layers * usual_block_size
        state_bytes_per_layer = max(layers.state_bytes(1) / layers.count for layers in shape.recurrent)
        block_size = usual_block_size * max(_ceil_without_noise(state_bytes_per_layer / block_bytes_per_layer), 1)
        slots_per_hybrid_block = divide_up(sum(layers.count for layers in shape.recurrent), num_attention_layers)
    else:
        block_size = usual_block_size
        slots_per_hybrid_block = _ceil_without_noise(token_bytes(window_layers, kv) / bytes_per_token)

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
        window=max((layers.window for layers in window_layers), default=0),
    )


def _ceil_without_noise(ratio: float) -> int:
    """Return a ratio of sizes rounded up. `KvFormat.scale` can turn 6 into 6.000000000001, which must stay 6."""
    return math.ceil(round(ratio, 9))
