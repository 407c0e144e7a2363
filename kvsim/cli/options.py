"""Makes click's options from the declarations in `kvsim.settings`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from kvsim.groups import declare_output, gathered, groups_of, options_of
from kvsim.settings import Option
from kvsim.specs import split_list

Function = Callable[..., object]
Decorator = Callable[[Function], Function]
_SHORT_FLAGS = {"jobs": ["-j"]}


def groups(command: Function) -> Function:
    """Gives a command a flag for each option of the groups that its parameters name."""
    taken = groups_of(command)

    @functools.wraps(command)
    def gather(**given: object) -> object:
        return command(**gathered(taken, given, command.__name__))

    flagged: Function = gather
    for option in reversed(options_of(taken).values()):
        flagged = _flag(option)(flagged)
    return flagged


def _flag(option: Option) -> Decorator:
    """A flag that is left out is None, and its group fills in the default."""
    if option.types == (bool,):
        flag = option.flag if option.default is False else f"{option.flag}/--no-{option.flag[2:]}"
        return click.option(flag, option.name, is_flag=True, default=None, help=option.help)
    names, kind = (option.flag, *_SHORT_FLAGS.get(option.name, ()), option.name), _value_type(option)
    words = option.help + (f"  [default: {option.default}]" if option.default else "")
    if not (option.lists or option.is_table):
        return click.option(*names, type=kind, help=words, metavar=option.metavar)

    def gather(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> object:
        if not texts:
            return None
        if option.lists:
            if values := split_list(",".join(texts)):
                return [kind.convert(value, flag, context) for value in values]
            raise click.BadParameter("it lists nothing")
        pairs = [pair.partition("=") for pair in ",".join(texts).split(",")]
        if not all(value for _, _, value in pairs):
            raise click.BadParameter(f"write it as {option.metavar}. {option.help}")
        return {key.strip(): kind.convert(value.strip(), flag, context) for key, _, value in pairs}

    return click.option(*names, multiple=True, callback=gather, help=words, metavar=option.metavar or "LIST")


def _value_type(option: Option) -> click.ParamType:
    if option.choices:
        return click.Choice(option.choices)
    if str in option.types:
        return click.STRING
    # The option checks its own range, in the same words as from Python.
    return click.FLOAT if float in option.types else click.INT


def output(*names: str, **details: Any) -> Decorator:
    """An option that names a file to write. Every such option is made here, so that none can replace an input."""

    def declare(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
        declare_output(str(option.name), path)
        return path

    return click.option(*names, callback=declare, **details)


traces = click.argument("traces", nargs=-1, metavar="[TRACE]...")
prices = click.option("--prices", metavar="FILE.toml", help="Override the providers' cache prices.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
