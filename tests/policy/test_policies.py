"""How the policies that users write are loaded and compiled, and what they are told when one fails."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from helpers import hits_of, one_by_one, replay_of, trace_of

import kvsim
from kvsim import Policy, Stop
from kvsim.errors import PolicyError
from kvsim.policies import BUILT_IN
from kvsim.policy import compiler
from kvsim.policy.loader import find_policy, named_policies

both_ways = pytest.mark.parametrize("compile", [False, True], ids=["python", "compiled"])
REQUESTS = one_by_one("ab cd ab ef gh ab cd")


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def policy_file(folder, body):
    """Write a policy class with this body, which starts on line 7, and return the file's path."""
    head = (
        "import math\nimport numpy as np\nfrom kvsim import Policy\n\nclass Mine(Policy):\n    counts = np.zeros(2)\n"
    )
    return write(folder / "mine.py", head + textwrap.indent(textwrap.dedent(body), "    "))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_its_copy_and_its_compiled_form_agree(agents, tmp_path, name):
    copy = shutil.copy(named_policies()[name], tmp_path / "copied.py")
    expected = hits_of(agents, name, 6000, seed=3)
    assert hits_of(agents, copy, 6000, seed=3, compile=True) == expected


def test_a_policy_may_be_a_class_an_instance_or_a_function(agents):
    class Weighted(Policy):
        def __init__(self, weight=1):
            self.weight, self.calls = weight, []

        def priority(self, leaf):
            self.calls.append(leaf.id)
            return self.weight * leaf.hits

    instance = Weighted(2)
    table = kvsim.run(agents, {"a": Weighted, "b": instance, "c": lambda leaf: leaf.hits, "d": "lfu"}, 6000)
    assert table["policy"].tolist() == list("abcd")
    assert table["hit_blocks"].nunique() == 1
    assert instance.calls == []


def test_what_a_policy_sees():
    seen = {}

    class Looks(Policy):
        def on_evict(self, leaf, blocks):
            names = "start depth size hits uses recency last_used idle session agent turn stop admitted cost"
            seen.update({name: getattr(leaf, name) for name in names.split()}, blocks=blocks, now=self.cache.now)
            seen.update(last=leaf.last.index, duration=leaf.last.duration, previous=leaf.last.previous.index)

    requests = [(0, 1, "a"), (2, 1, "abc"), (4, 2, "abc"), (10, 0, "x")]
    hits_of(trace_of(requests, 100, session="sssx", stop=[0, 0, Stop.END_TURN, 0]), Looks, 3)
    assert seen == {
        **{"start": 1, "depth": 3, "size": 2, "hits": 1, "uses": 2, "recency": 3, "last_used": 6, "idle": 4},
        **{"session": 0, "agent": 0, "turn": 2, "stop": Stop.END_TURN, "admitted": 1, "blocks": 1, "now": 10},
        **{"cost": pytest.approx(1 + 249.5 / 50_000), "last": 2, "duration": 2, "previous": 1},
    }


def test_a_leaf_that_a_policy_keeps_stays_that_leaf():
    kept = []
    hits_of(REQUESTS, lambda leaf: kept.append((leaf, leaf.id)) or 0, 4)
    assert len({leaf for leaf, _ in kept}) == 4
    assert all(leaf.id == first for leaf, first in kept)


@both_ways
def test_both_ends_of_a_queue(compile):
    class Newest(Policy):
        def choose(self):
            return self.cache.last(0)

    assert hits_of(REQUESTS, Newest, 4, compile=compile) == hits_of(REQUESTS, lambda leaf: -leaf.recency, 4)


