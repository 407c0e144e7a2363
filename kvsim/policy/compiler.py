"""Compiles a policy's own source with numba, into one function that the cache calls without the interpreter.

The hooks, and every function of the user's that they reach, are copied and jitted. `numba_views.py` tells numba what
leaves, requests and `self` are, and `state.py` lays out the attributes of `self` in memory.
"""

import builtins
import dis
import hashlib
import inspect
import re
import shutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher

from kvsim.cache._cache import Hook
from kvsim.errors import PolicyError
from kvsim.files import cache_folder, write_text
from kvsim.policy import numba_views, views
from kvsim.policy._gateway import Question
from kvsim.policy.compiled import Compiled
from kvsim.policy.contract import Policy
from kvsim.policy.loader import overridden_hooks
from kvsim.policy.state import Helper, Slots, is_helper, is_library, pack

# The `EntryPoint` of `_hooks.pyx`.
_SIGNATURE = types.float64(types.voidptr, *[types.int64] * 6)
# How the entry point calls each hook. `0.0 + x` converts to a float like `float(x)`, but also accepts a hint or a
# column, which numba types as optional even after a test for None.
_CALLS = {
    Hook.PRIORITY: "return 0.0 + priority(self, leaf(bridge, a))",
    Hook.QUEUE: "return 0.0 + queue(self, leaf(bridge, a))",
    Hook.CHOOSE: "return float(choose(self).id)",
    Hook.KEEP_EVICTING: "return 1.0 if keep_evicting(self) else 0.0",
    Hook.LIFETIME: "return 0.0 + lifetime(self, request(bridge, a))",
    Hook.ON_ARRIVAL: "on_arrival(self, request(bridge, a))",
    Hook.ON_REUSE: "on_reuse(self, request(bridge, a), request(bridge, b), c, d)",
    Hook.ON_RELEASE: "on_release(self, request(bridge, a))",
    Hook.ON_EVICT: "on_evict(self, leaf(bridge, a), b)",
    Hook.ON_RESIZE: "on_resize(self, leaf(bridge, a), b)",
}
# A cfunc would swallow an exception and return 0. NaN tells the caller to stop and look for the cause.
_ENTRY = """\
def entry(bridge, address, hook, a, b, c, d):
    self = state(bridge, address)
    try:
{calls}
    except Exception:
        return NAN
    return 0.0
"""
# The entry points that this process has loaded, by key.
_loaded: dict[str, CFunc] = {}


def compile_policy(policy: Policy) -> Compiled:
    """Compile the policy's class, or reuse the code if nothing that it depends on has changed.

    Raise PolicyError if numba cannot compile it, or if it could behave differently once compiled.
    """
    hooks = overridden_hooks(policy)
    code = _Code()
    for hook in hooks:
        code.add_method(type(policy), hook.name.lower())
    code.add_helpers(policy)
    slots, _ = pack(policy, code.mentioned)
    key = hashlib.sha256(repr((_engine_digest(), slots, hooks, code.fingerprint)).encode()).hexdigest()[:32]
    if key not in _loaded:
        _loaded[key] = _entry_point(policy, code, slots, key)
    return Compiled(function=_loaded[key], slots=slots, mentioned=code.mentioned)


def _entry_point(policy: Policy, code: "_Code", slots: Slots, key: str) -> CFunc:
    """Return the compiled function that calls any of the policy's hooks by its number."""
    self_type = code.type_of(policy, f"Policy_{key}", slots)
    namespace = {
        **code.methods[type(policy)],
        "__name__": __name__,
        "NAN": np.nan,
        "state": numba_views.maker(self_type),
        "leaf": numba_views.maker(numba_views.type_of(views.Leaf)),
        "request": numba_views.maker(numba_views.type_of(views.Request)),
    }
    branches = [f"        if hook == {hook.value}:\n            {_CALLS[hook]}" for hook in overridden_hooks(policy)]
    folder = cache_folder() / "kvsim-policies" / key
    if not folder.exists():
        print(f"Compiling {type(policy).__name__}, which is needed only once.", file=sys.stderr)
    try:
        return _build(_ENTRY.format(calls="\n".join(branches)), namespace, folder)
    except Exception as error:
        raise PolicyError(_explain(error)) from error


