"""What a prompt hits of the answer before it, in each kind of deployment, and what outputs say of that."""

from dataclasses import replace

import pandas as pd
import pytest
from crowded import ROUND, Case, trace_of
from helpers import MIRROR, TIMING
from test_deployments import Layout

import kvsim
from kvsim.models.layout import CacheLayout
from kvsim.serving.engine.serve import serve
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload

BLOCK = 2
PROMPT_TOKENS = 4
WITH_ANSWER_TOKENS = 10
SCHEDULERS = [{}, {"engine": "sglang"}, {"drafts": 2, "accepted": "2.5"}]


def two_turns(second_prompt="abcdef", rest=0, between=()):
    """Return a case whose first prompt is "ab", and whose first answer has 7 tokens, so that "cde" can be cached."""
    requests = [(0, 1, 0, 0, "ab", 0, 7), *between, (100, 1, 0, 0, second_prompt, rest, 1)]
    return Case(trace_of(requests, BLOCK), ROUND, capacity=1000)


def last_request(case, **deployment):
    return Layout(case, links={"transfer_token_ps": 1}, **deployment).fast().requests[-1]


@pytest.mark.parametrize(
    ("second_prompt", "rest", "hit_tokens"),
    [
        ("abcdef", 0, WITH_ANSWER_TOKENS),
        ("abcde", 1, WITH_ANSWER_TOKENS),
        # It grew by a token less than the answer.
        ("abcde", 0, PROMPT_TOKENS),
        ("axcdef", 0, BLOCK),
    ],
)
def test_an_answer_comes_back_in_a_prompt_that_has_room_for_it(second_prompt, rest, hit_tokens):
    assert last_request(two_turns(second_prompt, rest)).hit_tokens == hit_tokens


@pytest.mark.parametrize("deployment", SCHEDULERS, ids=str)
def test_each_scheduler_reuses_answers_unless_told_not_to(deployment):
    assert last_request(two_turns(), **deployment).hit_tokens == WITH_ANSWER_TOKENS
    assert last_request(replace(two_turns(), output_reuse=False), **deployment).hit_tokens == PROMPT_TOKENS


@pytest.mark.parametrize(("engine", "transferred"), [("vllm", 12 - WITH_ANSWER_TOKENS), ("sglang", 12)])
def test_a_prefill_worker_computes_the_answer_again_but_need_not_send_it_to_vllm(engine, transferred):
    request = last_request(two_turns(), engine=engine, prefill=(1, 1, 100))
    assert (request.hit_tokens, request.transferred) == (PROMPT_TOKENS, transferred)


def test_vllms_host_memory_has_no_answers():
    timing = ROUND | {"host_token_ps": 1}
    crowding = [(50, 1, 1, 0, "uvwxyz", 0, 1)]
    request = last_request(replace(two_turns(between=crowding), capacity=6, host=100, timing=timing))
    assert request.hit_tokens == request.host_hit_tokens == PROMPT_TOKENS


@pytest.mark.parametrize(("window", "hit_tokens"), [(0, WITH_ANSWER_TOKENS), (3, BLOCK)])
@pytest.mark.parametrize("deployment", SCHEDULERS, ids=str)
def test_a_recurrent_model_resumes_after_the_answer_and_a_windowed_one_before_it(window, hit_tokens, deployment):
    case = replace(two_turns(), hybrid=replace(CacheLayout(1, 1, 1, 2, window), block_size=BLOCK))
    assert last_request(case, **deployment).hit_tokens == hit_tokens


def test_a_summary_hits_the_last_answer_and_turns_after_it_reuse_answers_again():
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    requests = [(100 * turn, 1, 0, 0, letters[: 4 * (turn + 1)], 0, 7) for turn in range(12)]
    workload = Workload(trace_of(requests, BLOCK)).within(80)
    jobs = serve(workload, Layout(Case(workload.trace, ROUND, capacity=1000)).built(), Load()).jobs
    assert workload.compacts.any()
    # A summary's prompt loses its end, so that there is room for its answer.
    expected = (jobs["prompt"][:-1] + 6).clip(max=jobs["prompt"][1:] - BLOCK)
    continues = ~workload.compacts[1:]
    assert jobs["hit_tokens"][1:][continues].tolist() == expected[continues].tolist()
    assert (jobs["hit_tokens"][workload.compacts] <= 4 * BLOCK).all()