@both_ways
@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        (
            "def priority(self, leaf):\n    return 1 // (leaf.last.index - 2)",
            "priority() at request 2: ZeroDivision",
            8,
        ),
        ("def priority(self, leaf):\n    return self.counts[leaf.last.index]", "at request 2: IndexError", 8),
        ("def on_arrival(self, r):\n    if r.index == 4:\n        raise ValueError('no')", "request 4: ValueError", 9),
        ("def priority(self, leaf):\n    if leaf.hits:\n        return math.nan\n    return 0.0", "returned NaN", 9),
        ("def choose(self):\n    return self.cache.request(3).leaf", "request 3: it chose node 3, which is pinned", 8),
        ("def choose(self):\n    return self.cache.leaf(0)", "which is not in the cache", 8),
        ("def choose(self):\n    return self.cache.leaf(10**9)", "no node has the id", 8),
        ("def choose(self):\n    return self.cache.first(7)", "queue 7 is empty", 8),
        ("def queue(self, leaf):\n    return -1", "a queue is a whole number", 8),
        ("def lifetime(self, request):\n    return -1.0", "cannot be negative", 8),
        ("def on_arrival(self, request):\n    request.leaf.place(0, 1.0)", "not an evictable leaf", 8),
        ("def on_arrival(self, r):\n    self.counts[0] = self.cache.request(5).blocks", "has not arrived", 8),
        ("def priority(self, leaf):\n    return None", "must return one number", 8),
        ("def choose(self):\n    return 1", "must return a leaf", 8),
        ("def priority(self, leaf):\n    return leaf.nothing", "AttributeError", 8),
    ],
)
def test_a_failure_names_the_line_and_the_request(tmp_path, compile, body, message, line):
    with pytest.raises(PolicyError) as caught:
        hits_of(REQUESTS, policy_file(tmp_path, body), 4, compile=compile)
    assert f"mine.py, line {line}" in str(caught.value)
    # Compiling starts with a check at a smaller size, which can meet the same fault at another request.
    assert compile or message in str(caught.value)
    assert "at request" in str(caught.value)


def test_a_block_with_cached_children_cannot_be_chosen():
    class Inner(Policy):
        def choose(self):
            return self.cache.first(0).parent

    with pytest.raises(PolicyError, match="has cached blocks below it"):
        hits_of(one_by_one("a ab c"), Inner, 2)


def test_a_compiled_failure_after_the_cross_check_is_still_located(tmp_path):
    path = policy_file(tmp_path, "def priority(self, leaf):\n    return self.counts[leaf.last.index // 600]")
    with pytest.raises(PolicyError, match=r"(?s)at request 1200: IndexError.*mine.py, line 8"):
        hits_of(one_by_one("a b c " * 500), path, 2, compile=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def __init__(self):\n    self.seen = {}\ndef priority(self, leaf):\n    return len(self.seen)", "self.seen"),
        ("def __init__(self):\n    self.n = 0\ndef on_release(self, r):\n    self.n += 0.5", "n starts as int"),
        ("def priority(self, leaf):\n    return self.priority(leaf.parent) if leaf.id else 0", "recursive"),
        ("def priority(self, leaf):\n    return np.random.random()", "self.cache.random"),
        ("def priority(self, leaf):\n    return -leaf.recency * 2**62 * 4", "other blocks compiled"),
    ],
)
def test_what_would_differ_compiled_is_refused_and_still_runs_in_python(tmp_path, body, message):
    path = policy_file(tmp_path, body)
    requests = one_by_one("a b c d e f g h i j k l")
    assert len(hits_of(requests, path, 4)) == len(requests)
    with pytest.raises(PolicyError, match=message):
        hits_of(requests, path, 4, compile=True)


@both_ways
@pytest.mark.parametrize(
    "use",
    [
        "from helper import sign",
        "import helper\nsign = helper.sign",
        "from pack.inner import sign",
        "import math, pack.inner\nsign = pack.inner.sign",
        "from .pack import inner\nsign = inner.sign",
    ],
)
def test_editing_a_helper_changes_the_next_result(tmp_path, compile, use):
    path = write(tmp_path / "mine.py", f"{use}\n\ndef priority(leaf):\n    return sign() * leaf.recency\n")
    (tmp_path / "pack").mkdir()
    results = []
    for sign in ("+1", "-1"):
        for helper in (tmp_path / "helper.py", tmp_path / "pack" / "inner.py"):
            write(helper, f"SIGN = {sign}\n\ndef sign():\n    return SIGN\n")
            # The same size and time would fool Python's bytecode cache.
            os.utime(helper, (1e9, 1e9))
        results.append(hits_of(REQUESTS, path, 4, compile=compile))
    assert results[0] == hits_of(REQUESTS, "lru", 4) != results[1]


@pytest.mark.parametrize(
    "source",
    [
        "import tally\ndef priority(leaf):\n    return next(tally.numbers)",
        "def priority(leaf):\n    import tally as counter\n    return next(counter.numbers)",
    ],
    ids=["at the top", "in a function"],
)
def test_each_policy_and_each_instance_has_helpers_of_its_own(tmp_path, source):
    policies = []
    for start in (10, 20):
        folder = tmp_path / str(start)
        folder.mkdir()
        write(folder / "tally.py", f"import itertools\nnumbers = itertools.count({start})")
        factory = find_policy(write(folder / "mine.py", source))
        policies += [factory.make(), factory.make()]
    assert [policy.priority(None) for policy in policies * 2] == [10, 10, 20, 20, 11, 11, 21, 21]
    assert "tally" not in sys.modules


