"""The signals that a trace may have and a real server lacks, which `--withhold` hides from policies and rules."""

from kvsim.errors import KvsimError
from kvsim.specs import unknown_name_message

SIGNALS = ("stop", "tool", "kind", "columns", "agent", "hint")
# vLLM's scheduler never learns the first four, and learns the last two only from clients that send them.
_SHORT_FOR = {"vllm": SIGNALS}


def withheld_signals(setting: str | None) -> frozenset[str]:
    """Return the signals that a value of `--withhold` names. Raise KvsimError if it names anything else."""
    signals: set[str] = set()
    for name in (setting or "").replace(",", "+").lower().split("+"):
        name = name.strip()
        if name and name not in SIGNALS and name not in _SHORT_FOR:
            raise KvsimError("--withhold: " + unknown_name_message("signal", name, [*SIGNALS, *_SHORT_FOR]))
        signals.update(_SHORT_FOR.get(name, [name]))
    return frozenset(signals - {""})
