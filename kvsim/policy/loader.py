"""Finds the policy, router or admission rule that a name, a path or an object stands for."""

import copy
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

from kvsim.cache._cache import Hook
from kvsim.errors import KvsimError, PolicyError
from kvsim.policy._gateway import ContractError
from kvsim.policy.compiled import Compiled
from kvsim.policy.contract import Policy
from kvsim.policy.formula import is_formula
from kvsim.policy.snapshot import Snapshot
from kvsim.specs import check_settings, format_spec, parse_spec, split_list, unknown_name_message

_KVSIM_FOLDER = str(Path(__file__).parents[1])
# The built-in files whose name is not their policy's. A file called random.py would shadow the standard module.
_NAME_OF_FILE = {"random_leaf": "random", "random_replica": "random"}
# How similar, from 0 to 1, a method's name must be to a hook's to count as a misspelling of it.
_MISSPELLING_SIMILARITY = 0.87


@dataclass(frozen=True)
class Contract:
    """A kind of decision that a user can replace: eviction, admission or routing."""

    noun: str
    """What messages call it."""
    base: type
    """The class that users subclass. Its methods are the hooks."""
    main_hook: str
    """The hook that a file may define as a plain function, with no class and no `self`."""
    folder: str
    """Where files are found by name, both inside kvsim and under the current folder."""

    @property
    def hooks(self) -> list[str]:
        """Return the names of the methods that a subclass may override."""
        return [name for name, value in vars(self.base).items() if inspect.isfunction(value)]

    def overridden(self, instance: object) -> list[str]:
        """Return the names of the hooks that this instance or class overrides."""
        names = []
        for name in self.hooks:
            method = getattr(instance, name)
            if getattr(method, "__func__", method) is not vars(self.base)[name]:
                names.append(name)
        return names


EVICTION = Contract("policy", Policy, "priority", "policies")


@dataclass(eq=False)
class PolicyFactory:
    """Makes a fresh instance of a policy or a rule for each cache or simulation."""

    name: str
    source: object
    """A Snapshot of a file, or a class, an instance or a function."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """The keywords for the class's `__init__`."""
    compiled: Compiled | None = None
    contract: Contract = EVICTION

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle without the compiled code and the loaded class, which another process must make for itself."""
        return type(self), (self.name, self.source, self.settings, None, self.contract)

    @cached_property
    def _template(self) -> Any:
        """Return the class or instance that `_load` gave the first time."""
        return self._load()

    def _load(self) -> Any:
        """Return the class to call or the instance to copy. If the source is a file, run it."""
        template = self.source
        if isinstance(template, Snapshot):
            with redirect_stdout(sys.stderr):
                template = _policy_defined_in(template.run(), self.contract)
        if inspect.isfunction(template):
            return _class_from_function(template, self.contract)
        return template

    @property
    def offline(self) -> bool:
        """Return whether the policy may read the future."""
        return bool(self._template.offline)

    @cached_property
    def is_builtin(self) -> bool:
        """Return whether all its code is in files that ship with kvsim."""
        if not isinstance(self.source, Snapshot):
            return False
        return all(Path(path).parent == _builtin_folder(self.contract) for path, _ in self.source.files.values())

    @cached_property
    def may_remember(self) -> bool:
        """Return whether it might keep state outside its instance. Built-in policies and formulas cannot."""
        if not isinstance(self.source, Snapshot):
            return True
        return not self.is_builtin and not all(is_formula(source) for _, source in self.source.files.values())

    @cached_property
    def spec(self) -> str | None:
        """Return the text from which another program would load it, or None if it is not in a file of its own."""
        if not isinstance(self.source, Snapshot):
            return None
        path, _ = next(iter(self.source.files.values()))
        # The name is usually that text, but a caller may have given it a label instead.
        with suppress(KvsimError):
            name, settings = parse_spec(self.name)
            if settings == self.settings and policy_path(name, self.contract).absolute() == Path(path):
                return self.name
        return format_spec(path, self.settings)

    @cached_property
    def overridden(self) -> list[str]:
        """Return the names of the hooks that it overrides."""
        return self.contract.overridden(self._template)

    @cached_property
    def runs_python(self) -> bool:
        """Return whether any of its hooks will be called in the interpreter."""
        return not self.compiled and bool(self.overridden)

    def make(self) -> Any:
        """Return a new instance. Raise PolicyError if the user's code fails."""
        subject = f"{self.contract.noun} {self.name}"
        try:
            # Run the file again, so that state in its globals or on its class cannot outlive a replay.
            template = self._load() if self.runs_python else self._template
            if isinstance(template, self.contract.base):
                return copy.deepcopy(template)
            if self.settings:
                _check_parameters(subject, template, self.settings)
            with redirect_stdout(sys.stderr):
                return template(**self.settings)
        except KvsimError:
            raise
        except (Exception, SystemExit) as error:
            raise PolicyError(f"{subject} could not start: {describe(error)}") from error


