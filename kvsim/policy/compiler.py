"""Compiles a policy's own source with numba into one function that the engine calls directly."""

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
from dataclasses import dataclass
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
from kvsim.policy._hooks import NativeHooks
from kvsim.policy.contract import Policy
from kvsim.policy.loader import overridden_hooks
from kvsim.policy.state import Helper, Slots, is_helper, is_library, pack

_SIGNATURE = types.float64(types.voidptr, *[types.int64] * 6)
# Adding to 0.0 also takes a hint or a column, which numba holds to be optional even after a test for None.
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
# A cfunc would swallow an exception and return 0. NaN tells the engine to stop and look for the cause.
_ENTRY = """\
def entry(bridge, address, hook, a, b, c, d):
    self = state(bridge, address)
    try:
{calls}
    except Exception:
        return NAN
    return 0.0
"""
_loaded: dict[str, CFunc] = {}


@dataclass(frozen=True)
class Compiled:
    function: CFunc
    slots: Slots
    mentioned: set[str]

    def bind(self, policy: Policy, overridden: int) -> tuple[NativeHooks, np.ndarray]:
        slots, words = pack(policy, self.mentioned)
        if slots != self.slots:
            raise PolicyError(f"{type(policy).__name__}.__init__ sets different attributes from run to run")
        return NativeHooks(overridden, self.function.address or 0, words.ctypes.data, (self, policy, words)), words


def compile_policy(policy: Policy) -> Compiled:
    hooks = overridden_hooks(policy)
    code = _Code()
    for hook in hooks:
        code.add_method(type(policy), hook.name.lower())
    code.add_helpers(policy)
    slots, _ = pack(policy, code.mentioned)
    key = hashlib.sha256(repr((_engine_digest(), slots, hooks, code.fingerprint)).encode()).hexdigest()[:32]
    if key not in _loaded:
        self_type = code.type_of(policy, f"Policy_{key}", slots)
        namespace = {
            **code.methods[type(policy)],
            "__name__": __name__,
            "NAN": np.nan,
            "state": numba_views.maker(self_type),
            "leaf": numba_views.maker(numba_views.type_of(views.Leaf)),
            "request": numba_views.maker(numba_views.type_of(views.Request)),
        }
        calls = "\n".join(f"        if hook == {hook.value}:\n            {_CALLS[hook]}" for hook in hooks)
        folder = cache_folder() / "kvsim-policies" / key
        if not folder.exists():
            print(f"Compiling {type(policy).__name__}, which is needed only once.", file=sys.stderr)
        try:
            _loaded[key] = _build(_ENTRY.format(calls=calls), namespace, folder)
        except Exception as error:
            raise PolicyError(_explain(error)) from error
    return Compiled(_loaded[key], slots, code.mentioned)


def _build(source: str, namespace: dict[str, Any], folder: Path) -> CFunc:
    """numba caches by source file, and notices no edit to what that calls: so the file is named by the key."""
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
    sources = [inspect.getsource(module) for module in (sys.modules[__name__], numba_views, views)]
    return hashlib.sha256(repr((sources, list(Question), numba.__version__, sys.version)).encode()).hexdigest()


