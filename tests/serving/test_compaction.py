"""Agents that reach the context limit."""

from dataclasses import replace

import numpy as np
import pytest
from crowded import ROUND, Case, trace_of

import kvsim
from kvsim.serving.engine.serve import serve
from kvsim.serving.measures import measure, per_request
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.trace import SECOND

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
    own = (found.trace.session == 1) & ~found.trace.is_summary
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
    assert whole.tokens[whole.trace.input_tokens > 0].max() <= limit
    assert ((whole.trace.input_tokens > 0)[~whole.trace.is_summary] == (trace.input_tokens > 0)).all()
    start = Workload(trace.head(count)).within(limit)
    rows = len(start.trace)
    assert rows == count + start.trace.is_summary.sum()
    for column in ("input_tokens", "output_tokens", "is_summary"):
        assert getattr(start.trace, column).tolist() == getattr(whole.trace, column)[:rows].tolist()
    assert start.chains.reuse.seen_blocks.tolist() == whole.chains.reuse.seen_blocks[:rows].tolist()


def test_a_summary_is_asked_of_the_cached_context_just_before_each_compacted_request():
    found = compacted(conversations(30))
    summaries = np.flatnonzero(found.trace.is_summary)
    assert (summaries + 1).tolist() == np.flatnonzero(found.compacts).tolist() and len(summaries) == 4
    assert found.trace.output_tokens[summaries].tolist() == [20] * 4
    assert found.trace.input_tokens[summaries].tolist() == [LIMIT - 20] * 4
    assert found.chains.reuse.seen_blocks[summaries].tolist() == [(LIMIT - 20) // SIZE] * 4


def test_a_summary_shows_nothing_of_how_its_request_will_end():
    trace = trace_of(conversations(13, sessions=1), SIZE)
    told = trace.take(slice(None), stop=np.ones(13, np.int8), tool=np.ones(13, np.int32), hint=np.full(13, 9.0))
    found = Workload(told).within(LIMIT).trace
    assert [getattr(found, name)[found.is_summary].tolist() for name in ("stop", "tool", "hint")] == [[0]] * 3


def served_in_steps_of_a_second(requests, load):
    workload = compacted(requests)
    return serve(workload, Case(workload.trace, ROUND, capacity=1000).engine(), load)


@pytest.mark.parametrize(("closed", "asked_at"), [(False, 110), (True, 132)])
def test_a_compacted_request_waits_for_its_summary(closed, asked_at):
    served = served_in_steps_of_a_second(conversations(13, sessions=1), Load(closed))
    requests, measures = per_request(served), measure(served)
    assert requests["request"].tolist() == list(range(13))
    assert requests["summary_tokens"].tolist() == [0] * 11 + [20, 0]
    times = [requests[name][11] / SECOND for name in ("arrival_us", "summary_us", "scheduled_us", "first_token_us")]
    assert times == [asked_at, 19, asked_at + 20, asked_at + 21]
    assert (measures.requests, measures.compacted, measures.summary_tokens) == (13, 1, 20)
    assert measures.input_tokens == requests["input_tokens"].sum()
    # The summary's prefill and its own.
    assert measures.max_ttft_seconds == 2
    assert measures.mean_summary_seconds == 19
    assert measures.mean_ttft_with_summaries_seconds == pytest.approx((12 + 21) / 13)


def test_a_subagent_does_not_wait_for_the_summary_of_another():
    subagent = [(109.5, 1, 0, 1, "x", 1, 1), (110.6, 1, 0, 1, "xy", 1, 1)]
    requests = per_request(served_in_steps_of_a_second(conversations(12, sessions=1) + subagent, Load(closed=True)))
    assert requests["summary_tokens"][12] == 20
    assert requests["finish_us"][13] < requests["scheduled_us"][12]


def test_a_request_whose_summary_outlasts_the_simulation_counts_at_its_wait_so_far():
    ended_in_a_summary = 0
    for duration in range(150, 350, 7):
        load = Load(closed=True, max_gap=300, agents=1, duration=duration)
        served = served_in_steps_of_a_second(conversations(13, sessions=1), load)
        last = served.jobs[-1]
        if served.trace.is_summary[last["row"]] and last["first_token"] >= 0:
            ended_in_a_summary += 1
            requests, measures = per_request(served), measure(served)
            assert (requests["request"][-1], requests["first_token_us"][-1]) == (11, -1)
            assert requests["summary_us"][-1] == duration * SECOND - last["first_token"]
            assert (measures.requests, measures.unfinished) == (len(requests["request"]), 1)
    assert ended_in_a_summary


@pytest.mark.parametrize("agents", [None, 3])
def test_in_any_case_a_request_is_sent_as_its_summary_finishes_and_is_counted_once(agents):
    summaries = 0
    for seed in range(100):
        case = replace(Case.drawn(seed, tiers=True, replicas=True), capacity=100, max_model_len=8 + seed % 20)
        workload = Workload(case.trace).within(case.max_model_len)
        load = Load(True, max_gap=3, agents=agents, duration=300) if agents else Load(case.closed)
        served = serve(workload, case.engine(router="dynamo"), load, seed)
        arrivals = {(job["agent"], job["row"]): job["arrival"] for job in served.jobs}
        is_summary = workload.trace.is_summary[served.jobs["row"]]
        for job in served.jobs[is_summary]:
            assert arrivals.get((job["agent"], job["row"] + 1), -1) == job["finish"], seed
            summaries += 1
        unsent = np.count_nonzero(served.jobs["finish"][is_summary] < 0)
        assert measure(served).requests == (np.count_nonzero(~is_summary) + unsent if agents else len(case.trace))
        if not load.closed:
            requests = per_request(served)
            assert (requests["arrival_us"] == case.trace.arrival[requests["request"]]).all(), seed
    assert summaries > 100


ON_A_GPU = {"model": "qwen3-32b", "gpu": "h200", "agents": 2, "duration": 3000}


def test_by_default_the_models_context_is_the_limit_and_agents_compact():
    trace = kvsim.load(sessions=30)
    assert trace.input_tokens.max() > 40_960
    found = kvsim.simulate(trace, **ON_A_GPU)
    served = found.per_request()
    assert (served["input_tokens"] + served["output_tokens"]).max() <= found.attrs["max_model_len"] == 40_960
    assert (found["rejected"][0], found["compacted"][0] > 0) == (0, True)
    assert any("summary of 4,096 tokens" in each for each in found.attrs["assumptions"])
    assert found["summary_tokens"][0] > 0 and set(served["summary_tokens"]) == {0, 4096}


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