def overridden_hooks(policy: Policy | type[Policy]) -> list[Hook]:
    """Return the hooks that an eviction policy overrides, in order."""
    return sorted(Hook[name.upper()] for name in EVICTION.overridden(policy))


def describe(error: BaseException) -> str:
    """Return an error's message, followed by the deepest line of the user's own code that led to it."""
    text = str(error) if isinstance(error, ContractError) else f"{type(error).__name__}: {error}"
    frame = user_frame(error)
    if frame is None:
        return text
    return f"{text}\n  {frame.filename}, line {frame.lineno}: {frame.line}"


def user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the deepest entry of the error's traceback that is in the user's own code, if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_machinery(frame.filename)]
    for frame in reversed(frames):
        # Pass over the libraries that the policy called. The first frame is the policy's, wherever it is installed.
        if frame.filename == frames[0].filename or "/lib/" not in frame.filename:
            return frame
    return None


def _is_machinery(filename: str) -> bool:
    """Return whether a file belongs to Python's import system or to kvsim, other than its built-in policies."""
    if filename.endswith((".pyx", ".pxd")) or filename.startswith("<frozen "):
        return True
    return filename.startswith(_KVSIM_FOLDER + os.sep) and "policies" not in Path(filename).parts[-3:]


def _check_parameters(subject: str, template: type, settings: Mapping[str, object]) -> None:
    """Raise an error if a setting is no keyword of the class's `__init__`, or is text where a number belongs."""
    parameters = inspect.signature(template).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_settings(subject, settings, parameters)
    for key, value in settings.items():
        if key in parameters and isinstance(parameters[key].default, int | float) and isinstance(value, str):
            raise PolicyError(f"{subject}: {key} must be a number, true or false, not {value!r}")


def _policy_defined_in(module: ModuleType, contract: Contract) -> type | Callable[..., object]:
    """Return the module's most derived subclass of the contract's base, or else its function for the main hook."""
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, contract.base) and value.__module__ == module.__name__
    ]
    ancestors = {ancestor for subclass in classes for ancestor in subclass.__mro__[1:]}
    most_derived = set(classes) - ancestors
    if len(most_derived) > 1:
        names = " and ".join(sorted(subclass.__name__ for subclass in most_derived))
        raise PolicyError(f"{module.__file__}: defines {names}; keep one {contract.noun} in a file")
    if most_derived:
        return most_derived.pop()
    if inspect.isfunction(function := vars(module).get(contract.main_hook)):
        return function
    _self, *parameters = inspect.signature(getattr(contract.base, contract.main_hook)).parameters
    call = f"{contract.main_hook}({', '.join(parameters)})"
    raise PolicyError(
        f"{module.__file__}: defines no subclass of kvsim.{contract.base.__name__}, and no function {call}"
    )


def _class_from_function(function: Callable[..., object], contract: Contract) -> type:
    """Return a subclass of the contract's base whose main hook calls the function."""

    # Each has a fixed number of arguments, since numba may have to compile it.
    def priority(self: object, leaf: object) -> object:
        return function(leaf)

    def decide(self: object, request_or_queue: object, replicas: object) -> object:
        return function(request_or_queue, replicas)

    def __init__(self: object) -> None:
        # The interpreter finds this first, which spares it a call for each decision. numba compiles the class's method.
        setattr(self, contract.main_hook, function)

    method = priority if contract == EVICTION else decide
    method.__wrapped__ = function  # type: ignore[union-attr]
    return type("FromFunction", (contract.base,), {"__init__": __init__, contract.main_hook: method})


