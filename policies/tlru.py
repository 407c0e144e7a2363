"""Tail-optimised LRU. It aims at the slowest requests, so judge it by p99 computed tokens.

Source: T-LRU, arXiv 2510.15152, from a second-hand description.
Rule: a conversation's next turn computes at most `threshold` tokens if history + `next_prompt` - `threshold`
tokens are cached. Tokens beyond that go first, then LRU. History is the last request's prompt and output.
Leaf-only: a leaf goes first while its deepest block lies wholly beyond that point. One large shortfall can
trim it past the point, since the engine trims a chosen leaf until the shortfall is met.
"""

from kvsim import Leaf, Policy


class TLRU(Policy):
    compile_above = 500_000

    def __init__(self, threshold: int = 4096, next_prompt: int = 512) -> None:
        self.threshold, self.next_prompt = threshold, next_prompt

    def priority(self, leaf: Leaf) -> float:
        needed = leaf.last.input_tokens + leaf.last.output_tokens + self.next_prompt - self.threshold
        return 0 if (leaf.depth - 1) * self.cache.block_size >= needed else 1
