"""The experiments, their intervals and `kvsim repro`."""

import numpy as np
import pytest
from helpers import ROOT, mirrored, mooncake_rows, write_lines

import kvsim
from kvsim.analysis.compare import PolicySet, compare
from kvsim.analysis.intervals import Bootstrap
from kvsim.replay.measures import ReplayScenario
from kvsim.study import EXPERIMENTS, StudyTrace


def test_gap_shares_sum_to_one_and_keep_first_time_tokens_apart():
    trace = kvsim.load("synthetic:sessions=80,requests=20", stagger=2)
    rows = [row for row in EXPERIMENTS["gap"](StudyTrace("s", trace)).rows if row.scope == "all sessions"]
    lru = kvsim.run(trace, "lru", 40_000).iloc[0]
    assert sum(row.recomputed_share for row in rows) == pytest.approx(1)
    assert sum(row.first_time_share for row in rows) == pytest.approx(1)
    assert sum(row.recomputed_tokens for row in rows) == lru["recomputed_tokens"]
    assert sum(row.recomputed_tokens + row.first_time_tokens for row in rows) == lru["computed_tokens"]


def test_more_checkpoints_take_more_room_and_superseded_ones_less():
    trace = kvsim.load("synthetic:sessions=24,requests=10", stagger=2)
    rows = [row for row in EXPERIMENTS["checkpoints"](StudyTrace("s", trace)).rows if row.pressure == "heavy"]
    for model in {row.model for row in rows}:
        plain, *_, densest, superseding = (row for row in rows if row.model == model)
        assert superseding.checkpoints_share < plain.checkpoints_share <= densest.checkpoints_share
        assert plain.computed_vs_lru == 1


def test_an_interval_does_not_shrink_with_more_draws(agents):
    setup = ReplayScenario.of(agents)
    policy_set = PolicySet.of(["lfu"], setup.schedule, 1)
    lfu, lru, _ = results = compare(setup, policy_set, [6000])
    few, many = (Bootstrap.of(setup, policy_set, results, draws).against(lfu, lru) for draws in (20, 320))
    widths = [np.log(each.cost_ratio_high / each.cost_ratio_low) for each in (few, many)]
    # A standard error would be a quarter as wide.
    assert 0.7 < widths[1] / widths[0] < 1.4
    assert few.cost_ratio_low < few.cost_ratio == lfu.row.recompute_cost_vs_lru < few.cost_ratio_high


def test_validate_sets_the_arxiv_trace_beside_its_published_curves(cli, tmp_path, monkeypatch):
    # A stand-in under that name: one reused prompt in two, at any size.
    write_lines(tmp_path / "mooncake-arxiv.jsonl", mooncake_rows([[1, 2], [1, 2]]))
    monkeypatch.setenv("KVSIM_DATA", str(tmp_path))
    output = cli.output("repro", "validate", "--data", "mooncake-arxiv", "--out", tmp_path)
    assert "within 20.0 points of Mooncake arXiv v3" in output


def test_repro_skips_what_is_absent_and_leaves_its_results_alone(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("KVSIM_MIRROR", raising=False)
    monkeypatch.setenv("KVSIM_DATA", str(tmp_path / "nothing"))
    kept = tmp_path / "claude-code" / "gap.csv"
    kept.parent.mkdir()
    kept.write_text("committed")
    first = cli.output("repro", "gap", "--out", tmp_path)
    assert "Skipped" in first
    assert "claude-code" in first
    assert kept.read_text() == "committed"
    assert "\n1 match the committed results" in cli.output("repro", "gap", "--out", tmp_path, "--check")
    (tmp_path / "synthetic" / "gap.csv").write_text("tampered")
    assert "DIFFERENT" in cli("repro", "gap", "--out", tmp_path).stdout


@pytest.mark.parametrize("name", ["synthetic", "mooncake-synthetic"])
def test_the_committed_tables_are_what_the_code_gives(cli, tmp_path, monkeypatch, name):
    if name != "synthetic":
        monkeypatch.setenv("KVSIM_MIRROR", str(mirrored(f"{name}.jsonl").parent))
    quick = ["validate", "characterize", "gap"] if name == "synthetic" else []
    cli.output("repro", *quick, "--data", name, "--out", tmp_path)
    written = [*(tmp_path / name).glob("*.csv"), *(tmp_path / name).glob("*.md")]
    assert len(written) >= 6
    for file in written:
        assert file.read_text() == (ROOT / "results" / name / file.name).read_text(), file.name
        assert "synthetic" in file.read_text()
