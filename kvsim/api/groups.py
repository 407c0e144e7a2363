"""Reads the options that a command declares in `arguments.py`, and builds its arguments from a user's values.

Each field of an arguments class is one of two things:

- An option that only this command has, declared with `command_option` or `output_option`.
- A group of shared options, which stands for all of that group's flags and keywords. The annotation says what the
  command receives. `Setup` gives one object, and refuses a list of values. `list[Setup]` gives an object for each
  combination of the lists. `GivenOptions[Setup]` gives one object, and the names of the options that the user gave.

`--help` imports this module, so it must import nothing heavy.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from kvsim.errors import KvsimError
from kvsim.files import check_writable
from kvsim.overwrite import will_write
from kvsim.settings import GivenOptions, Option, Options

Arguments = TypeVar("Arguments")


@dataclass(frozen=True, kw_only=True)
class CommandOption:
    """An option that one command declares for itself. The code that uses the value checks it."""

    name: str
    annotation: str
    """The type that the Python keyword takes, as source text."""
    default: object
    """`dataclasses.MISSING` if the option is required."""
    help: str
    metavar: str | None
    parsed_as: type
    """What the command line converts the flag's text to. `bool` makes it a switch."""
    choices: tuple[str, ...]
    repeats: bool
    """Whether the flag may be given several times. Its values are then joined with commas."""
    is_output: bool


def command_option(
    default: object,
    help: str,
    metavar: str | None = None,
    *,
    parsed_as: type = str,
    choices: tuple[str, ...] = (),
    repeats: bool = False,
    is_output: bool = False,
) -> Any:
    """Return the dataclass field that declares a `CommandOption`. Write the field's annotation in quotes."""
    metadata = {
        "help": help,
        "metavar": metavar,
        "parsed_as": parsed_as,
        "choices": choices,
        "repeats": repeats,
        "is_output": is_output,
    }
    arguments: dict[str, Any] = {"default": default, "metadata": metadata}
    return field(**arguments)


def output_option(help: str, metavar: str = "FILE", *, required: bool = False) -> Any:
    """Return the field of an option that names a file to write. The path is checked before any work is done."""
    return command_option(MISSING if required else None, help, metavar, is_output=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Taking:
    """Says, inside `Annotated[...]`, which options of a group a command takes."""

    without: Collection[str] = ()
    only: Collection[str] = ()
    helps: Mapping[str, str] = field(default_factory=dict)
    """Help sentences to show in place of the group's, for options that mean something else to this command."""


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """A field of an arguments class that stands for a group of shared options."""

    field_name: str
    options_class: type[Options]
    options: list[Option]
    """The options of the class that this command takes."""
    takes_lists: bool
    records_given_names: bool

    def build(self, values: Mapping[str, object], command_name: str) -> Options | list[Options] | GivenOptions[Options]:
        """Return the field's value. An option that `values` lacks, or has as None, gets its default."""
        combinations = self.options_class.combinations(
            {option.name: values.get(option.name) for option in self.options}
        )
        if self.takes_lists:
            return combinations
        self._refuse_lists(combinations, command_name)
        if self.records_given_names:
            given_names = frozenset(option.name for option in self.options if values.get(option.name) is not None)
            return GivenOptions(combinations[0], given_names)
        return combinations[0]

    def _refuse_lists(self, combinations: list[Options], command_name: str) -> None:
        for option in self.options:
            if not option.lists:
                continue
            num_values = len({getattr(combination, option.name) for combination in combinations})
            if num_values > 1:
                raise KvsimError(
                    f"{command_name} takes one value of {option.flag}, and this lists {num_values}; "
                    "`kvsim simulate` compares several"
                )


def command_options(arguments_class: type) -> list[CommandOption]:
    """Return the options that a command declares for itself."""
    return [
        CommandOption(name=declared.name, annotation=str(declared.type), default=declared.default, **declared.metadata)
        for declared in fields(arguments_class)
        if declared.metadata
    ]


def option_groups(arguments_class: type) -> list[OptionGroup]:
    """Return the groups of shared options that a command takes."""
    return [_read_group(declared.name, declared.type) for declared in fields(arguments_class) if not declared.metadata]


def _read_group(field_name: str, annotation: Any) -> OptionGroup:
    taking = Taking()
    if get_origin(annotation) is Annotated:
        annotation, taking = get_args(annotation)
    container = get_origin(annotation)
    options_class = get_args(annotation)[0] if container else annotation

    options = []
    for option in options_class.declared():
        is_left_out = option.name in taking.without or (taking.only and option.name not in taking.only)
        if not is_left_out:
            options.append(option._replace(help=taking.helps.get(option.name, option.help)))
    return OptionGroup(
        field_name=field_name,
        options_class=options_class,
        options=options,
        takes_lists=container is list,
        records_given_names=container is GivenOptions,
    )


def shared_options(arguments_class: type) -> dict[str, Option]:
    """Return the options of all of a command's groups, by name.

    Two groups may have the same option, such as the seed. It is listed once, and both groups receive its value.
    """
    return {option.name: option for group in option_groups(arguments_class) for option in group.options}


def names_taking_lists(arguments_class: type) -> set[str]:
    """Return the names of the shared options for which this command accepts several values."""
    groups = [group for group in option_groups(arguments_class) if group.takes_lists]
    return {option.name for group in groups for option in group.options if option.lists}


def build_arguments(arguments_class: type[Arguments], values: Mapping[str, Any], command_name: str) -> Arguments:
    """Return a command's arguments from the user's values, by option name. Raise KvsimError for a bad value."""
    field_values = {}
    for option in command_options(arguments_class):
        if option.name in values:
            field_values[option.name] = values[option.name]
        if option.is_output:
            declare_output(option.name, values.get(option.name))
    for group in option_groups(arguments_class):
        field_values[group.field_name] = group.build(values, command_name)
    return arguments_class(**field_values)


def declare_output(option_name: str, path: str | Path | None) -> None:
    """Refuse an output that is an input, or that cannot be written. Call it before any work, so that none is wasted."""
    if not path:
        return
    will_write(path)
    check_writable(path)
    # An existing file may turn out to be an input. That is the worse mistake, so it gets to be reported first.
    if option_name == "plot" and not os.path.isfile(os.path.realpath(path)):
        from kvsim.report.figure import plot_format

        plot_format(path)
