"""A replay that caches answers too, against a reference that works a block at a time."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import write_lines

import kvsim
from kvsim.analysis.stack import lru_curve
from kvsim.errors import KvsimError
from kvsim.ingest._ids import Interner
from kvsim.models.layout import CacheLayout
from kvsim.policies import ONLINE
from kvsim.policy.loader import find_policy
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule
from kvsim.sizes import UNLIMITED
from kvsim.trace.builder import Builder
from kvsim.trace.trace import SECOND, Origin

BLOCK = 2


def conversations(seed):
    """Return (arrival, duration, agent, tokens of the prompt, tokens of the answer) for a few agents' turns."""
    draw = random.Random(seed)
    fresh = itertools.count(1)
    history = {agent: [0] * draw.choice([0, 3, 4]) for agent in range(4)}
    requests = []
    now = 0
    for _ in range(20):
        now += draw.choice([0, 1, 1, 3])
        agent = draw.randrange(4)
        # An agent's own token comes first, so that no two have the same answer after the same prompt.
        prompt = [*history[agent], *itertools.islice(fresh, draw.randint(1, 3))]
        answer = list(itertools.islice(fresh, draw.choice([1, 2, 5, 6])))
        requests.append((now, draw.choice([0, 1, 2, 9]), agent, prompt, answer))
        # An answer that is dropped is longer than the next turn, so that the lengths show it.
        history[agent] = prompt if len(answer) > 3 and draw.random() < 0.3 else prompt + answer
    return requests


def blocks_of(tokens):
    return [tuple(tokens[:stop]) for stop in range(BLOCK, len(tokens) + 1, BLOCK)]


def schedule_of(requests, **rules):
    builder = Builder()
    interner = Interner()
    ids = {}
    for builder.line, (arrival, duration, agent, prompt, answer) in enumerate(requests):
        chain = np.array([ids.setdefault(block, len(ids)) for block in blocks_of(prompt)], np.uint64)
        lane = interner.insert(0, chain)
        details = {"duration": duration * SECOND, "session": agent}
        builder.add(arrival * SECOND, (lane, len(chain)), len(prompt), len(answer), **details)
    return Schedule(builder.finish(interner, BLOCK, Origin("test", "test")), Rules(output_reuse=True, **rules))


