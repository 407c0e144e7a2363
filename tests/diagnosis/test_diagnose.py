"""Causes, verdicts and levers."""

import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import hits_of, one_by_one, replay_of, sample, small_traces, trace_of
from hypothesis import given
from hypothesis import strategies as st
from slow_model import SlowCache, blocks_of

import kvsim
from kvsim.api.load import as_trace
from kvsim.diagnosis.findings import run_diagnosis
from kvsim.plain import to_dict
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import LoadOptions, ReplayOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BASE = "synthetic:sessions=80,requests=30,requests_spread=0.4,rewrite=0,away=0"
# A workload built to be in each regime: its spec, capacity, TTL, and the levers that should lead.
BUILT = {
    "overloaded": (BASE, 2_500, None, {"more_memory"}),
    "capacity-bound": (BASE, 12_000, None, {"more_memory", "fewer_sessions"}),
    "ttl-bound": (f"{BASE},human_gap=900", 500_000, 300, {"longer_ttl"}),
    "prefix-bound": (f"{BASE},broken_prefix=0.3", 500_000, None, {"stable_prefixes"}),
    "unconstrained": (BASE, 500_000, None, set()),
    "mixed": (f"{BASE},human_gap=600,broken_prefix=0.12", 500_000, 300, {"longer_ttl", "stable_prefixes"}),
}


def findings(trace, capacity=None, ttl=None, **rules):
    return to_dict(
        run_diagnosis(ReplayScenario.of(as_trace(trace, LoadOptions()), ReplayOptions(**rules)), capacity, ttl)
    )


def computed_with(lever, spec, capacity, ttl):
    """Pull a lever as a user would, through the options of `run`."""
    kind, setting = lever["lever"], lever["setting"]
    spec = spec.split(",broken_prefix")[0] if kind == "stable_prefixes" else spec
    trace = kvsim.load(spec, **({"concurrency": setting} if kind == "fewer_sessions" else {"stagger": 10}))
    ttl = setting if kind == "longer_ttl" else ttl
    policy = setting if kind == "better_policy" else f"ttl:seconds={ttl}" if ttl else "lru"
    return kvsim.run(trace, policy, setting if kind == "more_memory" else capacity)["computed_tokens"].item()


@pytest.mark.parametrize("regime", BUILT)
def test_the_regime_is_found_and_every_lever_saves_what_it_promised(regime):
    spec, capacity, ttl, leaders = BUILT[regime]
    found = findings(kvsim.load(spec, stagger=10), capacity, ttl)
    assert found["regime"] == regime
    assert sum(found["causes"].values()) == found["computed_tokens"]
    assert found["levers"][0]["lever"] in leaders if leaders else not found["levers"]
    for lever in found["levers"]:
        assert found["computed_tokens"] - computed_with(lever, spec, capacity, ttl) == lever["saved_tokens"], lever
    assert found["policy_could_matter"] == (regime in ("overloaded", "capacity-bound"))
    assert regime != "mixed" or set(found["parts"]) == {"ttl-bound", "prefix-bound"}


def test_two_limits_that_hide_each_other_are_both_named():
    # Each prompt returns after 10 s. It expires at 5 s, and would be evicted at 8 s.
    requests = one_by_one(" ".join("abcdefghij" * 30))
    found = findings(trace_of(requests, session=[chain for *_, chain in requests]), 8, 5)
    assert (found["regime"], set(found["parts"])) == ("mixed", {"capacity-bound", "ttl-bound"})
    assert [lever["lever"] for lever in found["levers"]][:1] == ["more_memory_and_longer_ttl"]


def test_each_cause_on_a_case_worked_by_hand():
    requests = [
        (0, 0, "ab"),
        (1, 0, "ax"),  # The same agent: x replaces b.
        (20, 0, "ax"),  # Both have expired.
        (21, 0, "cdef"),
        (22, 0, "gh"),
        (23, 0, "ax"),  # Four blocks held only cdef, under any policy.
        (24, 0, "ij"),
        (25, 0, "gh"),  # Belady would have dropped ax for ij.
        (40, 0, "klmno"),
        (41, 0, "klmno"),  # o never fitted.
    ]
    found = findings(trace_of(requests, session="aaacgaigkk"), 4, 10)
    expected = {"new": 15, "broken_prefix": 1, "expired": 2, "overflow": 1, "evicted_avoidable": 2}
    assert found["causes"] == {**expected, "evicted_unavoidable": 2}


@given(small_traces(), st.integers(1, 12), st.sampled_from([None, 0, 2, 5]), st.sampled_from([0, 1]))
def test_causes_are_never_negative_and_sum_exactly(requests, capacity, ttl, warmup):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvsim.diagnosis.findings.POLICIES", ["fifo"])
        trace = trace_of(requests, 3, session=[len(chain) % 2 for *_, chain in requests])
        found = findings(trace, capacity, ttl, warmup=min(warmup, len(requests) - 1))
    assert min(found["causes"].values()) >= 0
    assert sum(found["causes"].values()) == found["computed_tokens"]
    assert sum(row["recomputed_tokens"] for row in found["gaps"]) == found["recomputed_tokens"]
    assert all(0 <= row["pinned_blocks"] <= row["cached_blocks"] <= capacity for row in found["occupancy"])


