"""Files of earlier versions keep working. Each in stored/ was written by the release or commit in its name."""

import json
import shutil
import tomllib

import pandas as pd
import pytest
from helpers import ROOT

import kvsim
from kvsim.sweeps import store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STORED = ROOT / "tests" / "stored"
AGENTS = STORED / "agents-0.1.0.parquet"
# Each of the release's policies that imports only `kvsim`, on a workload that it generated and converted.
RELEASED = pd.read_parquet(STORED / "sweep-0.1.0.parquet")
COUNTS = ["policy", "capacity_blocks", "requests", "blocks", "hit_blocks", "computed_tokens", "overflow_blocks"]


@pytest.fixture
def released_files(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "policies-0.1.0.zip", tmp_path)
    for file in STORED.glob("*-0.1.0.*"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["sweep-0.1.0", "sweep-e23178c-run", "sweep-e23178c-simulate"])
def test_a_stored_sweep_opens_whole(name):
    out = STORED / f"{name}.parquet"
    store.check_replaceable(out)
    table, lines = pd.read_parquet(out), store.journal_path(out).read_text().split("\n")[:-1]
    cells = store.read_journal(out)
    assert list(cells.values()) == [json.loads(line)["result"] for line in lines]
    assert set(table["hit_tokens"]) <= {figures["hit_tokens"] for figures in cells.values()}


@pytest.mark.parametrize("name", ["sweep-e23178c-run", "sweep-e23178c-simulate"])
def test_a_stored_grid_gives_its_table_again(name, tmp_path, monkeypatch):
    for ending in (".parquet", ".cells.jsonl"):
        shutil.copy(STORED / f"{name}{ending}", tmp_path)
    out = tmp_path / f"{name}.parquet"
    stored, cells = pd.read_parquet(out), store.read_journal(out)
    grid = tomllib.loads((STORED / f"{name}.toml").read_text())
    if name.endswith("simulate"):
        # That table was made before answers were reused by default.
        grid["output_reuse"] = False
    monkeypatch.chdir(STORED)
    kvsim.sweep(grid, out, jobs=1)
    same = stored.columns.drop(["replay_seconds", "prepare_seconds", "simulate_seconds"], errors="ignore")
    pd.testing.assert_frame_equal(pd.read_parquet(out)[same], stored[same])
    assert store.read_journal(out).items() > cells.items()


def test_a_released_sweep_runs_again_to_the_same_counts_and_its_journal_loses_nothing(cli, released_files):
    out = released_files / "sweep-0.1.0.parquet"
    journal, cells = store.journal_path(out).read_bytes(), store.read_journal(out)
    assert sorted(figures["hit_blocks"] for figures in cells.values()) == sorted(RELEASED["hit_blocks"])

    # Other code played those cells, so none is reused.
    assert "reused: 0" in " ".join(cli.output("sweep", "sweep-0.1.0.toml", "--no-compile").split())
    again = pd.read_parquet(out)
    pd.testing.assert_frame_equal(again[COUNTS], RELEASED[COUNTS])
    assert again["recompute_cost"].tolist() == pytest.approx(RELEASED["recompute_cost"].tolist())
    assert store.journal_path(out).read_bytes().startswith(journal)
    assert store.read_journal(out).items() > cells.items()


def test_a_released_policy_gives_the_same_counts_compiled(released_files):
    expected = RELEASED.query("policy == 'arc.py'")
    replayed = kvsim.run(AGENTS, "arc.py", expected["capacity_blocks"], compile=True)
    assert replayed["compiled"].all()
    assert replayed["hit_blocks"].tolist() == expected["hit_blocks"].tolist()
