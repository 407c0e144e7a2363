"""Makes a click command from the options that an arguments class declares (see `api/arguments.py`)."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING
from functools import partial, wraps
from typing import Any

import click

from kvsim.api.groups import (
    CommandOption,
    build_arguments,
    command_options,
    names_taking_lists,
    option_groups,
    shared_options,
)
from kvsim.cli.help import CommandWithSections, option_sections
from kvsim.settings import Option, flag_of
from kvsim.specs import split_list

TRACES = click.Argument(["traces"], nargs=-1, metavar="[TRACE]...")
AS_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")

_SHORT_FLAGS = {"jobs": ["-j"], "out": ["-o"]}


def command(
    arguments_class: type, *params: click.Parameter, main_options: Sequence[str] = ()
) -> Callable[[Callable[..., object]], click.Command]:
    """Return a decorator that makes a function into a command with a flag for each option of `arguments_class`.

    The function receives the object as `arguments`, and each of `params`, which only the command line has, by its name.
    `main_options` names the few options that `--help` shows first.
    """

    def decorate(function: Callable[..., object]) -> click.Command:
        @wraps(function)
        def callback(**values: object) -> object:
            param_values = {str(param.name): values.pop(str(param.name)) for param in params}
            # A flag that was left out is None, and the arguments class then supplies its default.
            given = {name: value for name, value in values.items() if value is not None}
            return function(arguments=build_arguments(arguments_class, given, function.__name__), **param_values)

        return CommandWithSections(
            function.__name__,
            callback=callback,
            params=[*params, *_flags(arguments_class)],
            help=function.__doc__,
            sections=option_sections(_declared_groups(arguments_class, params), main_options),
        )

    return decorate


def _declared_groups(arguments_class: type, params: Sequence[click.Parameter]) -> list[list[str]]:
    """Return the names of a command's options, in the groups and the order in which they are declared."""
    return [
        [str(param.name) for param in params if isinstance(param, click.Option)],
        [option.name for option in command_options(arguments_class)],
        *([option.name for option in group.options] for group in option_groups(arguments_class)),
    ]


def _flags(arguments_class: type) -> list[click.Option]:
    list_names = names_taking_lists(arguments_class)
    flags = [_command_flag(option) for option in command_options(arguments_class)]
    for name, option in shared_options(arguments_class).items():
        flags.append(_shared_flag(option, takes_list=name in list_names))
    return flags


def _command_flag(option: CommandOption) -> click.Option:
    """Return the flag of an option that a command declares for itself."""
    spellings = [flag_of(option.name), *_SHORT_FLAGS.get(option.name, ())]
    if option.parsed_as is bool:
        return click.Option(spellings, is_flag=True, help=option.help)
    is_required = option.default is MISSING
    return click.Option(
        spellings,
        type=click.Choice(option.choices) if option.choices else option.parsed_as,
        required=is_required,
        multiple=option.repeats,
        callback=_join_repeats if option.repeats else None,
        metavar=option.metavar,
        help=option.help if is_required else _with_default(option.help, option.default),
    )


def _shared_flag(option: Option, takes_list: bool) -> click.Option:
    """Return the flag of an option from a shared group."""
    if option.is_switch:
        spelling = option.flag if option.default is False else f"{option.flag}/{option.negative_flag}"
        return click.Option([spelling, option.name], is_flag=True, default=None, help=option.help)

    spellings = [option.flag, *_SHORT_FLAGS.get(option.name, ()), option.name]
    help_text = _with_default(option.help, option.default)
    if option.is_table:
        callback = partial(_parse_table, option)
        return click.Option(spellings, multiple=True, callback=callback, metavar=option.metavar, help=help_text)
    if option.lists:
        # A command that takes one value also parses a list, in order to say which command compares several.
        metavar = "LIST" if takes_list else _single_value_metavar(option)
        callback = partial(_parse_list, option)
        return click.Option(spellings, multiple=True, callback=callback, metavar=metavar, help=help_text)
    return click.Option(spellings, type=_value_type(option), metavar=option.metavar, help=help_text)


def _with_default(help_text: str, default: object) -> str:
    return f"{help_text}  [default: {default}]" if default else help_text


def _single_value_metavar(option: Option) -> str:
    if option.types == (int,):
        return "N"
    return "SIZE" if float in option.types else "NAME|FILE"


def _value_type(option: Option) -> click.ParamType:
    """Return the click type of one value. The option checks its own range, in the same words as from Python."""
    if option.choices:
        return click.Choice(option.choices)
    if str in option.types:
        return click.STRING
    return click.FLOAT if float in option.types else click.INT


def _join_repeats(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> str | None:
    return ",".join(texts) if texts else None


def _parse_list(option: Option, context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Return the values of `--flag 1,2 --flag 3` as one list, or None if the flag was not given."""
    if not texts:
        return None
    entries = split_list(",".join(texts))
    if not entries:
        raise click.BadParameter("it lists nothing")
    return [_value_type(option).convert(entry, flag, context) for entry in entries]


def _parse_table(option: Option, context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Return the pairs of `--flag a=1,b=2 --flag c=3` as one dict, or None if the flag was not given."""
    if not texts:
        return None
    table = {}
    for pair in ",".join(texts).split(","):
        key, _, value = pair.partition("=")
        if not value:
            raise click.BadParameter(f"write it as {option.metavar}. {option.help}")
        table[key.strip()] = _value_type(option).convert(value.strip(), flag, context)
    return table
