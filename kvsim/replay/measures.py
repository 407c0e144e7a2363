"""Turns each request's hit blocks into the measures that docs/replay.md defines."""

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
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule
from kvsim.settings import DEFAULT_ATTENTION_LENGTH, Flags, ReplayOptions, Sizes
from kvsim.sizes import UNLIMITED, footprint_share, parse_capacity
from kvsim.stats import nearest_rank, ratio, total
from kvsim.trace.answers import shows_output_reuse
from kvsim.trace.block_size import coarsen
from kvsim.trace.trace import Trace

_BELADY_IS_NO_BOUND = (
    "This model resumes only at checkpoints, so Belady is no bound: a policy can hit more, and close more than the "
    "whole gap."
)


def warmup_requests(warmup: float | str, requests: int) -> int:
    """Return how many of `requests` are warm-up. `warmup` is a count, or a share such as 0.1 or "10%"."""
    text = str(warmup).strip()
    try:
        if text.endswith("%"):
            count = math.floor(float(text[:-1]) / 100 * requests)
        elif float(text) < 1:
            count = math.floor(float(text) * requests)
        else:
            count = int(float(text))
    except (ValueError, OverflowError):
        raise KvsimError(f"--warmup is a number of requests or a share like 10%, not {warmup!r}") from None
    if not 0 <= count < requests:
        raise KvsimError(f"--warmup {warmup} must leave some of the {requests:,} requests, and cannot be negative")
    return count


def _reuses_outputs(trace: Trace, options: ReplayOptions) -> bool:
    """Return whether a replay caches answers: as the user says, or else as the cache behind the log did."""
    if options.partial_block == "keep":
        if options.output_reuse:
            raise KvsimError("--output-reuse cannot go with --partial-block keep: an answer fills that block up")
        return False
    return shows_output_reuse(trace) if options.output_reuse is None else options.output_reuse


@dataclass(frozen=True, kw_only=True)
class Measures:
    """The measures that follow from the hits alone, over the requests after the warm-up."""

    requests: int
    blocks: int
    input_tokens: int
    hit_blocks: int
    hit_tokens: int
    block_hit_rate: float | None
    token_hit_rate: float | None
    computed_tokens: int
    """The input tokens that were not hit."""
    recomputed_tokens: int
    """The computed tokens that an unlimited cache would have hit."""
    prefill_cost: float
    """The cost of the computed tokens, in units of a prompt's first token. See `ReplayScenario.cost`."""
    recompute_cost: float
    """The cost of the recomputed tokens, in the same units."""
    p99_computed_tokens: int


@dataclass(frozen=True, kw_only=True)
class ReplayMeasures(Measures):
    """The measures of one replay, with its overflow and how it was run."""

    overflow_blocks: int
    """The blocks that were never cached, because the requests in flight left no room for them."""
    replay_seconds: float
    prepare_seconds: float
    output_reuse: bool
    compiled: bool
    synthetic: bool


