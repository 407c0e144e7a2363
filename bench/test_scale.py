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
        lambda count: 10_000,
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
    costs = []
    for count in (most // 10, most):
        trace = make(count)
        assert len(trace) == count
        write_trace(trace, file := tmp_path / f"{count}.{kind}")
        command = sys.executable, shapes.__file__, file, str(capacity_for(count))
        # Through a shell, which forks it afresh: a direct child would start with this process's peak memory.
        costs.append(json.loads(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", *command])))
    small, large = costs
    policies = sorted(set(large) - {"loading"}, key=lambda name: large[name][0] / small[name][0])
    rows = {f"loading {kind}": "loading", "median policy": policies[len(policies) // 2], "worst policy": policies[-1]}
    for label, name in rows.items():
        work = f"{shape}: {label}" + f" ({name})" * (name != "loading")
        report(work, large[name][0], small[name][0], at_most=12)
    largest = max(large, key=lambda name: large[name][1])
    report(f"{shape}: most memory ({largest})", large[largest][1], small[largest][1], at_most=12, unit="MB")
    print(shape, {name: round(large[name][0] / small[name][0], 1) for name in large})

    if shape == "agents":
        blocks = int(trace.chains.length.sum())
        assert blocks > 10**9
        whole = cost_of(BIN / "kvsim", "run", file, "--capacity", 10_000, "--jobs", 1, "--no-cache")
        report(
            f"kvsim run on its {blocks:,} block references, beside 1 GB", whole.megabytes, 1000, at_most=1, unit="MB"
        )
