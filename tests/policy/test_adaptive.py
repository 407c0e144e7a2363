from dataclasses import replace

import numpy as np
import pytest
from helpers import hits_of, mirrored, one_by_one, trace_of

import kvsim
from kvsim.policy.compiler import compile_policy
from kvsim.policy.loader import find_policy
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule

DOUBLING = [1_000 * 2**step for step in range(10)]


@pytest.mark.parametrize(
    ("name", "sizes", "least"),
    [
        ("claude-code.tar.xz", [50_000, 75_000, 100_000], 0.336),
        ("mooncake-conversation.jsonl", [2_000, 5_000, 10_000, 20_000], 0.215),
    ],
)
def test_closes_the_gap(name, sizes, least):
    assert kvsim.run(mirrored(name), "adaptive", sizes)["gap_closed"].mean() >= least


@pytest.mark.filterwarnings("ignore:Oracle hints")
def test_good_hints_help_and_shuffled_ones_cost_little():
    trace = kvsim.load(mirrored("claude-code.tar.xz"))
    none, good, shuffled = (
        kvsim.run(kvsim.load(trace, hints=hints), "adaptive", [50_000, 75_000, 100_000])["gap_closed"].mean()
        for hints in ("none", "oracle:sigma=1", "shuffled")
    )
    assert good >= 0.6 and shuffled >= none - 0.03


@pytest.fixture(scope="module")
def told():
    """A trace with each request's true wait, and the gap that `adaptive` closes when told something."""
    trace = kvsim.load("synthetic:sessions=80", stagger=20)
    lru, belady = (sum(hits_of(trace, name, 20_000)) for name in ("lru", "belady"))

    def closed(policy="adaptive", **columns):
        factory = find_policy(policy)
        compiled = replace(factory, compiled=compile_policy(factory.make()))
        hits = replay(Schedule(trace.with_columns(**columns), Rules()), compiled, 20_000).hit_blocks.sum()
        return (hits - lru) / (belady - lru)

    return np.nan_to_num(trace.waits, nan=np.inf), closed


@pytest.mark.parametrize(
    "spoil",
    [
        lambda waits: waits * 30,
        lambda waits: waits / 5,
        lambda waits: np.where(np.arange(len(waits)) % 4, waits, np.nan),
        lambda waits: np.where(np.arange(len(waits)) % 10, waits, 0),
        lambda waits: np.where(waits > 300, 1e300, 0),
    ],
    ids=["too long", "too short", "some missing", "some zero", "only zero or huge"],
)
def test_learns_what_flawed_hints_are_worth(told, spoil):
    waits, closed = told
    assert closed(hint=spoil(waits)) > closed() + 0.15


def test_hints_that_say_nothing_cost_little(told):
    waits, closed = told
    for hint in (0, 60, np.inf):
        assert closed(hint=np.full(len(waits), hint)) > closed() - 0.03


def test_learns_which_tools_are_slow_and_can_be_told_to_ignore_them(told):
    waits, closed = told
    tools = np.where(waits > 300, "build", np.where(waits > 5, "search", "read"))
    assert closed(tool=tools) > closed() + 0.15
    assert closed("adaptive:without=tools+hints", tool=tools, hint=waits) == closed()


@pytest.mark.parametrize(
    "name", ["claude-code.tar.xz", "mooncake-conversation.jsonl", "mooncake-synthetic.jsonl", None]
)
@pytest.mark.filterwarnings("ignore")
def test_never_computes_much_more_than_lru(name):
    computed = kvsim.run(name and mirrored(name), "lru,adaptive", DOUBLING)["computed_tokens"].to_numpy()
    assert (computed[1::2] <= 1.01 * computed[::2]).all()


@pytest.mark.parametrize(("strangers", "steps"), [(0, 60), (3000, 200)], ids=["at once", "after nothing came back"])
def test_learns_which_stop_reason_returns_soon(strangers, steps):
    requests = [(step, 0, chr(1000 + step)) for step in range(strangers)]
    # Tool calls return in 10 s. Ended turns, which come a second later and so look newer, never do.
    requests += [
        (strangers + 10 * step + delay, 0, chain)
        for step in range(steps)
        for delay, chain in enumerate(["t", chr(5000 + step), chr(6000 + step)])
    ]
    chains = [chain for _, _, chain in requests]
    trace = trace_of(requests, session=chains, stop=[1 if chain == "t" else 2 for chain in chains])
    assert sum(hits_of(trace, "lru", 2)) == 0
    assert all(hits_of(trace, "adaptive", 2)[-30::3])


def test_its_memory_is_fixed_and_what_it_forgot_goes_in_lru_order(agents):
    policy = find_policy("adaptive:memory=64").make()
    state = [value for part in (policy, policy.model, policy.signals) for value in vars(part).values()]
    assert sum(not isinstance(value, np.ndarray | int | float) for value in state) == 2, "only the two helpers"
    assert sum(np.asarray(value).nbytes for value in state) < 2**20
    requests = one_by_one("ab cd ef ab gh cd ij ab ef")
    assert hits_of(requests, "adaptive:memory=1", 6) == hits_of(requests, "lru", 6)
    assert np.sum(hits_of(agents.head(400), "adaptive:memory=16", 9000)) > 0.9 * np.sum(
        hits_of(agents.head(400), "lru", 9000)
    )
