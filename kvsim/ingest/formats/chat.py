"""Renders a chat request as one text, which shares a prefix with another request's wherever an engine's prompt
would.

The text is not any model's chat template. It only has to keep equal content equal, and roughly as long.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile

from kvsim.ingest.formats.calls import FIVE_MINUTES, ONE_HOUR
from kvsim.ingest.records.row import plain_key

# The usual estimate for English text and code.
BYTES_PER_TOKEN = 4
# Every image counts as 1,000 tokens. Its URL is far shorter than what it costs, and its inline data far longer.
_MEDIA_BYTES = 1000 * BYTES_PER_TOKEN
_MEDIA_TYPES = ("image", "image_url", "input_image", "video_url", "input_audio", "audio_url")
# Claude Code starts its system prompt with a line that changes on every request. vLLM strips it.
ATTRIBUTION_HEADER = "x-anthropic-billing-header"
_ATTRIBUTION_LINE = re.compile(rf"\A{ATTRIBUTION_HEADER}:[^\n]*\n*")
# How `render_chat` begins one of the model's own messages.
ANSWER_ROLE = "<assistant>"
_THINKING_FIELD = plain_key("reasoning_content")


def media_text(media: object) -> str:
    """Return text to stand in for an image or other media: equal for equal media, and about as many tokens long."""
    serialised = json.dumps(media, sort_keys=True, default=str)
    return hashlib.shake_128(serialised.encode()).hexdigest(_MEDIA_BYTES // 2)


def media_key(media: object) -> str:
    """Return a short hash of an image or any other value, for use in a cache key."""
    return media_text(media)[:32]


def render_chat(tools: object, system: object, messages: object) -> str:
    """Return the tools, the system prompt and the messages in that order, so a growing chat keeps its prefix."""
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]
    turns = [{"role": role, "content": part} for role, part in (("tools", tools), ("system", system)) if part]
    return "".join(map(_render_turn, [*turns, *messages]))


def render_answer(message: object) -> tuple[str, bool]:
    """Return how `render_chat` would begin the model's message after its role, and whether the model wrote it so.

    The text stops before any tool call, since clients send those back in forms of their own. Thinking that has a field
    of its own is rendered after the content, although the model wrote it first.
    """
    fields = _canonical(message if isinstance(message, dict) else {"content": message})
    if not isinstance(fields, dict):
        return "", True
    content = fields.get("content", "")
    blocks = content if isinstance(content, list) else [content]
    text = "".join(map(_render_part, takewhile(_is_text_or_thinking, blocks)))
    if thinking := fields.get(_THINKING_FIELD):
        # Further fields may follow it, so the closing brace is left out.
        return text + _render_part({_THINKING_FIELD: thinking}).removesuffix("}"), False
    return text, True


def _is_text_or_thinking(block: object) -> bool:
    return not isinstance(block, dict) or "text" in block or "thinking" in block


def _render_turn(message: object) -> str:
    """Return one message as its role, its content, and then any other fields, such as tool calls."""
    canonical = _canonical(message if isinstance(message, dict) else {"content": message})
    fields = canonical if isinstance(canonical, dict) else {"content": canonical}
    role = str(fields.pop("role", "")).strip().lower()
    content = fields.pop("content", "")
    parts = list(content) if isinstance(content, list) else [content]
    if fields:
        parts.append(fields)
    return f"<{role}>{''.join(map(_render_part, parts))}\n"


def _render_part(part: object) -> str:
    """Return one block of content as text. A text block gives the same as its bare string."""
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        part = part["text"]
    if isinstance(part, str):
        return _ATTRIBUTION_LINE.sub("", part) if part.startswith(ATTRIBUTION_HEADER) else part
    return json.dumps(part, sort_keys=True, ensure_ascii=False, default=str)


def _canonical(value: object, key: str = "") -> object:
    """Return a JSON value without the differences that a model never sees. `key` is the name it stands under.

    Keys get one spelling, nulls are dropped, and media are replaced by `media_text`. `cache_control` is dropped too,
    because clients move it on every turn.
    """
    if isinstance(value, dict):
        fields = ((plain_key(str(name)), item) for name, item in value.items() if item is not None)
        kept = {name: _canonical(item, name) for name, item in fields if name != "cachecontrol"}
        return media_text(kept) if kept.get("type") in _MEDIA_TYPES else kept
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, str) and len(value) > _MEDIA_BYTES and (key == "data" or value.startswith("data:")):
        return media_text(value)
    return value


def _blocks(value: object) -> Iterator[dict[str, object]]:
    """Yield each message, and each block of its content at any depth."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield item
            yield from _blocks(item.get("content"))


def lifetime_asked(*parts: object) -> int:
    """Return the longest lifetime, in seconds, that a `cache_control` in these parts of a request asks for, or 0."""
    longest = 0
    for part in parts:
        for block in _blocks(part):
            control = block.get("cache_control")
            if isinstance(control, dict):
                longest = max(longest, ONE_HOUR if control.get("ttl") == "1h" else FIVE_MINUTES)
    return longest


def media_in(messages: object) -> list[object]:
    """Return the blocks of these messages that are images, video or audio."""
    return [block for block in _blocks(messages) if block.get("type") in _MEDIA_TYPES]
