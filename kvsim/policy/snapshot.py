"""Takes a snapshot of the source of a policy file and of the helper modules beside it.

A snapshot is never stale, as Python's bytecode and module caches can be. It can be sent to another machine, and its
digest changes whenever any code that the policy depends on is edited. `private_package.py` runs it.
"""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from types import ModuleType

from kvsim.errors import PolicyError
from kvsim.overwrite import will_read
from kvsim.policy.private_package import run_as_private_package

# A package with more files than this is a library. Following its imports could take a minute.
_MAX_FILES_FOLLOWED = 50


@dataclass(frozen=True)
class Snapshot:
    """The source of a policy file and its helpers at one moment."""

    files: dict[str, tuple[str, str]]
    """The path and source of each module, by its name. The policy's own file comes first."""
    outside_digest: str
    """A digest of the other code that it imports and the user may edit. That code is imported in the usual way."""

    @classmethod
    def take(cls, path: Path) -> "Snapshot":
        """Read the policy file at `path`, and every module that it imports, directly or not."""
        path = path.absolute()
        files: dict[str, tuple[str, str]] = {}
        outside = hashlib.sha256()
        library_stamps: dict[str, str] = {}
        seen = {path}
        pending = [(path.stem, path, True)]
        while pending:
            name, file, is_beside_policy = pending.pop()
            source = _read(file) if file.is_file() else ""
            if is_beside_policy:
                files[name] = (str(file), source)
            else:
                outside.update(source.encode())
            for imported in sorted(_imports(name, file, source)):
                package = _top_level(imported)
                if package not in library_stamps:
                    library_stamps[package] = _library_stamp(package)
                    outside.update(library_stamps[package].encode())
                if library_stamps[package]:
                    continue
                helper_file = None if package == "kvsim" else _find(imported, [path.parent])
                imported_file = helper_file or _find_elsewhere(imported)
                if imported_file and imported_file not in seen:
                    seen.add(imported_file)
                    pending.append((imported, imported_file, helper_file is not None))
        return cls(files, outside.hexdigest())

    @property
    def digest(self) -> str:
        """Return a hash of all the code that the policy depends on."""
        sources = [self.outside_digest, *(source for _, source in self.files.values())]
        return hashlib.sha256(repr(sources).encode()).hexdigest()

    def run(self) -> ModuleType:
        """Run the policy's file afresh, with fresh copies of its helpers, and return its module."""
        main = next(iter(self.files))
        private_names = {name for name in self.files if "." not in name}
        if _is_installed(_top_level(main)):
            # In a policy file called random.py, `import random` means the real module.
            private_names.discard(main)
        return run_as_private_package(f"_kvsim_policy_{self.digest[:12]}", self.files, frozenset(private_names))


def _top_level(module_name: str) -> str:
    """Return the first part of a dotted name."""
    return module_name.partition(".")[0]


def _read(file: Path) -> str:
    """Return a Python file's source, decoded as Python would decode it."""
    will_read(file)
    try:
        return importlib.util.decode_source(file.read_bytes())
    except (OSError, UnicodeError, SyntaxError) as error:
        raise PolicyError(f"{file}: cannot be read as Python source ({error})") from None


def _imports(name: str, file: Path, source: str) -> set[str]:
    """Return the name of every module that the source may import, and of their parent packages."""
    try:
        tree = ast.parse(source, str(file))
    except (SyntaxError, ValueError) as error:
        raise PolicyError(f"{file}, line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            # In `from a import b`, b may be a module too.
            base = _absolute_name(node, name, file)
            imported |= {base, *(f"{base}.{alias.name}".lstrip(".") for alias in node.names)}
    with_parents = set()
    for module_name in imported:
        while module_name:
            with_parents.add(module_name)
            module_name = module_name.rpartition(".")[0]
    return with_parents


def _absolute_name(statement: ast.ImportFrom, importer: str, file: Path) -> str:
    """Return the module that a `from` statement in module `importer` names, resolving any leading dots."""
    parts = []
    if statement.level:
        importer_path = importer.split(".")
        if file.name == "__init__.py":
            importer_path.append("__init__")
        parts = importer_path[: -statement.level]
    if statement.module:
        parts.append(statement.module)
    return ".".join(parts)


def _find(name: str, folders: list[Path]) -> Path | None:
    """Return the file of a module in one of the folders, or None. The standard library is never shadowed."""
    if _top_level(name) in sys.stdlib_module_names:
        return None
    candidates = [folder.joinpath(*name.split(".")) for folder in folders]
    for base in candidates:
        for file in (base / "__init__.py", base.with_name(f"{base.name}.py")):
            if file.is_file():
                return file
    # A folder with no __init__.py is a package too, unless an installed one has its name.
    for base in candidates:
        if any(base.glob("*.py")) and not _is_installed(_top_level(name)):
            return base / "__init__.py"
    return None


def _find_elsewhere(name: str) -> Path | None:
    """Return the file of another module that the user may edit: a built-in policy, or one on `sys.path`."""
    if name.startswith("kvsim.policies."):
        return _find(name.removeprefix("kvsim.policies."), [Path(str(resources.files("kvsim.policies")))])
    if _top_level(name) == "kvsim":
        return None
    return _find(name, _editable_folders())


def _library_stamp(name: str) -> str:
    """Return the sizes and times of a large editable package's files, which change with any edit. Otherwise ""."""
    init_file = None if name == "kvsim" else _find(name, _editable_folders())
    if init_file is None or init_file.name != "__init__.py":
        return ""
    files = sorted(init_file.parent.rglob("*.py"))
    if len(files) <= _MAX_FILES_FOLLOWED:
        return ""
    return repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()])


def _is_installed(name: str) -> bool:
    """Return whether an ordinary import would find a top-level module of this name."""
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name) if name else None
    return spec is not None and spec.origin is not None


def _editable_folders() -> list[Path]:
    """Return the folders of `sys.path` whose code a user may edit: all but Python's own and installed packages'."""
    fixed = (sys.base_prefix, *(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "scripts")))
    return [Path(entry) for entry in sys.path if not entry.startswith(fixed) and "site-packages" not in entry]
