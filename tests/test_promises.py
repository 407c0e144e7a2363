"""What was released keeps working. Release 0.1.0 itself wrote the files in stored/ that bear its number."""

import shutil

import pandas as pd
import pytest
from helpers import ROOT
from surface import AGENTS, surface

import kvsim
from kvsim.sweep import store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STORED = ROOT / "tests" / "stored"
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


def test_every_flag_field_argument_and_member_is_still_there():
    promised = {line for listing in STORED.glob("surface-*.txt") for line in listing.read_text().splitlines()}
    assert len(promised) > 1000
    now = surface()
    # An argument that has gained a default breaks no caller.
    now |= {line.replace("=None) at ", "=...) at ") for line in now}
    # Nor does a command that now requires nothing.
    assert sorted(line for line in promised - now if f"{line.partition(' requires ')[0]} requires []" not in now) == []


def test_a_released_sweep_runs_again_to_the_same_counts_and_its_journal_loses_nothing(cli, released_files):
    out = released_files / "sweep-0.1.0.parquet"
    journal, cells = store.journal_path(out).read_bytes(), store.read_journal(out)
    assert sorted(each["hit_blocks"] for each in cells.values()) == sorted(RELEASED["hit_blocks"])

    # Another engine played those cells, so none is reused.
    assert "reused: 0" in " ".join(cli.output("sweep", "sweep-0.1.0.toml", "--no-compile").split())
    again = pd.read_parquet(out)
    pd.testing.assert_frame_equal(again[COUNTS], RELEASED[COUNTS])
    assert again["recompute_cost"].tolist() == pytest.approx(RELEASED["recompute_cost"].tolist())
    assert store.journal_path(out).read_bytes().startswith(journal)
    assert store.read_journal(out).items() > cells.items()


def test_a_released_policy_gives_the_same_counts_compiled(released_files):
    expected = RELEASED.query("policy == 'arc.py'")
    found = kvsim.run(AGENTS, "arc.py", expected["capacity_blocks"], compile=True)
    assert found["compiled"].all()
    assert found["hit_blocks"].tolist() == expected["hit_blocks"].tolist()
