"""Finds the policy, router or admission rule that a name, a path or an object stands for."""

import copy
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kvsim.cache._cache import Hook
from kvsim.errors import KvsimError, PolicyError
from kvsim.policy._gateway import ContractError
from kvsim.policy.contract import Policy
from kvsim.policy.snapshot import Snapshot
from kvsim.specs import check_settings, format_spec, parse_spec, split_list, unknown

if TYPE_CHECKING:
    from kvsim.policy.compiler import Compiled

_LIBRARY = str(Path(__file__).parents[1])
# A file called random.py would shadow the standard module for any script run from its folder.
_RENAMED = {"random_leaf": "random", "random_replica": "random"}


@dataclass(frozen=True)
class Contract:
    """A kind of thing that a user can replace. A file may hold just the function `main_hook`, with no `self`."""

    noun: str
    base: type
    main_hook: str
    folder: str

    @property
    def hooks(self) -> list[str]:
        return [name for name, value in vars(self.base).items() if inspect.isfunction(value)]

    def overridden(self, instance: object) -> list[str]:
        methods = {name: getattr(instance, name) for name in self.hooks}
        return [name for name, each in methods.items() if getattr(each, "__func__", each) is not vars(self.base)[name]]


EVICTION = Contract("policy", Policy, "priority", "policies")


@dataclass(eq=False)
class PolicyFactory:
    """Makes a fresh policy or rule for each use. `source` is a Snapshot, or a class, instance or function."""

    name: str
    source: object
    settings: Mapping[str, object] = field(default_factory=dict)
    compiled: "Compiled | None" = None
    contract: Contract = EVICTION

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.name, self.source, self.settings, None, self.contract)

    @cached_property
    def _template(self) -> Any:
        return self._load()

    def _load(self) -> Any:
        found = self.source
        if isinstance(found, Snapshot):
            with redirect_stdout(sys.stderr):
                found = _defined_in(found.run(), self.contract)
        return _from_function(found, self.contract) if inspect.isfunction(found) else found

    @property
    def offline(self) -> bool:
        return bool(self._template.offline)

    @cached_property
    def is_builtin(self) -> bool:
        """Whether its code is a file that ships with kvsim."""
        if not isinstance(self.source, Snapshot):
            return False
        return all(Path(path).parent == _builtin_folder(self.contract) for path, _ in self.source.files.values())

    @cached_property
    def overridden(self) -> list[str]:
        return self.contract.overridden(self._template)

    @cached_property
    def runs_python(self) -> bool:
        return not self.compiled and bool(self.overridden)

    def make(self) -> Any:
        who = f"{self.contract.noun} {self.name}"
        try:
            # A file is run again, so that state in its globals or on its class cannot outlive a replay.
            template = self._load() if self.runs_python else self._template
            if isinstance(template, self.contract.base):
                return copy.deepcopy(template)
            if self.settings:
                _check_parameters(who, template, self.settings)
            with redirect_stdout(sys.stderr):
                return template(**self.settings)
        except KvsimError:
            raise
        except (Exception, SystemExit) as error:
            raise PolicyError(f"{who} could not start: {describe(error)}") from error


def overridden_hooks(policy: Policy | type[Policy]) -> list[Hook]:
    return sorted(Hook[name.upper()] for name in EVICTION.overridden(policy))


def describe(error: BaseException) -> str:
    """An error, and the deepest line of the user's own code that led to it."""
    text = str(error) if isinstance(error, ContractError) else f"{type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.endswith(".pyx")
        and (not frame.filename.startswith(_LIBRARY + os.sep) or "policies" in Path(frame.filename).parts[-3:])
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename or "/lib/" not in frame.filename]
    return f"{text}\n  {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else text


def _check_parameters(who: str, template: type, settings: Mapping[str, object]) -> None:
    """The keywords of a user's own `__init__` are the only declaration that its parameters have."""
    parameters = inspect.signature(template).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_settings(who, settings, parameters)
    for key, value in settings.items():
        if key in parameters and isinstance(parameters[key].default, int | float) and isinstance(value, str):
            raise PolicyError(f"{who}: {key} must be a number, true or false, not {value!r}")


