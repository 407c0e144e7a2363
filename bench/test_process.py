"""Whole processes, as a user starts them."""

import compileall
import os
import signal
import subprocess
import sys
import time
from importlib import import_module

import pytest
from kvcache_sim.cpp_backend import ensure_cpp_simulator
from processes import BIN, cost_of, taking_turns

from kvsim.trace.export import write_trace

KVSIM = BIN / "kvsim"
# 5,000 to 100,000 blocks of 64 tokens, for Llama 3.1 8B.
GIB = [40, 80, 120, 160, 240, 400, 600, 800]


@pytest.mark.usefixtures("one_core")
def test_from_json_lines_to_a_table(peers, report, tmp_path):
    write_trace(peers("claude-code", 100).trace, file := tmp_path / "requests.jsonl")
    # The peer builds its C++ on first use, and pip has compiled its Python. Both are installation, and are not timed.
    ensure_cpp_simulator()
    for package in ("kvsim", "kvsim.policies", "kvsim.traces"):
        compileall.compile_dir(import_module(package).__path__[0], quiet=1)
    budgets = "--budgets-gib", ",".join(map(str, GIB))
    peer = BIN / "kvcache-simulator", "run", "--trace", file, "--model", "llama-3.1-8b", *budgets, "--no-progress"
    sizes = "--capacity", ",".join(f"{size}GiB" for size in GIB), "--model", "llama-3.1-8b"
    command = KVSIM, "run", file, "--policy", "fifo,lru,belady", *sizes, "--hold", "none", "--partial-block", "keep"
    theirs, cold = taking_turns(peer, (*command, "--no-cache"), turns=3, rounds=(1, 5))
    cached = cost_of(*command, rounds=5)
    report("whole process, cold: JSON lines to 3 policies at 8 sizes", cold.seconds, theirs.seconds, at_least=40)
    report("its peak memory", cold.megabytes, theirs.megabytes, at_least=1, unit="MB")
    report("the same, a second time", cached.seconds, theirs.seconds)


@pytest.mark.usefixtures("one_core")
def test_help(report):
    ours, click = cost_of(KVSIM, "--help", rounds=15), cost_of(sys.executable, "-c", "import click", rounds=15)
    report("kvsim --help, beside importing click", ours.seconds, click.seconds, at_most=4)


@pytest.mark.parametrize("command", ["run", "evaluate", "repro", "sweep"])
def test_two_jobs(peers, report, tmp_path, command):
    if (os.cpu_count() or 1) < 2:
        pytest.skip("needs two cores")
    peers("claude-code", 100)
    sizes = list(range(30_000, 190_000, 10_000))
    grid = tmp_path / "grid.toml"
    grid.write_text(f'traces = "claude-code"\npolicies = ["adaptive", "cost", "arc"]\ncapacities = {sizes}')

    def seconds(jobs, out):
        arguments = {
            "run": ["claude-code", "--policy", "adaptive,cost,arc", "--capacity", ",".join(map(str, sizes))],
            "evaluate": ["adaptive", "claude-code", "--no-plot"],
            "repro": ["leaderboard", "--data", "claude-code", "--out", tmp_path / out],
            "sweep": [grid, "--out", tmp_path / f"{out}.parquet"],
        }
        return cost_of(KVSIM, command, *arguments[command], "--jobs", jobs).seconds

    # The first run fills the caches of traces and compiled policies.
    seconds(2, "warm")
    report(f"kvsim {command} with two jobs, beside one", seconds(2, "two"), seconds(1, "one"), at_least=1.6)


@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c(report, tmp_path, jobs):
    # Compiled, so that the signal finds no Python code running.
    source = (
        "def priority(leaf):\n    total = 0.0\n    for step in range(200_000):\n        total = total * 0.5 + step\n"
    )
    (tmp_path / "slow.py").write_text(source + "    return total\n")
    script = f"""
import signal, kvsim
from kvsim.analysis.compare import PolicySet, compare
from kvsim.replay.measures import ReplayScenario
from kvsim.policy import prepare
signal.signal(signal.SIGINT, signal.default_int_handler)
prepare.CROSS_CHECK_REQUESTS = 2
setup = ReplayScenario.of(kvsim.load())
policy_set = PolicySet.of([{str(tmp_path / "slow.py")!r}], setup.schedule, 1, compile=True)
print(flush=True)
compare(setup, policy_set, [5000, 6000], jobs={jobs})
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes)
    process.stdout.readline()
    time.sleep(1)
    started = time.perf_counter()
    os.killpg(process.pid, signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate()[1]
    report(
        f"Ctrl-C inside a compiled replay, {jobs} jobs, beside one second", time.perf_counter() - started, 1, at_most=1
    )
