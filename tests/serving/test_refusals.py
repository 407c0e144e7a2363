"""What a log or a limit cannot support is refused before any work."""

import numpy as np
import pytest

import kvsim

ON_A_GPU = {"model": "llama-3.1-8b", "gpu": "h100", "duration": 2000}


@pytest.fixture(scope="module")
def known():
    trace = kvsim.load(sessions=40)
    return trace.take(slice(None), output_tokens=np.full(len(trace), 300))


@pytest.mark.parametrize(
    "ask",
    [
        lambda trace: kvsim.simulate(trace, agents=2, **ON_A_GPU),
        lambda trace: kvsim.fit(trace, tpot=0.05, **ON_A_GPU),
        lambda trace: kvsim.diagnose(trace, agents=2, **ON_A_GPU),
        lambda trace: kvsim.evaluate("longest-prefix", trace, agents=2, **ON_A_GPU),
    ],
    ids=["simulate", "fit", "diagnose", "evaluate"],
)
def test_a_log_with_no_output_lengths_is_refused(ask, known):
    with pytest.raises(kvsim.KvsimError, match="--output-tokens"):
        ask(known.take(slice(None), output_tokens=np.zeros(len(known), np.int64)))


def test_a_stated_length_gives_what_the_log_with_it_would(known):
    bare = known.take(slice(None), output_tokens=np.zeros(len(known), np.int64))
    stated, logged = (
        kvsim.simulate(bare, agents=4, output_tokens=300, **ON_A_GPU),
        kvsim.simulate(known, agents=4, **ON_A_GPU),
    )
    assert stated.per_request().equals(logged.per_request())


def test_too_long_a_duration_is_refused_before_anything_is_simulated(monkeypatch):
    monkeypatch.setattr("kvsim.serving.run.serve", None)
    with pytest.raises(kvsim.KvsimError, match="limit is 10,000,000; give a shorter --duration"):
        kvsim.simulate(agents=[1, 64], duration=1e8)
