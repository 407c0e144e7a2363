"""Synthetic traces of awkward shapes. `python shapes.py SMALL LARGE CAPACITY CAPACITY` measures a pair."""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import kvsim
from kvsim.parallel import as_finished
from kvsim.policies import BUILT_IN
from kvsim.policy.loader import builtin
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule
from kvsim.trace.builder import EMPTY_CHAIN, Builder, Chain, ChainBuilder
from kvsim.trace.trace import SECOND, Origin, Trace

BLOCK_SIZE = 512
# Arrival in seconds, duration in seconds, chain.
Requests = Iterator[tuple[float, float, Chain]]


def chat(lanes: ChainBuilder, count: int) -> Requests:
    """Each request leaves a leaf: it starts a conversation, or branches off just short of an earlier one's end."""
    draw, chains = random.Random(0), [lanes.extend(EMPTY_CHAIN, 0, 2)]
    for index in range(count):
        base = chains[0] if draw.random() < 0.7 else chains[-draw.randint(1, min(len(chains), 5000))]
        chains.append(lanes.extend(base, base[1] - 1, base[1] + draw.randint(1, 6)))
        yield index / 20, 3, chains[-1]


def one_session(lanes: ChainBuilder, count: int) -> Requests:
    """Every other turn rewrites its last block."""
    chain = EMPTY_CHAIN
    for index in range(count):
        chain = lanes.extend(chain, chain[1] - index % 2, chain[1] + 3)
        yield index * 5, 4, chain


def one_wide_node(lanes: ChainBuilder, count: int) -> Requests:
    root = lanes.extend(EMPTY_CHAIN, 0, 8)
    for index in range(count):
        yield index / 20, 1, lanes.extend(root, 8, 10)


def in_flight(lanes: ChainBuilder, count: int) -> Requests:
    """A fortieth of all the requests are in flight at any time."""
    for arrival, _, chain in chat(lanes, count):
        yield arrival, count / 800, chain


def build(shape: Any, count: int) -> Trace:
    builder, lanes = Builder(), ChainBuilder()
    for builder.line, (arrival, duration, chain) in enumerate(shape(lanes, count)):
        output = round(duration * 40)
        builder.add(round(arrival * SECOND), chain, chain[1] * BLOCK_SIZE, output)
    return builder.finish(lanes, BLOCK_SIZE, Origin(shape.__name__, "synthetic", synthetic=True))


def peak_megabytes() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def side_by_side(small: Callable[[], object], large: Callable[[], Callable[[], object]]) -> dict[str, list[float]]:
    """Mean seconds and peak megabytes of two jobs. They take turns, so that a slow spell of the machine hits both.

    `large` prepares its job, which it may do only once the small one's memory is known.
    """

    def timed(job: Callable[[], object]) -> float:
        started = time.perf_counter()
        job()
        return time.perf_counter() - started

    seconds, megabytes = [[timed(small)], []], [peak_megabytes()]
    large_job = large()
    while len(seconds[1]) < 15 and sum(seconds[1]) < 2.5:
        for size in (0, 0, 1, 0, 0):
            seconds[size].append(timed(large_job if size else small))
    # Means, since the best of several short runs would dodge noise that one long run cannot.
    return {
        "seconds": [statistics.mean(seconds[0][1:]), statistics.mean(seconds[1])],
        "megabytes": [*megabytes, peak_megabytes()],
    }


def measure(files: list[str], capacities: list[int]) -> dict[str, dict[str, list[float]]]:
    """For loading and for each policy, compiled. Each runs in a fork of its own, which has its own peak."""

    def compare(name: str) -> dict[str, list[float]]:
        if name == "loading":
            return side_by_side(
                partial(kvsim.load, files[0], cache=False), lambda: partial(kvsim.load, files[1], cache=False)
            )
        factory = prepare(builtin(name), Schedule(kvsim.load(files[0])), 10**9)

        def play(trace: Trace, capacity: int) -> None:
            result = replay(Schedule(trace.take(slice(None))), factory, capacity)
            assert result.references_left == 0

        def job(size: int) -> Callable[[], object]:
            return partial(play, kvsim.load(files[size]), capacities[size])

        return side_by_side(job(0), partial(job, 1))

    return {name: next(as_finished(compare, [name], 1, name, isolate=True))[1] for name in ("loading", *BUILT_IN)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1:3], [int(capacity) for capacity in sys.argv[3:]])))
