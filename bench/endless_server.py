"""Drives the plug-in's state, with no vLLM, through made-up traffic. Prints the peak memory after each count, as JSON.

    python bench/endless_server.py POLICY ADMISSION COUNT...

Half of the requests continue one of a few hundred conversations. Each of the others has a session id of its own.
"""

import json
import random
import resource
import sys

from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm.clients import Claims
from kvsim.vllm.counters import Counters, Metric
from kvsim.vllm.served_policy import ServedPolicy, load_policy
from kvsim.vllm.tracker import Tracker

BLOCK_SIZE = 16
CAPACITY = 5000
CONVERSATIONS = 300
LONGEST_CONVERSATION_BLOCKS = 40
GAP_US = 50_000


def serve(policy, admission, counts):
    """Yield the process's peak megabytes when each of `counts` requests have been served."""
    counters = Counters()
    served = ServedPolicy(factory=load_policy(policy, compile=None), block_size=BLOCK_SIZE, counters=counters)
    rule = find_policy(admission, ADMISSION)
    tracker = Tracker(
        block_size=BLOCK_SIZE,
        gpu=served.mirror(CAPACITY),
        admission=rule if rule.overridden else None,
        counters=counters,
    )
    generator = random.Random(0)
    system_prompt = [generator.randbytes(8)]
    conversations = {}
    for number in range(1, max(counts) + 1):
        seat = generator.randrange(CONVERSATIONS) if number % 2 else None
        claims, history = conversations.get(seat, (None, ()))
        if seat is None or not 0 < len(history) < LONGEST_CONVERSATION_BLOCKS:
            claims = Claims(session=generator.randbytes(16))
            history = system_prompt
        # One new block of prompt, and one of answer.
        hashes = [*history, generator.randbytes(8), generator.randbytes(8)]
        conversations[seat] = (claims, hashes)
        serve_request(tracker, hashes, claims)
        if number in counts:
            yield resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    assert not counters.totals[Metric.POLICY_FAILURES] + counters.totals[Metric.ADMISSION_FAILURES]


def serve_request(tracker, hashes, claims):
    input_tokens = (len(hashes) - 1) * BLOCK_SIZE + 1
    tracked = tracker.add("request", hashes, input_tokens, claims)
    if tracker.admission:
        tracker.enqueue(tracked)
        while tracker.admission.choose() is None:
            tracker.advance(tracker.admission.ask_again_us)
        tracker.admission.start(tracked)
    tracker.hold(tracked, len(hashes) * BLOCK_SIZE, len(hashes), input_tokens)
    tracker.advance(tracker.now_us + GAP_US)
    tracker.finish("request", hashes, len(hashes), BLOCK_SIZE)
    tracker.gpu.victims.clear()


if __name__ == "__main__":
    policy, admission, *counts = sys.argv[1:]
    print(json.dumps(list(serve(policy, admission, set(map(int, counts))))))
