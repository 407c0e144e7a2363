"""Runs a policy file, and the helper modules beside it, from a snapshot of their source.

A snapshot is never stale, as Python's bytecode and module caches can be, and it can be sent to another
machine. Helpers stay private to their policy, so two policies may each have a `helper.py`.
"""

import ast
import builtins
import hashlib
import importlib.util
import linecache
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kvsim.errors import PolicyError
from kvsim.overwrite import will_read

_MOST_FILES_FOLLOWED = 50


@dataclass(frozen=True)
class Snapshot:
    """`files` maps a module's name to its path and source; the policy's own comes first."""

    files: dict[str, tuple[str, str]]
    outside_digest: str

    @classmethod
    def take(cls, path: Path) -> "Snapshot":
        path = path.absolute()
        files: dict[str, tuple[str, str]] = {}
        outside = hashlib.sha256()
        pending, seen = [(path.stem, path, True)], {path}
        libraries: dict[str, str] = {}
        while pending:
            name, file, local = pending.pop()
            source = _read(file) if file.is_file() else ""
            if local:
                files[name] = (str(file), source)
            else:
                outside.update(source.encode())
            for imported in sorted(_imports(name, file, source)):
                top = imported.split(".")[0]
                if top not in libraries:
                    libraries[top] = _library_stamp(top)
                    outside.update(libraries[top].encode())
                if libraries[top]:
                    continue
                beside = None if top == "kvsim" else _find(imported, [path.parent])
                found = beside or _find_elsewhere(imported)
                if found and found not in seen:
                    seen.add(found)
                    pending.append((imported, found, beside is not None))
        return cls(files, outside.hexdigest())

    @property
    def digest(self) -> str:
        sources = [self.outside_digest, *(source for _, source in self.files.values())]
        return hashlib.sha256(repr(sources).encode()).hexdigest()

    def run(self) -> ModuleType:
        return _Importer(self).module(next(iter(self.files)))


def _read(file: Path) -> str:
    will_read(file)
    try:
        return importlib.util.decode_source(file.read_bytes())
    except (OSError, UnicodeError, SyntaxError) as error:
        raise PolicyError(f"{file}: cannot be read as Python source ({error})") from None


def _imports(name: str, file: Path, source: str) -> set[str]:
    """Every module that the source may import, with its parent packages."""
    try:
        tree = ast.parse(source, str(file))
    except (SyntaxError, ValueError) as error:
        raise PolicyError(f"{file}, line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = _absolute(node.module or "", node.level, name, file)
            names |= {base, *(f"{base}.{alias.name}".lstrip(".") for alias in node.names)}
    dotted = [each.split(".") for each in names if each]
    return {".".join(parts[: count + 1]) for parts in dotted for count in range(len(parts))}


def _absolute(module: str, level: int, importer: str, file: Path) -> str:
    package = importer.split(".") + ([""] if file.name == "__init__.py" else [])
    return ".".join(part for part in [*(package[:-level] if level else []), module] if part)


def _find(name: str, folders: list[Path]) -> Path | None:
    if name.split(".")[0] in sys.stdlib_module_names:
        return None
    for folder in folders:
        base = folder.joinpath(*name.split("."))
        for file in (base / "__init__.py", base.with_name(f"{base.name}.py")):
            if file.is_file():
                return file
    # A folder with no __init__.py is a package too, unless an installed one has its name.
    for folder in folders:
        if any(folder.joinpath(*name.split(".")).glob("*.py")) and not _installed(name.split(".")[0]):
            return folder.joinpath(*name.split("."), "__init__.py")
    return None


def _find_elsewhere(name: str) -> Path | None:
    """A module that is not the policy's own, but that the user may edit: a built-in policy, or one on the path."""
    if name.startswith("kvsim.policies."):
        return _find(name.removeprefix("kvsim.policies."), [Path(str(resources.files("kvsim.policies")))])
    return None if name.split(".")[0] == "kvsim" else _find(name, _editable_folders())


def _library_stamp(name: str) -> str:
    """What tells an edit to a large package on the path, which would take a minute to parse; "" for any other name."""
    found = None if name == "kvsim" else _find(name, _editable_folders())
    files = sorted(found.parent.rglob("*.py")) if found and found.name == "__init__.py" else []
    if len(files) <= _MOST_FILES_FOLLOWED:
        return ""
    return repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()])


def _installed(name: str) -> bool:
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    return name in sys.modules or (spec is not None and spec.origin is not None)


def _editable_folders() -> list[Path]:
    """Where imports come from that a user may edit: the path, less Python and its installed packages."""
    fixed = (sys.base_prefix, *(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "scripts")))
    return [Path(entry) for entry in sys.path if not entry.startswith(fixed) and "site-packages" not in entry]


@lru_cache(maxsize=64)
def _compiled(source: str, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


class _Importer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.files, self.prefix = snapshot.files, f"_kvsim_policy_{snapshot.digest[:12]}"
        self.modules: dict[str, ModuleType] = {}

    def module(self, name: str) -> ModuleType:
        if name not in self.modules:
            path, source = self.files[name]
            module = self.modules[name] = ModuleType(f"{self.prefix}.{name}")
            vars(module).update(
                __file__=path, __helper__=name, __builtins__={**vars(builtins), "__import__": self.import_}
            )
            # Dataclasses look their module up by name, and debuggers look source up by path.
            sys.modules[module.__name__] = module
            linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
            exec(_compiled(source, path), vars(module))
        return self.modules[name]

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level and globals:
            name = _absolute(name, level, globals["__helper__"], Path(globals["__file__"]))
        parts = name.split(".")
        is_self = parts[0] == next(iter(self.files)) and _installed(parts[0])
        if name and (parts[0] not in self.files or is_self):
            return builtins.__import__(name, globals, locals, fromlist, 0)
        package = ModuleType(self.prefix)
        for count, part in enumerate(parts if name else [], start=1):
            if (dotted := ".".join(parts[:count])) not in self.files:
                raise ModuleNotFoundError(f"No module named {dotted!r}")
            setattr(package, part, self.module(dotted))
            package = self.modules[dotted]
        for item in fromlist or ():
            if (dotted := f"{name}.{item}".lstrip(".")) in self.files:
                setattr(package, item, self.module(dotted))
        return package if fromlist else self.modules[parts[0]]
