"""Runs a policy file and its helpers as the modules of a package that no other policy shares.

Two policies may each have a `helper.py`, and a file may be edited between two replays in one process. So a helper
cannot be imported under its plain name. Here `import helper` becomes `from _kvsim_policy_1a2b import helper`, and an
`importlib` finder serves that package from the snapshot's source.
"""

import ast
import importlib.abc
import importlib.util
import itertools
import linecache
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

_load_numbers = itertools.count()


def run_as_private_package(
    package: str, files: Mapping[str, tuple[str, str]], private_names: frozenset[str]
) -> ModuleType:
    """Run the first of `files` as a new module of `package`, and return it.

    `files` has the path and source of each module, by its plain name. Imports of the top-level `private_names` are
    served from them, and all other imports work as usual.
    """
    if len(files) > 1 and any(_imports_in_a_function(source, private_names) for _, source in files.values()):
        # Such an import runs later, when the package may have been loaded again for another replica. It must still
        # find the helpers of its own load.
        package = f"{package}_{next(_load_numbers)}"
    for name in files:
        sys.modules.pop(f"{package}.{name}", None)
    if _Finder not in map(type, sys.meta_path):
        sys.meta_path.append(_Finder())

    loader = _Loader(package, files, private_names)
    sys.modules[package] = importlib.util.module_from_spec(ModuleSpec(package, loader, is_package=True))
    main = importlib.util.module_from_spec(loader.spec_for(next(iter(files))))
    sys.modules[main.__name__] = main
    loader.exec_module(main)
    return main


@dataclass(eq=False)
class _Loader(importlib.abc.Loader):
    """Runs the modules of one private package from their source text."""

    package: str
    files: Mapping[str, tuple[str, str]]
    private_names: frozenset[str]

    def spec_for(self, name: str) -> ModuleSpec:
        """Return the spec of the module with this plain name."""
        path, _ = self.files[name]
        spec = ModuleSpec(f"{self.package}.{name}", self, origin=path, is_package=Path(path).name == "__init__.py")
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Run a module's source in its namespace."""
        path, source = self.files[module.__name__.removeprefix(f"{self.package}.")]
        # Tracebacks look source up by path, and the file may have changed, or be on another machine.
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        exec(_compile(source, path, self.package, self.private_names), vars(module))


class _Finder(importlib.abc.MetaPathFinder):
    """Finds the modules of every private package, through the loader that the package itself carries."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        loader = getattr(sys.modules.get(package), "__loader__", None)
        if isinstance(loader, _Loader) and name in loader.files:
            return loader.spec_for(name)
        return None


@dataclass
class _QualifyImports(ast.NodeTransformer):
    """Puts the package's name in front of each absolute import of a private module."""

    package: str
    private_names: frozenset[str]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if not node.level and node.module and node.module.partition(".")[0] in self.private_names:
            node.module = f"{self.package}.{node.module}"
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            top_level = alias.name.partition(".")[0]
            if top_level not in self.private_names:
                statements.append(ast.Import([alias]))
                continue
            statements.append(ast.Import([ast.alias(f"{self.package}.{alias.name}", alias.asname or top_level)]))
            if not alias.asname and alias.name != top_level:
                # `import a.b` loads a.b, but binds the name a to the package a.
                statements.append(ast.Import([ast.alias(f"{self.package}.{top_level}", top_level)]))
        return [ast.copy_location(statement, node) for statement in statements]


@lru_cache(maxsize=64)
def _compile(source: str, path: str, package: str, private_names: frozenset[str]) -> CodeType:
    """Return a module's code, with its imports of private modules qualified."""
    tree = _QualifyImports(package, private_names).visit(ast.parse(source, path))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


@lru_cache(maxsize=64)
def _imports_in_a_function(source: str, private_names: frozenset[str]) -> bool:
    """Return whether some function in the source imports a private module."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    for node in itertools.chain.from_iterable(map(ast.walk, functions)):
        if isinstance(node, ast.ImportFrom):
            if node.level or (node.module or "").partition(".")[0] in private_names:
                return True
        elif isinstance(node, ast.Import) and any(name.name.partition(".")[0] in private_names for name in node.names):
            return True
    return False