def test_a_seat_hits_the_answers_of_its_own_play_alone():
    requests = Layout(two_turns(), agents=3).fast().requests
    hits_by_row = [{request.hit_tokens for request in requests if request.row == row} for row in (0, 1)]
    assert hits_by_row[0] == {0}
    # A seat may begin with the second turn.
    assert hits_by_row[1] - {0} == {WITH_ANSWER_TOKENS}


def seen_by_a_policy(case, before_seconds):
    """Return all that the policies of a case's caches are shown before that time."""
    seen = []

    class Witness(kvsim.Policy):
        def note(self, *facts):
            if self.cache.now < before_seconds:
                seen.append((self.cache.now, self.cache.used, self.cache.leaves, *facts))

        def on_arrival(self, request):
            self.note("arrival", request.index, request.hit_blocks, request.kept_blocks, request.leaf.id)

        def on_reuse(self, request, earlier, start, stop):
            self.note("reuse", request.index, earlier.index, start, stop)

        def on_resize(self, leaf, blocks):
            self.note("resize", leaf.id, blocks)

        def priority(self, leaf):
            self.note("leaf", leaf.id, leaf.size, leaf.depth, leaf.uses, leaf.hits, leaf.parent.id)
            return leaf.id * 7 % 5

    case.fast(policy=Witness)
    return seen


def test_cutting_a_trace_before_a_successor_changes_nothing_that_a_policy_saw():
    num_cuts = 0
    for seed in range(40):
        case = replace(Case.drawn(seed, tiers=seed % 2), closed=False)
        case = case.with_side_blocks(seed) if seed % 3 == 0 else case
        for row in Workload(case.trace).repeated_answer_end.nonzero()[0][-2:]:
            cut = replace(case, trace=case.trace.head(row))
            if Layout(cut).built().rejects(Workload(cut.trace)).all():
                continue
            seconds = case.trace.arrival[row] / 1e6
            assert seen_by_a_policy(cut, seconds) == seen_by_a_policy(case, seconds), (seed, row)
            num_cuts += 1
    assert num_cuts > 20


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("clients", [16, 32, 64, 128])
def test_hits_are_within_two_points_of_a_measured_servers(clients):
    folder = MIRROR.parent / "measured" / "chat-sweep"
    if not folder.exists():
        pytest.skip("needs measured/chat-sweep beside the folder that KVSIM_MIRROR names")
    measured = pd.read_csv(folder / "runs.csv", index_col="clients").loc[clients]
    table = kvsim.simulate(
        folder / f"clients-{clients}.csv",
        arrivals="closed",
        max_gap=0,
        model="llama-3.1-70b",
        weight_dtype="fp4",
        kv_dtype="fp8",
        gpu="b200",
        tensor_parallel_size=1,
        capacity=f"{measured.gpu_cache_tokens:.0f}-tokens",
        max_num_batched_tokens=8192,
        max_num_seqs=clients,
    )
    assert table.token_hit_rate.item() == pytest.approx(measured.hit, abs=0.02)


@pytest.mark.parametrize(
    ("command", "flags", "is_reused"),
    [
        ("simulate", ["--timing", TIMING], True),
        ("simulate", ["--timing", TIMING, "--no-output-reuse"], False),
        ("run", ["--policy", "lru"], False),
        ("run", ["--policy", "lru", "--output-reuse"], True),
    ],
)
def test_every_output_says_whether_answers_were_reused(command, flags, is_reused, cli, tmp_path):
    arguments = (command, "synthetic:sessions=3,requests=4", "--capacity", 9000, *flags)
    printed = " ".join(cli.output(*arguments, "--per-request", tmp_path / "requests.csv").split())
    assert ("answers reused" if is_reused else "answers not reused") in printed
    assert set(pd.read_csv(tmp_path / "requests.csv").output_reuse) == {is_reused}
    document = cli.json(*arguments)
    assert document["meta"]["output_reuse"] is document["results"][0]["output_reuse"] is is_reused


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sweep_keeps_cells_with_and_without_reuse_apart(tmp_path):
    grid = tmp_path / "grid.toml"
    settings = (
        f'command = "simulate"\ntraces = ["synthetic:sessions=3,requests=4"]\ntiming = "{TIMING}"\ncapacity = 9000\n'
    )
    grid.write_text(settings + "output_reuse = [true, false]\n")
    table = kvsim.sweep(grid, out=tmp_path / "grid.parquet", jobs=1).set_index("output_reuse")
    assert table.hit_tokens[True] > table.hit_tokens[False]
