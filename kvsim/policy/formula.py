"""Recognises a policy file that is a mere formula, and so has nowhere to remember a trace.

Such a file may import `math`, `Leaf` and `Stop`, name constants, and define functions that do arithmetic on what a leaf
shows. It cannot build a container, assign to a global or an attribute, or reach any object that outlives its cache.
Whatever is not listed here as harmless makes a file no formula, which only costs it some time (see `isolation.py`).
"""

import ast
import builtins
import math

from kvsim.policy.views import Leaf, Request
from kvsim.trace.table import Stop

_STATEMENTS = (ast.Module, ast.FunctionDef, ast.Return, ast.If, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)
_EXPRESSIONS = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call)
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop)
_OTHER_SYNTAX = (ast.arguments, ast.arg, ast.alias, ast.expr_context)

_FORBIDDEN_BUILTINS = set(dir(builtins)) - {"abs", "bool", "float", "int", "max", "min", "pow", "round"}
_IMPORTABLE_NAMES = {"math": set(dir(math)), "kvsim": {"Leaf", "Stop"}}
_ATTRIBUTES = {*dir(math), *dir(Leaf), *dir(Request), *Stop.__members__}


def is_formula(source: str) -> bool:
    """Return whether a file's source consists only of syntax and names that can keep no state."""
    return all(map(_keeps_no_state, ast.walk(ast.parse(source))))


def _keeps_no_state(node: ast.AST) -> bool:
    """Return whether one node of a syntax tree is harmless, given that all the others are."""
    if isinstance(node, ast.Name):
        return node.id not in _FORBIDDEN_BUILTINS and _is_ordinary(node.id)
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Load) and node.attr in _ATTRIBUTES and _is_ordinary(node.attr)
    if isinstance(node, ast.Import):
        return all(alias.name == "math" for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        importable = _IMPORTABLE_NAMES.get(node.module or "", set())
        return not node.level and all(alias.name in importable and _is_ordinary(alias.name) for alias in node.names)
    return isinstance(node, (*_STATEMENTS, *_EXPRESSIONS, *_OPERATORS, *_OTHER_SYNTAX))


def _is_ordinary(name: str) -> bool:
    """Return whether a name is none of Python's own, such as `__globals__`, which lead to everything."""
    return not name.startswith("__")
