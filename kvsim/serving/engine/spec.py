"""What the replicas of one simulation are made from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.hardware.step_time import StepTime
from kvsim.models.layout import CacheLayout
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.config import Setup
from kvsim.serving.tiers import Tier
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import UNLIMITED


class Side(NamedTuple):
    """What prefill and decode workers each have of their own. These are fields of `Engine` too."""

    setup: Setup
    step_time: StepTime
    capacity: int
    hybrid: CacheLayout | None
    ranks_step_together: bool


@dataclass(frozen=True)
class Engine:
    """`setup` has every default filled in. Sizes are blocks for one replica, and its ranks divide them evenly."""

    setup: Setup
    step_time: StepTime
    capacity: int
    tiers: tuple[Tier, ...]
    policy: PolicyFactory
    router: PolicyFactory
    admission: PolicyFactory
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    hybrid: CacheLayout | None = None
    """None for a model with neither window nor recurrent layers."""
    ranks_step_together: bool = True
    prefill: Side | None = None
    """With prefill workers, the tiers and the admission rule are theirs, and these replicas only decode."""
    only_prefills: bool = False

    @cached_property
    def entry(self) -> "Engine":
        """That of the replicas to which arrivals go."""
        return replace(self, **self.prefill._asdict(), prefill=None, only_prefills=True) if self.prefill else self

    @property
    def holds_requests(self) -> bool:
        return self.admission.runs_python or "route_held" in self.router.overridden

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.setup.data_parallel_size

    def per_rank(self, blocks: int) -> int:
        return blocks if blocks >= UNLIMITED else blocks // self.ranks

    @property
    def rank_capacity(self) -> int:
        return self.per_rank(self.capacity)

    @property
    def drafts(self) -> int:
        return 0 if self.only_prefills else self.setup.speculative_tokens

    @property
    def caches_late(self) -> bool:
        """Whether an answer's blocks are cached only once it has finished."""
        return self.setup.engine == "sglang"

    @property
    def step_limits(self) -> tuple[int, int]:
        """The most tokens and requests in a rank's step."""
        budget, sequences = self.setup.max_num_batched_tokens, self.setup.max_num_seqs
        assert budget and sequences
        if self.setup.engine == "sglang":
            budget = max(budget // self.ranks, 1)
        return min(budget, 2**31 - 1), min(sequences, 2**31 - 1)

    @property
    def decoding_side_blocks(self) -> int:
        """The most that a request holds in a decode step."""
        assert self.hybrid
        ahead = -(-2 * self.drafts // self.hybrid.block_size) if self.hybrid.window else self.drafts + (self.drafts > 0)
        return self.hybrid.checkpoint_blocks + 1 + ahead

    def rejects(self, workload: Workload) -> np.ndarray:
        """By request: whether it is empty, is over the context limit, or could not run alone."""
        size, prompt = workload.trace.block_size, workload.trace.input_tokens
        # The last token is never computed, and drafts reach past the one before it.
        reach = prompt if self.only_prefills else workload.tokens - 1
        reach = reach + self.drafts * np.where(reach > prompt, 2, 1) if self.drafts else reach
        slots = -(-reach // size)
        if self.hybrid:
            side, blocks = self.hybrid.side_slots, -(-prompt // size)
            chunk = -(-self.step_limits[0] // size) if self.hybrid.window else 1
            prefill = blocks + side * np.minimum(blocks, self.hybrid.checkpoint_blocks + chunk)
            slots = np.maximum(prefill, slots + side * np.minimum(slots + self.drafts, self.decoding_side_blocks))
        longest = min(self.setup.max_model_len or 2**31, 2**31 - 1024 - size)
        rejected: np.ndarray = (prompt == 0) | (workload.tokens > longest) | (slots > self.rank_capacity)
        return rejected | self.entry.rejects(workload) if self.prefill else rejected
