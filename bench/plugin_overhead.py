"""Prints, as JSON, the scheduler's time for long prompts with and without the plug-in. It needs vLLM's environment.

The time is that of the scheduler's own thread in `add_request`, `schedule` and `update_from_output`. It leaves out the
hashing of prompts, which vLLM does beforehand, and which would make the plug-in's share look smaller.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np
from real_server import ENVIRONMENT

CAPACITY = 140_000
PROMPT_TOKENS = 100_000
NEW_TOKENS = 1000
# The cache holds 22 prompts, so the turns of these rounds find it full.
WARM_UP_ROUNDS = 24
ROUNDS = 90
LONG_ANSWER_TOKENS = 300


class TimedEngine:
    """An engine that serves one request at a time, and adds up its scheduler's processor time."""

    def __init__(self, plugin):
        from virtual_clock import Engine

        self.engine = Engine(CAPACITY, plugin=plugin, async_scheduling=True, max_num_batched_tokens=8192)
        self.seconds = 0.0
        scheduler = self.engine.scheduler
        scheduler.add_request = self._timed(scheduler.add_request)
        scheduler.schedule = self._timed(scheduler.schedule)
        self.engine._update_from_output = self._timed(self.engine._update_from_output)

    def _timed(self, method):
        def call(*arguments):
            started = time.thread_time()
            result = method(*arguments)
            self.seconds += time.thread_time() - started
            return result

        return call

    def serve(self, call):
        """Return the scheduler's seconds for one request, and the tokens that it hit."""
        self.seconds = 0.0
        self.engine.now_us += 30 * 10**6
        (outcome,) = self.engine.play([call])
        return self.seconds, outcome.hit_tokens


def measure(trace_path):
    """Return the median seconds by kind of turn, and then by engine. The engines take turns."""
    from workloads import Call

    plugin = {"policy": "adaptive", "admission": "session-gate", "compile": None}
    engines = {
        "stock": TimedEngine(None),
        "deciding": TimedEngine(plugin),
        "deciding and recording": TimedEngine(plugin | {"trace": trace_path}),
    }
    generator = np.random.default_rng(0)
    seconds = defaultdict(lambda: defaultdict(list))
    for round_number in range(WARM_UP_ROUNDS + ROUNDS):
        tokens = generator.integers(1000, 40_000, PROMPT_TOKENS + 2 * NEW_TOKENS, np.int32)
        turns = {"cold": (PROMPT_TOKENS, 1)}
        if round_number >= WARM_UP_ROUNDS:
            turns["cached"] = (PROMPT_TOKENS + NEW_TOKENS, 1)
            turns["cached, long answer"] = (PROMPT_TOKENS + 2 * NEW_TOKENS, LONG_ANSWER_TOKENS)
        for kind, (num_tokens, num_answer_tokens) in turns.items():
            call = Call(prompt=tokens[:num_tokens], answer=[7] * num_answer_tokens, session=str(round_number))
            for name in generator.permutation(list(engines)).tolist():
                time_taken, hit_tokens = engines[name].serve(call)
                assert (hit_tokens == 0) == (kind == "cold")
                if round_number >= WARM_UP_ROUNDS:
                    seconds[kind][name].append(time_taken)
    assert not {"pandas", "matplotlib"} & set(sys.modules)
    return {kind: {name: statistics.median(times) for name, times in by.items()} for kind, by in seconds.items()}


if __name__ == "__main__":
    # vLLM reads some of these as it is imported.
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(f"{folder}/trace.jsonl")))
