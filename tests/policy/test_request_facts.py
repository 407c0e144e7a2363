"""A policy can read a request's hint, tool and columns, and can import a large library."""

import math

import pytest
from helpers import hits_of, one_by_one, trace_of

from kvsim import Policy
from kvsim.errors import PolicyError
from kvsim.policy import snapshot
from kvsim.policy.loader import find_policy

TRACE = trace_of(one_by_one("a b c a b")).with_columns(
    hint=[1, math.nan, 3, 4, 5], tool=["x", "y", "x", "x", "x"], cost=[math.nan, 8, 1, 1, 1]
)


def by_hint(leaf):
    hint = leaf.last.hint
    return 0.0 if hint is None else hint


def by_column(leaf):
    cost = leaf.last.column("cost")
    return 9.0 if cost is None else cost


def by_tool(leaf):
    return -leaf.last.tool


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("priority", [by_hint, by_column, by_tool])
def test_a_hint_a_column_or_a_tool_changes_what_is_evicted(priority, compile):
    assert hits_of(TRACE, "lru", 2)[3] == 0
    assert hits_of(TRACE, priority, 2, compile=compile)[3] == 1


def test_the_tool_is_hidden_until_the_end_and_a_missing_column_is_named():
    with pytest.raises(PolicyError, match="Did you mean cost"):
        hits_of(TRACE, lambda leaf: leaf.last.column("cots"), 2, compile=False)

    class Early(Policy):
        def on_arrival(self, request):
            return request.tool

    with pytest.raises(PolicyError, match="tool is hidden"):
        hits_of(TRACE, Early, 2)


def test_a_large_library_on_the_path_is_not_parsed_but_an_edit_to_it_is_noticed(tmp_path, monkeypatch):
    library = tmp_path / "path" / "large_library"
    library.mkdir(parents=True)
    for number in range(60):
        (library / f"m{number}.py").write_text("WEIGHT = 1\n")
    (library / "__init__.py").write_text("".join(f"from . import m{number}\n" for number in range(60)))
    (tmp_path / "mine.py").write_text("import large_library\ndef priority(leaf):\n    return large_library.m0.WEIGHT\n")
    monkeypatch.syspath_prepend(library.parent)
    parsed = []
    parse = snapshot._imports
    monkeypatch.setattr(snapshot, "_imports", lambda name, *rest: parsed.append(name) or parse(name, *rest))
    before = find_policy(tmp_path / "mine.py").source.digest
    assert parsed == ["mine"]
    (library / "m7.py").write_text("WEIGHT = 22\n")
    assert find_policy(tmp_path / "mine.py").source.digest != before
