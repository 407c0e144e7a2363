"""Renders a chat request as the text that an engine would cache."""

import hashlib
import json
import re
from collections.abc import Iterator

from kvsim.ingest.records.row import plain_key

BYTES_PER_TOKEN = 4
# An image's address is far shorter than the tokens that it costs, and its inline data far longer.
_MEDIA_BYTES = 1000 * BYTES_PER_TOKEN
_MEDIA_TYPES = ("image", "image_url", "input_image", "video_url", "input_audio", "audio_url")
# Claude Code starts its system prompt with a line that changes on every request. vLLM strips it.
ATTRIBUTION_HEADER = "x-anthropic-billing-header"
_ATTRIBUTION_LINE = re.compile(rf"\A{ATTRIBUTION_HEADER}:[^\n]*\n*")
_LIFETIMES = {"5m": 300, "1h": 3600}


def media_text(media: object) -> str:
    """What stands for an image: the same for the same one, and about as many tokens."""
    spelled = json.dumps(media, sort_keys=True, default=str)
    return hashlib.shake_128(spelled.encode()).hexdigest(_MEDIA_BYTES // 2)


def render_chat(tools: object, system: object, messages: object) -> str:
    """Tools, then system, then messages, so that a conversation that grows keeps its prefix."""
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]
    turns = [{"role": role, "content": part} for role, part in (("tools", tools), ("system", system)) if part]
    return "".join(map(_render_turn, [*turns, *messages]))


def _render_turn(message: object) -> str:
    plain = _canonical(message if isinstance(message, dict) else {"content": message})
    fields = plain if isinstance(plain, dict) else {"content": plain}
    role, content = fields.pop("role", ""), fields.pop("content", "")
    parts = [*(content if isinstance(content, list) else [content]), *([fields] if fields else [])]
    return f"<{str(role).strip().lower()}>{''.join(map(_render_part, parts))}\n"


def _render_part(part: object) -> str:
    """A string and a list of one text block are the same content."""
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        part = part["text"]
    if isinstance(part, str):
        return _ATTRIBUTION_LINE.sub("", part) if part.startswith(ATTRIBUTION_HEADER) else part
    return json.dumps(part, sort_keys=True, ensure_ascii=False, default=str)


def _canonical(value: object, key: str = "") -> object:
    """Without `cache_control`, which clients move on every turn and the model never sees."""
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
    """Each message, and each block of its content."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield item
            yield from _blocks(item.get("content"))


def lifetime_asked(*parts: object) -> int:
    """The longest lifetime that any `cache_control` in these parts of a request asks for, in seconds; else 0."""
    controls = (block.get("cache_control") for part in parts for block in _blocks(part))
    return max((_LIFETIMES.get(str(each.get("ttl")), 300) for each in controls if isinstance(each, dict)), default=0)


def media_in(messages: object) -> list[object]:
    return [block for block in _blocks(messages) if block.get("type") in _MEDIA_TYPES]
