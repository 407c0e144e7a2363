"""Synthetic traces of awkward shapes. `python shapes.py FILE CAPACITY` prints what each policy costs on one."""

import json
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import kvsim
from kvsim.engine.loader import builtin
from kvsim.engine.plan import Schedule
from kvsim.engine.prepare import prepare
from kvsim.engine.replay import replay
from kvsim.parallel import as_finished
from kvsim.policies import BUILT_IN
from kvsim.trace.builder import EMPTY_CHAIN, Builder, Chain, Lanes
from kvsim.trace.trace import SECOND, Origin, Trace

BLOCK_SIZE = 512
# Arrival in seconds, duration in seconds, chain.
Requests = Iterator[tuple[float, float, Chain]]


def chat(lanes: Lanes, count: int) -> Requests:
    """Each request leaves a leaf: it starts a conversation, or branches off just short of an earlier one's end."""
    draw, chains = random.Random(0), [lanes.extend(EMPTY_CHAIN, 0, 2)]
    for index in range(count):
        base = chains[0] if draw.random() < 0.7 else chains[-draw.randint(1, min(len(chains), 5000))]
        chains.append(lanes.extend(base, base[1] - 1, base[1] + draw.randint(1, 6)))
        yield index / 20, 3, chains[-1]


def one_session(lanes: Lanes, count: int) -> Requests:
    """Every other turn rewrites its last block."""
    chain = EMPTY_CHAIN
    for index in range(count):
        chain = lanes.extend(chain, chain[1] - index % 2, chain[1] + 3)
        yield index * 5, 4, chain


def one_wide_node(lanes: Lanes, count: int) -> Requests:
    root = lanes.extend(EMPTY_CHAIN, 0, 8)
    for index in range(count):
        yield index / 20, 1, lanes.extend(root, 8, 10)


def in_flight(lanes: Lanes, count: int) -> Requests:
    """A fortieth of all the requests are in flight at any time."""
    for arrival, _, chain in chat(lanes, count):
        yield arrival, count / 800, chain


def build(shape: Any, count: int) -> Trace:
    builder, lanes = Builder(), Lanes()
    for builder.line, (arrival, duration, chain) in enumerate(shape(lanes, count)):
        output = round(duration * 40)
        builder.add(round(arrival * SECOND), chain, chain[1] * BLOCK_SIZE, output)
    return builder.finish(lanes, BLOCK_SIZE, Origin(shape.__name__, "synthetic", synthetic=True))


def peak_megabytes() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(file: str, capacity: int) -> dict[str, tuple[float, float]]:
    """Seconds and peak megabytes, for loading and for each policy. Policies run compiled, each in a fork."""
    started = time.perf_counter()
    trace = kvsim.load(file, cache=False)
    costs = {"loading": (time.perf_counter() - started, peak_megabytes())}

    def play(name: str) -> tuple[float, float]:
        recipe, seconds = prepare(builtin(name), Schedule(trace), 10**9), []
        while len(seconds) < 3 and sum(seconds) < 1:
            started = time.perf_counter()
            result = replay(Schedule(trace.take(slice(None))), recipe, capacity)
            seconds.append(time.perf_counter() - started)
        assert result.references_left == 0
        return min(seconds), peak_megabytes()

    for name in BUILT_IN:
        ((_, costs[name]),) = as_finished(play, [name], 1, name, isolate=True)
    return costs


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
