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
    """The same command with the same arguments and `flags` gives the same result. The defaults hold in an engine."""

    kvsim: str = __version__
    trace: str
    inputs: Mapping[str, Any] = field(metadata=INLINE)
    format: str
    synthetic: bool
    block_size: int
    sessions: int
    sessions_inferred: bool
    requests: int
    session_starts: str
    stagger: float | None
    window: float | None
    concurrency: float | None
    hold: str = "trace"
    partial_block: str = "drop"
    attention_length: float
    model: str | None
    kv_dtype: str | None
    bytes_per_token: float | None
    """In all layers that attend."""
    slot_bytes_per_token: float | None
    """In those that keep every token, by which sizes are counted."""
    checkpoint_slots: int
    """The room of a hybrid model's checkpoint, in blocks; 0 for any other."""
    prefix_cache_retention_interval: int
    belady_caveat: str | None = field(default=None, metadata=IF_SET)
    warmup_requests: int = 0
    seed: int
    flags: list[str]
    warnings: list[str]

    @classmethod
    def of(
        cls, trace: Trace, model: Model | None, seed: int, warnings: Sequence[str], flags: Flags, interval: int
    ) -> Self:
        """`warnings` follow those of the trace and the model."""
        start_rule = {trace.starts.rule: trace.starts.value}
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
            slot_bytes_per_token=model.bytes_per_token if model else None,
            checkpoint_slots=model.layout(trace.block_size).checkpoint_slots if model else 0,
            prefix_cache_retention_interval=interval,
            seed=seed,
            flags=repeating_flags(trace, seed, flags),
            warnings=[*trace.origin.warnings, *(model.warnings if model else []), *warnings],
        )


def repeating_flags(trace: Trace, seed: int, flags: Flags) -> list[str]:
    """`flags`, and those that make this trace again from its sources."""
    loading = LoadOptions.from_table(trace.origin.load_options)
    # From Python, hints may have been drawn with another seed. Their own setting names it.
    hints = loading.hints if loading.seed == seed else trace.origin.oracle_hints or loading.hints
    given = flags | loading.changed({"seed": seed, "hints": hints}).given()
    return [word for words in given.values() for word in words]
