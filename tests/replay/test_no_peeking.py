"""An online policy sees only the past: cutting off the end of a trace changes no earlier request's hits."""

import pytest
from helpers import hits_of, mirrored, small_traces
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from kvsim import Policy
from kvsim.errors import PolicyError
from kvsim.models.layout import CacheLayout
from kvsim.policies import FOR_CHECKPOINTS, ONLINE


class Nosy(Policy):
    """Ranks by a hash of everything that it can see, so that any leak of the future changes what is evicted."""

    def __init__(self):
        self.calls = 0

    def priority(self, leaf):
        self.calls += 1
        seen = (leaf.id, leaf.size, leaf.depth, leaf.hits, leaf.uses, leaf.session, leaf.agent, leaf.turn)
        return hash((*seen, leaf.parent.id, leaf.admitted, self.calls, self.cache.random(), self.cache.leaves)) % 97

    def on_reuse(self, request, earlier, start, stop):
        self.calls += stop + earlier.index + request.leaf.id


@pytest.mark.parametrize("policy", [*ONLINE, Nosy])
@settings(max_examples=30)
@given(small_traces(most=30), st.integers(2, 12), st.integers(1, 29))
def test_small_traces(policy, requests, capacity, cut):
    assert hits_of(requests[:cut], policy, capacity) == hits_of(requests, policy, capacity)[:cut]


@pytest.mark.parametrize("policy", [*ONLINE, FOR_CHECKPOINTS, Nosy])
@settings(max_examples=10)
@given(small_traces(most=30), st.integers(4, 24), st.integers(1, 29), st.sampled_from([0, 3]))
def test_with_checkpoints(policy, requests, capacity, cut, window):
    rules = {"layout": CacheLayout(1, 1, 1, 2, window), "interval": 3}
    assert hits_of(requests[:cut], policy, capacity, **rules) == hits_of(requests, policy, capacity, **rules)[:cut]


@pytest.mark.parametrize("policy", [*ONLINE, Nosy])
def test_agents(agents, policy):
    assert hits_of(agents.head(300), policy, 5000) == hits_of(agents, policy, 5000, requests=500)[:300]


@pytest.mark.parametrize("policy", [*ONLINE, Nosy])
def test_a_real_file_cut_short(tmp_path, policy):
    lines = mirrored("mooncake-conversation.jsonl").read_text().splitlines(keepends=True)
    hits = []
    for count in (600, 1500):
        (tmp_path / f"{count}.jsonl").write_text("".join(lines[:count]))
        hits.append(hits_of(kvsim.load(tmp_path / f"{count}.jsonl"), policy, 3000, requests=600)[:600])
    assert hits[0] == hits[1]


def test_the_cut_off_test_catches_a_policy_that_peeks(agents):
    class Peeks(Policy):
        offline = True

        def priority(self, leaf):
            return leaf.next_use

    assert hits_of(agents.head(300), Peeks, 5000) != hits_of(agents, Peeks, 5000)[:300]


@pytest.mark.parametrize("secret", ["end", "duration", "output_tokens", "stop"])
def test_how_a_request_ends_is_hidden_until_its_release(secret):
    class Early(Policy):
        def on_arrival(self, request):
            getattr(request, secret)

    with pytest.raises(PolicyError, match="hidden until its release"):
        hits_of([(0, 0, "a")], Early, 1)


def test_only_an_offline_policy_is_given_the_future():
    with pytest.raises(PolicyError, match="offline = True"):
        hits_of([(0, 0, "a")], lambda leaf: leaf.next_use, 1)
