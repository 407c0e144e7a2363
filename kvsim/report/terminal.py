"""Printing that all commands share: paragraphs, warnings, JSON, and the line that says what was replayed."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from kvsim import text
from kvsim.plain import to_dict

if TYPE_CHECKING:
    from kvsim.provenance import Provenance

# The columns and lines to assume when the output is not a terminal.
_DEFAULT_TERMINAL_SIZE = (100, 24)
_MAX_PARAGRAPH_WIDTH = 110


def say(paragraph: str = "", indent: str = "", hanging: str | None = None, file: TextIO | None = None) -> None:
    """Print a paragraph, wrapped to the terminal's width and with its control characters escaped.

    `indent` starts the first line, and may be a bullet or a label. `hanging` starts the other lines; by default it
    is as many spaces as `indent` is long.
    """
    width = min(shutil.get_terminal_size(_DEFAULT_TERMINAL_SIZE).columns, _MAX_PARAGRAPH_WIDTH)
    lines = textwrap.wrap(
        text.one_line(paragraph),
        width,
        initial_indent=indent,
        subsequent_indent=" " * len(indent) if hanging is None else hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
    print("\n".join(lines), file=file)


def warn(warnings: Iterable[str]) -> None:
    """Print each warning to standard error, after all that was printed so far."""
    sys.stdout.flush()
    for warning in warnings:
        print(f"Warning: {text.one_line(warning)}", file=sys.stderr)


def print_json(document: object) -> None:
    """Print a result as JSON. Dataclasses become objects."""
    print(json.dumps(document, indent=2, allow_nan=False, default=to_dict))


def print_commands(lines: Iterable[str]) -> None:
    """Print shell lines without wrapping them, so that they can be copied."""
    for line in lines:
        print(f"     {text.one_line(line)}")


def say_belady_caveat(meta: "Provenance") -> None:
    """Print why Belady is not an upper bound for this model, if it is not. Call this under a table that shows it."""
    if meta.belady_caveat:
        say()
        say(meta.belady_caveat)


def output_reuse_words(meta: "Provenance") -> str:
    """Return a phrase that says whether a prompt could hit the answer before it."""
    return "answers reused" if meta.output_reuse else "answers not reused"


def provenance_line(meta: "Provenance") -> str:
    """Return one line that names the trace and the settings under which it was replayed."""
    sessions = "inferred sessions" if meta.sessions_inferred else "sessions"
    parts = [
        f"{meta.requests:,} requests",
        f"{meta.sessions:,} {sessions}",
        f"{meta.block_size}-token blocks",
        meta.session_starts,
        f"hold {meta.hold}",
        "part-filled blocks kept" if meta.partial_block == "keep" else "part-filled blocks dropped",
        output_reuse_words(meta),
    ]
    if meta.slots_per_block:
        parts.append(f"{meta.model} in {meta.kv_dtype} ({meta.bytes_per_token:,.0f} bytes a token in its windows)")
        parts.append(f"sizes count slots of 1/{meta.slots_per_block} block")
    elif meta.model:
        parts.append(f"{meta.model} in {meta.kv_dtype} ({meta.slot_bytes_per_token:,.0f} bytes a token)")
    elif meta.slot_bytes_per_token:
        parts.append(f"{meta.slot_bytes_per_token:,.0f} bytes a token")
    if meta.checkpoint_slots:
        parts.append(f"a checkpoint takes {meta.checkpoint_slots:,} blocks")
    if meta.prefix_cache_retention_interval:
        parts.append(f"retention interval {meta.prefix_cache_retention_interval:,}")
    if meta.warmup_requests:
        parts.append(f"the first {meta.warmup_requests:,} requests left out")
    return f"{meta.trace}: {', '.join(parts)}"
