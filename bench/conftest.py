"""Benchmarks print ratios measured side by side. A missed target fails `make bench`, once all rows are printed."""

import itertools
import os
import platform
import statistics
from contextlib import ExitStack, closing
from functools import cache

import pytest
from peers import Peers

import kvsim
from kvsim.ingest.datasets import manifest
from kvsim.report.table import TextTable
from kvsim.text import Numeral

RATIOS = []


@cache
def _trace(name, sessions):
    if sessions:
        return kvsim.load(_trace(name, None), sessions=sessions)
    if not manifest()[name].at_hand:
        pytest.skip(f"needs {name}: run `make data`")
    return kvsim.load(name)


def pytest_collection_modifyitems(items):
    """Speed means nothing until the counts agree."""
    items.sort(key=lambda item: not item.name.startswith("test_same"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVSIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    with ExitStack() as stack:
        yield cache(lambda name, sessions=None: stack.enter_context(closing(Peers(_trace(name, sessions), folder))))


@pytest.fixture
def one_core():
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def in_turns(benchmark):
    def measure(ours, timers, turns=7, rounds_a_turn=10):
        """Our median seconds, and the faster peer's, with its name. A slow spell of the machine hits both sides."""
        seconds, rounds = {name: [] for name in timers}, itertools.count()

        def peers_turn():
            if next(rounds) % rounds_a_turn == 0:
                for name, timer in timers.items():
                    seconds[name].append(timer())

        benchmark.pedantic(ours, setup=peers_turn, rounds=turns * rounds_a_turn)
        return benchmark.stats["median"], *min((statistics.median(each), name) for name, each in seconds.items())

    return measure


@pytest.fixture
def report():
    def add(work, ours, other, *, at_least=None, at_most=None, unit="s"):
        """The ratio is other / ours against `at_least`, and ours / other against `at_most`."""
        ratio = ours / other if at_most else other / ours
        target = f"at most {at_most:g}×" if at_most else f"at least {at_least:g}×" if at_least else ""
        met = "" if not target else "met" if (ratio <= at_most if at_most else ratio >= at_least) else "MISSED"
        shown = [
            f"{value * 1e3:,.2f} ms" if unit == "s" and value < 1 else f"{value:,.2f} {unit}" for value in (ours, other)
        ]
        RATIOS.append([work, *map(Numeral, [*shown, f"{ratio:,.{1 if ratio >= 10 else 2}f}×"]), target, met])

    return add


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.OK and any(row[-1] == "MISSED" for row in RATIOS):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    if RATIOS:
        terminalreporter.section(
            f"ratios on {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
        )
        terminalreporter.write_line(TextTable(["work", "kvsim", "beside", "ratio", "target", ""], RATIOS).markdown())