def test_an_error_in_a_helper_names_the_helper_s_line(tmp_path):
    write(tmp_path / "helper.py", "x = 1\nimport absent_module\n")
    with pytest.raises(PolicyError, match=r"helper\.py, line 2"):
        find_policy(write(tmp_path / "mine.py", "import helper\n"))


def test_a_helper_may_share_its_name_with_an_attribute(tmp_path):
    source = """
        import random, kvsim

        def size(leaf):
            return leaf.size

        class Mine(kvsim.Policy):
            def priority(self, leaf):
                return size(leaf) + self.cache.random()
    """
    path = write(tmp_path / "mine.py", source)
    assert hits_of(REQUESTS, path, 4, compile=True) == hits_of(REQUESTS, path, 4)


def test_state_kept_in_the_module_does_not_leak_between_replays(agents, tmp_path):
    source = "import random\nown = random.Random(1)\n\ndef priority(leaf):\n    return own.random()\n"
    path = write(tmp_path / "mine.py", source)
    assert kvsim.run(agents, path, [5000, 6000], jobs=1)["hit_blocks"][1] == sum(hits_of(agents, path, 6000))


def test_a_damaged_compile_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSIM_CACHE", str(tmp_path))
    for _ in range(3):
        monkeypatch.setattr(compiler, "_loaded", {})
        assert hits_of(REQUESTS, "lfu", 4, compile=True) == hits_of(REQUESTS, "lfu", 4)
        for file in tmp_path.rglob("*.nb?"):
            file.write_bytes(b"damaged")


def test_a_policy_s_prints_and_global_randomness_are_contained(cli, tmp_path):
    source = (
        "import random\nprint('loading')\n\ndef priority(leaf):\n    print('ranking')\n    return random.random()\n"
    )
    arguments = "run", "--sessions", 6, "--capacity", 3000, "--policy", write(tmp_path / "loud.py", source)
    first, again = (cli.json(*arguments)["results"][0]["hit_blocks"] for _ in range(2))
    assert first == again != cli.json(*arguments, "--seed", 1)["results"][0]["hit_blocks"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def priority(leaf:\n", "mine.py, line 1"),
        ("x = 1\nimport absent_module\n", "mine.py, line 2"),
        ("x = 1\n", "defines no subclass"),
        ("import sys\nsys.exit(0)\n", "SystemExit"),
        ("from kvsim import Policy\nclass A(Policy): pass\nclass B(Policy): pass\n", "defines A and B"),
        (
            "from kvsim import Policy\nclass A(Policy):\n    def prioirty(self, leaf): return 1\n",
            "Did you mean priority",
        ),
    ],
)
def test_a_file_that_cannot_load(cli, tmp_path, source, message):
    assert message in cli.error("run", "--policy", write(tmp_path / "mine.py", source))


def test_a_policy_is_found_by_name_in_a_local_policies_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.output("new-policy", "policies/my-idea")
    assert replay_of(REQUESTS, "my-idea", 4).hit_blocks.sum() > 0
    assert "exists already" in cli.error("new-policy", "policies/my-idea")
    assert "shadow" in cli.error("new-policy", "random")


def test_a_leaf_that_a_policy_keeps_goes_on_showing_the_same_node():
    kept = []

    def priority(leaf):
        # The others are dropped, so that their views can serve again.
        if leaf.id % 3 == 0:
            kept.append((leaf, leaf.id))
        assert all(view.id == node for view, node in kept[-5:])
        return leaf.last_used

    kvsim.run("synthetic:sessions=4,requests=8,requests_spread=0.3", priority, 1000, jobs=1)
    assert len({node for _, node in kept}) > 5


@pytest.mark.parametrize("how", ["jobs=2", "compile=True"])
def test_a_failure_keeps_its_message_once_dask_has_changed_how_exceptions_are_pickled(tmp_path, how):
    policy = policy_file(tmp_path, "def priority(self, leaf):\n    return 1 // 0")
    program = (
        "import kvsim, kvsim.errors, distributed\n"
        f"kvsim.run('synthetic:sessions=3', {str(policy)!r}, [3000, 4000], {how})"
    )
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "PolicyError: policy" in stderr.rpartition("Traceback")[2]
