"""The one rule by which `evaluate`, `diagnose`, `fit` and `sweep` choose between a replay and a simulation."""

from collections.abc import Iterable

from kvsim.errors import KvsimError
from kvsim.serving.config import Setup
from kvsim.settings import ModelOptions, ReplayOptions, TargetOptions

_OF_BOTH = {"capacity", "policy", *(each.name for each in ModelOptions.declared())}
_OF_AN_ENGINE = {"gpu_price", *(each.name for kind in (Setup, TargetOptions) for each in kind.declared())} - _OF_BOTH
_OF_A_REPLAY = {"target", *(each.name for each in ReplayOptions.declared())} - _OF_BOTH


def simulates(options: Iterable[str], for_an_engine: str | None = None, for_a_replay: str | None = None) -> bool:
    """A command simulates if it is given anything that only an engine has, and else it replays.

    `options` are the names of those given. The other two name whatever else in the question needs that driver.
    """
    flags = {name: f"--{name.replace('_', '-')}" for name in options}
    engine = for_an_engine or next((flag for name, flag in flags.items() if name in _OF_AN_ENGINE), None)
    replay = for_a_replay or next((flag for name, flag in flags.items() if name in _OF_A_REPLAY), None)
    if engine and replay:
        raise KvsimError(f"{replay} is for a replay, and {engine} for a simulated service; leave one of them out")
    return bool(engine)


def check_hardware_is_named(setup: Setup, options: Iterable[str]) -> None:
    """`simulate` may assume a GPU, but advice on what to buy may not."""
    if not (setup.gpu or setup.timing):
        flag = "--" + next(name for name in options if name in _OF_AN_ENGINE).replace("_", "-")
        raise KvsimError(f"{flag} is for a simulated service: add --model and --gpu, or --timing and --capacity")
