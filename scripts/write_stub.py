"""Writes kvsim/__init__.pyi, from which editors and type checkers learn the keywords of kvsim's public functions.

Those keywords are made at import time from the declarations of the options, where no editor can see them. Run
`make stub` after changing an option or a public function. tests/api/test_stub.py fails until that is done.
"""

import inspect
import subprocess
import sys
import textwrap
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path

import kvsim
from kvsim.api.keywords import KEYWORD_ALIASES
from kvsim.files import write_text

STUB = Path(__file__).parents[1] / "kvsim" / "__init__.pyi"

# The imports are those of every type that a signature names.
HEADER = """\
# Written by scripts/write_stub.py. Do not edit it: run `make stub`.

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from distributed import Client
from pandas import DataFrame

from kvsim.api.aliases import Output, Part, Parts, Scrapes, Sources
from kvsim.api.bill_frame import BillFrame
from kvsim.api.curve_frame import CurveFrame
from kvsim.api.diagnose import Diagnosis
from kvsim.api.evaluate import Evaluation
from kvsim.api.plan import PlanReport
from kvsim.api.run_frame import ReplayFrame
from kvsim.api.simulate_frame import SimulationFrame
from kvsim.calibration.result import Calibration
from kvsim.ingest.load import TraceSource
from kvsim.planning.costs import GpuPrices
from kvsim.settings import Sizes
from kvsim.sizing.by_hit_rate import AgentFit
from kvsim.sizing.by_latency import EngineFit
from kvsim.sweeps.run import GridSpec
from kvsim.version import __version__ as __version__
"""


class SourceText(str):
    """Text that a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def with_aliases(signature: inspect.Signature) -> list[Parameter]:
    """Return a function's parameters, and one more for each other spelling that it accepts."""
    parameters = dict(signature.parameters)
    for alias, name in KEYWORD_ALIASES.items():
        if name not in signature.parameters:
            continue
        if parameters[name].default is Parameter.empty:
            # The value may come under the alias instead.
            parameters[name] = parameters[name].replace(default=SourceText("..."))
        parameters.setdefault(alias, parameters[name].replace(name=alias, kind=Parameter.KEYWORD_ONLY))
    return list(parameters.values())


def function_stub(name: str, function: Callable[..., object]) -> str:
    """Return the declaration of one public function, with its docstring."""
    signature = inspect.signature(function)
    signature = signature.replace(
        parameters=[
            parameter.replace(annotation=SourceText(parameter.annotation)) for parameter in with_aliases(signature)
        ],
        return_annotation=SourceText(signature.return_annotation),
    )
    docstring = f'"""{inspect.getdoc(inspect.unwrap(function))}\n"""'
    return f"def {name}{signature}:\n{textwrap.indent(docstring, '    ')}\n"


def ruff(source: str, *arguments: str) -> str:
    """Return the source as a ruff command leaves it."""
    command = [sys.executable, "-m", "ruff", *arguments, "--stdin-filename", str(STUB), "-"]
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def stub_text() -> str:
    """Return the stub for the package as it is now, formatted as `make lint` wants it."""
    imports = []
    functions = []
    for name, module in kvsim._MODULE_OF.items():
        value = getattr(kvsim, name)
        if inspect.isfunction(value):
            functions.append(function_stub(name, value))
        else:
            imports.append(f"from {module} import {name} as {name}\n")
    source = "\n".join([HEADER + "".join(imports), *functions])
    sorted_source = ruff(source, "check", "--quiet", "--select", "I", "--fix")
    return ruff(sorted_source, "format")


if __name__ == "__main__":
    write_text(STUB, stub_text())
