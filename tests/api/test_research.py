"""`run` over several seeds and at shares of the footprint, its figure, and `sweep` on a Trace."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import TIMING, one_by_one, trace_of

import kvsim
from kvsim.analysis.comparison_seeds import with_sessions_reordered
from kvsim.replay.measures import ReplayScenario
from kvsim.trace.trace import Starts

pytestmark = pytest.mark.filterwarnings("ignore:Overflow")
# The 97.5% point of Student's t with two degrees of freedom.
T_FOR_THREE = 4.3027


def test_a_percentage_is_a_share_of_the_distinct_blocks(agents):
    trace = trace_of(one_by_one("abc abd efgh ij"))
    assert kvsim.run(trace, "lru", ["50%", "100%", "0.1%"])["capacity_blocks"].tolist() == [5, 10, 1]
    with pytest.raises(kvsim.KvsimError, match="above 0"):
        kvsim.run(trace, "lru", "0%")
    with pytest.raises(kvsim.KvsimError, match="only a replay takes a share"):
        kvsim.simulate(agents, timing=TIMING, capacity="10%")


def test_seeds_give_the_mean_of_their_replays_and_its_interval(agents):
    table = kvsim.run(agents, "lfu", 6000, seeds=3, seed=4)
    reordered = [with_sessions_reordered(ReplayScenario.of(agents), seed).schedule.trace for seed in (5, 6)]
    singles = [kvsim.run(trace, "lfu", 6000) for trace in (agents, *reordered)]
    for name in ("block_hit_rate", "gap_closed", "recompute_cost"):
        values = [single[name].item() for single in singles]
        margin = T_FOR_THREE * np.std(values, ddof=1) / 3**0.5
        assert margin > 0
        assert table[name].item() == pytest.approx(np.mean(values))
        assert table[f"{name}_high"].item() - table[name].item() == pytest.approx(margin, rel=1e-4)
    assert table["requests"].item() == len(agents)
    assert table.per_request().equals(singles[0].per_request())


def test_seeds_do_not_move_recorded_times(agents):
    with pytest.warns(UserWarning, match="every seed gets the same requests"):
        table = kvsim.run(replace(agents, starts=Starts()), "lru,random", 6000, seeds=3)
    fixed, random = table["block_hit_rate_high"] - table["block_hit_rate_low"]
    assert fixed == pytest.approx(0) and random > 0


def test_the_command_prints_margins_and_lists_only_one_seed(cli, tmp_path):
    words = "run", "synthetic:sessions=12,requests=8", "--policy", "lfu", "--capacity", "20%", "--seeds", 2
    assert "means over 2 seeds" in cli.output(*words)
    assert "one seed" in cli.error(*words, "--per-request", tmp_path / "requests.csv")


def test_the_figure_has_a_line_for_each_policy(agents, tmp_path):
    table = kvsim.run(agents, "lru,lfu", ["inf", 6000, 8000], seeds=2)
    hit_axes, _ = table.figure(tmp_path / "run.png").axes
    rates = table[table["policy"] == "lfu"].sort_values("capacity_blocks")["block_hit_rate"]
    assert hit_axes.lines[1].get_ydata().tolist() == rates.tolist()
    assert (tmp_path / "run.png").exists()


def test_a_sweep_takes_traces_and_tells_them_apart(agents, tmp_path):
    halves = agents.split(0.5)
    table = kvsim.sweep({"traces": halves, "policies": "lfu", "capacities": "30%"}, tmp_path / "a.parquet", jobs=1)
    assert table["trace"].tolist() == [agents.label, f"{agents.label} (2)"]
    assert table["hit_blocks"].tolist() == [kvsim.run(half, "lfu", "30%")["hit_blocks"].item() for half in halves]
    grid = {"traces": {"trace": agents, "sessions": 3}, "timing": TIMING, "capacity": 9000}
    assert kvsim.sweep(grid, tmp_path / "b.parquet", jobs=1)["error"].isna().tolist() == [True]