def _build(source: str, namespace: dict[str, Any], folder: Path) -> CFunc:
    """Compile the entry point's source, through numba's cache on disk if possible.

    numba keys its cache by source file, and notices no edit to the functions that the file calls. So the source is
    written to a folder that is named after the fingerprint of them all.
    """
    file = folder / "entry.py"
    exec(compile(source, file, "exec"), namespace)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.NumbaWarning)
        try:
            if not file.is_file():
                write_text(file, source)
            return numba.cfunc(_SIGNATURE, cache=True)(namespace["entry"])
        except numba.core.errors.NumbaError:
            raise
        except Exception:
            # The cache is damaged or cannot be written. Neither should stop a replay.
            shutil.rmtree(folder, ignore_errors=True)
            return numba.cfunc(_SIGNATURE)(namespace["entry"])


@cache
def _engine_digest() -> str:
    """Return a hash of everything outside the policy that its compiled code depends on."""
    sources = [inspect.getsource(module) for module in (sys.modules[__name__], numba_views, views)]
    return hashlib.sha256(repr((sources, list(Question), numba.__version__, sys.version)).encode()).hexdigest()


def _explain(error: Exception) -> str:
    """Return the cause and the user's line out of numba's long error message."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # Without terminal colours.
    lines = [line.strip() for line in text.splitlines()]
    cause = next((line for line in lines if line and not line.startswith("Failed in")), type(error).__name__)
    if missing := re.search(r"(?:Unknown attribute|Cannot resolve setattr:.*\.)\s*'?(\w+).*Policy_", text):
        cause = f"self.{missing[1]} is not a number, a numeric array or a plain method set up by __init__"
    for file, line_number in re.findall(r'File "(.+?)", line (\d+)', text):
        if not file.endswith("entry.py"):
            return f"{cause}\n  {file}, line {line_number}"
    return cause


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class _Code:
    """Collects a jitted copy of every function that the hooks can reach, and a fingerprint of all they depend on."""

    def __init__(self) -> None:
        # In `methods` and `copies`, None marks a function that is still being copied. Meeting it again is recursion.
        self.methods: defaultdict[type, dict[str, Dispatcher | None]] = defaultdict(dict)
        self.copies: dict[FunctionType, Dispatcher | None] = {}
        self.mentioned: set[str] = set()
        self.fingerprint: list[object] = []

    def add_method(self, owner: type, name: str) -> None:
        """Add the class's method of this name, if it has one, with everything that the method calls."""
        method = inspect.getattr_static(owner, name, None)
        if inspect.isfunction(method) and name not in self.methods[owner]:
            self.methods[owner][name] = None
            self.methods[owner][name] = self._jitted(method, owner)

    def add_helpers(self, policy: Policy) -> None:
        """Add the methods of the policy's helper objects.

        A helper can be passed around, so any of its methods may be called if some code mentions its name. Each added
        method may mention more names, so this repeats until nothing new turns up.
        """
        owners: dict[int, object] = {id(policy): policy}
        while True:
            counts_before = (len(owners), len(self.mentioned))
            for owner, name in product(list(owners.values()), sorted(self.mentioned)):
                value = inspect.getattr_static(owner, name, None)
                if is_helper(value):
                    owners[id(value)] = value
                elif owner is not policy:
                    self.add_method(type(owner), name)
            if (len(owners), len(self.mentioned)) == counts_before:
                return

    def type_of(self, owner: object, name: str, slots: Slots) -> numba_views.ViewType:
        """Return the numba type that stands for `self` in the methods of a policy or a helper."""
        members: dict[str, object] = dict(self.methods[type(owner)])
        for attribute, slot in slots.items():
            if isinstance(slot, Helper):
                members[attribute] = self.type_of(getattr(owner, attribute), f"{name}_{attribute}", slot.slots)
            else:
                members[attribute] = slot
        if isinstance(owner, Policy):
            members["cache"] = views.CacheView
        return numba_views.ViewType(name, members)

    def _jitted(self, function: FunctionType, owner: type) -> Dispatcher | None:
        """Return a jitted copy of the function that calls jitted copies of others. `owner` is the class of `self`."""
        if function in self.copies:
            if self.copies[function] is None:
                raise _refusal(f"{function.__name__} is recursive, and could overflow the stack", function)
            return self.copies[function]
        self.copies[function] = None

        codes = list(_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        self.mentioned.update(names)
        self.fingerprint += [function.__name__, _value_digest(function.__defaults__)]
        self.fingerprint += [(code.co_code, code.co_names, _value_digest(code.co_consts)) for code in codes]

        attributes = _attributes_read(function)
        scope = {name: self._translated(function.__globals__[name], names, owner) for name in _globals_read(function)}
        if any(_draws_randomly(value, (name, "random") in attributes) for name, value in scope.items()):
            raise _refusal("compiled code would draw other random numbers: use self.cache.random()", function)
        closure = tuple(
            CellType(self._translated(cell.cell_contents, names, owner)) for cell in function.__closure__ or ()
        )
        for variable, attribute in attributes:
            if variable != "self":
                continue
            if attribute in self.methods[owner] and self.methods[owner][attribute] is None:
                raise _refusal(f"{attribute} is recursive, and could overflow the stack", function)
            self.add_method(owner, attribute)

        scope |= {"__builtins__": builtins, "__name__": __name__}
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
        self.copies[function] = numba.njit(copy, boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
        return self.copies[function]

    def _translated(self, value: object, names: list[str], owner: type) -> object:
        """Return what compiled code gets in place of a global or a closure's variable.

        A user's function is jitted, and a user's module is copied with its members among `names` translated.
        Anything else stays as it is. numba freezes its value, so that goes into the fingerprint.
        """
        if isinstance(value, Dispatcher):
            value = value.py_func
        if inspect.isfunction(value) and not is_library(value.__module__):
            return self._jitted(value, owner)
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            copy = ModuleType(value.__name__)
            for name in names:
                if hasattr(value, name):
                    # Dropping the name ends the descent even if two modules import each other.
                    other_names = [other for other in names if other != name]
                    setattr(copy, name, self._translated(getattr(value, name), other_names, owner))
            return copy
        self.fingerprint.append(_value_digest(value))
        return value


def _refusal(reason: str, function: FunctionType) -> PolicyError:
    """Return the error for a function that must not be compiled, with its file and line."""
    return PolicyError(f"{reason}\n  {function.__code__.co_filename}, line {function.__code__.co_firstlineno}")


def _instructions(function: FunctionType) -> list[dis.Instruction]:
    """Return the bytecode of the function and of those nested in it. The source may not be available."""
    instructions = (instruction for code in _nested(function.__code__) for instruction in dis.get_instructions(code))
    return [instruction for instruction in instructions if instruction.opname != "EXTENDED_ARG"]


def _globals_read(function: FunctionType) -> list[str]:
    """Return the names of the module's globals that the function reads, in sorted order."""
    loaded = {instruction.argval for instruction in _instructions(function) if instruction.opname == "LOAD_GLOBAL"}
    return sorted(loaded & set(function.__globals__))


def _attributes_read(function: FunctionType) -> list[tuple[str, str]]:
    """Return (variable, attribute) for each `variable.attribute` that the function reads."""
    reads = []
    for load, access in pairwise(_instructions(function)):
        if access.opname in ("LOAD_METHOD", "LOAD_ATTR") and re.search("LOAD_(FAST|DEREF|GLOBAL)", load.opname):
            # Newer Pythons can load two variables in one instruction. The attribute belongs to the second.
            variable = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
            reads.append((variable, access.argval))
    return reads


def _draws_randomly(value: object, reads_random: bool) -> bool:
    """Return whether a global is a random generator, which numba would replace with a generator of its own.

    `reads_random` says whether the code reads its attribute `random`, as in `np.random`.
    """
    module = value.__name__ if isinstance(value, ModuleType) else type(getattr(value, "__self__", value)).__module__
    return (value is np and reads_random) or module == "random" or module.startswith("numpy.random")


def _value_digest(value: object) -> object:
    """Return a description of a constant that is the same in every process, for the fingerprint."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return [_value_digest(item) for item in value]
    if isinstance(value, type):
        return (value.__qualname__, repr(dict(getattr(value, "__members__", {}))), getattr(value, "_fields", ()))
    return getattr(value, "co_name", None) or getattr(value, "__name__", None) or repr(value)