def _explain(error: Exception) -> str:
    """The cause and the user's line, out of numba's many."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines()]
    cause = next((line for line in lines if line and not line.startswith("Failed in")), type(error).__name__)
    if missing := re.search(r"(?:Unknown attribute|Cannot resolve setattr:.*\.)\s*'?(\w+).*Policy_", text):
        cause = f"self.{missing[1]} is not a number, a numeric array or a plain method set up by __init__"
    places = [place for place in re.findall(r'File "(.+?)", line (\d+)', text) if not place[0].endswith("entry.py")]
    return cause + (f"\n  {places[0][0]}, line {places[0][1]}" if places else "")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class _Code:
    """Jitted copies of every function that the hooks reach, and a fingerprint of all that they depend on."""

    def __init__(self) -> None:
        self.methods: defaultdict[type, dict[str, Dispatcher | None]] = defaultdict(dict)
        self.mentioned: set[str] = set()
        self.fingerprint: list[object] = []
        self.copies: dict[FunctionType, Dispatcher | None] = {}

    def add_method(self, owner: type, name: str) -> None:
        method = inspect.getattr_static(owner, name, None)
        if inspect.isfunction(method) and name not in self.methods[owner]:
            self.methods[owner][name] = None
            self.methods[owner][name] = self.jitted(method, owner)

    def add_helpers(self, policy: Policy) -> None:
        """A helper can be passed around, so any of its methods whose name is mentioned may be called."""
        owners: dict[int, object] = {id(policy): policy}
        known = None
        while known != (known := (len(owners), len(self.mentioned))):
            for owner, name in product(list(owners.values()), sorted(self.mentioned)):
                if is_helper(value := inspect.getattr_static(owner, name, None)):
                    owners[id(value)] = value
                elif owner is not policy:
                    self.add_method(type(owner), name)

    def type_of(self, owner: object, name: str, slots: Slots) -> numba_views.ViewType:
        members = {
            attribute: self.type_of(getattr(owner, attribute), f"{name}_{attribute}", slot.slots)
            if isinstance(slot, Helper)
            else slot
            for attribute, slot in slots.items()
        }
        cache = {"cache": views.CacheView} if isinstance(owner, Policy) else {}
        return numba_views.ViewType(name, {**self.methods[type(owner)], **members, **cache})

    def jitted(self, function: FunctionType, owner: type) -> Dispatcher | None:
        place = f"{function.__code__.co_filename}, line {function.__code__.co_firstlineno}"
        if function in self.copies:
            if self.copies[function] is None:
                raise PolicyError(f"{function.__name__} is recursive, and could overflow the stack\n  {place}")
            return self.copies[function]
        self.copies[function] = None
        codes = list(_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        self.mentioned.update(names)
        self.fingerprint += [function.__name__, _value_digest(function.__defaults__)]
        self.fingerprint += [(code.co_code, code.co_names, _value_digest(code.co_consts)) for code in codes]
        used = {step.argval for step in _steps(function) if step.opname == "LOAD_GLOBAL"} & set(function.__globals__)
        scope = {name: self.translated(function.__globals__[name], names, owner) for name in sorted(used)}
        reads = _attributes_read(function)
        if any(_draws_randomly(value, (name, "random") in reads) for name, value in scope.items()):
            raise PolicyError(f"compiled code draws other random numbers: use self.cache.random()\n  {place}")
        cells = tuple(
            CellType(self.translated(cell.cell_contents, names, owner)) for cell in function.__closure__ or ()
        )
        for name in (attribute for variable, attribute in reads if variable == "self"):
            if self.methods[owner].get(name, True) is None:
                raise PolicyError(f"{name} is recursive, and could overflow the stack\n  {place}")
            self.add_method(owner, name)
        scope |= {"__builtins__": builtins, "__name__": __name__}
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        self.copies[function] = numba.njit(copy, boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
        return self.copies[function]

    def translated(self, value: object, names: list[str], owner: type) -> object:
        value = getattr(value, "py_func", value) if isinstance(value, Dispatcher) else value
        if inspect.isfunction(value) and not is_library(value.__module__):
            return self.jitted(value, owner)
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            copy = ModuleType(value.__name__)
            for name in names:
                if hasattr(value, name):
                    setattr(copy, name, self.translated(getattr(value, name), [n for n in names if n != name], owner))
            return copy
        self.fingerprint.append(_value_digest(value))
        return value


def _steps(function: FunctionType) -> list[dis.Instruction]:
    steps = (step for code in _nested(function.__code__) for step in dis.get_instructions(code))
    return [step for step in steps if step.opname != "EXTENDED_ARG"]


def _attributes_read(function: FunctionType) -> list[tuple[str, str]]:
    """Each `variable.attribute` in the code. Newer Pythons load two variables in one step."""
    return [
        (before.argval[-1] if isinstance(before.argval, tuple) else before.argval, step.argval)
        for before, step in pairwise(_steps(function))
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and re.search("LOAD_(FAST|DEREF|GLOBAL)", before.opname)
    ]


def _draws_randomly(value: object, reads_random: bool) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else type(getattr(value, "__self__", value)).__module__
    return (value is np and reads_random) or module == "random" or module.startswith("numpy.random")


def _value_digest(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return [_value_digest(item) for item in value]
    if isinstance(value, type):
        return (value.__qualname__, repr(dict(getattr(value, "__members__", {}))), getattr(value, "_fields", ()))
    return getattr(value, "co_name", None) or getattr(value, "__name__", None) or repr(value)
