"""The mirror names exactly the blocks that its policy evicts, also once it has begun to forget."""

import math
import random

import pytest
from toy_engine import ToyEngine, Turn, make_tracker, turns

import kvsim
from kvsim.policy.loader import builtin, named_policies
from kvsim.vllm.counters import Metric

CAPACITY = 150
ONLINE_POLICIES = [name for name in named_policies() if not builtin(name).offline]


class ImitatesLru(kvsim.Policy):
    def priority(self, leaf):
        return leaf.recency


@pytest.mark.parametrize("policy", [name for name in ONLINE_POLICIES if name != "lru"])
def test_the_engine_holds_what_the_policy_kept(policy):
    tracker, _ = make_tracker(policy, capacity=CAPACITY)
    engine = ToyEngine(tracker)
    hits, mirror_hits = engine.serve(turns(300))
    assert hits == mirror_hits
    assert engine.num_own_victims == 0


@pytest.mark.parametrize("horizon_requests", [4, 20, 400])
@pytest.mark.parametrize("policy", ["lru", ImitatesLru])
def test_lru_loses_nothing_at_any_horizon(policy, horizon_requests):
    plain, _ = make_tracker(capacity=CAPACITY)
    expected, _ = ToyEngine(plain, obeys=False).serve(turns(3000))
    tracker, counts = make_tracker(policy, capacity=CAPACITY, horizon_requests=horizon_requests)
    hits, mirror_hits = ToyEngine(tracker).serve(turns(3000))
    assert hits == expected
    # A short horizon forgets blocks that the engine still holds.
    assert (mirror_hits == hits) == (horizon_requests == 400)
    assert counts[Metric.POLICY_FAILURES] == 0


@pytest.mark.parametrize("policy", ONLINE_POLICIES)
def test_no_built_in_policy_fails_past_a_short_horizon(policy):
    tracker, counts = make_tracker(policy, capacity=CAPACITY, horizon_requests=24)
    engine = ToyEngine(tracker)
    generator = random.Random(0)
    # This one outlasts the horizon many times over.
    endless, _, _ = engine.start(next(turns(1, seed=1)))
    for turn in turns(600):
        _, num_hit, num_mirror_hit = engine.start(turn)
        assert num_mirror_hit <= num_hit
        if len(engine.running) > 3:
            engine.finish(generator.choice([request_id for request_id in engine.running if request_id != endless]))
    for request_id in list(engine.running):
        engine.finish(request_id)
    assert counts[Metric.POLICY_FAILURES] == 0
    assert tracker.gpu.available == CAPACITY


def test_what_a_policy_can_ask_about_past_the_horizon():
    seen = []

    class Asks(kvsim.Policy):
        def on_arrival(self, request):
            seen.append((request.index, request.agent, request.turn, request.leaf.id))

        def priority(self, leaf):
            return leaf.last.previous.arrival if leaf.turn else 0

    tracker, counts = make_tracker(Asks, capacity=CAPACITY, horizon_requests=40)
    engine = ToyEngine(tracker)
    rare = Turn([b"rare block"], 1, "rare")
    engine.serve([rare, rare, *turns(2000), rare])
    indices, agents, turn_numbers, node_ids = zip(*seen, strict=True)
    assert counts[Metric.POLICY_FAILURES] == 0
    assert list(indices) == list(range(2003))
    # An agent that was silent for longer than the horizon is a new one, and nodes' numbers are used again.
    assert (agents[1], turn_numbers[1]) == (agents[0], 1)
    assert (agents[-1], turn_numbers[-1]) == (max(agents), 0)
    assert max(node_ids) < 500