class SlowLru:
    """An LRU cache that names each block by its tokens, and so needs no rule for which answers come back."""

    def __init__(self, requests, capacity):
        self.requests = requests
        self.capacity = capacity
        self.pins = Counter()
        self.idle = []
        self.kept = {}
        self.unanswered = set()

    def run(self):
        hits = []
        latest_of_agent = {}
        for index, (now, _, agent, prompt, _) in enumerate(self.requests):
            for end, earlier in sorted((sum(self.requests[other][:2]), other) for other in self.kept):
                if end <= now:
                    self.release(earlier)
            previous = latest_of_agent.get(agent)
            if previous is not None and set(self.answer_blocks(previous)) & set(blocks_of(prompt)):
                self.cache_answer(previous)
            latest_of_agent[agent] = index

            hits.append(len(list(itertools.takewhile({*self.pins, *self.idle}.__contains__, blocks_of(prompt)))))
            self.kept[index] = []
            if self.pin(index, blocks_of(prompt)):
                self.unanswered.add(index)
        return hits

    def answer_blocks(self, index):
        *_, prompt, answer = self.requests[index]
        return blocks_of(prompt + answer[:-1])[len(prompt) // BLOCK :]

    def pin(self, index, blocks):
        """Pin as many of the blocks as fit, and return whether all did."""
        fitting = list(blocks)
        while len({*self.pins, *fitting}) > self.capacity:
            fitting.pop()
        self.pins.update(fitting)
        self.kept[index] += fitting
        self.idle = [block for block in self.idle if block not in self.pins]
        del self.idle[: max(len(self.idle) + len(self.pins) - self.capacity, 0)]
        return fitting == blocks

    def cache_answer(self, index):
        if index in self.unanswered:
            self.unanswered.remove(index)
            self.pin(index, self.answer_blocks(index))

    def release(self, index):
        self.cache_answer(index)
        blocks = self.kept.pop(index)
        self.pins -= Counter(blocks)
        self.idle += [block for block in reversed(blocks) if block not in self.pins]


def hits_of(schedule, policy, capacity):
    return replay(schedule, find_policy(policy), capacity).hit_blocks.tolist()


@pytest.mark.parametrize("capacity", [6, 15, 30, UNLIMITED])
def test_lru_equals_the_reference(capacity):
    for seed in range(100):
        requests = conversations(seed)
        result = replay(schedule_of(requests), find_policy("lru"), capacity)
        assert result.hit_blocks.tolist() == SlowLru(requests, capacity).run(), seed
        assert result.references_left == 0


def test_the_ceiling_and_the_curve_of_lru_count_answers():
    for seed in range(30):
        schedule = schedule_of(conversations(seed), hold="none")
        assert schedule.ceiling_blocks.tolist() == hits_of(schedule, "lru", UNLIMITED)
        assert schedule.ceiling_blocks.sum() > schedule.trace.chains.reuse.seen_blocks.sum()
        for capacity in (5, 20, 40):
            assert lru_curve(schedule).hit_blocks(capacity) == sum(hits_of(schedule, "lru", capacity)), seed


@pytest.mark.parametrize("policy", ONLINE)
def test_no_policy_beats_belady(policy):
    for seed in range(20):
        schedule = schedule_of(conversations(seed))
        for capacity in (12, 30):
            assert sum(hits_of(schedule, policy, capacity)) <= sum(hits_of(schedule, "belady", capacity)), seed


def seen_before_arrival(requests, index):
    """Return all that a policy is shown until the release that is the last before a request arrives."""
    seen = []

    class Witness(kvsim.Policy):
        def on_arrival(self, request):
            seen.append(("arrival", request.index, request.kept_blocks, request.leaf.id, self.cache.used))

        def on_release(self, request):
            seen.append(("release", request.index, request.kept_blocks, request.leaf.id, self.cache.used))

        def priority(self, leaf):
            seen.append(("leaf", leaf.id, leaf.size, leaf.depth, leaf.uses, leaf.parent.id))
            return leaf.id * 7 % 5

    replay(schedule_of(requests), find_policy(Witness), 25, requests=index + 1)
    return seen[: 1 + next(place for place, call in enumerate(seen) if call[:2] == ("arrival", index))]


def test_a_policy_cannot_tell_whether_an_answer_will_come_back():
    for seed in range(40):
        requests = conversations(seed)
        index = 5 + seed % 14
        assert seen_before_arrival(requests[: index + 1], index) == seen_before_arrival(requests, index), seed


def test_a_policy_cannot_tell_how_long_an_answer_is_while_it_is_written():
    short, long = ([(0, 9, 0, [1, 2, 3], [4] * length), (1, 0, 1, [5, 6], [7])] for length in (1, 20))
    assert seen_before_arrival(short, 1) == seen_before_arrival(long, 1)


@pytest.mark.parametrize(("window", "hit_blocks"), [(0, 5), (3, 2)])
def test_a_recurrent_state_is_kept_at_the_end_of_an_answer_and_a_window_is_not(window, hit_blocks):
    tokens = list(range(14))
    requests = [(0, 1, 0, tokens[:5], tokens[5:11]), (5, 1, 0, tokens, [99])]
    layout = replace(CacheLayout(1, 1, 1, 2, window), block_size=BLOCK)
    assert hits_of(schedule_of(requests, layout=layout), "lru", UNLIMITED) == [0, hit_blocks]


def chat_table(path, cached_tokens):
    """Write two turns, the second of which reports these hits. Its prompt holds the first's 320 tokens of answer."""
    turns = [(0, 640, 0), (60, 1000, cached_tokens)]
    columns = {"session_id": "s", "completion_tokens": 321}
    rows = [{"time_s": time, "prompt_tokens": tokens, "cached_tokens": hit, **columns} for time, tokens, hit in turns]
    return write_lines(path, rows)


@pytest.mark.parametrize(
    ("cached_tokens", "flags", "is_reused"),
    [(640, [], False), (960, [], True), (640, ["--output-reuse"], True), (960, ["--no-output-reuse"], False)],
)
def test_a_replay_reuses_answers_if_told_to_or_if_the_log_shows_it(cached_tokens, flags, is_reused, tmp_path, cli):
    path = chat_table(tmp_path / "chat.jsonl", cached_tokens)
    document = cli.json("run", path, "--policy", "lru", "--capacity", "inf", *flags)
    (row,) = document["results"]
    assert document["meta"]["output_reuse"] is row["output_reuse"] is is_reused
    assert row["hit_tokens"] == (960 if is_reused else 640)
    assert row["recomputed_tokens"] == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_answers_cannot_follow_a_part_filled_block_that_is_kept(tmp_path):
    path = chat_table(tmp_path / "chat.jsonl", 960)
    assert not kvsim.run(path, capacity=math.inf, partial_block="keep").attrs["output_reuse"]
    with pytest.raises(KvsimError, match="cannot go with --partial-block keep"):
        kvsim.run(path, partial_block="keep", output_reuse=True)
