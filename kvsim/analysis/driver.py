"""Decides whether `evaluate`, `diagnose`, `fit` and `sweep` replay the cache alone or simulate a whole engine."""

from collections.abc import Iterable

from kvsim.errors import KvsimError
from kvsim.serving.config import Setup
from kvsim.settings import CacheOptions, ReplayOptions, TargetOptions

_SHARED_OPTIONS = {"capacity", "policy", *(option.name for option in CacheOptions.declared())}
_ENGINE_ONLY_OPTIONS = {
    "gpu_price",
    "tier",
    *(option.name for option in Setup.declared()),
    *(option.name for option in TargetOptions.declared()),
} - _SHARED_OPTIONS
_REPLAY_ONLY_OPTIONS = {"target", *(option.name for option in ReplayOptions.declared())} - _SHARED_OPTIONS


def needs_simulation(options: Iterable[str], for_an_engine: str | None = None, for_a_replay: str | None = None) -> bool:
    """Return True if the user gave anything that only a simulated engine has, and False for a replay.

    `options` are the names of the options that were given. `for_an_engine` and `for_a_replay` name anything else in
    the command that needs one or the other, such as an admission rule. Raise KvsimError if both are needed.
    """
    names = list(options)
    needs_engine = for_an_engine or _first_flag(names, _ENGINE_ONLY_OPTIONS)
    needs_replay = for_a_replay or _first_flag(names, _REPLAY_ONLY_OPTIONS)
    if needs_engine and needs_replay:
        raise KvsimError(
            f"{needs_replay} is for a replay, and {needs_engine} for a simulated service; leave one of them out"
        )
    return bool(needs_engine)


def check_hardware_is_named(setup: Setup, options: Iterable[str]) -> None:
    """Raise KvsimError unless the user named a GPU or gave step times.

    `simulate` may assume a default GPU, but advice on what to buy must not rest on one.
    """
    if not (setup.gpu or setup.timing):
        flag = _first_flag(options, _ENGINE_ONLY_OPTIONS)
        raise KvsimError(f"{flag} is for a simulated service: add --model and --gpu, or --timing and --capacity")


def _first_flag(options: Iterable[str], among: set[str]) -> str | None:
    """Return the first of the options that is in `among`, spelled as a command-line flag."""
    return next((f"--{name.replace('_', '-')}" for name in options if name in among), None)
