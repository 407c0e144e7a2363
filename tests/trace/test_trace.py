"""Chains, sessions, start times and the generator."""

import json
import tarfile

import numpy as np
import pytest
from helpers import hits_of, mooncake_rows, one_by_one, small_traces, trace_of, write_lines
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.study import published
from kvsim.study.characterize import describe_traffic
from kvsim.trace.arrange import redraw, select
from kvsim.trace.block_size import coarsen


def seen_blocks(trace):
    return trace.whole_chains.reuse.seen_blocks.tolist()


def weka_session(name, requests, **more):
    return {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": requests, **more}


def call(t, ids, model="m", **more):
    return {"t": t, "model": model, "in": 64 * len(ids) + 5, "out": 40, "hash_ids": ids, **more}


def test_an_id_alone_does_not_make_a_block(tmp_path):
    trace = kvsim.load(write_lines(tmp_path / "t.jsonl", mooncake_rows([[1, 2, 3], [9, 2, 3], [1, 3, 2]])))
    assert seen_blocks(trace) == [0, 0, 1]


def test_local_ids_belong_to_one_session_and_model(tmp_path):
    first = weka_session("a", [call(0, [1, 2]), call(1, [1, 2], "other"), call(2, [1, 2, 3])])
    trace = kvsim.load(write_lines(tmp_path / "t.jsonl", [first, weka_session("b", [call(0, [1, 2])])]))
    assert seen_blocks(trace) == [0, 0, 2, 0]
    assert (trace.arrival // 10**6).tolist() == [0, 1, 2, 60]


@pytest.mark.parametrize("inner_times", [(0, 5), (100, 105)], ids=["WEKA", "AgentX"])
def test_a_subagent_has_its_session_s_blocks_and_its_own_gaps(tmp_path, inner_times):
    group = {"t": 100, "type": "subagent", "requests": [call(t, [1, 7], api_time=1) for t in inner_times]}
    session = weka_session("a", [call(0, [1, 2], api_time=2), group, call(100, [1, 2])])
    trace = kvsim.load(write_lines(tmp_path / "t.jsonl", [session]))
    assert (trace.arrival // 10**6).tolist() == [0, 100, 100, 105]
    assert trace.agent.tolist() == [0, 1, 0, 1]
    assert seen_blocks(trace) == [0, 1, 2, 2]
    assert trace.idle_gaps[2:].tolist() == [98, 4]


def test_a_recorded_duration_counts_even_if_it_is_zero(tmp_path):
    session = weka_session("a", [call(0, [1], api_time=0), call(1, [1]), call(2.0000006, [1], api_time=1.5)])
    trace = kvsim.load(write_lines(tmp_path / "t.jsonl", [session]))
    assert trace.end.tolist() == [0, 2_000_000, 3_500_001]


def test_an_archive_is_taken_in_name_order_however_it_was_packed(tmp_path):
    for name in "abc":
        write_lines(tmp_path / "folder" / f"{name}.json", [weka_session(name, [call(0, [1] * (ord(name) - 96))])])
    with tarfile.open(tmp_path / "packed.tar.xz", "w:xz") as archive:
        for name in "cab":
            archive.add(tmp_path / "folder" / f"{name}.json", f"{name}.json")
    for source in ("folder", "packed.tar.xz"):
        trace = kvsim.load(tmp_path / source, sessions=2, stagger=0)
        assert (trace.session_names, trace.chains.length.tolist()) == (["a", "b"], [1, 2])


@pytest.mark.parametrize(
    ("chains", "sessions"),
    [
        ("SSa SSb SSc SSbd SSae", [0, 1, 2, 1, 0]),
        ("SS SSa SSb SSc", [0, 0, 1, 2]),
        ("SSa SS SSb SS SSc", [0, 1, 2, 3, 4]),
        ("Sab Sabcd Sabce Sx", [0, 0, 0, 1]),
    ],
)
def test_sessions_follow_continued_prefixes_and_not_a_shared_system_prompt(chains, sessions):
    assert trace_of(one_by_one(chains)).session.tolist() == sessions


@given(small_traces(), st.integers(1, 24))
def test_sessions_are_inferred_from_the_past_alone(requests, cut):
    assert trace_of(requests[:cut]).session.tolist() == trace_of(requests).session[:cut].tolist()


@given(small_traces())
def test_spelled_out_ids_share_what_the_chains_shared(requests):
    spelled = ["".join(chr(100 + each) for each in ids) for ids in trace_of(requests).chains.block_ids()]
    again = [(arrival, duration, chain) for (arrival, duration, _), chain in zip(requests, spelled, strict=True)]
    assert hits_of(again, "lru", 7) == hits_of(requests, "lru", 7)
    prefixes = {chain[: depth + 1] for _, _, chain in requests for depth in range(len(chain))}
    assert len(set("".join(spelled))) == len(prefixes)


@given(small_traces(longest=9), st.integers(2, 4))
def test_coarser_blocks_equal_a_trace_written_with_them(requests, factor):
    letters = {}

    def joined(chain):
        whole = (chain[at : at + factor] for at in range(0, len(chain) - factor + 1, factor))
        return "".join(letters.setdefault(block, chr(65 + len(letters))) for block in whole)

    coarse = [(arrival, duration, joined(chain)) for arrival, duration, chain in requests]
    assert hits_of(coarsen(trace_of(requests), factor), "lru", 5) == hits_of(coarse, "lru", 5)


def test_a_window_is_seeded(agents):
    first, again, other = (kvsim.load(agents, window=500, seed=seed) for seed in (1, 1, 2))
    assert first.arrival.tolist() == again.arrival.tolist() != other.arrival.tolist()
    assert 0 < first.session_start.max() <= 500e6
    assert "within 500 s (seed 1)" in str(first.starts)


def test_a_session_drawn_twice_shares_only_what_other_sessions_share(agents):
    once, twice = (select(agents, np.array(chosen)) for chosen in ([3], [3, 3]))
    new_blocks = [(t.chains.length - t.chains.reuse.seen_blocks).sum() for t in (once, twice)]
    system_prompts = 20_000 // 64 + (10_000 // 64 if len(set(once.agent)) > 1 else 0)
    assert new_blocks[1] == 2 * new_blocks[0] - system_prompts
    assert redraw(agents, 5).sessions == agents.sessions


def test_the_generator_is_seeded_and_near_the_published_figures():
    first, again, other = (kvsim.load(f"synthetic:sessions=9,seed={seed}") for seed in (1, 1, 2))
    assert first.arrival.tolist() == again.arrival.tolist() != other.arrival.tolist()
    ours = describe_traffic(kvsim.load("synthetic:sessions=600"))
    for figure, value in published.CHARACTER.items():
        assert ours[figure] == pytest.approx(value, rel=0.25), figure


def test_counts_and_times_past_32_bits(tmp_path):
    blocks, count = 2**25, 200
    rows = [
        {"time_ms": step * 2**26, "session": step % 2, "prompt_tokens": 16 * blocks, "latency": 1}
        for step in range(count)
    ]
    with pytest.warns(UserWarning, match="reconstructed"):
        table = kvsim.run(write_lines(tmp_path / "t.jsonl", rows), "lru,ttl:seconds=2e5,belady", [2**33, blocks])
    assert table["blocks"].tolist() == [count * blocks] * 6
    assert table["hit_tokens"].tolist() == [(count - 2) * blocks * 16] * 3 + [0] * 3


def test_offsets_that_grow_into_the_range_of_epoch_seconds_stay_offsets(tmp_path):
    trace = kvsim.load(write_lines(tmp_path / "t.jsonl", mooncake_rows([[1, 2]] * 9, step=6 * 10**8)))
    assert trace.span_seconds == 8 * 6 * 10**5


def test_a_repeated_session_does_not_hit_its_earlier_self_through_a_neighbour(tmp_path):
    chains = [[0, 1], [0, 1, 2], [0, 3], [0, 3, 4], [0, 5], [0, 5, 6]]
    lines = [
        {"timestamp": at, "input_length": 512 * len(ids), "output_length": 1, "hash_ids": ids, "session": at}
        for at, ids in enumerate(chains)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    trace = kvsim.load(tmp_path / "t.jsonl", columns={"session": "session"})
    assert trace.sessions == 6
    twice = select(trace, np.tile(np.arange(6), 2)).chains
    assert (twice.length - twice.reuse.seen_blocks).sum() == 1 + 2 * 6
