"""Describes the replicas of one simulation: their settings, step times, caches and rules."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.hardware.step_time import StepTime
from kvsim.launch import vllm
from kvsim.launch.engines import ENGINES
from kvsim.models.layout import CacheLayout
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.config import Setup
from kvsim.serving.tiers import Tier
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import UNLIMITED

# The engine counts tokens in 32 bits. A request stays a block and this margin below the limit, for its draft tokens.
_INT32_MAX = 2**31 - 1
_TOKEN_COUNT_MARGIN = 1023


class Side(NamedTuple):
    """The fields of `Engine` in which prefill workers differ from decode workers."""

    setup: Setup
    step_time: StepTime
    capacity: int
    hybrid: CacheLayout | None
    ranks_step_together: bool


class StepLimits(NamedTuple):
    """The most tokens and the most requests in one step of one rank."""

    token_budget: int
    max_num_seqs: int


@dataclass(frozen=True)
class Engine:
    """Everything that it takes to build a simulation's replicas."""

    setup: Setup
    """The user's settings, with every default filled in."""
    step_time: StepTime
    capacity: int
    """The blocks of one replica's GPU cache. Its ranks divide them evenly, as they do those of its own tiers."""
    tiers: tuple[Tier, ...]
    policy: PolicyFactory
    router: PolicyFactory
    admission: PolicyFactory
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    hybrid: CacheLayout | None = None
    """The layout of the model's window or recurrent layers, or None if it has neither."""
    ranks_step_together: bool = True
    """Whether a replica's data-parallel ranks wait for each other in every step, as they do to share experts."""
    prefill: Side | None = None
    """The prefill workers, if any. They then have the tiers and the admission rule, and these replicas only decode."""
    only_prefills: bool = False
    # A tier whose policy is None follows `policy`.
    host_policy: PolicyFactory | None = None
    disk_policy: PolicyFactory | None = None
    pool_policy: PolicyFactory | None = None

    @cached_property
    def entry(self) -> "Engine":
        """Return the engine that arrivals go to: that of the prefill workers if there are any, or else this one."""
        if self.prefill is None:
            return self
        return replace(self, **self.prefill._asdict(), prefill=None, only_prefills=True)

    @property
    def policies(self) -> dict[str, PolicyFactory]:
        """Return the GPU's eviction policy, and that of each tier which has its own, by the name of the setting."""
        settings = ("policy", *(tier.kind.policy_setting for tier in self.tiers))
        return {setting: policy for setting in settings if (policy := getattr(self, setting))}

    @property
    def parts(self) -> dict[str, PolicyFactory]:
        """Return the eviction policies, the router and the admission rule, by the name of the setting."""
        return self.policies | {"router": self.router, "admission": self.admission}

    @property
    def router_holds_requests(self) -> bool:
        """Return whether the router may hold a request back, and route it later."""
        return "route_held" in self.router.overridden

    @property
    def holds_requests(self) -> bool:
        """Return whether the admission rule or the router may keep a request waiting, though there is room for it."""
        return self.admission.runs_python or self.router_holds_requests

    @property
    def calls_rules(self) -> bool:
        """Return whether the router or the admission rule has hooks to call. Round-robin and fcfs have none."""
        return self.router.runs_python or self.admission.runs_python

    @property
    def ranks(self) -> int:
        """Return how many data-parallel ranks one replica has."""
        return self.setup.data_parallel_size

    def per_rank(self, blocks: int) -> int:
        """Return one rank's share of a replica's blocks."""
        return blocks if blocks >= UNLIMITED else blocks // self.ranks

    def blocks_per_cache(self, tier: Tier) -> int:
        """Return the blocks in one of a tier's caches. Each rank has its own, unless the tier is shared."""
        return tier.blocks if tier.kind.shared else self.per_rank(tier.blocks)

    @property
    def rank_capacity(self) -> int:
        """Return the blocks of one rank's GPU cache."""
        return self.per_rank(self.capacity)

    @property
    def api_servers(self) -> int:
        """Return how many API server processes one replica has."""
        default_servers, _ = ENGINES[self.setup.engine].front_end_size(self.ranks)
        return self.setup.api_server_count or default_servers

    @property
    def tokenizer_threads(self) -> int:
        """Return how many prompts the API servers of all these replicas can tokenize at once."""
        setup = self.setup
        if setup.rust_frontend:
            return setup.replicas * vllm.RUST_FRONTEND_THREADS
        _, default_threads = ENGINES[setup.engine].front_end_size(self.ranks)
        return setup.replicas * self.api_servers * (setup.renderer_num_workers or default_threads)

    @property
    def tokenizing_ps(self) -> int:
        """Return the time that one token of a prompt takes on its way to the scheduler."""
        share = vllm.RUST_FRONTEND_TIME_SHARE if self.setup.rust_frontend else 1
        return round(share * self.step_time.front_token_ps)

    @property
    def drafts(self) -> int:
        """Return how many draft tokens a request verifies in each decode step."""
        return 0 if self.only_prefills else self.setup.speculative_tokens

    @property
    def caches_output_at_finish(self) -> bool:
        """Return whether the blocks of a request's output are cached only once it has finished."""
        return self.setup.engine == "sglang"

    def keeps_answers_in(self, tier: Tier) -> bool:
        """Return whether answers are written to the tier too. vLLM's offloading takes prompts only."""
        # A hybrid model could not resume within an answer, since a tier has only the checkpoints of prompts.
        return (tier.writes_back or self.setup.engine == "sglang") and not self.hybrid

    @property
    def step_limits(self) -> StepLimits:
        """Return the limits of one rank's step."""
        token_budget = self.setup.max_num_batched_tokens
        assert token_budget and self.setup.max_num_seqs
        if self.setup.engine == "sglang":
            # SGLang divides its chunk size among the ranks.
            token_budget = max(token_budget // self.ranks, 1)
        return StepLimits(min(token_budget, _INT32_MAX), min(self.setup.max_num_seqs, _INT32_MAX))

    @property
    def max_decode_hybrid_blocks(self) -> int:
        """Return the most window or state blocks that a request holds in a decode step."""
        assert self.hybrid
        without_drafts = self.hybrid.checkpoint_blocks + 1
        if self.drafts == 0:
            return without_drafts
        if self.hybrid.window:
            # A step verifies one set of drafts, and keeps room for the next.
            return without_drafts + int(_blocks_for(2 * self.drafts, self.hybrid.block_size))
        return without_drafts + self.drafts + 1

    def rejects(self, workload: Workload) -> np.ndarray:
        """Return, by request, whether it is rejected: it is empty, is over the context limit, or cannot run alone."""
        max_tokens = _INT32_MAX - _TOKEN_COUNT_MARGIN - workload.trace.block_size
        if self.setup.max_model_len:
            max_tokens = min(max_tokens, self.setup.max_model_len)
        rejected: np.ndarray = workload.trace.input_tokens == 0
        rejected |= workload.tokens > max_tokens
        rejected |= self._peak_slots(workload) > self.rank_capacity
        if self.prefill:
            rejected |= self.entry.rejects(workload)
        return rejected

    def _peak_slots(self, workload: Workload) -> np.ndarray:
        """Return, by request, the most slots that it ever holds on one of these replicas."""
        block_size = workload.trace.block_size
        prompt_tokens = workload.trace.input_tokens
        # The last token of the output is never computed.
        num_tokens = prompt_tokens if self.only_prefills else workload.tokens - 1
        if self.drafts:
            # A prefill keeps room for one set of drafts. A decode also verifies one.
            num_tokens = num_tokens + self.drafts * np.where(num_tokens > prompt_tokens, 2, 1)
        blocks = _blocks_for(num_tokens, block_size)
        if not self.hybrid:
            return blocks

        prompt_blocks = _blocks_for(prompt_tokens, block_size)
        chunk_blocks = _blocks_for(self.step_limits.token_budget, block_size) if self.hybrid.window else 1
        prefill_hybrid_blocks = np.minimum(prompt_blocks, self.hybrid.checkpoint_blocks + chunk_blocks)
        decode_hybrid_blocks = np.minimum(blocks + self.drafts, self.max_decode_hybrid_blocks)
        prefill_slots = prompt_blocks + self.hybrid.slots_per_hybrid_block * prefill_hybrid_blocks
        decode_slots = blocks + self.hybrid.slots_per_hybrid_block * decode_hybrid_blocks
        return np.maximum(prefill_slots, decode_slots)


def _blocks_for(num_tokens: np.ndarray | int, block_size: int) -> np.ndarray:
    """Return how many blocks it takes to hold the tokens, a partly filled one included."""
    return np.asarray(-(-num_tokens // block_size))
