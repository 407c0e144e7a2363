"""Sweeps: serial, parallel, resumed, and on a Dask cluster on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from helpers import ROOT, mooncake_rows, write_lines

import kvsim
from kvsim.analysis import digests
from kvsim.sweeps import store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRACE = "synthetic:sessions=12,requests=20"
TIMINGS = ["replay_seconds", "prepare_seconds"]
GRID = f"""
traces = ["{TRACE}", {{ trace = "log.jsonl", hold = ["trace", "none"] }}]
policies = ["random", "mine.py", {{ policy = "ttl", seconds = [1, 60] }}]
capacities = [4, "256k-tokens"]
seeds = [0, 1]
"""
SERVED = f"""
traces = [{{ trace = "{TRACE}", agents = [4, 12] }}]
timing = "times.toml"
capacities = 5000
replicas = 2
routers = ["round-robin", "router.py"]
admission = "fcfs,rule.py"
policies = [{{ policy = "ttl", seconds = 60 }}]
max_num_seqs = [1, 64]
duration = 600
seeds = [0, 1]
"""
# Each replay leaves a mark, and then waits for as long as the file `hold` exists and there are enough marks.
GATED = """
import os, pathlib, time
from kvsim import Policy
import helper

class Gated(Policy):
    def on_arrival(self, request):
        folder = pathlib.Path(helper.FOLDER)
        if request.index == 0:
            (folder / f"started-{time.time_ns()}").write_text(str(os.getpid()))
            while (folder / "hold").exists() and len(list(folder.glob("started-*"))) > 3:
                time.sleep(0.01)

    def priority(self, leaf):
        return self.cache.random()
