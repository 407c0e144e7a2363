"""The policy for models that resume at checkpoints."""

import pytest
from helpers import hits_of, one_by_one, small_traces
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from kvsim.models.layout import CacheLayout

STATE = CacheLayout(1, 1, 1, 4)


@settings(max_examples=40)
@given(small_traces(), st.integers(1, 14))
def test_without_checkpoints_it_is_lru(requests, capacity):
    assert hits_of(requests, "supersede", capacity) == hits_of(requests, "lru", capacity)


def test_an_idle_session_outlasts_a_superseded_checkpoint():
    # The last turn of `a` is one checkpoint too many.
    requests = one_by_one("xxx aa aaa aaaa aaaaa xxxx")
    assert hits_of(requests, "lru", 24, layout=STATE)[-1] == 0
    assert hits_of(requests, "supersede", 24, layout=STATE)[-1] == 2


def test_the_last_turn_can_be_taken_back():
    requests = one_by_one("xxx aa aaa aaaa yyy aabb")
    assert hits_of(requests, "supersede", 22, layout=STATE)[-1] == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["gemma-3-27b", "qwen3.5-27b"])
def test_compiled_it_beats_lru_over_a_range_of_sizes(agents, model):
    """On so small a trace, one size alone can go either way."""
    rows = kvsim.run(agents, "lru,supersede", "20GiB,30GiB,45GiB,70GiB,100GiB", model=model, compile=True, jobs=1)
    own, lru = (rows[rows["policy"] == name] for name in ("supersede", "lru"))
    assert own["compiled"].all() and own["recomputed_tokens"].sum() < lru["recomputed_tokens"].sum()
