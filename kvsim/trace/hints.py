"""Makes hints from a trace's own future, to measure what hints of a given quality would be worth."""

from dataclasses import replace
from typing import Any

import numpy as np

from kvsim.errors import KvsimError
from kvsim.specs import check_settings, format_spec, parse_spec, unknown_name_message
from kvsim.trace.trace import Trace

# The hint of an agent's last request.
NEVER_SECONDS = 6 * 86_400
_KINDS = ("oracle", "shuffled", "none")
_MAX_SETTINGS = {"sigma": 100, "share": 1, "seed": 2**32 - 1}


def with_hints(trace: Trace, spec: str | None, seed: int = 0) -> Trace:
    """Return the trace with the hints that `spec` asks for, or with its own if `spec` is None.

    - `oracle:sigma=1,share=0.5` gives a random `share` of the requests their true wait, times a lognormal error.
    - `shuffled`, with the same settings, deals those hints out at random, as a control.
    - `none` removes all hints.
    """
    if spec is None:
        return trace
    kind, settings = parse_spec(str(spec).strip().lower())
    _check_spec(kind, settings)
    if kind == "none":
        return replace(trace, hint=np.full(len(trace), np.nan), origin=replace(trace.origin, oracle_hints=""))

    settings = {"sigma": 1} | settings
    settings.setdefault("seed", seed)
    # The second number keeps this stream apart from the one that draws start times from the same seed.
    random = np.random.default_rng([settings["seed"], 1])
    error = np.exp(settings["sigma"] * random.normal(size=len(trace)))
    hint = np.nan_to_num(trace.waits, nan=NEVER_SECONDS) * error
    hint[random.random(len(trace)) >= settings.get("share", 1)] = np.nan
    if kind == "shuffled":
        random.shuffle(hint)
    return replace(trace, hint=hint, origin=replace(trace.origin, oracle_hints=format_spec(kind, settings)))


def _check_spec(kind: str, settings: dict[str, Any]) -> None:
    """Raise if the kind or a setting is unknown, or a setting is out of its range."""
    if kind not in _KINDS:
        raise KvsimError("--hints: " + unknown_name_message("kind", kind, _KINDS))
    check_settings(f"--hints {kind}", settings, () if kind == "none" else _MAX_SETTINGS)
    for name, value in settings.items():
        allowed_types = (int,) if name == "seed" else (int, float)
        if type(value) not in allowed_types or not 0 <= value <= _MAX_SETTINGS[name]:
            wanted = "a whole number" if name == "seed" else "a number"
            raise KvsimError(f"--hints: {name} must be {wanted} from 0 to {_MAX_SETTINGS[name]:,}, not {value}")
