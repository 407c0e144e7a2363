"""Parses specs, and words the error for a name that does not exist.

A spec names a policy or a generated workload together with its parameters, as in `ttl:seconds=60` or
`synthetic:sessions=8,requests=20`.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvsim.errors import KvsimError

_SETTING = re.compile(r"\s*([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)
# A colon or a comma that is followed by `key=`. Any other may be part of a path or of a value.
_BEFORE_A_SETTING = re.compile(r"[:,](?=\s*[A-Za-z_]\w*\s*=)")
_BOOLEANS = {"true": True, "false": False}


def split_list(text: str) -> list[str]:
    """Split a list of specs at its commas, but keep a spec's own parameters, as in `a:x=1,y=2`, together."""
    specs: list[str] = []
    for part in map(str.strip, text.split(",")):
        continues_last_spec = specs and "=" in specs[-1] and _SETTING.match(part)
        if continues_last_spec:
            specs[-1] += f",{part}"
        elif part:
            specs.append(part)
    return specs


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Return a spec's name and its parameters. A value becomes a number or a boolean if it is written as one."""
    name, *settings = _BEFORE_A_SETTING.split(spec)
    pairs = (setting.split("=", 1) for setting in settings)
    return name, {key.strip(): _parse_value(value.strip()) for key, value in pairs}


def format_spec(name: str, settings: Mapping[str, object]) -> str:
    """Return the spec that `parse_spec` reads as this name and these parameters."""
    if not settings:
        return name
    parameters = ",".join(f"{key}={value}" for key, value in settings.items())
    return f"{name}:{parameters}"


def _parse_value(text: str) -> int | float | bool | str:
    for number_type in (int, float):
        try:
            number = number_type(text)
            if not math.isnan(number):
                return number
        except (ValueError, OverflowError):
            continue
    return _BOOLEANS.get(text.lower(), text)


def unknown_name_message(what: str, name: str, choices: Iterable[str]) -> str:
    """Return the message for a name that is not among `choices`. It suggests the nearest if that looks like a typo."""
    from difflib import get_close_matches

    choices = list(choices)
    sentences = [f"unknown {what} {name!r}."]
    if close_matches := get_close_matches(name.lower(), choices, 1):
        sentences.append(f"Did you mean {close_matches[0]}?")
    sentences.append(f"Choose from: {', '.join(choices)}" if choices else "It takes none")
    return " ".join(sentences)


def check_settings(owner: str, names: Iterable[str], valid_names: Iterable[str]) -> None:
    """Raise KvsimError if `owner`, such as a policy or a function, is given a parameter that it does not take."""
    valid_names = list(valid_names)
    for name in names:
        if name not in valid_names:
            raise KvsimError(f"{owner}: {unknown_name_message('parameter', name, valid_names)}")
