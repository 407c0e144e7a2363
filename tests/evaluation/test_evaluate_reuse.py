"""The saved replays of built-in policies: when they are reused, and when they must not be."""

from dataclasses import replace

import pytest

import kvsim
from kvsim.analysis import compare, stored_replays
from kvsim.analysis.stored_replays import StoredReplays, can_be_stored
from kvsim.policy.loader import builtin, find_policy
from kvsim.replay.measures import ReplayScenario, measured_replay
from kvsim.settings import ReplayOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRACE = "synthetic:sessions=12,requests=8,requests_spread=0.3"
TIMES = ["replay_seconds", "prepare_seconds", "policy_microseconds_per_request"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSIM_CACHE", str(tmp_path))
    return tmp_path / "kvsim-replays"


@pytest.fixture
def replayed(monkeypatch):
    """The names of the policies that have been replayed, in order."""
    names = []

    def noting(scenario, factory, capacity, seed):
        names.append(factory.name)
        return measured_replay(scenario, factory, capacity, seed)

    monkeypatch.setattr(compare, "measured_replay", noting)
    return names


def evaluate(**options):
    trace = kvsim.load(TRACE, stagger=5)
    return kvsim.evaluate({"mine": "lfu"}, trace, 1500, baseline="fifo", compile=False, jobs=1, **options)


def test_a_second_evaluation_replays_no_rival_and_finds_the_same(replayed):
    first = evaluate()
    assert {"arc", "belady", "fifo"} < set(replayed)
    replayed.clear()
    second = evaluate()
    assert set(replayed) == {"mine", "lru"} and replayed.count("lru") == 1
    assert second.results.drop(columns=TIMES).equals(first.results.drop(columns=TIMES))
    assert second.rivals.equals(first.rivals)


def test_rivals_and_the_cache_can_be_skipped(replayed, folder, cli):
    (row,) = evaluate(no_rivals=True, cache=False).to_dict()["results"]
    assert set(replayed) == {"mine", "lru", "fifo", "belady"}
    assert not folder.exists()
    assert row["rank"] is row["ranked"] is row["best_builtin"] is None
    for candidates in ("lfu", "lfu,fifo"):
        printed = cli.output("evaluate", candidates, TRACE, "--capacity", 1500, "--no-rivals", "--no-plot", "-j", 1)
        assert "rank" not in printed and "None" not in printed


def test_a_saved_replay_serves_only_the_same_inputs(folder, monkeypatch):
    trace = kvsim.load(TRACE, stagger=5)
    scenario = ReplayScenario.of(trace)
    policy = builtin("ttl")
    hit_blocks, measures = measured_replay(scenario, policy, 900, 0)
    StoredReplays(scenario, 0).save(policy, 900, (hit_blocks, measures))

    def saved(trace=trace, policy=policy, capacity=900, seed=0, **rules):
        return StoredReplays(ReplayScenario.of(trace, ReplayOptions(**rules)), seed).load(policy, capacity)

    saved_hits, saved_measures = saved(kvsim.load(TRACE, stagger=5))
    assert saved_hits.tolist() == hit_blocks.tolist() and saved_measures == measures
    for change in (
        {"trace": kvsim.load(TRACE, stagger=6)},
        {"trace": kvsim.load(trace, hints="oracle")},
        {"trace": replace(trace, output_tokens=trace.output_tokens + 1)},
        {"trace": replace(trace, tool_names=["", "other"])},
        {"policy": builtin("ttl:seconds=1")},
        {"capacity": 901},
        {"seed": 1},
        {"hold": "none"},
        {"partial_block": "keep"},
        {"warmup": 3},
        {"model": "llama-3.1-8b"},
    ):
        assert saved(**change) is None, change
    with monkeypatch.context() as patch:
        patch.setattr(stored_replays, "build_digest", lambda folders: "other code")
        assert saved() is None
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-5])
    assert saved() is None


def test_nothing_is_saved_once_the_code_on_disk_may_not_be_the_code_that_runs(folder, monkeypatch):
    monkeypatch.setattr("kvsim.analysis.digests.IMPORTED_AT", 0)
    evaluate(no_rivals=True)
    assert not folder.exists()


def test_a_policy_of_the_user_is_never_saved(tmp_path):
    (tmp_path / "lfu.py").write_text("def priority(leaf):\n    return 0\n")
    assert not can_be_stored(replace(find_policy(tmp_path / "lfu.py"), name="lfu"))
    assert can_be_stored(find_policy("ttl:seconds=5"))


def test_the_oldest_entries_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(stored_replays, "MAX_ENTRIES", 5)
    evaluate(no_rivals=True)
    assert len(list(folder.iterdir())) == 5
