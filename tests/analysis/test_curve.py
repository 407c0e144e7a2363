"""The shortcuts that make `kvsim curve` quick must not change a figure."""

import pytest

import kvsim
from kvsim.analysis.boundary import boundary
from kvsim.analysis.stack import lru_curve
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import ReplayOptions

TRACE = "synthetic:sessions=12,requests=15"


@pytest.mark.parametrize("guess", [1, 340, 350, 351, 600])
def test_an_exact_search_ends_on_neighbours(guess):
    assert boundary(lambda count: count <= 350, 600, guess, exact=True) == (350, 351)


@pytest.mark.parametrize("model", [None, "gemma-4-31b", "qwen3.5-27b"])
def test_belady_is_what_a_replay_gives_even_at_sizes_that_are_not_replayed(model):
    curve = kvsim.curve(TRACE, model=model)
    replayed = kvsim.run(TRACE, "belady", curve["capacity_blocks"].tolist(), model=model, hold="none", jobs=1)
    assert curve["belady_block_hit_rate"].tolist() == replayed["block_hit_rate"].tolist()
    # The last size lies beyond one that had already reached the ceiling.
    assert replayed["hit_blocks"].iloc[-2] == replayed["hit_blocks"].iloc[-1]


@pytest.mark.parametrize("share", [0.5, 0.9, 1])
def test_a_hybrid_size_has_enough_hits_and_a_tenth_less_has_not(share):
    curve = lru_curve(ReplayScenario.of(kvsim.load(TRACE), ReplayOptions(model="gemma-4-31b")).schedule)
    wanted = share * curve.reusable_blocks
    size = curve.size_for(wanted)
    assert curve.hit_blocks(int(0.9 * size)) < wanted <= curve.hit_blocks(size)