@given(small_traces(), st.integers(1, 12), st.integers(0, 5))
def test_a_block_counts_as_expired_if_that_is_how_it_last_left(requests, capacity, ttl):
    class Remembers(SlowCache):
        def arrive(self, chain):
            lapsed.update(left - self.resident)
            expected.append(len(lapsed & set(self.kept[self.index])))
            lapsed.difference_update(blocks_of(chain)[: len(self.kept[self.index])])
            super().arrive(chain)
            left.clear()
            left.update(self.resident)

    lapsed, left, expected = set(), set(), []
    hits = Remembers(requests, capacity, lifetime=lambda index: ttl).run()
    assert hits_of(requests, "lru", capacity, ttl=ttl) == hits
    assert replay_of(requests, "lru", capacity, ttl=ttl).expired_blocks.tolist() == expected


def test_with_no_capacity_the_ranges_agree_with_single_verdicts():
    trace = kvsim.load(BASE, stagger=10)
    ranges = findings(trace)["ranges"]
    assert [each["regime"] for each in ranges] == ["overloaded", "capacity-bound", "unconstrained"]
    for each in ranges[1:]:
        assert findings(trace, each["from_blocks"])["regime"] == each["regime"]
        assert findings(trace, math.floor(each["from_blocks"] * 0.85))["regime"] != each["regime"]


def test_warnings(agents):
    def warnings(*arguments):
        return " ".join(findings(*arguments)["meta"]["warnings"])

    assert "only 3 requests" in warnings(trace_of(one_by_one("a b a")), 1)
    assert "too short" in warnings(agents, 10**6, 86_400)
    assert "depends on made-up start times" in warnings(kvsim.load(BASE, stagger=10), 6_000)
    firm = warnings(kvsim.load(BUILT["ttl-bound"][0], stagger=10), 500_000, 300)
    assert "too short" not in firm
    assert "made-up" not in firm


def test_the_command_and_the_object(cli):
    document = cli.json("diagnose", BASE, "--stagger", 10, "--capacity", 12_000)
    assert sum(document["causes"].values()) == document["computed_tokens"]
    screen = cli.output("diagnose", BASE, "--stagger", 10, "--capacity", 12_000)
    assert screen.startswith("Verdict: capacity-bound")
    assert len(screen.splitlines()) <= 40
    assert "--ttl" in cli.error("diagnose", BASE, "--ttl", -1)

    diagnosis = kvsim.diagnose(kvsim.load(BASE, stagger=10), 12_000)
    assert diagnosis.causes["tokens"].sum() == diagnosis.computed_tokens == document["computed_tokens"]
    assert all(len(getattr(diagnosis, name)) for name in ("levers", "gaps", "sessions", "ages", "occupancy", "curve"))
    assert "<h1>Verdict: capacity-bound" in diagnosis._repr_html_()


def test_a_log_s_own_lifetimes_hold_unless_a_ttl_is_given():
    # A provider's clock starts at the arrival, so a lasts until 10, b until 101 and c until 12.
    requests = [(0, 4, "a"), (1, 0, "b"), (2, 0, "c"), (11, 0, "a"), (12, 0, "c"), (50, 0, "b")]
    trace = trace_of(requests, session="abcacb", lifetime=[10, 100, 10, 10, 10, 100])
    own = findings(trace)
    assert (own["causes"]["expired"], own["logged_lifetimes_seconds"], own["ttl_seconds"]) == (1, [10, 100], None)
    assert [(lever["lever"], lever["setting"]) for lever in own["levers"]] == [("longer_ttl", 300)]
    assert [findings(trace, ttl=ttl)["causes"]["expired"] for ttl in (5, math.inf)] == [3, 0]


def test_other_policies_are_replayed_with_the_log_s_lifetimes():
    trace = kvsim.load("synthetic:sessions=12,requests=20,requests_spread=0.3,human_gap=400", stagger=5)
    logged = replace(trace, lifetime=np.full(len(trace), 300, np.int32), duration=np.zeros_like(trace.duration))
    own, flat = findings(logged, 2500), findings(logged, 2500, 300)
    assert own["policy_could_matter"]
    assert own["causes"]["expired"]
    assert (own["causes"], own["levers"]) == (flat["causes"], flat["levers"])


def test_real_logs_are_set_beside_what_the_provider_computed(cli):
    logs = sample("claude-code-logs")
    own, unlimited = cli.json("diagnose", logs, "--input-price", 5), cli.json("diagnose", logs, "--ttl", "inf")
    assert own["reported_computed_tokens"] == 1_257_565
    assert unlimited["computed_tokens"] + own["causes"]["expired"] == own["computed_tokens"] == 1_105_645
    assert own["bills"] == cli.json("bill", logs, "--input-price", 5)["bills"]


def test_each_share_in_the_verdict_says_what_it_is_of(cli):
    screen = " ".join(cli.output("diagnose", BASE, "--capacity", 2_500, "--model", "llama-3.1-8b").split())
    assert "of all blocks find no room beside them. With 2,500 blocks (19.5 GiB)" in screen
    assert "The computed tokens would fall by" in screen
