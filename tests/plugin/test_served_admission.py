"""Admission rules go on working when clients abort, and are replaced by the order of arrival when they fail."""

import math
import random
from operator import attrgetter

import pytest
from toy_engine import BLOCK_SIZE, make_tracker, turns

import kvsim
from kvsim.policy.loader import named_policies
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm import admission as served_admission
from kvsim.vllm.counters import Metric


class KeepsBooks(kvsim.Admission):
    """Last in, first out, with no `on_abort`."""

    def __init__(self):
        self.stack = []
        self.running = set()

    def on_arrival(self, request, replica):
        self.stack.append(request)

    def choose(self, waiting, replica):
        assert self.stack == waiting
        return self.stack[-1]

    def on_start(self, request, replica):
        self.running.add(self.stack.pop())

    def on_finish(self, request, replica):
        self.running.remove(request)


def serve_with_aborts(tracker, num_requests):
    """Serve two requests at a time, and abort some that wait and some that run. Return how many ended in each way."""
    generator = random.Random(0)
    pending = list(turns(num_requests))
    waiting = {}
    running = {}
    ends = {"finished": 0, "aborted": 0}

    def end(requests, output_tokens):
        request_id = generator.choice(list(requests))
        tracker.finish(request_id, requests.pop(request_id).hashes, 0, output_tokens)
        ends["finished" if output_tokens else "aborted"] += 1

    while pending or waiting or running:
        tracker.advance(tracker.now_us + generator.randrange(1, 10**7))
        if pending and generator.random() < 0.6:
            request_id = str(num_requests - len(pending))
            turn = waiting[request_id] = pending.pop(0)
            tracker.enqueue(tracker.add(request_id, turn.hashes, turn.input_tokens, turn.claims))
        if running and generator.random() < 0.5:
            end(running, generator.choice([0, 5, 5]))
        if pending and waiting and generator.random() < 0.2:
            end(waiting, 0)
        if waiting and len(running) < 2:
            chosen = tracker.admission.choose()
            if tracker.admission.has_failed:
                chosen = tracker.requests[next(iter(waiting))]
            if chosen is not None:
                turn = running[str(chosen.index)] = waiting.pop(str(chosen.index))
                tracker.hold(chosen, turn.input_tokens, len(turn.hashes), turn.input_tokens)
                chosen.hit_tokens = chosen.entry.num_hit * BLOCK_SIZE
                tracker.admission.start(chosen)
    return ends


@pytest.mark.parametrize("rule", [*named_policies(contract=ADMISSION), KeepsBooks])
def test_every_request_that_is_not_aborted_finishes(rule):
    tracker, counts = make_tracker(admission=rule, capacity=100, horizon_requests=40)
    ends = serve_with_aborts(tracker, 400)
    assert counts[Metric.ADMISSION_FAILURES] == 0
    assert min(ends.values()) > 30
    assert sum(ends.values()) == 400


def test_a_rule_that_never_chooses_aborted_requests_is_started_afresh(monkeypatch):
    monkeypatch.setattr(served_admission, "MAX_ABANDONED", 5)
    longest_queue = []

    class Measured(KeepsBooks):
        def choose(self, waiting, replica):
            longest_queue.append(len(waiting) - replica.waiting)
            return super().choose(waiting, replica)

    tracker, counts = make_tracker(admission=Measured, capacity=100)
    serve_with_aborts(tracker, 400)
    assert counts[Metric.ADMISSION_FAILURES] == 0
    assert max(longest_queue) == 4


@pytest.mark.parametrize(
    ("rule", "speed"), [("session-gate", "gate.seconds_per_token"), ("working-set", "seconds_per_work")]
)
def test_a_request_aborted_in_its_prefill_teaches_no_speed(rule, speed):
    tracker, _ = make_tracker(admission=rule, capacity=100)
    turn = next(turns(1))
    tracked = tracker.add("0", turn.hashes, turn.input_tokens, turn.claims)
    tracker.enqueue(tracked)
    tracker.admission.start(tracker.admission.choose())
    tracker.finish("0", turn.hashes, 0, 0)
    assert attrgetter(speed)(tracker.admission._caller.rule) == math.inf


@pytest.mark.parametrize(
    ("choose", "cause"),
    [
        (lambda waiting, replica: 1 / 0, "ZeroDivisionError"),
        (lambda waiting, replica: "the first", "it must return a waiting request"),
        (lambda waiting, replica: None, "admitted nobody to an idle engine"),
        (lambda waiting, replica: waiting[0].end, "has not finished"),
        (lambda waiting, replica: waiting[0].column("priority"), "no column 'priority'"),
    ],
)
def test_a_failing_rule_is_logged_once_and_loses_no_request(choose, cause, caplog):
    tracker, counts = make_tracker(admission=choose, capacity=100)
    assert sum(serve_with_aborts(tracker, 50).values()) == 50
    assert counts[Metric.ADMISSION_FAILURES] == 1
    (record,) = caplog.records
    assert "failed in choose()" in record.message
    assert cause in record.message


def test_an_idle_engine_does_not_ask_again_before_the_time_that_the_rule_named():
    asked_at = []

    def choose(waiting, replica):
        asked_at.append(replica.now)
        return waiting[0] if replica.now >= 200 else 200.0

    tracker, _ = make_tracker(admission=choose, capacity=100)
    turn = next(turns(1))
    tracker.enqueue(tracker.add("0", turn.hashes, turn.input_tokens, turn.claims))
    # More often than a rule may refuse an idle engine.
    while tracker.admission.choose() is None:
        tracker.advance(tracker.now_us + 1000)
    assert asked_at == [0, 200]
