"""`--agents`: a steady closed loop."""

import numpy as np
import pytest
import slow_engine
from crowded import ROUND, Case, trace_of

from kvsim.errors import KvsimError
from kvsim.serving.engine.serve import serve
from kvsim.serving.measures import measure
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload

SECOND = 1_000_000


def seated(case, agents, duration, max_gap=300, warmup=0, seed=0, **rules):
    load = Load(True, 1, max_gap, agents, duration, warmup)
    served = serve(Workload(case.trace), case.engine(**rules), load, seed)
    return served.jobs, measure(served)


def copy_of(chain, play, session, owner, latest, own_copies):
    """A copy of a block is the copies down to it. One that nobody has made yet is the trace's own."""
    if chain and (play, chain[-1]) not in own_copies:
        if owner[chain[-1]] == session:
            latest[chain[-1]] = (
                *copy_of(chain[:-1], play, session, owner, latest, own_copies),
                f"{chain[-1]} of {play}",
            )
        own_copies[play, chain[-1]] = latest.get(chain[-1], chain)
    return own_copies[play, chain[-1]] if chain else ()


@pytest.mark.parametrize("seed", range(40))
def test_the_plain_engine_agrees_once_it_is_told_which_sessions_were_drawn(seed):
    case, end = Case.drawn(seed, tiers=True), 150
    jobs, _ = seated(case, 3, end, max_gap=4, seed=seed)
    recorded = slow_engine.jobs_of(case.trace)
    slow_engine.close_the_loop(recorded, 4 * SECOND)
    owner = {block: job.session for job in reversed(recorded) for block in job.chain}
    # A play sends anew what its session was the first to send, and takes the latest copy of the rest.
    latest, own_copies, chains = {}, {}, {}
    for play, row in zip(jobs["session"].tolist(), jobs["row"].tolist(), strict=True):
        chains[play, row] = copy_of(recorded[row].chain, play, recorded[row].session, owner, latest, own_copies)

    plain, name_of = [], {}
    for seat in range(3):
        own, before = jobs[jobs["play"] == seat], []
        for play in dict.fromkeys(own["session"].tolist()):
            first = recorded[own["row"][own["session"] == play].min()]
            session = [job for job in recorded if job.session == first.session]
            assert not before or first is session[0], "only a seat's first session starts midway"
            copies = {}
            for job in session[session.index(first) :]:
                chain = chains.get((play, job.index), ())
                copy = copies[job.index] = slow_engine.Job((seat, job.index), 0, chain, job.prompt, job.output)
                copy.predecessors = [copies[each.index] for each in job.predecessors if each.index in copies]
                copy.previous = copies.get(job.previous.index) if job.previous else None
                copy.wait = job.wait
                if not copy.predecessors:
                    copy.predecessors = before
                    copy.arrival = copy.wait = min(job.arrival - first.arrival, 4 * SECOND)
                name_of[play, job.index] = copy
            before = list(copies.values())
            plain += before
    sizes = case.capacity, case.host, case.disk, case.budget, case.seqs
    replica = slow_engine.SlowReplica(slow_engine.PlainLru, case.trace.block_size, case.timing, *sizes)
    slow_engine.simulate(
        sorted(plain, key=lambda job: (job.arrival, job.index)), [replica], None, case.max_model_len or np.inf
    )

    for job in jobs:
        copy = name_of[job["session"], job["row"]]
        finish = copy.finish if copy.finish and copy.finish < end * SECOND else -1
        assert (job["arrival"], job["finish"]) == (copy.arrival, finish)
    assert sum(copy.arrival < end * SECOND for copy in plain) == len(jobs)


def test_a_play_shares_what_sessions_share_and_sends_the_rest_anew():
    requests = [(0, 0, 0, 0, "sab", 1, 1), (0, 0, 1, 0, "sc", 1, 1)]
    jobs, _ = seated(Case(trace_of(requests, 2), ROUND, capacity=100), 1, 20)
    assert set(jobs["row"]) == {0, 1} and jobs["hit_tokens"][1:].tolist() == (2 * jobs["row"][1:]).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_no_play_of_a_request_hits_more_than_the_trace_could(seed):
    case = Case.drawn(seed)
    alone = np.arange(len(case.trace), dtype=np.int32)
    case.trace = case.trace.take(slice(None), session=alone, agent=alone, session_start=case.trace.arrival)
    case.capacity, case.max_model_len, case.budget = 10**6, None, 100
    jobs, _ = seated(case, 1, 2000)
    ceiling = case.trace.whole_chains.reuse.seen_blocks[jobs["row"]] * case.trace.block_size
    assert (jobs["hit_tokens"] <= ceiling).all()
    assert jobs["hit_tokens"].sum() >= 0.4 * ceiling.sum()


