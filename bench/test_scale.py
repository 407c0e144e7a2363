"""Ten times the requests, for loading and for every policy. All of these traces are synthetic."""

import json
import subprocess
import sys

import pytest
import shapes
from processes import BIN, cost_of

import kvsim
from kvsim.trace.export import write_trace


def agents(count):
    """A steady load. With staggered starts, idle sessions pile up, and a longer trace misses more on each request."""
    return kvsim.load(f"synthetic:sessions={count // 150 + 150}", concurrency=150).head(count)


# How to make it from a number of requests; the larger number; the file's kind; its capacity.
SHAPES = {
    "agents": (
        agents,
        10**6,
        "parquet",
        lambda count: 100_000,
    ),
    "chat with a million leaves": (
        lambda count: shapes.build(shapes.chat, count),
        10**6,
        "jsonl",
        lambda count: 4 * count,
    ),
    "one session of 20,000 turns": (
        lambda count: shapes.build(shapes.one_session, count),
        20_000,
        "parquet",
        lambda count: 2 * count,
    ),
    "a node with 100,000 children": (
        lambda count: shapes.build(shapes.one_wide_node, count),
        10**5,
        "jsonl",
        lambda count: count,
    ),
    "5,000 in flight": (
        lambda count: shapes.build(shapes.in_flight, count),
        200_000,
        "jsonl",
        lambda count: count // 10,
    ),
}


@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_requests(report, tmp_path, shape):
    make, most, kind, capacity_for = SHAPES[shape]
    counts = most // 10, most
    files = [tmp_path / f"{count}.{kind}" for count in counts]
    for count, file in zip(counts, files, strict=True):
        trace = make(count)
        assert len(trace) == count
        write_trace(trace, file)
    # This fills the cache, from which the policies' runs load.
    for file in files:
        cost_of(BIN / "kvsim", "inspect", file)
    command = sys.executable, shapes.__file__, *files, *(str(capacity_for(count)) for count in counts)
    # Through a shell, which forks it afresh: a direct child would start with this process's peak memory.
    costs = json.loads(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", *command]))

    def ranked(names, measure):
        return sorted(names, key=lambda name: costs[name][measure][1] / costs[name][measure][0])

    policies = ranked(set(costs) - {"loading"}, "seconds")
    rows = {f"loading {kind}": "loading", "median policy": policies[len(policies) // 2]}
    for label, name in (rows | {"second worst policy": policies[-2], "worst policy": policies[-1]}).items():
        report(f"{shape}: {label}" + f" ({name})" * (name != "loading"), *costs[name]["seconds"][::-1], at_most=12)
    worst = ranked(costs, "megabytes")[-1]
    report(f"{shape}: worst growth of memory ({worst})", *costs[worst]["megabytes"][::-1], at_most=12, unit="MB")

    if shape == "agents":
        blocks = int(trace.chains.length.sum())
        assert blocks > 10**9
        whole = cost_of(BIN / "kvsim", "run", file, "--capacity", 10_000, "--jobs", 1, "--no-cache")
        report(
            f"kvsim run on its {blocks:,} block references, beside 1 GB", whole.megabytes, 1000, at_most=1, unit="MB"
        )
