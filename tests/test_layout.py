"""The source stays easy to find one's way in. import-linter, in `make lint`, checks the layers."""

import re
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import fields, is_dataclass, make_dataclass
from typing import Any, get_args

import pytest
from helpers import ROOT

from kvsim.analysis.compare import ComparisonMeta, PolicyRow
from kvsim.analysis.curve import HitCurve
from kvsim.billing.bill import Bill
from kvsim.calibration.result import Calibration
from kvsim.diagnosis.explain import Explanation
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.evaluation.run import Findings
from kvsim.plain import UNLISTED
from kvsim.planning.result import PlanFindings
from kvsim.serving.summary import Simulation
from kvsim.sizing.by_hit_rate import AgentFit
from kvsim.sizing.by_latency import EngineFit

RESULT_CLASSES = (
    AgentFit,
    Bill,
    Calibration,
    ComparisonMeta,
    PolicyRow,
    DiagnosisFindings,
    EngineFit,
    Explanation,
    HitCurve,
    PlanFindings,
    Simulation,
    *get_args(Findings),
)
# The keys of these fields are the names of options, which differ from one command to the next.
OPEN_ENDED_FIELDS = {"inputs", "settings"}

SOURCE = "\n".join(
    file.read_text()
    for folder in ("kvsim", "policies")
    for pattern in ("*.py", "*.pyx")
    for file in (ROOT / folder).rglob(pattern)
)


def test_no_public_class_name_is_used_twice():
    names = Counter(re.findall(r"^(?:cdef )?class ([A-Z]\w*)", SOURCE, re.MULTILINE))
    assert names["Policy"]
    assert [name for name, count in names.items() if count > 1] == []


def untyped_fields(result_class, visited):
    """Return the fields of a result, at any depth, that JSON shows but that a type checker cannot see into."""
    visited.add(result_class)
    untyped = set()
    for field in fields(result_class):
        if field.metadata == UNLISTED:
            continue
        pending = [field.type]
        while pending:
            annotation = pending.pop()
            pending.extend(get_args(annotation))
            if annotation in (Any, object, dict, list):
                untyped.add(f"{result_class.__name__}.{field.name}")
            elif is_dataclass(annotation) and annotation not in visited:
                untyped |= untyped_fields(annotation, visited)
    return untyped


def test_results_are_typed_all_the_way_down():
    """A result is made of dataclasses and not of loose dicts, so that mypy catches a misspelt field in a report."""
    visited = set()
    untyped = set()
    for result_class in RESULT_CLASSES:
        untyped |= untyped_fields(result_class, visited)
    assert len(visited) > len(RESULT_CLASSES)
    assert {name for name in untyped if name.partition(".")[2] not in OPEN_ENDED_FIELDS} == set()


def test_that_check_finds_a_loose_dict_inside_a_result():
    inner = make_dataclass("Inner", [("rows", list[dict[str, Any]]), ("count", int)])
    assert untyped_fields(make_dataclass("Outer", [("inner", inner | None)]), set()) == {"Inner.rows"}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import kvsim", "numpy pandas matplotlib numba click"),
        ("from kvsim import Admission, Policy, Router", "pandas matplotlib click"),
        ("from kvsim.cli import main; dict(main.commands)", "numpy pandas matplotlib numba cloup"),
        ("import kvsim; [getattr(kvsim, name) for name in kvsim.__all__]", "pandas matplotlib"),
    ],
)
def test_an_import_brings_no_heavy_library_that_it_does_not_need(statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert set(imported.split()) & set(unwanted.split()) == set()


def test_every_package_ships():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "kvsim").rglob("__init__.py")}
    assert found <= set(listed)
