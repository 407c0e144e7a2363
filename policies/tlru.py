"""Tail-optimised LRU: first evict the blocks that a conversation can lose without making its next turn slow.

Source: T-LRU, arXiv 2510.15152, from a second-hand description. It aims at the slowest requests, so judge it by the
p99 of computed tokens.

A conversation's history is its last prompt and answer. If its next turn adds `next_prompt` tokens, that turn computes
at most `threshold` tokens as long as the first (history + `next_prompt` - `threshold`) tokens are cached. Blocks past
that point are evicted first, and the rest in LRU order.

In a prefix tree, a leaf goes first while its deepest block lies wholly past the point. One large eviction can cut it
back beyond the point, since a chosen leaf gives up as many blocks as are needed.
"""

from kvsim import Leaf, Policy


class TLRU(Policy):
    compile_above = 500_000

    def __init__(self, threshold: int = 4096, next_prompt: int = 512) -> None:
        self.threshold = threshold
        self.next_prompt = next_prompt

    def priority(self, leaf: Leaf) -> float:
        history_tokens = leaf.last.input_tokens + leaf.last.output_tokens
        tokens_to_keep = history_tokens + self.next_prompt - self.threshold
        tokens_before_last_block = (leaf.depth - 1) * self.cache.block_size
        return 0 if tokens_before_last_block >= tokens_to_keep else 1