def test_what_the_queue_needs_equals_a_scan_past_the_horizon():
    queue = []
    admitted = []
    turn_of = {}
    answers = []

    def scan(leaf):
        owner = admitted[leaf.last.index]
        blocks = set(turn_of[owner].hashes[leaf.start : leaf.depth])
        if owner in queue and leaf.start >= turn_of[owner].num_prompt_blocks:
            # Only a preempted request itself can find its output.
            needed = [len(blocks) if entry is owner else 0 for entry in queue]
        else:
            needed = [len(blocks & set(turn.hashes[: turn.num_prompt_blocks])) for turn in map(turn_of.get, queue)]
        return next((place for place, count in enumerate(needed) if count), math.inf), max(needed, default=0)

    class Checking(kvsim.Policy):
        def choose(self):
            answers.extend(((leaf.needed_after, leaf.needed_blocks), scan(leaf)) for leaf in self.cache.all_leaves())
            return self.cache.first(0)

    tracker, counts = make_tracker(Checking, capacity=80, horizon_requests=16)
    mirror = tracker.gpu
    generator = random.Random(0)
    for new_turn in turns(1000):
        queue.append(mirror.add(new_turn.hashes, new_turn.num_prompt_blocks, new_turn.input_tokens))
        turn_of[queue[-1]] = new_turn
        while len(queue) > 8:
            entry = generator.choice(queue)
            hashes = turn_of[entry].hashes
            admitted.append(entry)
            mirror.hold(entry, len(hashes), len(hashes), len(hashes))
            queue.remove(entry)
            if generator.random() < 0.2:
                queue.insert(0, entry)
                mirror.preempt(entry, hashes, 1)
            else:
                mirror.finish(entry, hashes, 1)
    assert counts[Metric.POLICY_FAILURES] == 0
    assert all(answer == expected for answer, expected in answers)
    assert sum(num_blocks > 0 for (_, num_blocks), _ in answers) > 300


def test_asking_about_a_forgotten_request_is_a_failure_that_names_the_horizon(caplog):
    class KeepsFirst(kvsim.Policy):
        def on_arrival(self, request):
            assert self.cache.request(0).arrival >= 0

    tracker, counts = make_tracker(KeepsFirst, capacity=CAPACITY, horizon_requests=40)
    ToyEngine(tracker).serve(turns(300))
    assert counts[Metric.POLICY_FAILURES] == 1
    assert "request 0 is past the horizon" in caplog.text


def test_missed_blocks_also_end_the_horizon():
    tracker, _ = make_tracker(ImitatesLru, capacity=10**6, horizon_blocks=100)
    first = Turn([b"the first block"], 1, None)
    hits, mirror_hits = ToyEngine(tracker).serve([first, *turns(300), first])
    assert (hits[-1], mirror_hits[-1]) == (1, 0)


@pytest.mark.parametrize(
    "hook",
    ["priority", "queue", "choose", "keep_evicting", "lifetime", "on_reuse", "on_arrival", "on_release", "on_evict"],
)
def test_a_policy_that_fails_in_any_hook_is_logged_once_and_replaced_by_lru(hook, caplog):
    def fail_later(self, *arguments):
        if self.cache.now > 1000:
            raise SystemExit("out of ideas")
        return getattr(kvsim.Policy, hook)(self, *arguments)

    tracker, counts = make_tracker(type("Failing", (kvsim.Policy,), {hook: fail_later}), capacity=CAPACITY)
    hits, mirror_hits = ToyEngine(tracker).serve(turns(400))
    plain, _ = make_tracker(capacity=CAPACITY)
    assert hits == ToyEngine(plain).serve(turns(400))[0]
    assert mirror_hits[-100:] == hits[-100:]
    assert counts[Metric.POLICY_FAILURES] == 1
    (record,) = caplog.records
    assert f"failed in {hook}()" in record.message
    assert 'raise SystemExit("out of ideas")' in record.message


def test_two_answers_that_begin_alike_are_both_found():
    tracker, _ = make_tracker(ImitatesLru, capacity=CAPACITY)
    prompt, opening, first, second, follow_up = (name.encode() * 8 for name in "abcde")
    hits, mirror_hits = ToyEngine(tracker).serve(
        [
            Turn([prompt, opening, first], 1, None),
            Turn([prompt, opening, second], 1, None),
            Turn([prompt, opening, first, follow_up], 4, None),
            Turn([prompt, opening, second], 3, None),
        ]
    )
    assert hits == mirror_hits == [0, 1, 3, 3]


def test_blocks_whose_ids_collide_do_no_damage():
    generator = random.Random(0)
    tracker, counts = make_tracker(ImitatesLru, capacity=40, horizon_requests=12)
    mirror = tracker.gpu
    for _ in range(3000):
        hashes = [bytes([generator.randrange(4)]) * 8 for _ in range(generator.randint(0, 12))]
        entry = mirror.add(hashes, generator.randint(0, len(hashes)), 1)
        mirror.hold(entry, len(hashes), len(hashes), 0)
        mirror.finish(entry, hashes, 1)
    assert counts[Metric.POLICY_FAILURES] == 0
    assert mirror.available == 40
