"""Turns a function that takes an arguments object into a public function that takes each option as a keyword.

The signature and the list of keywords that `help()` shows are made here. Editors and mypy read the same signature from
`kvsim/__init__.pyi`, which `scripts/write_stub.py` writes.
"""

import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import MISSING
from inspect import Parameter
from typing import Any, TypeVar

from kvsim.api.groups import build_arguments, command_options, names_taking_lists, shared_options
from kvsim.overwrite import inputs_protected
from kvsim.settings import Option
from kvsim.specs import check_settings
from kvsim.trace.trace import Trace

Result = TypeVar("Result")

# Other spellings of keywords. Each is renamed, in this order, if the function has that keyword and was not given it.
KEYWORD_ALIASES = {
    "policy": "candidates",
    "eviction": "policy",
    "policies": "policy",
    "capacities": "capacity",
    "column": "columns",
    "client": "scheduler",
}


def public_function(
    arguments_class: type, positional: Sequence[str] = ()
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a decorator that replaces a function's `arguments` parameter with a keyword for each option.

    The options named in `positional` may also be given by position, after the function's own parameters.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        inner_signature = inspect.signature(function)
        inputs = [parameter for name, parameter in inner_signature.parameters.items() if name != "arguments"]
        signature = inner_signature.replace(parameters=[*inputs, *_option_parameters(arguments_class, positional)])
        output_names = [option.name for option in command_options(arguments_class) if option.is_output]

        @functools.wraps(function)
        def call(*args: object, **keywords: object) -> Result:
            keywords = _without_aliases(keywords, signature, signature.bind_partial(*args).arguments)
            check_settings(function.__name__, keywords, signature.parameters)
            values = signature.bind(*args, **keywords).arguments
            _load_parts(values, arguments_class)
            _inherit_seed(values)
            writes_files = any(values.get(name) for name in output_names)
            with inputs_protected() if writes_files else nullcontext():
                arguments: object = build_arguments(arguments_class, values, function.__name__)
                return function(*_input_values(inputs, values), arguments=arguments)

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__doc__ = f"{inspect.getdoc(function)}\n\n{_describe_keywords(arguments_class)}"
        return call

    return decorate


def _option_parameters(arguments_class: type, positional: Sequence[str]) -> list[Parameter]:
    """Return a parameter for each option of a command, with the positional ones first."""
    parameters = {}
    for declared in command_options(arguments_class):
        default = Parameter.empty if declared.default is MISSING else declared.default
        parameters[declared.name] = Parameter(
            declared.name, Parameter.KEYWORD_ONLY, default=default, annotation=declared.annotation
        )
    list_names = names_taking_lists(arguments_class)
    for name, option in shared_options(arguments_class).items():
        annotation = _annotation(option, takes_list=name in list_names)
        parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)

    leading = [parameters.pop(name).replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for name in positional]
    return [*leading, *parameters.values()]


def _annotation(option: Option, takes_list: bool) -> str:
    """Return, as source text, the type of the values that a shared option accepts from Python."""
    if object in option.types:
        annotation = "Parts" if takes_list else "Part"
    else:
        if option.choices:
            annotation = f"Literal[{', '.join(map(repr, option.choices))}]"
        else:
            annotation = " | ".join(value_type.__name__ for value_type in option.types)
        if option.may_be_path:
            annotation += " | Path"
        if option.is_table:
            annotation = f"Mapping[str, {annotation}]"
        if takes_list:
            # A list may also be text with commas.
            single = annotation if str in option.types else f"{annotation} | str"
            annotation = f"{single} | Iterable[{annotation}]"
    return f"{annotation} | None" if option.default is None else annotation


def _describe_keywords(arguments_class: type) -> str:
    """Return the part of a docstring that gives the help sentence of each keyword."""
    helps = {option.name: option.help for option in command_options(arguments_class)}
    helps |= {name: option.help for name, option in shared_options(arguments_class).items()}
    entries = "\n".join(f"{name}: {sentence}" for name, sentence in helps.items())
    return "Keyword Args:\n" + textwrap.indent(entries, "    ")


def _without_aliases(
    keywords: dict[str, object], signature: inspect.Signature, given_by_position: Collection[str]
) -> dict[str, object]:
    """Return the keywords with each alias renamed to the keyword that it stands for."""
    renamed = dict(keywords)
    for alias, name in KEYWORD_ALIASES.items():
        is_given = name in renamed or name in given_by_position
        if alias in renamed and name in signature.parameters and not is_given:
            renamed[name] = renamed.pop(alias)
    return renamed


def _load_parts(values: dict[str, Any], arguments_class: type) -> None:
    """Replace the policies, routers and admission rules that were given as objects with named factories of them."""
    from kvsim.policy.loader import find_policies
    from kvsim.policy.rule_contracts import PART_SETTINGS

    options = shared_options(arguments_class)
    for name, contract in PART_SETTINGS.items():
        if name in options and not isinstance(values.get(name), str | None):
            values[name] = find_policies(values[name], contract)


def _inherit_seed(values: dict[str, Any]) -> None:
    """Default the seed to the one that the Trace was loaded with, so that one seed serves both, as in a command."""
    trace = values.get("trace")
    if isinstance(trace, Trace) and values.get("seed") is None:
        values["seed"] = trace.origin.load_options.get("seed")


def _input_values(inputs: list[Parameter], values: dict[str, Any]) -> list[object]:
    """Return the values of the function's own parameters, such as the trace, in order."""
    input_values: list[object] = []
    for parameter in inputs:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            input_values.extend(values.get(parameter.name, ()))
        else:
            input_values.append(values.get(parameter.name, parameter.default))
    return input_values
