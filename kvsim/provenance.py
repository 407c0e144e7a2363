"""What a result was made from: the part of `meta` that every command has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from kvsim.models.config import Model
from kvsim.plain import IF_SET, INLINE
from kvsim.settings import DEFAULT_ATTENTION_LENGTH, Flags, LoadOptions
from kvsim.trace.trace import Trace
from kvsim.version import __version__


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The trace, the model and the options behind a result.

    The defaults from `hold` to `output_reuse`, and of `warmup_requests`, describe a simulated engine. A replay sets its
    own.
    """

    kvsim: str = __version__
    trace: str
    inputs: Mapping[str, Any] = field(metadata=INLINE)
    """The files that the trace was read from, and the options that they were read with."""
    format: str
    synthetic: bool
    block_size: int
    sessions: int
    sessions_inferred: bool
    """Whether the sessions were worked out by kvsim, because the trace names none."""
    requests: int
    session_starts: str
    """In words, the rule that gave the sessions their start times. At most one of the next three fields is set."""
    stagger: float | None
    window: float | None
    concurrency: float | None
    hold: str = "trace"
    partial_block: str = "drop"
    output_reuse: bool = True
    """Whether answers were cached too, so that an agent's next prompt could hit them."""
    attention_length: float
    """L in the cost of computing a token: at position p of a prompt, that is 1 + p / L."""
    model: str | None
    kv_dtype: str | None
    bytes_per_token: float | None
    """The bytes of KV data that a token has in all attention layers."""
    slot_bytes_per_token: float | None
    """The bytes that a token takes in the layers that keep every token. Cache sizes are converted with this."""
    checkpoint_slots: int
    """How many blocks one checkpoint of a hybrid model takes. It is 0 for any other model."""
    prefix_cache_retention_interval: int
    slots_per_block: int | None = field(default=None, metadata=IF_SET)
    """If the model has no full attention, how many of the slots that sizes are counted in hold one block."""
    belady_caveat: str | None = field(default=None, metadata=IF_SET)
    """Why Belady is no upper bound here, if it is not."""
    warmup_requests: int = 0
    seed: int
    flags: list[str]
    """The flags with which the same command, on the same arguments, gives this result again."""
    warnings: list[str]

    @classmethod
    def of(
        cls, trace: Trace, model: Model | None, seed: int, warnings: Sequence[str], flags: Flags, interval: int
    ) -> Self:
        """Return the provenance of a result on this trace.

        `warnings` are listed after those of the trace and the model. `interval` is the retention interval, in tokens.
        """
        start_rule = {trace.starts.rule: trace.starts.value}
        layout = model.layout(trace.block_size) if model else None
        return cls(
            trace=trace.label,
            inputs=trace.origin.inputs,
            format=trace.origin.format,
            synthetic=trace.origin.synthetic,
            block_size=trace.block_size,
            sessions=trace.sessions,
            sessions_inferred=trace.origin.sessions_inferred,
            requests=len(trace),
            session_starts=str(trace.starts),
            stagger=start_rule.get("stagger"),
            window=start_rule.get("window"),
            concurrency=start_rule.get("concurrency"),
            attention_length=(model and model.attention_length) or DEFAULT_ATTENTION_LENGTH,
            model=model.name if model else None,
            kv_dtype=model.kv_dtype if model else None,
            bytes_per_token=model.written_bytes_per_token if model else None,
            slots_per_block=layout.slots_per_block if layout and layout.slots_per_block > 1 else None,
            slot_bytes_per_token=model.slot_bytes_per_token if model else None,
            checkpoint_slots=layout.checkpoint_slots if layout else 0,
            prefix_cache_retention_interval=interval,
            seed=seed,
            flags=repeating_flags(trace, seed, flags),
            warnings=[*trace.origin.warnings, *(model.warnings if model else []), *warnings],
        )


def repeating_flags(trace: Trace, seed: int, flags: Flags) -> list[str]:
    """Return the words of `flags`, and of the flags that make this trace again from its sources."""
    loading = LoadOptions.from_table(trace.origin.load_options)
    hints = loading.hints
    if loading.seed != seed and trace.origin.oracle_hints:
        # From Python, the hints may have been drawn with another seed than the result. Their full spec names that seed.
        hints = trace.origin.oracle_hints
    all_flags = flags | loading.changed({"seed": seed, "hints": hints}).given()
    return [word for words in all_flags.values() for word in words]