def _defined_in(module: ModuleType, contract: Contract) -> type | Callable[..., object]:
    """The file's most derived subclass, or else its one function."""
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, contract.base) and value.__module__ == module.__name__
    ]
    leaves = {each for each in classes if not any(other is not each and issubclass(other, each) for other in classes)}
    if len(leaves) > 1:
        names = " and ".join(sorted(each.__name__ for each in leaves))
        raise PolicyError(f"{module.__file__}: defines {names}; keep one {contract.noun} in a file")
    if leaves:
        return leaves.pop()
    if inspect.isfunction(function := vars(module).get(contract.main_hook)):
        return function
    code = vars(contract.base)[contract.main_hook].__code__
    call = f"{contract.main_hook}({', '.join(code.co_varnames[1 : code.co_argcount])})"
    raise PolicyError(
        f"{module.__file__}: defines no subclass of kvsim.{contract.base.__name__}, and no function {call}"
    )


def _from_function(function: Callable[..., object], contract: Contract) -> type:
    def priority(self: object, leaf: object) -> object:
        return function(leaf)

    def decide(self: object, request_or_queue: object, replicas: object) -> object:
        return function(request_or_queue, replicas)

    method = priority if contract == EVICTION else decide
    method.__wrapped__ = function  # type: ignore[union-attr]
    return type("FromFunction", (contract.base,), {contract.main_hook: method})


def _builtin_folder(contract: Contract) -> Path:
    return Path(str(files("kvsim." + contract.folder.replace("/", "."))))


def named_policies(*extra_folders: Path, contract: Contract = EVICTION) -> dict[str, Path]:
    folders = [*extra_folders, _builtin_folder(contract)]
    paths = (file for folder in folders for file in folder.glob("[!_]*.py"))
    found = {_RENAMED.get(file.stem, file.stem.replace("_", "-")): file for file in paths}
    return dict(sorted(found.items()))


def builtin(spec: str, contract: Contract = EVICTION) -> PolicyFactory:
    """The one that ships with kvsim, whatever a local policies/ folder holds."""
    name, settings = parse_spec(spec)
    return PolicyFactory(spec, Snapshot.take(named_policies(contract=contract)[name]), settings, contract=contract)


def policy_path(name: str, contract: Contract = EVICTION) -> Path:
    named = named_policies(Path(contract.folder), contract=contract)
    path = named.get(name.replace("_", "-")) or Path(name).expanduser()
    if path.is_file():
        return path
    if name.endswith(".py") or os.sep in name:
        raise PolicyError(f"{name}: no such {contract.noun} file")
    raise PolicyError(unknown(contract.noun, name, named) + ", or give the path of a .py file")


def find_policy(policy: object, contract: Contract = EVICTION) -> PolicyFactory:
    if isinstance(policy, PolicyFactory):
        return policy
    settings: Mapping[str, object] = {}
    if isinstance(policy, str | os.PathLike):
        name, settings = parse_spec(os.fspath(policy))
        name, policy = format_spec(name, settings), Snapshot.take(policy_path(name, contract))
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
    """A hook under a wrong name is never called, and a policy would silently be LRU."""
    unused = set(contract.hooks) - set(contract.overridden(instance))
    for method in (key for key, value in vars(type(instance)).items() if inspect.isfunction(value)):
        if not method.startswith("_") and (close := get_close_matches(method, unused, 1, 0.87)):
            raise PolicyError(
                f"{contract.noun} {name}: {method} is no hook. Did you mean {close[0]}? If not, start its name with _"
            )


def find_policies(policies: object, contract: Contract = EVICTION) -> list[PolicyFactory]:
    """From a comma-separated string, one policy, a list of them, or a dict that names them."""
    if isinstance(policies, dict):
        return [replace(find_policy(policy, contract), name=name, compiled=None) for name, policy in policies.items()]
    if isinstance(policies, str):
        policies = split_list(policies)
    factories: dict[str, PolicyFactory] = {}
    for policy in dict.fromkeys(policies) if isinstance(policies, Iterable) else [policies]:
        factory, number = find_policy(policy, contract), 1
        name = factory.name
        while factory.name in factories:
            number += 1
            factory.name = f"{name} {number}"
        factories[factory.name] = factory
    if not factories:
        raise PolicyError(f"no {contract.noun} was given")
    return list(factories.values())