def test_a_seat_does_the_same_work_whatever_the_set_up_and_however_many_seats():
    case = Case.drawn(3)
    case.capacity, case.max_model_len = 100, None
    alone, _ = seated(case, 1, 3000)
    case.seqs, case.replicas = 1, 2
    crowded, _ = seated(case, 5, 3000)

    def sessions(jobs):
        own = jobs[jobs["play"] == 0]
        return case.trace.session[own["row"][np.unique(own["session"], return_index=True)[1]]].tolist()

    assert sessions(alone)[:8] == sessions(crowded)[:8] != sessions(seated(case, 1, 3000, seed=1)[0])[:8]


def test_a_session_that_would_be_wholly_rejected_is_never_drawn():
    requests = [(0, 0, 0, 0, "abcdef", 0, 1), (0, 0, 1, 0, "a", 0, 1), (9, 0, 1, 0, "abcdef", 0, 1)]
    jobs, measures = seated(Case(trace_of(requests, 2), ROUND, capacity=3), 2, 200)
    assert set(jobs["row"]) == {1, 2} and measures.rejected > 0


def test_a_starved_request_counts_at_its_wait_so_far():
    def never(waiting, replica):
        return replica.now + 1000

    _, measures = seated(Case(trace_of([(0, 0, 0, 0, "a", 0, 1)], 2), ROUND, capacity=9), 2, 50, admission=never)
    assert (measures.requests, measures.unfinished, measures.requests_per_hour) == (2, 2, 0)
    assert measures.p50_ttft_seconds == measures.max_ttft_seconds == 50


def test_a_request_that_is_starved_from_the_warm_up_on_counts_too():
    def all_but_the_first(waiting, replica):
        return next((each for each in waiting if each.index), replica.now + 1000)

    case = Case(trace_of([(0, 0, 0, 0, "a", 0, 1)], 2), ROUND, capacity=9)
    _, measures = seated(case, 2, 50, warmup=10, admission=all_but_the_first)
    assert (measures.p50_ttft_seconds, measures.max_ttft_seconds) == (1, 60)


def test_an_engine_that_is_quicker_than_expected_is_stopped_long_before_the_limit(monkeypatch):
    monkeypatch.setattr("kvsim.serving.engine.serve.MAX_SIMULATED_REQUESTS", 3_000_000)
    case = Case(trace_of([(0, 0, 0, 0, "a", 0, 1)], 2), ROUND | {"step_ps": 10**6}, capacity=9)
    routed = []

    def count(request, replicas):
        routed.append(None)
        return 0

    with pytest.raises(KvsimError, match="shorter --duration"):
        seated(case, 2, 1e6, router=count)
    assert len(routed) < 50_000


def test_measures_cover_only_the_time_after_the_warm_up():
    _, measures = seated(Case(trace_of([(0, 0, 0, 0, "a", 0, 7)], 2), ROUND, capacity=9), 1, 70, warmup=10)
    assert (measures.requests, measures.steps, measures.busy_share) == (10, 70, 1)
    assert measures.requests_per_hour == pytest.approx(3600 / 7)
    assert (measures.mean_ttft_seconds, measures.mean_tpot_seconds) == (1, 1)


def test_doubling_the_time_gives_what_the_longer_time_would_have():
    case = Case.drawn(5)
    doubled = serve(Workload(case.trace), case.engine(), Load(True, 1, 300, 4, 100, 25, least_requests=150))
    assert doubled.load.duration > 100 and measure(doubled).requests >= 150
    _, plain = seated(case, 4, doubled.load.duration, warmup=doubled.load.duration / 4)
    assert vars(measure(doubled)) | {"simulate_seconds": 0} == vars(plain) | {"simulate_seconds": 0}