def _builtin_folder(contract: Contract) -> Path:
    """Return the folder of the files that ship with kvsim."""
    return Path(str(files("kvsim." + contract.folder.replace("/", "."))))


def named_policies(*extra_folders: Path, contract: Contract = EVICTION) -> dict[str, Path]:
    """Return the file of each policy that can be given by name. A built-in one wins over those in `extra_folders`."""
    paths = {}
    for folder in [*extra_folders, _builtin_folder(contract)]:
        for file in folder.glob("[!_]*.py"):
            paths[_NAME_OF_FILE.get(file.stem, file.stem.replace("_", "-"))] = file
    return dict(sorted(paths.items()))


def builtin(spec: str, contract: Contract = EVICTION) -> PolicyFactory:
    """Return the built-in policy that `name:key=value` stands for, whatever a local policies/ folder holds."""
    name, settings = parse_spec(spec)
    return PolicyFactory(spec, Snapshot.take(named_policies(contract=contract)[name]), settings, contract=contract)


def policy_path(name: str, contract: Contract = EVICTION) -> Path:
    """Return the file that a name or a path stands for. Raise PolicyError if there is none."""
    named = named_policies(Path(contract.folder), contract=contract)
    path = named.get(name.replace("_", "-")) or Path(name).expanduser()
    if path.is_file():
        return path
    if name.endswith(".py") or os.sep in name:
        raise PolicyError(f"{name}: no such {contract.noun} file")
    raise PolicyError(unknown_name_message(contract.noun, name, named) + ", or give the path of a .py file")


def find_policy(policy: object, contract: Contract = EVICTION) -> PolicyFactory:
    """Return a factory for a name, a path, a class, an instance or a function, after checking that it starts."""
    if isinstance(policy, PolicyFactory):
        return policy
    settings: Mapping[str, object] = {}
    if isinstance(policy, str | os.PathLike):
        name, settings = parse_spec(os.fspath(policy))
        policy = Snapshot.take(policy_path(name, contract))
        name = format_spec(name, settings)
    elif isinstance(policy, contract.base):
        name = type(policy).__name__
    elif inspect.isfunction(policy) or (isinstance(policy, type) and issubclass(policy, contract.base)):
        name = policy.__name__
    else:
        base = f"kvsim.{contract.base.__name__}"
        raise PolicyError(f"not a {contract.noun}: {policy!r}. Give a name, a path, a {base} or a function")
    factory = PolicyFactory(name, policy, settings, contract=contract)
    _refuse_misspelt_hooks(name, factory.make(), contract)
    return factory


def _refuse_misspelt_hooks(name: str, instance: object, contract: Contract) -> None:
    """Raise PolicyError if a method's name is nearly a hook's. It would never be called, and nothing would say so."""
    unused = set(contract.hooks) - set(contract.overridden(instance))
    for method, value in vars(type(instance)).items():
        if method.startswith("_") or not inspect.isfunction(value):
            continue
        if similar := get_close_matches(method, unused, n=1, cutoff=_MISSPELLING_SIMILARITY):
            raise PolicyError(
                f"{contract.noun} {name}: {method} is not a hook. Did you mean {similar[0]}? "
                "If not, start its name with _"
            )


def find_policies(policies: object, contract: Contract = EVICTION) -> list[PolicyFactory]:
    """Return a factory for each policy in a comma-separated string, a list, or a dict by name, or for one policy."""
    if isinstance(policies, dict):
        return [replace(find_policy(policy, contract), name=name, compiled=None) for name, policy in policies.items()]
    if isinstance(policies, str):
        policies = split_list(policies)
    factories: dict[str, PolicyFactory] = {}
    distinct = dict.fromkeys(policies) if isinstance(policies, Iterable) else [policies]
    for policy in distinct:
        factory = find_policy(policy, contract)
        # Different policies may have the same name, as all lambdas do. The later ones are numbered.
        name = factory.name
        number = 1
        while factory.name in factories:
            number += 1
            factory.name = f"{name} {number}"
        factories[factory.name] = factory
    if not factories:
        raise PolicyError(f"no {contract.noun} was given")
    return list(factories.values())
