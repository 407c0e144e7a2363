"""The `name:key=value,key=value` form that names a policy or a generated workload."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvsim.errors import KvsimError

_SETTING = re.compile(r"\s*([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)


def split_list(text: str) -> list[str]:
    """Split on commas, keeping `a:x=1,y=2` together."""
    specs: list[str] = []
    for part in (part.strip() for part in text.split(",")):
        if specs and _SETTING.match(part) and "=" in specs[-1]:
            specs[-1] += f",{part}"
        elif part:
            specs.append(part)
    return specs


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    name, *settings = re.split(r"[:,](?=\s*[A-Za-z_]\w*\s*=)", spec)
    pairs = (setting.split("=", 1) for setting in settings)
    return name, {key.strip(): _value(value.strip()) for key, value in pairs}


def format_spec(name: str, settings: Mapping[str, object]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in settings.items())}" if settings else name


def _value(text: str) -> int | float | bool | str:
    for convert in (int, float):
        try:
            if not math.isnan(number := convert(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return {"true": True, "false": False}.get(text.lower(), text)


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one if it looks like a slip."""
    from difflib import get_close_matches

    known = list(known)
    close = get_close_matches(name.lower(), known, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"unknown {what} {name!r}.{hint} " + (f"Choose from: {', '.join(known)}" if known else "It takes none")


def check_settings(owner: str, settings: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in settings:
        if key not in known:
            raise KvsimError(f"{owner}: {unknown('parameter', key, known)}")
