"""What every command prints."""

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


def say(paragraph: str = "", indent: str = "", hanging: str | None = None, file: TextIO | None = None) -> None:
    width = min(shutil.get_terminal_size((100, 24)).columns, 110)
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
    sys.stdout.flush()
    for warning in warnings:
        print(f"Warning: {text.one_line(warning)}", file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False, default=to_dict))


def say_belady_caveat(meta: "Provenance") -> None:
    """Under whatever shows Belady, or the gap to it."""
    if meta.belady_caveat:
        say()
        say(meta.belady_caveat)


def provenance_line(meta: "Provenance") -> str:
    parts = [
        f"{meta.requests:,} requests",
        f"{meta.sessions:,} {'inferred ' * meta.sessions_inferred}sessions",
        f"{meta.block_size}-token blocks",
        meta.session_starts,
        f"hold {meta.hold}",
        f"part-filled blocks {'kept' if meta.partial_block == 'keep' else 'dropped'}",
        *([f"{meta.model} in {meta.kv_dtype} ({meta.slot_bytes_per_token:,.0f} bytes a token)"] if meta.model else []),
        *([f"{meta.slot_bytes_per_token:,.0f} bytes a token"] if meta.slot_bytes_per_token and not meta.model else []),
        *([f"a checkpoint takes {meta.checkpoint_slots:,} blocks"] if meta.checkpoint_slots else []),
        *([f"retention interval {interval:,}"] if (interval := meta.prefix_cache_retention_interval) else []),
        *([f"the first {meta.warmup_requests:,} requests left out"] if meta.warmup_requests else []),
    ]
    return f"{meta.trace}: {', '.join(parts)}"
