"""Looks up the models that `--model` knows by name. presets.toml holds their configs."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache
from importlib.resources import files

from kvsim.errors import KvsimError

# How alike two family names must be, from 0 to 1, for one to count as a misspelling of the other.
_MIN_FAMILY_SIMILARITY = 0.75

# Other names for presets: abbreviations, and checkpoints that have the same shape. The two names that start with
# "zai-org/" are the maker's bf16 checkpoints, whereas the bare names mean the fp8 checkpoints that people serve.
OTHER_NAMES = {
    "llama-8b": "llama-3.1-8b",
    "llama-70b": "llama-3.1-70b",
    "llama-3.3-70b": "llama-3.1-70b",
    "llama-3.3-70b-fp8": "llama-3.1-70b-fp8",
    "llama2-70b": "llama-2-70b",
    "qwen3-235b": "qwen3-235b-a22b",
    "qwen3-30b-a3b-2507": "qwen3-coder-30b-a3b",
    "qwen3-coder-30b": "qwen3-coder-30b-a3b",
    "qwen3-coder-480b": "qwen3-coder-480b-a35b",
    "qwen3-next-80b": "qwen3-next-80b-a3b",
    "qwen3.5-35b": "qwen3.5-35b-a3b",
    "qwen3.5-397b": "qwen3.5-397b-a17b",
    "gemma-4-26b": "gemma-4-26b-a4b",
    "nemotron-3-nano": "nemotron-3-nano-30b-a3b",
    "nemotron-3-nano-30b-a3b-bf16": "nemotron-3-nano-30b-a3b",
    "deepseek-r1": "deepseek-v3",
    "deepseek-r1-0528": "deepseek-v3",
    "deepseek-v3-0324": "deepseek-v3",
    "deepseek-v3.1": "deepseek-v3",
    "deepseek-r1-nvfp4": "deepseek-v3.1-nvfp4",
    "deepseek-r1-0528-nvfp4": "deepseek-v3.1-nvfp4",
    "deepseek-v3.2-exp": "deepseek-v3.2",
    "glm-5-fp8": "glm-5",
    "glm-5.2-fp8": "glm-5.2",
    "zai-org/glm-5": "glm-5-bf16",
    "zai-org/glm-5.2": "glm-5.2-bf16",
}


@cache
def _preset_texts() -> dict[str, str]:
    """Return each preset's unparsed TOML, by name. Parsing all of them would slow the start of every command."""
    text = (files("kvsim.models") / "presets.toml").read_text(encoding="utf-8")
    # This gives the text before the first heading, and then each heading's name followed by its table.
    parts = re.split(r'^\["(.+)"\]$', text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _parse_preset(name: str) -> dict[str, object]:
    """Return a preset's fields, including those that it inherits through `like`."""
    fields = tomllib.loads(_preset_texts()[name])
    if "like" not in fields:
        return fields
    inherited = _parse_preset(fields.pop("like"))
    return inherited | fields


def presets() -> dict[str, dict[str, object]]:
    """Return the config fields of every preset, by name."""
    return {name: _parse_preset(name) for name in _preset_texts()}


def preset_name(name: str) -> str:
    """Return a model's name as a preset would spell it: "llama-3.1-8b" for "meta-llama/Meta-Llama-3.1-8B-Instruct".

    No such preset need exist.
    """
    full_name = name.strip().lower()
    if full_name in OTHER_NAMES:
        return OTHER_NAMES[full_name]
    short_name = full_name.rsplit("/", 1)[-1]
    short_name = re.sub(r"^(meta|nvidia)-|-(instruct|it|hf)(?=-|$)", "", short_name)
    short_name = short_name.replace("-fp4", "-nvfp4")
    return OTHER_NAMES.get(short_name, short_name)


def find_preset(name: str) -> dict[str, object]:
    """Return the config fields of the preset with this name, in any usual spelling. Raise if there is none."""
    short_name = preset_name(name)
    if short_name in _preset_texts():
        return _parse_preset(short_name)
    suggestion = _most_similar_preset(short_name)
    hint = f" Did you mean {suggestion}?" if suggestion else ""
    raise KvsimError(
        f"unknown model {name!r}.{hint} `kvsim models` lists the presets; or give the path of a config.json, "
        "or --kv-bytes-per-token"
    )


def _most_similar_preset(name: str) -> str | None:
    """Return the closest preset of the same family, and of the same size if the name has one, or else None."""
    all_families = {_family(preset) for preset in _preset_texts()}
    families = get_close_matches(_family(name), all_families, n=1, cutoff=_MIN_FAMILY_SIMILARITY)
    candidates = [preset for preset in _preset_texts() if _family(preset) in families]
    if size := _size_in_billions(name):
        candidates = [preset for preset in candidates if _size_in_billions(preset) == size]
    matches = get_close_matches(name, candidates, n=1)
    return matches[0] if matches else None


def _family(name: str) -> str:
    """Return the letters that a model's name starts with: "qwen" for "qwen3-32b"."""
    return re.split(r"[^a-z]", name)[0]


def _size_in_billions(name: str) -> str | None:
    """Return the first parameter count in a model's name, such as "32" for "qwen3-32b", or None if it has none."""
    match = re.search(r"(\d+)b", name)
    return match[1] if match else None