@dataclass(frozen=True, eq=False)
class ReplayScenario:
    """A trace with a replay's options applied, ready to be replayed and measured.

    Methods take `hit_blocks` for every request. The arrays that they return leave out the warm-up.
    """

    schedule: Schedule
    skip: int = 0
    """How many requests at the start only warm the cache, and are not measured."""
    model: Model | None = None
    options: ReplayOptions = field(default_factory=ReplayOptions)
    original_trace: Trace | None = None
    """The trace as it was given, if its blocks had to be joined into a hybrid model's larger ones."""

    @classmethod
    def of(cls, trace: Trace, options: ReplayOptions | None = None, model: Model | None = None) -> Self:
        """Apply the options to a trace. If `model` is given, it replaces the one that the options name."""
        options = options or ReplayOptions()
        model = model or find_model(options.model, options.kv_dtype, options.kv_bytes_per_token)
        layout = model.layout(trace.block_size) if model else None
        interval = options.prefix_cache_retention_interval
        check_retention_interval(interval, layout)
        hybrid_layout = layout if layout and layout.slots_per_hybrid_block else None
        rules = Rules(
            hold=options.hold,
            partial_block=options.partial_block,
            output_reuse=_reuses_outputs(trace, options),
            attention_length=(model and model.attention_length) or DEFAULT_ATTENTION_LENGTH,
            layout=hybrid_layout,
            retention_interval=interval,
        )
        joined = coarsen(trace, hybrid_layout.block_size if hybrid_layout else None)
        return cls(
            schedule=Schedule(joined, rules),
            skip=warmup_requests(options.warmup, len(trace)),
            model=model,
            options=options,
            original_trace=None if joined is trace else trace,
        )

    @property
    def given_trace(self) -> Trace:
        """Return the trace with the block size that it was given in."""
        return self.schedule.trace if self.original_trace is None else self.original_trace

    def at_a_provider(self) -> Self:
        """Return the scenario for a provider's prompt cache, which holds no answers and can resume at any block."""
        rules = replace(self.schedule.rules, output_reuse=False, layout=None, retention_interval=0)
        if rules == self.schedule.rules:
            return self
        return replace(self, schedule=Schedule(self.given_trace, rules), original_trace=None)

    def provenance(self, seed: int = 0, warnings: Sequence[str] = (), flags: Flags | None = None) -> Provenance:
        """Return the record of inputs and settings that goes with a result. `flags` are the command's own."""
        rules = self.schedule.rules
        flags = (flags or {}) | self.options.given()
        return replace(
            Provenance.of(self.schedule.trace, self.model, seed, warnings, flags, rules.retention_interval),
            hold=rules.hold,
            partial_block=rules.partial_block,
            output_reuse=rules.output_reuse,
            attention_length=rules.attention_length,
            warmup_requests=self.skip,
            belady_caveat=None if rules.belady_is_a_bound else _BELADY_IS_NO_BOUND,
        )

    def capacity(self, size: object) -> int:
        """Return a size, such as 5000, "40GiB" or "inf", in blocks. "10%" is of what an unlimited cache would hold."""
        if share := footprint_share(size):
            return min(max(math.ceil(share * self.schedule.distinct_blocks), 1), UNLIMITED)
        block_size = self.schedule.trace.block_size
        if not self.model:
            return parse_capacity(size, block_size, None)
        layout = self.model.layout(block_size)
        num_slots = parse_capacity(size, block_size, layout.slot_bytes, layout.slots_per_block)
        if layout.slots_per_block > 1 and num_slots < layout.checkpoint_slots:
            raise KvsimError(
                f"a capacity of {size} holds less than one window of {self.model.name}. This model has no full "
                f"attention, so a bare number counts 1/{layout.slots_per_block} of a block. Give it in bytes or tokens"
            )
        return num_slots

    def capacities(self, sizes: Sizes) -> list[int]:
        """Return one size, a list or a comma-separated string of them in blocks, without duplicates."""
        if isinstance(sizes, str):
            sizes = [part for part in sizes.split(",") if part.strip()]
        blocks = list(dict.fromkeys(map(self.capacity, sizes if isinstance(sizes, Iterable) else [sizes])))
        if not blocks:
            raise KvsimError("no capacity was given")
        return blocks

    def on(self, trace: Trace) -> Self:
        """Return a scenario with the same rules on another trace, whose warm-up is the same share of it."""
        skip = self.skip * len(trace) // len(self.schedule.trace)
        return replace(self, schedule=Schedule(trace, self.schedule.rules), skip=skip, original_trace=None)

    def under(self, rules: Rules) -> Self:
        """Return a scenario with the same trace under other rules."""
        return replace(self, schedule=Schedule(self.schedule.trace, rules))

    @cached_property
    def input_tokens(self) -> np.ndarray:
        """Return each measured request's input tokens."""
        return self.schedule.trace.input_tokens[self.skip :]

    @cached_property
    def ceiling_tokens(self) -> np.ndarray:
        """Return the tokens that each measured request would hit in an unlimited cache that never expires."""
        return self.hit_tokens(self.schedule.ceiling_blocks)

    def hit_tokens(self, hit_blocks: np.ndarray) -> np.ndarray:
        """Return the tokens that each measured request hit."""
        tokens = hit_blocks[self.skip :].astype(np.int64) * self.schedule.trace.block_size
        return np.minimum(tokens, self.input_tokens)

    def cost(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return the cost of computing the tokens at positions `start` to `stop - 1`.

        The token at position p costs 1 + p / attention_length, since it attends to all the tokens before it.
        """
        return (stop - start) * (1 + (start + stop - 1) / (2 * self.schedule.rules.attention_length))

    def recomputed_tokens(self, hit_blocks: np.ndarray) -> np.ndarray:
        """Return the tokens that each measured request missed and an unlimited cache would have hit.

        With a hybrid model a request can hit more than that, from a checkpoint that an earlier miss left. It counts 0.
        """
        return np.maximum(self.ceiling_tokens - self.hit_tokens(hit_blocks), 0)

    def recompute_costs(self, hit_blocks: np.ndarray) -> np.ndarray:
        """Return the cost of each measured request's recomputed tokens."""
        return self.cost(self.ceiling_tokens - self.recomputed_tokens(hit_blocks), self.ceiling_tokens)

    @property
    def blocks(self) -> int:
        """Return the blocks of all measured requests' prompts."""
        return total(self.schedule.chains.length[self.skip :])

    def precompute(self, capacity: int) -> None:
        """Work out now what all replays at this capacity share, so that forked processes need not each do it."""
        _ = self.schedule.script(capacity).growth, self.ceiling_tokens
        _ = self.schedule.trace.turns

    def overflow_blocks(self, capacity: int) -> int:
        """Return how many of those blocks do not fit beside the requests in flight, at this capacity."""
        return total(self.schedule.script(capacity).overflow[self.skip :])

    def measure(self, hit_blocks: np.ndarray) -> Measures:
        """Return the totals and rates over the measured requests."""
        hit_tokens = self.hit_tokens(hit_blocks)
        computed = self.input_tokens - hit_tokens
        hits = total(hit_blocks[self.skip :])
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
    """Replay a policy, and return each request's hit blocks and the measures."""
    result = replay(scenario.schedule, factory, capacity, seed=seed)
    return result.hit_blocks, ReplayMeasures(
        **vars(scenario.measure(result.hit_blocks)),
        overflow_blocks=scenario.overflow_blocks(capacity),
        replay_seconds=result.seconds,
        prepare_seconds=result.prepare_seconds,
        output_reuse=scenario.schedule.rules.output_reuse,
        compiled=bool(factory.compiled),
        synthetic=scenario.schedule.trace.origin.synthetic,
    )
