"""The DataFrames of `run`, `simulate`, `curve` and `explain`, and what lies behind their rows."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TIMING, one_by_one, trace_of

import kvsim

SMALL = "synthetic:sessions=8,requests=20"
ENGINE = {"timing": TIMING, "capacity": 6000, "replicas": 2}


class Tally:
    def __init__(self):
        self.tokens = 0.5


class Counting(kvsim.Policy):
    hits = 0

    def __init__(self):
        self.by_turn, self.tally, self.evicted = np.zeros(4, np.int64), Tally(), False

    def on_arrival(self, request):
        self.hits += request.hit_blocks
        self.by_turn[min(request.turn, 3)] += 1
        self.tally.tokens += request.input_tokens

    def on_evict(self, leaf, blocks):
        self.evicted = True


def test_a_stored_run_is_a_plain_frame_even_of_policies_that_cannot_be_pickled(agents):
    table = kvsim.run(agents, {"deep first": lambda leaf: -leaf.depth}, [3000, "inf"])
    assert type(pickle.loads(pickle.dumps(table))) is type(table.head()) is pd.DataFrame
    assert b"kvsim.a" not in pickle.dumps(table)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(table)), table.copy())
    assert pd.concat([table, table]).attrs == table.attrs


def test_requests_add_up_to_their_row_and_join_the_trace(agents):
    table = kvsim.run(agents, "lru,lfu", [3000, "inf"], warmup=100)
    sums = ["hit_blocks", "hit_tokens", "computed_tokens", "recomputed_tokens", "recompute_cost"]
    for row, expected in table.iterrows():
        requests = table.per_request(row).join(agents.to_frame(), on="request")
        assert requests.query("measured")[sums].sum().tolist() == pytest.approx(expected[sums].tolist())
        assert (requests["hit_tokens"] + requests["computed_tokens"]).equals(requests["input_tokens"])
        assert set(zip(requests["policy"], requests["capacity_blocks"], strict=True)) == {tuple(expected.iloc[:2])}
    with pytest.raises(kvsim.KvsimError, match="from 0 to 3"):
        table.per_request("lfu")


@pytest.mark.parametrize("compile", [False, True])
def test_what_a_policy_learned_is_there_after_forked_jobs(agents, compile):
    given = Counting()
    table = kvsim.run(agents, given, [3000, "inf"], compile=compile, jobs=2)
    assert table["compiled"].tolist() == [compile] * 2
    for row in range(2):
        learned = table.learned(row)
        assert (learned.hits, learned.evicted) == (table["hit_blocks"][row], row == 0)
        assert learned.tally.tokens == 0.5 + agents.input_tokens.sum()
        assert learned.by_turn.tolist() == np.bincount(np.minimum(agents.turns[1], 3)).tolist()
    assert given.hits == 0


def test_a_policy_that_does_not_repeat_has_no_state_to_show(agents):
    unseeded = np.random.default_rng(0)
    with pytest.raises(kvsim.KvsimError, match="second run gave other results"):
        kvsim.run(agents, lambda leaf: unseeded.random(), 6000, jobs=1).learned()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compile", [False, True])
def test_each_replica_learned_from_its_own_requests(compile):
    class Starts(kvsim.Admission):
        count = 0

        def on_start(self, request, replica):
            self.count += 1

    tiers = {"host_memory": 20_000, "host_bandwidth": 50, "kv_bytes_per_token": 1000}
    table = kvsim.simulate(
        SMALL, policy=Counting, router="round-robin,sticky", admission=Starts, compile=compile, **ENGINE | tiers
    )
    requests = table.per_request(1)
    assert requests["replica"].value_counts().nunique() == 2
    for replica, served in requests.groupby("replica"):
        policy = table.learned(1, replica=replica)
        assert table.learned(1, "admission", replica).count == len(served)
        assert (policy.cache.capacity, policy.by_turn.sum()) == (6000, len(served) + served["preemptions"].sum())
    assert len(table.learned(1, "router").replica_of_session) == 8
    assert isinstance(table.learned(0, "router"), kvsim.Router)
    stored = pickle.loads(pickle.dumps(table))
    pd.testing.assert_frame_equal(stored.per_request(1), requests)
    with pytest.raises(kvsim.KvsimError, match="pickled"):
        stored.learned()


def test_curve_returns_what_its_command_prints(cli, tmp_path):
    curve, printed = kvsim.curve(SMALL, target="50%"), cli.json("curve", SMALL, "--target", "50%")
    assert curve.to_dict("records") == printed["curve"]
    assert curve.attrs["target_capacity_blocks"] == printed["target_capacity_blocks"]
    assert "LRU" in [line.get_label() for line in curve.figure(tmp_path / "curve.svg").axes[0].lines]
    assert (tmp_path / "curve.svg").exists()


def test_explain_has_the_same_columns_whatever_was_missed():
    trace = trace_of(one_by_one("ab ab cd ef cdx"))
    missed, nothing = (kvsim.explain(trace, "lfu", 4, request=np.int64(request)) for request in (4, 1))
    assert missed[["start", "stop", "cause"]].to_numpy().tolist() == [[0, 2, "evicted"], [2, 3, "new"]]
    assert (missed["by_request"][0], missed["lru_rank"][0], missed.attrs["hit_blocks"]) == (3, 2, 0)
    assert nothing.empty and list(nothing) == list(missed)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_diagnosis_draws_each_of_its_plots():
    diagnosis = kvsim.diagnose(trace_of(one_by_one("ab cd ef ab")), 4)
    labels = [diagnosis.plot(of=name).axes[0].get_ylabel() for name in ("curve", "ages", "occupancy")]
    assert len(set(labels)) == 3
    with pytest.raises(kvsim.KvsimError, match="Choose from: curve, ages, occupancy"):
        diagnosis.plot(of="ttft")


def test_the_reference_names_the_whole_api():
    reference = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in kvsim.__all__ if not re.search(f"`{name}[`(]", reference)] == []
