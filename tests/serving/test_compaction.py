"""Agents that reach the context limit."""

import numpy as np
import pytest
from crowded import Case, trace_of

import kvsim
from kvsim.serving.workload.workload import Workload

SIZE, LIMIT = 4, 160
SYSTEM = "SYSTEM"


def conversations(turns, sessions=2, system=SYSTEM, output=3):
    """Each turn adds three blocks."""
    return [
        (10 * turn + session, 1, session, 0, system + "abcdef"[session] * 3 * (turn + 1), 1, output)
        for turn in range(turns)
        for session in range(sessions)
    ]


def compacted(requests, limit=LIMIT):
    return Workload(trace_of(requests, SIZE)).within(limit)


def test_an_agent_keeps_the_shared_head_pays_one_miss_and_grows_again():
    found = compacted(conversations(30))
    own = found.trace.session == 1
    blocks, seen, compacts = found.chains.length[own], found.chains.reuse.seen_blocks[own], found.compacts[own]
    assert np.flatnonzero(compacts).tolist() == [11, 21]
    # The summary is an eighth of the context.
    assert (blocks[compacts].tolist(), seen[compacts].tolist()) == ([6 + 5] * 2, [6] * 2)
    assert (blocks - seen)[~compacts].tolist() == [3] * 28
    assert found.tokens.max() <= LIMIT and not found.cut_short.any()


def test_where_sessions_share_nothing_the_opening_prompt_is_the_head():
    found = compacted(conversations(14, sessions=1))
    assert found.chains.reuse.seen_blocks[found.compacts].tolist() == [9]


def test_a_side_call_and_a_rewritten_last_block_cause_no_second_compaction():
    requests = conversations(13, sessions=1)
    last = requests[-1][4]
    requests += [(200, 1, 0, 0, "xy", 0, 1), (210, 1, 0, 0, last[:-1] + "zzz", 0, 1)]
    found = compacted(requests)
    assert found.compacts.sum() == 1 and found.chains.length[-2] == 2
    assert found.chains.length[-1] - found.chains.reuse.seen_blocks[-1] == 3


def test_a_prompt_that_is_rewritten_from_its_top_is_a_miss_and_no_compaction():
    requests = conversations(13, sessions=1)
    found = compacted([*requests, (200, 1, 0, 0, "x" + requests[-1][4], 0, 1)])
    assert found.compacts.sum() == 1
    assert (found.chains.length[-1], found.chains.reuse.seen_blocks[-1]) == (found.chains.length[-2] + 1, 0)


def test_an_answer_that_cannot_fit_is_cut_at_the_limit():
    found = compacted([(0, 1, 0, 0, "ab", 1, 500)])
    assert (found.trace.output_tokens.tolist(), found.cut_short.tolist()) == ([LIMIT - 9], [True])
    assert not found.compacts.any()


@pytest.mark.parametrize("seed", range(150))
def test_everything_fits_and_nothing_is_taken_from_the_future(seed):
    trace, limit = Case.drawn(seed).trace, 2 + seed % 30
    whole, count = Workload(trace).within(limit), len(trace) // 2
    assert whole.tokens[trace.input_tokens > 0].max() <= limit
    assert ((whole.trace.input_tokens > 0) == (trace.input_tokens > 0)).all()
    start = Workload(trace.head(count)).within(limit)
    assert start.trace.input_tokens.tolist() == whole.trace.input_tokens[:count].tolist()
    assert start.chains.reuse.seen_blocks.tolist() == whole.chains.reuse.seen_blocks[:count].tolist()


ON_A_GPU = {"model": "qwen3-32b", "gpu": "h200", "agents": 2, "duration": 3000}


def test_by_default_the_models_context_is_the_limit_and_agents_compact():
    trace = kvsim.load(sessions=30)
    assert trace.input_tokens.max() > 40_960
    found = kvsim.simulate(trace, **ON_A_GPU)
    served = found.per_request()
    assert (served["input_tokens"] + served["output_tokens"]).max() <= found.attrs["max_model_len"] == 40_960
    assert (found["rejected"][0], found["compacted"][0] > 0) == (0, True)
    assert any("summary of 4,096 tokens" in each for each in found.attrs["assumptions"])


@pytest.mark.filterwarnings("ignore:.*rejected")
@pytest.mark.parametrize(
    ("flags", "rejects"),
    [
        ({"max_model_len": 20_000}, True),
        ({"overlong": "reject"}, True),
        ({"max_model_len": 20_000, "overlong": "compact"}, False),
    ],
    ids=str,
)
def test_a_limit_that_is_given_rejects_unless_told_otherwise(flags, rejects):
    found = kvsim.simulate(kvsim.load(sessions=30), **ON_A_GPU, **flags)
    assert (found["rejected"][0] > 0, found["compacted"][0] > 0) == (rejects, not rejects)