"""


@pytest.fixture
def grid(tmp_path):
    write_lines(tmp_path / "log.jsonl", mooncake_rows([[1, 2], [3, 4], [5, 6], [1, 2], [3, 4]]))
    (tmp_path / "helper.py").write_text("WEIGHT = 1\n")
    (tmp_path / "mine.py").write_text("import helper\n\ndef priority(leaf):\n    return helper.WEIGHT * leaf.depth\n")
    (tmp_path / "grid.toml").write_text(GRID)
    return tmp_path / "grid.toml"


@pytest.fixture
def gated(tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    (tmp_path / "helper.py").write_text(f"FOLDER = {str(tmp_path)!r}\n")
    text = f'traces = ["{TRACE}"]\npolicies = ["gated.py"]\ncapacities = [3000, 4000]\nseeds = [0, 1, 2, 3]\n'
    (tmp_path / "grid.toml").write_text(text)
    expected = kvsim.sweep(tmp_path / "grid.toml", tmp_path / "serial.parquet", jobs=1).drop(columns=TIMINGS)
    for mark in tmp_path.glob("started-*"):
        mark.unlink()
    (tmp_path / "hold").touch()
    return tmp_path / "grid.toml", expected


@pytest.fixture
def served(tmp_path):
    shutil.copy(ROOT / "tests" / "golden_timing.toml", tmp_path / "times.toml")
    (tmp_path / "router.py").write_text("def route(request, replicas):\n    return request.session % len(replicas)\n")
    (tmp_path / "rule.py").write_text("def choose(waiting, replica):\n    return waiting[-1]\n")
    (tmp_path / "served.toml").write_text(SERVED)
    return tmp_path / "served.toml"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start():
    """Starts a Python module in a process group of its own, which ends with the test."""
    processes = []

    def popen(*arguments, **options):
        # A shell's background job ignores SIGINT, and its children would too. A handler is not inherited.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        command = [sys.executable, "-m", *map(str, arguments)]
        processes.append(subprocess.Popen(command, start_new_session=True, text=True, **options))
        signal.signal(signal.SIGINT, inherited)
        return processes[-1]

    yield popen
    for process in processes:
        process.kill()
        process.wait()


def test_a_sweep_is_tidy_and_equals_run(cli, grid):
    assert "48 rows" in cli.output("sweep", grid)
    table = pd.read_parquet(grid.with_suffix(".parquet"))
    assert not table.duplicated(["trace", "hold", "policy", "capacity_blocks", "seed"]).any()
    row = table.query("policy == 'random' and seed == 1 and capacity_blocks == 4000").iloc[0]
    direct = kvsim.run(TRACE, "random", 4000, seed=1).iloc[0]
    assert [row[name] for name in ("hit_blocks", "gap_closed", "synthetic")] == [
        direct["hit_blocks"],
        direct["gap_closed"],
        True,
    ]
    assert set(table["param_seconds"].dropna()) == {1, 60}


def test_parallel_results_are_those_of_a_serial_run(grid, agents, tmp_path):
    def same(make):
        pd.testing.assert_frame_equal(*(make(jobs).drop(columns=TIMINGS, errors="ignore") for jobs in (1, 2)))

    same(lambda jobs: kvsim.sweep(grid, tmp_path / f"{jobs}.parquet", jobs=jobs))
    same(lambda jobs: kvsim.run(agents, "random,arc", [5000, 6000], jobs=jobs))
    same(lambda jobs: kvsim.evaluate("random", agents, 6000, jobs=jobs).results.filter(like="cost"))


def test_only_what_changed_is_played_again(grid, tmp_path):
    def played():
        return kvsim.sweep(grid, tmp_path / "out.parquet").attrs["played"]

    assert [played(), played()] == [72, 0]
    (tmp_path / "helper.py").write_text("WEIGHT = -1\n")
    assert played() == 12
    write_lines(tmp_path / "log.jsonl", mooncake_rows([[1, 2], [3, 4], [1, 2]]))
    assert played() == 48
    journal = store.journal_path(tmp_path / "out.parquet")
    journal.write_bytes(journal.read_bytes()[:-40])
    assert [played(), played()] == [1, 0]


@pytest.fixture
def edit_kvsim(tmp_path, monkeypatch):
    """Edits a copy of kvsim, which sweeps take for the running one."""
    copy = shutil.copytree(ROOT / "kvsim", tmp_path / "kvsim", ignore=shutil.ignore_patterns("*.cpp", "__pycache__"))
    monkeypatch.setattr("kvsim.files.__file__", str(copy / "files.py"))

    def edit(pattern):
        with min(copy.glob(pattern)).open("a") as file:
            file.write("#")
        digests.source_digest.cache_clear()
        digests.build_digest.cache_clear()

    yield edit
    digests.source_digest.cache_clear()
    digests.build_digest.cache_clear()


def test_a_change_to_the_engine_plays_every_cell_again(edit_kvsim, tmp_path):
    def played():
        grid = {"traces": TRACE, "policies": "lru", "capacities": 900}
        return kvsim.sweep(grid, tmp_path / "out.parquet").attrs["played"]

    assert played() == 2
    edit_kvsim("report/table.py")
    assert played() == 0
    for pattern in ("replay/measures.py", "cache/*.pyx", "policy/*.so", "trace/chains.py"):
        edit_kvsim(pattern)
        assert played() == 2, pattern
    assert len(store.read_journal(tmp_path / "out.parquet")) == 10


def test_a_grid_of_simulations_equals_simulate(served, tmp_path):
    table = kvsim.sweep(served, tmp_path / "out.parquet")
    assert len(table.drop_duplicates(["agents", "router", "admission", "max_num_seqs", "seed"])) == len(table) == 32
    rows = table.query("router == 'router.py' and admission == 'rule.py' and max_num_seqs == 1 and seed == 1")
    files = {"timing": tmp_path / "times.toml", "router": tmp_path / "router.py", "admission": tmp_path / "rule.py"}
    settings = {"capacity": 5000, "replicas": 2, "policy": "ttl:seconds=60", "max_num_seqs": 1, "duration": 600}
    direct = kvsim.simulate(TRACE, agents=[4, 12], seed=1, **files, **settings)
    same = direct.columns.drop(["router", "admission", "simulate_seconds"])
    pd.testing.assert_frame_equal(rows[same].reset_index(drop=True), direct[same], check_dtype=False, check_exact=True)
    assert table["simulated"].all() and table["synthetic"].all()
    pd.testing.assert_frame_equal(kvsim.sweep(served, tmp_path / "out.parquet"), table)


def test_a_target_is_an_axis_and_gives_goodput(served, tmp_path):
    served.write_text(f'traces = "{TRACE}"\ntiming = "times.toml"\ncapacity = 5000\nttft = [0.1, 100]')
    rows = kvsim.sweep(served, jobs=1)
    alone = kvsim.simulate(TRACE, timing=tmp_path / "times.toml", capacity=5000, ttft=0.1)
    assert rows["ttft"].tolist() == [0.1, 100]
    assert alone["goodput_per_hour"][0] == rows["goodput_per_hour"][0] < rows["goodput_per_hour"][1]


def test_only_the_simulations_that_changed_are_played_again(served, edit_kvsim, tmp_path):
    def played(file=None, old="", new="# A comment.\n"):
        if file:
            (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new, 1))
        return kvsim.sweep(served, tmp_path / "out.parquet", jobs=1).attrs["played"]

    assert [played(), played(), played("times.toml"), played("times.toml", "15_000", "16_000")] == [32, 0, 0, 32]
    assert [played("router.py"), played("served.toml", "[4, 12]", "[4, 5]")] == [16, 16]
    assert played("rule.py", "-1", "1 / 0") == played() == 16
    assert pd.read_parquet(tmp_path / "out.parquet")["error"].str.contains("rule.py, line 2").sum() == 16
    assert played("rule.py", "def", "de") == 0
    assert pd.read_parquet(tmp_path / "out.parquet")["error"].str.contains("rule.py").sum() == 16
    edit_kvsim("serving/measures.py")
    assert played() == 16


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(("fault", "message"), [("1 / 0", "mine.py, line 5"), ("os._exit(3)", "process died")])
def test_one_failing_cell_is_reported_and_loses_no_other(cli, tmp_path, jobs, fault, message):
    source = "import os, kvsim\nclass Mine(kvsim.Policy):\n    def on_arrival(self, request):\n"
    source += f"        if self.cache.capacity == 3:\n            {fault}\n"
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "grid.toml").write_text(f'traces = "{TRACE}"\npolicies = ["mine.py", "lfu"]\ncapacities = [2, 3, 4, 5]')
    assert message in cli.error("sweep", tmp_path / "grid.toml", "--jobs", jobs)
    table = pd.read_parquet(tmp_path / "grid.parquet")
    assert (table["error"].notna().sum(), table["hit_blocks"].notna().sum()) == (1, 7)
    assert "played: 1;" in cli("sweep", tmp_path / "grid.toml").stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_sweep_resumes_after_a_stop(gated, start, tmp_path, stop):
    grid, expected = gated
    process = start("kvsim", "sweep", grid, "--jobs", 2, stderr=subprocess.PIPE)
    wait_for(
        lambda: len(list(tmp_path.glob("started-*"))) > 3 and len(store.read_journal(tmp_path / "grid.parquet")) > 3
    )
    os.killpg(process.pid, stop) if stop == signal.SIGINT else process.kill()
    # This returns only once the workers, which share the pipe, have gone too.
    assert "Traceback" not in process.communicate(timeout=30)[1]
    saved = len(store.read_journal(tmp_path / "grid.parquet"))
    (tmp_path / "hold").unlink()
    table = kvsim.sweep(grid, tmp_path / "grid.parquet")
    assert 0 < table.attrs["reused"] == saved < 24
    pd.testing.assert_frame_equal(table.drop(columns=TIMINGS), expected)


def test_a_cluster_gives_the_same_results_though_a_worker_is_killed(gated, served, start, edit_kvsim, tmp_path):
    from distributed import Client

    (grid, expected), file = gated, tmp_path / "scheduler.json"
    quiet = {"stderr": subprocess.DEVNULL, "cwd": "/"}
    common = "--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    start("distributed.cli.dask_scheduler", "--port", 0, *common, **quiet)
    for _ in range(2):
        start("distributed.cli.dask_worker", "--nthreads", 1, "--no-nanny", *common, **quiet)
    with Client(scheduler_file=str(file), timeout=60) as client:
        client.wait_for_workers(2, timeout=60)
        sweep = start("kvsim", "sweep", grid, "--scheduler", client.scheduler.address)
        wait_for(lambda: len(list(tmp_path.glob("started-*"))) > 3 and max(tmp_path.glob("started-*")).read_text())
        # The workers must have been sent the policy and its helper, since these are gone.
        sources = {name: (tmp_path / name).read_text() for name in ("gated.py", "helper.py")}
        for name in sources:
            (tmp_path / name).unlink()
        os.kill(int(max(tmp_path.glob("started-*")).read_text()), signal.SIGKILL)
        (tmp_path / "hold").unlink()
        assert sweep.wait(timeout=90) == 0
        assert len(client.get_events("kvsim")) == 2, "each worker is sent the trace once"
        resumed = pd.read_parquet(tmp_path / "grid.parquet")
        assert resumed["hit_blocks"].tolist() == expected["hit_blocks"].tolist()

        here, there = (kvsim.sweep(served, tmp_path / f"{n}.parquet", client=c) for n, c in enumerate((None, client)))
        pd.testing.assert_frame_equal(*(table.drop(columns="simulate_seconds") for table in (here, there)))

        for name, source in sources.items():
            (tmp_path / name).write_text(source)
        # Another build of the same source will do, and other source will not.
        edit_kvsim("cache/*.so")
        table = kvsim.sweep(grid, tmp_path / "again.parquet", client=client)
        pd.testing.assert_frame_equal(table.drop(columns=TIMINGS), expected)
        edit_kvsim("cache/*.pyx")
        assert kvsim.sweep(grid, tmp_path / "other.parquet", client=client)["error"].str.contains("other code").all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('policies = ["lru"]\ncapacities = [1]\nagents = [2]\ncommand = "run"', "--agents for a simulated service"),
        ('command = "serve"', '"run" or "simulate"'),
        ('gpu = "h100"\nhold = "none"', "--hold is for a replay"),
        ('gpu = "h100"\nrouters = []', "router is an empty list"),
        ('gpu = "h100"\nrouters = "sticky"\nrouter = "random"', "keep one"),
        ('gpu = "h100"\nagents = [2.5]', "agents must be a whole number"),
        ("policies = [", "not valid TOML"),
        ('policies = ["lru"]', "lists no capacities"),
        ('policies = ["lru"]\ncapacity = [1]', "Did you mean capacities"),
        ('policies = ["lur"]\ncapacities = [1]', "unknown policy"),
        ('policies = ["lru"]\ncapacities = [1]\nsessions = "few"', "sessions must be a whole number"),
        ('policies = ["lru"]\ncapacities = [1]\ntraces = ["absent"]', "no such file"),
    ],
)
def test_a_bad_grid_is_named(cli, tmp_path, text, message):
    (tmp_path / "grid.toml").write_text(text)
    assert message in (error := cli.error("sweep", tmp_path / "grid.toml"))
    assert "grid.toml" in error


def test_a_sweep_overwrites_only_its_own_results(cli, grid, tmp_path):
    trace = shutil.copy(ROOT / "tests" / "stored" / "trace-v1.parquet", tmp_path)
    assert "not a sweep's result" in cli.error("sweep", grid, "--out", trace)


@pytest.mark.parametrize("version", range(1, store.VERSION + 1))
def test_every_stored_version_still_opens(version):
    out = ROOT / "tests" / "stored" / f"sweep-v{version}.parquet"
    store.check_replaceable(out)
    assert pd.read_parquet(out)["hit_blocks"].tolist() == [16, 9]
    assert sorted(result["hit_blocks"] for result in store.read_journal(out).values()) == [9, 16, 16]
