"""The measures of docs/replay.md, from each request's hit blocks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from kvsim.errors import KvsimError
from kvsim.models.config import Model, find_model
from kvsim.models.layout import check_retention_interval
from kvsim.policy.loader import PolicyFactory
from kvsim.provenance import Provenance
from kvsim.replay.plan import Rules, Schedule
from kvsim.replay.replay import replay
from kvsim.settings import DEFAULT_ATTENTION_LENGTH, Flags, ReplayOptions, Sizes
from kvsim.sizes import parse_capacity
from kvsim.stats import nearest_rank, ratio, total
from kvsim.trace.block_size import coarsen
from kvsim.trace.trace import Trace

_BELADY_IS_NO_BOUND = (
    "This model resumes only at checkpoints, so Belady is no bound: a policy can hit more, and close more than the "
    "whole gap."
)


def warmup_requests(warmup: float | str, requests: int) -> int:
    """A count of requests, or a share of them: 0.1 or "10%"."""
    try:
        text = str(warmup).strip()
        amount = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        count = math.floor(amount * requests) if amount < 1 or text.endswith("%") else int(amount)
    except (ValueError, OverflowError):
        raise KvsimError(f"--warmup is a number of requests or a share like 10%, not {warmup!r}") from None
    if not 0 <= count < requests:
        raise KvsimError(f"--warmup {warmup} must leave some of the {requests:,} requests, and cannot be negative")
    return count


@dataclass(frozen=True)
class Measures:
    """What follows from the hits alone."""

    requests: int
    blocks: int
    input_tokens: int
    hit_blocks: int
    hit_tokens: int
    block_hit_rate: float | None
    token_hit_rate: float | None
    computed_tokens: int
    recomputed_tokens: int
    prefill_cost: float
    recompute_cost: float
    p99_computed_tokens: int


@dataclass(frozen=True)
class ReplayMeasures(Measures):
    overflow_blocks: int
    replay_seconds: float
    prepare_seconds: float
    compiled: bool
    synthetic: bool


@dataclass(frozen=True, eq=False)
class ReplayScenario:
    """A trace under a replay's options. Its arrays cover the requests after the first `skip`."""

    schedule: Schedule
    skip: int = 0
    model: Model | None = None
    options: ReplayOptions = field(default_factory=ReplayOptions)
    unjoined: Trace | None = None
    """The trace as it was given, where a recurrent model's blocks are larger."""

    @classmethod
    def of(cls, trace: Trace, options: ReplayOptions | None = None, model: Model | None = None) -> Self:
        """`model` stands in for the one that the options name."""
        options = options or ReplayOptions()
        model = model or find_model(options.model, options.kv_dtype, options.kv_bytes_per_token)
        layout, interval = model.layout(trace.block_size) if model else None, options.prefix_cache_retention_interval
        check_retention_interval(interval, layout)
        hybrid = layout if layout and layout.side_slots else None
        attention_length = (model and model.attention_length) or DEFAULT_ATTENTION_LENGTH
        rules = Rules(options.hold, options.partial_block, attention_length, hybrid, interval)
        joined = coarsen(trace, hybrid.block_size if hybrid else None)
        skip = warmup_requests(options.warmup, len(trace))
        return cls(Schedule(joined, rules), skip, model, options, None if joined is trace else trace)

    @property
    def given_trace(self) -> Trace:
        return self.schedule.trace if self.unjoined is None else self.unjoined

    def without_checkpoints(self) -> Self:
        """As a cache that can resume at any block would see the trace."""
        if not (rules := self.schedule.rules).layout:
            return self
        schedule = Schedule(self.given_trace, replace(rules, layout=None, retention_interval=0))
        return replace(self, schedule=schedule, unjoined=None)

    def provenance(self, seed: int = 0, warnings: Sequence[str] = (), flags: Flags | None = None) -> Provenance:
        """`flags` are the command's own."""
        rules, flags = self.schedule.rules, (flags or {}) | self.options.given()
        return replace(
            Provenance.of(self.schedule.trace, self.model, seed, warnings, flags, rules.retention_interval),
            hold=rules.hold,
            partial_block=rules.partial_block,
            attention_length=rules.attention_length,
            warmup_requests=self.skip,
            belady_caveat=None if rules.belady_is_a_bound else _BELADY_IS_NO_BOUND,
        )

    def capacity(self, size: object) -> int:
        block_size = self.schedule.trace.block_size
        return parse_capacity(size, block_size, self.model.layout(block_size).slot_bytes if self.model else None)

    def capacities(self, sizes: Sizes) -> list[int]:
        if isinstance(sizes, str):
            sizes = [part for part in sizes.split(",") if part.strip()]
        blocks = list(dict.fromkeys(map(self.capacity, sizes if isinstance(sizes, Iterable) else [sizes])))
        if not blocks:
            raise KvsimError("no capacity was given")
        return blocks

    def on(self, trace: Trace) -> Self:
        """The same rules on another trace, leaving out the same share of it."""
        skip = self.skip * len(trace) // len(self.schedule.trace)
        return replace(self, schedule=Schedule(trace, self.schedule.rules), skip=skip, unjoined=None)

    def under(self, rules: Rules) -> Self:
        return replace(self, schedule=Schedule(self.schedule.trace, rules))

    @cached_property
    def input_tokens(self) -> np.ndarray:
        return self.schedule.trace.input_tokens[self.skip :]

    @cached_property
    def ceiling_tokens(self) -> np.ndarray:
        """What an unlimited cache that never expires would hit."""
        return self.hit_tokens(self.schedule.ceiling_blocks)

    def hit_tokens(self, hit_blocks: np.ndarray) -> np.ndarray:
        tokens = hit_blocks[self.skip :].astype(np.int64) * self.schedule.trace.block_size
        return np.minimum(tokens, self.input_tokens)

    def cost(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Of the tokens at positions start to stop - 1, where position p costs 1 + p / L."""
        return (stop - start) * (1 + (start + stop - 1) / (2 * self.schedule.rules.attention_length))

    def recomputed_tokens(self, hit_blocks: np.ndarray) -> np.ndarray:
        """A hybrid's request can pass the ceiling, on a checkpoint that an earlier miss left. That counts as 0."""
        return np.maximum(self.ceiling_tokens - self.hit_tokens(hit_blocks), 0)

    def recompute_costs(self, hit_blocks: np.ndarray) -> np.ndarray:
        return self.cost(self.ceiling_tokens - self.recomputed_tokens(hit_blocks), self.ceiling_tokens)

    @property
    def blocks(self) -> int:
        return total(self.schedule.chains.length[self.skip :])

    def overflow_blocks(self, capacity: int) -> int:
        return total(self.schedule.plan(capacity).overflow[self.skip :])

    def measure(self, hit_blocks: np.ndarray) -> Measures:
        hit_tokens = self.hit_tokens(hit_blocks)
        computed, hits = self.input_tokens - hit_tokens, total(hit_blocks[self.skip :])
        return Measures(
            requests=len(computed),
            blocks=self.blocks,
            input_tokens=total(self.input_tokens),
            hit_blocks=hits,
            hit_tokens=total(hit_tokens),
            block_hit_rate=ratio(hits, self.blocks),
            token_hit_rate=ratio(total(hit_tokens), total(self.input_tokens)),
            computed_tokens=total(computed),
            recomputed_tokens=max(total(self.ceiling_tokens - hit_tokens), 0),
            prefill_cost=float(self.cost(hit_tokens, self.input_tokens).sum()),
            recompute_cost=max(float(self.cost(hit_tokens, self.ceiling_tokens).sum()), 0.0),
            p99_computed_tokens=int(nearest_rank(np.sort(computed), 99) or 0),
        )


def measured_replay(
    scenario: ReplayScenario, factory: PolicyFactory, capacity: int, seed: int
) -> tuple[np.ndarray, ReplayMeasures]:
    """One replay's hits by request, and its measures."""
    result = replay(scenario.schedule, factory, capacity, seed=seed)
    return result.hit_blocks, ReplayMeasures(
        **vars(scenario.measure(result.hit_blocks)),
        overflow_blocks=scenario.overflow_blocks(capacity),
        replay_seconds=result.seconds,
        prepare_seconds=result.prepare_seconds,
        compiled=bool(factory.compiled),
        synthetic=scenario.schedule.trace.origin.synthetic,
    )
