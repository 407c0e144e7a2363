"""LRU, except that a hybrid model's checkpoint is evicted first once two later turns have superseded it.

Source: kvsim's own, from two ideas. vLLM waits two turns before it gives up a recurrent state. Marconi (Pan et al.,
arXiv 2411.19379) values a state by the compute that it saves over the previous one, for the room that it takes.

A checkpoint holds the window or recurrent layers' state at one position of a prompt. A turn continues an earlier one
if it has all of that prompt's blocks, and it then supersedes the checkpoint from which it resumed. But an agent often
takes back its last turn, so that checkpoint stays until the new turn is continued as well. Prompts are also sometimes
rewritten further up, so one checkpoint is spared in every span of `spacing` times a checkpoint's size.

On a model that has no checkpoints, this is LRU.
"""

import numpy as np

from kvsim import Leaf, Policy, Request
from kvsim.policies._records import record_type

REMEMBERED_REQUESTS = 1 << 16
EVICT_FIRST = -1.0
# What is remembered of a request.
RECORD = record_type(
    [
        ("previous_end", np.int64),  # the block at which the prompt that it continues ended
        ("second_previous_end", np.int64),  # the block at which the prompt before that one ended
        # The leaves of the checkpoint that it superseded form a list. This is the id of the first, and each leaf's
        # `tag` is the id of the next.
        ("superseded_leaf", np.int64),
    ]
)


class Supersede(Policy):
    compile_above = 200_000

    def __init__(self, spacing: int = 32) -> None:
        if spacing < 1:
            raise ValueError("spacing must be at least 1")
        self.spacing = int(spacing)
        self.records = np.zeros(REMEMBERED_REQUESTS, RECORD)

    def record_of(self, request_index: int) -> np.record:
        """Return a request's record, which can be changed in place."""
        return self.records[request_index % REMEMBERED_REQUESTS]

    def prompt_end(self, request: Request) -> int:
        """Return the number of full blocks before the prompt's last token, which is where its checkpoint lies."""
        return (request.input_tokens - 1) // self.cache.block_size

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        """If the request continues `earlier`, give up the checkpoint that `earlier` superseded."""
        if stop < self.prompt_end(earlier):
            return
        record = self.record_of(request.index)
        earlier_record = self.record_of(earlier.index)
        record.second_previous_end = earlier_record.previous_end
        record.previous_end = self.prompt_end(earlier)
        leaf = self.cache.leaf(earlier_record.superseded_leaf)
        while leaf.evictable and leaf.last.index == earlier.index:
            leaf.place(0, EVICT_FIRST)
            leaf = self.cache.leaf(leaf.tag)

    def on_arrival(self, request: Request) -> None:
        # `on_reuse` is called before `on_arrival`, so a record must be cleared one request in advance.
        next_record = self.record_of(request.index + 1)
        next_record.previous_end = 0
        next_record.second_previous_end = 0
        next_record.superseded_leaf = 0

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        """When a request releases a leaf of the checkpoint from which it resumed, list that leaf as superseded."""
        if blocks <= 0 or not leaf.is_checkpoint:
            return
        record = self.record_of(leaf.last.index)
        width = self.cache.checkpoint_blocks
        span = self.spacing * width * blocks
        is_first_in_span = record.previous_end // span != record.second_previous_end // span
        # A sliding window's checkpoints overlap, and the blocks that also belong to the newer one must stay.
        deepest = min(record.previous_end, self.prompt_end(leaf.last) - width)
        if record.previous_end - width < leaf.depth <= deepest and not is_first_in_span:
            leaf.tag = record.superseded_leaf
            record.superseded_leaf = leaf.id
