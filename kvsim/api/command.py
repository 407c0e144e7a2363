"""Makes a function take its command's flags as keywords."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Union

from kvsim.groups import declare_output, gathered, groups_of, options_of
from kvsim.overwrite import inputs_protected
from kvsim.policy.loader import find_policies
from kvsim.serving.rules.contracts import PARTS
from kvsim.specs import check_settings
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from kvsim import Admission, Policy, Router

Result = TypeVar("Result")
# A policy, a router or an admission rule: a name, a path, a class or a function, or an instance.
Part = Union[str, os.PathLike[str], Callable[..., object], "Policy", "Router", "Admission"]
Parts = Part | Iterable[Part] | Mapping[str, Part]
Output = str | Path | None
_OUTPUTS = ("html", "out", "per_request", "plot")
# Each stands for the other name, in this order, where a function has that and was not given it.
_SPELLINGS = (
    ("policy", "candidates"),
    ("eviction", "policy"),
    ("policies", "policy"),
    ("capacities", "capacity"),
    ("column", "columns"),
    ("client", "scheduler"),
)


def command(function: Callable[..., Result]) -> Callable[..., Result]:
    """A parameter that names a group of options becomes a keyword for each of them, as `kvsim.groups` explains.

    An option may also be a parameter of the function, so as to have a place. Its value still goes to its group.
    """
    groups, signature = groups_of(function), inspect.signature(function)
    options = options_of(groups)
    own = {name: each for name, each in signature.parameters.items() if name not in (g.parameter for g in groups)}
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
        for name, each in options.items()
        if name not in own
    ]
    public = signature.replace(parameters=[*own.values(), *keywords])
    variadic = next((name for name, each in own.items() if each.kind is each.VAR_POSITIONAL), "")

    @functools.wraps(function)
    def call(*arguments: object, **named: Any) -> Result:
        given = {**public.bind_partial(*arguments).arguments}
        for spelling, name in _SPELLINGS:
            if spelling in named and name in public.parameters and name not in {*given, *named}:
                named[name] = named.pop(spelling)
        check_settings(function.__name__, named, public.parameters)
        given = public.bind(*arguments, **named).arguments
        for name in PARTS.keys() & options.keys() & given.keys():
            # Objects get names of their own, and a dict gives them its keys.
            given[name] = (
                given[name] if isinstance(given[name], str | None) else find_policies(given[name], PARTS[name])
            )
        if isinstance(trace := given.get("trace"), Trace) and given.get("seed") is None:
            # As on the command line, one seed then serves the trace and the run.
            given["seed"] = trace.origin.load_options.get("seed")
        outputs = {name: given[name] for name in _OUTPUTS if given.get(name)}
        with inputs_protected() if outputs else nullcontext():
            for name, path in outputs.items():
                declare_output(name, path)
            return function(*given.pop(variadic, ()), **gathered(groups, given, function.__name__))

    vars(call)["__signature__"] = public
    return call
