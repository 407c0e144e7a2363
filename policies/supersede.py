"""LRU, but a checkpoint goes first once two later turns have superseded it. On a model without any, it is LRU.

Source: kvsim's own, from two ideas. vLLM waits two turns before it gives up a recurrent state, and Marconi (Pan et al.,
arXiv 2411.19379) values a state by the compute that it saves over the one before, for the room that it takes.

Rule: a turn continues an earlier one if it has all of that prompt's blocks. The checkpoint that it resumed from is
then superseded, but an agent often takes back its last turn, so it stays until that turn is continued as well. Even
then one is spared in every stretch of `spacing` times a checkpoint's room, for prompts that are rewritten further up.
"""

import numpy as np

from kvsim import Leaf, Policy, Request
from kvsim.policies._records import record_type

REMEMBERED_REQUESTS = 1 << 16
GOES_FIRST = -1.0
RECORD = record_type(
    [
        ("continued", np.int64),  # the block at which the turn before it ended
        ("continued_before", np.int64),  # and the turn before that
        ("superseded", np.int64),  # a leaf of the checkpoint that it superseded; each one's tag is the next
    ]
)


class Supersede(Policy):
    compile_above = 200_000

    def __init__(self, spacing: int = 32) -> None:
        if spacing < 1:
            raise ValueError("spacing must be at least 1")
        self.spacing = int(spacing)
        self.records = np.zeros(REMEMBERED_REQUESTS, RECORD)

    def record(self, request: int) -> np.record:
        return self.records[request % REMEMBERED_REQUESTS]

    def prompt_end(self, request: Request) -> int:
        return (request.input_tokens - 1) // self.cache.block_size

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        if stop >= self.prompt_end(earlier):
            own, before = self.record(request.index), self.record(earlier.index)
            own.continued, own.continued_before = self.prompt_end(earlier), before.continued
            leaf = self.cache.leaf(before.superseded)
            while leaf.evictable and leaf.last.index == earlier.index:
                leaf.place(0, GOES_FIRST)
                leaf = self.cache.leaf(leaf.tag)

    def on_arrival(self, request: Request) -> None:
        # The next request's reuse is reported before its arrival.
        coming = self.record(request.index + 1)
        coming.continued = coming.continued_before = coming.superseded = 0

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        if blocks > 0 and leaf.is_checkpoint:
            own, width = self.record(leaf.last.index), self.cache.checkpoint_blocks
            stretch = self.spacing * width * blocks
            spared = own.continued // stretch != own.continued_before // stretch
            # A window's checkpoints overlap, and what belongs to the newer one stays.
            deepest = min(own.continued, self.prompt_end(leaf.last) - width)
            if own.continued - width < leaf.depth <= deepest and not spared:
                leaf.tag, own.superseded = own.superseded, leaf.id
