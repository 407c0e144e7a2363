"""The models that `--model` knows by name."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache
from importlib.resources import files

from kvsim.errors import KvsimError

# Checkpoints of one shape. The two with their maker's name are in bf16, where the short name is what people serve.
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
def _texts() -> dict[str, str]:
    """Each table as it is written, since parsing them all would slow every command's start."""
    text = (files("kvsim.models") / "presets.toml").read_text(encoding="utf-8")
    parts = re.split(r'^\["(.+)"\]$', text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _preset(name: str) -> dict[str, object]:
    own = tomllib.loads(_texts()[name])
    return _preset(own.pop("like")) | own if "like" in own else own


def presets() -> dict[str, dict[str, object]]:
    return {name: _preset(name) for name in _texts()}


def preset_name(name: str) -> str:
    """As the presets would spell a name such as meta-llama/Meta-Llama-3.1-8B-Instruct."""
    whole = name.strip().lower()
    short = re.sub(r"^(meta|nvidia)-|-(instruct|it|hf)(?=-|$)", "", whole.rsplit("/", 1)[-1]).replace("-fp4", "-nvfp4")
    return OTHER_NAMES.get(whole) or OTHER_NAMES.get(short, short)


def find_preset(name: str) -> dict[str, object]:
    short = preset_name(name)
    if short not in _texts():
        hint = "".join(f" Did you mean {each}?" for each in _related(short, list(_texts())))
        raise KvsimError(
            f"unknown model {name!r}.{hint} `kvsim models` lists the presets; or give the path of a config.json, "
            "or --kv-bytes-per-token"
        )
    return _preset(short)


def _related(name: str, known: list[str]) -> list[str]:
    """The nearest preset of the same family, and of the same size if the name has one."""

    def family(name: str) -> str:
        return re.split(r"[^a-z]", name)[0]

    def size(name: str) -> list[str]:
        return re.findall(r"(\d+)b", name)[:1]

    families = get_close_matches(family(name), {family(each) for each in known}, 1, 0.75)
    kin = [each for each in known if family(each) in families and (not size(name) or size(name) == size(each))]
    return get_close_matches(name, kin, 1)
