"""Work on several cores survives a dead worker, and stops cleanly at Ctrl-C."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from kvsim.errors import PolicyError
from kvsim.parallel import WorkerDied, as_finished, parallel_map


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    assert multiprocessing.active_children() == []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("victims", [{3}, set(range(8))])
def test_killed_workers_lose_nothing_and_their_items_run_again_alone(tmp_path, victims):
    def square(number):
        with (tmp_path / "attempts").open("a") as attempts:
            attempts.write(f"{number}\n")
        if number in victims and not (tmp_path / str(number)).exists():
            (tmp_path / str(number)).touch()
            die()
        return number**2, time.monotonic()

    squares, finished = zip(*parallel_map(square, range(8), 2, "squaring"), strict=True)
    assert list(squares) == [number**2 for number in range(8)]
    assert len((tmp_path / "attempts").read_text().split()) == 8 + len(victims)
    assert finished.index(max(finished)) in victims


@pytest.mark.parametrize(("crash", "cause"), [(die, "lack of memory"), (lambda: os._exit(3), "status 3")])
def test_an_item_that_kills_its_worker_again_is_named(crash, cause):
    def work(word):
        return crash() if word == "bad" else word

    with pytest.raises(WorkerDied, match=rf"trying, item 2 of 3 \(bad\).*alone.*{cause}"):
        parallel_map(work, ["a", "bad", "c"], 2, "trying")
    results = dict(as_finished(work, ["a", "bad", "c"], 1, "trying", isolate=True))
    assert (results[0], type(results[1]), results[2]) == ("a", WorkerDied, "c")


def test_an_exception_keeps_its_type_and_its_traceback():
    def faulty(_):
        raise PolicyError("broken")

    with pytest.raises(PolicyError, match=r"^broken$") as raised:
        parallel_map(faulty, range(2), 2, "trying")
    assert "in faulty" in str(raised.value.__cause__)


@pytest.mark.parametrize("hook", ["before", "after_in_parent", "after_in_child"])
def test_ctrl_c_during_a_fork_stops_the_work(hook):
    # Hooks cannot be removed, so this takes a process of its own. Its whole group gets the signal, as from a terminal.
    program = f"""
import multiprocessing, os, signal, time
from kvsim.parallel import parallel_map
signal.signal(signal.SIGINT, signal.default_int_handler)
once = [True]
def press():
    if once:
        once.clear()
        os.killpg(0, signal.SIGINT)
        time.sleep(0.05)
os.register_at_fork({hook}=press)
try:
    parallel_map(time.sleep, [5, 5], 2, "sleeping")
except KeyboardInterrupt:
    print("stopped", multiprocessing.active_children())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, start_new_session=True)
    assert (done.stdout, done.stderr) == ("stopped []\n", "")
