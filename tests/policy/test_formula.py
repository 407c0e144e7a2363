"""Which policy files are replayed without a process of their own, and that this changes no result."""

import os

import pytest

import kvsim
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import find_policy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ONE_LINE = "def priority(leaf):\n    return leaf.last_used + 30 * leaf.hits\n"
LONGER = '''"""A docstring."""
import math
from math import log1p
from kvsim import Leaf, Stop

PENALTY = 60.0

def worth(leaf: Leaf) -> float:
    return min(log1p(leaf.hits), math.sqrt(leaf.last.input_tokens))

def priority(leaf):
    score = leaf.last_used + worth(leaf)
    if leaf.stop in (Stop.END_TURN,) and not leaf.turn:
        score -= PENALTY
    return score
'''
# Each of these, in front of a formula, gives a file somewhere to keep state.
PLACES_FOR_STATE = [
    "seen = []",
    "seen = {}",
    "seen = {0}",
    "seen = dict()",
    "seen = (number for number in (1, 2))",
    "def count():\n    global calls\n    calls = 1",
    "def count(seen=[]):\n    return seen",
    "def count():\n    yield 1",
    "def count():\n    count.value = 1",
    "import math\nmath.value = 1",
    "import math\nscope = math.__dict__",
    "from math import __loader__ as loader",
    "scope = __builtins__",
    "setattr = setattr",
    "import os",
    "import os as math",
    "from os import environ",
    "from kvsim import Policy",
    "class Memory:\n    value = 0",
]


def has_its_own_process(policy):
    return run_isolated([find_policy(policy)], os.getpid) != os.getpid()


@pytest.mark.parametrize("source", [ONE_LINE, LONGER], ids=["one line", "longer"])
def test_a_formula_needs_no_process(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    assert not has_its_own_process(tmp_path / "mine.py")


@pytest.mark.parametrize("preamble", PLACES_FOR_STATE)
def test_a_file_that_could_keep_state_gets_a_process(tmp_path, preamble):
    (tmp_path / "mine.py").write_text(f"{preamble}\n{ONE_LINE}")
    assert has_its_own_process(tmp_path / "mine.py")


def test_so_does_a_function_whose_file_is_not_known():
    assert has_its_own_process(lambda leaf: leaf.last_used)


def test_an_evaluation_finds_the_same_either_way(tmp_path):
    trace = kvsim.load("synthetic:sessions=12,requests=8,requests_spread=0.3", stagger=5)
    results = []
    for source in (ONE_LINE, f"import os\n{ONE_LINE}"):
        (tmp_path / "mine.py").write_text(source)
        evaluation = kvsim.evaluate(tmp_path / "mine.py", trace, 1500, jobs=1, no_rivals=True, cache=False)
        assert all(check["passed"] for check in evaluation.checks)
        results.append(evaluation.results[["ratio", "ratio_low", "ratio_high", "verdict"]])
    assert results[0]["ratio"][0] != 1
    assert results[0].equals(results[1])
