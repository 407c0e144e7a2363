"""Editors and type checkers see the keywords that the public functions really take."""

import subprocess
import sys

import write_stub
from helpers import ROOT

import kvsim

CALLS = """\
import kvsim
kvsim.plan("log", model="minimax-m2.5", gpu=["h200", "b200"], developers=200, ttft=5).plans[0].gpus
kvsim.simulate("log", gpu="h100", agents=[8, 16], engine="sglang", router={"mine": "sticky"})
kvsim.run("log", policies="lru", capacities=[3000, "inf"])
kvsim.evaluate(policy="fifo", trace="log")
kvsim.plan("log", developer=200)  # wrong
kvsim.plan("log", ttft="fast")  # wrong
kvsim.simulate("log", engine="triton")  # wrong
kvsim.diagnose("log", agents=[8, 16])  # wrong
kvsim.explain("log")  # wrong
"""


def test_the_stub_is_up_to_date():
    assert write_stub.STUB.read_text() == write_stub.stub_text(), "run `make stub`"


def test_mypy_accepts_right_keywords_and_refuses_wrong_ones(tmp_path):
    # Only the stub is read, which is quick. `make lint` checks it against the rest of the source.
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--cache-dir", tmp_path / "cache"]
    (tmp_path / "calls.py").write_text(CALLS)
    checked = subprocess.run(
        [*command, write_stub.STUB, tmp_path / "calls.py"], cwd=ROOT, capture_output=True, text=True
    )
    refused = {
        int(line.split(":")[1]) for line in checked.stdout.splitlines() if "calls.py" in line and "error" in line
    }
    assert refused == {number for number, call in enumerate(CALLS.splitlines(), 1) if call.endswith("# wrong")}


def test_help_in_python_describes_each_keyword():
    assert "developers: How many developers" in kvsim.plan.__doc__
