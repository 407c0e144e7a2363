"""Hybrid models against vLLM's own scheduler. A full cache is touchy, so these hold to a tolerance."""

import csv
import statistics

import pytest
from helpers import ROOT

import kvsim

GOLDEN = ROOT / "tests" / "golden"
ROWS = list(csv.DictReader((GOLDEN / "hybrid.csv").read_text().splitlines()))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def simulated(row):
    return kvsim.simulate(
        GOLDEN / row["trace"],
        model=GOLDEN / row["model"],
        timing=ROOT / "tests" / "golden_timing.toml",
        output_reuse=False,
        capacity=f"{row['capacity_bytes']}B",
        speedup=1 / int(row["stretch"]),
        prefix_cache_retention_interval=int(row["retention_interval"]),
        max_num_batched_tokens=int(row["max_num_batched_tokens"]),
        max_num_seqs=int(row["max_num_seqs"]),
    )


def points_off(row, hit_tokens):
    return 100 * abs(hit_tokens - int(row["hit_tokens"])) / int(row["input_tokens"])


@pytest.fixture(scope="module")
def results():
    return [(row, simulated(row)) for row in ROWS]


def test_the_slots_are_exact_and_nothing_is_rejected(results):
    for row, found in results:
        expected = int(row["capacity_blocks"]), int(row["block_size"]), 0
        assert (found["capacity_blocks"][0], found.attrs["block_size"], found["rejected"][0]) == expected, row


def test_with_ample_room(results):
    assert max(points_off(row, found["hit_tokens"][0]) for row, found in results if row["room"] == "ample") <= 0.2


def test_with_tight_room(results):
    tight = [(row, found.iloc[0]) for row, found in results if row["room"] == "tight"]
    points = [points_off(row, found["hit_tokens"]) for row, found in tight]
    ttft = [
        abs(1e6 * found["mean_ttft_seconds"] * found["requests"] / int(row["sum_ttft_us"]) - 1) for row, found in tight
    ]
    assert statistics.mean(points) <= 3 and max(points) <= 8 and statistics.median(ttft) <= 0.2
