"""Counts from a separate step-by-step implementation, which was checked against vLLM's own scheduler."""

import csv
from functools import cache

import pytest
from helpers import ROOT, TIMING, mirrored

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore")
with (ROOT / "tests" / "golden_serving.csv").open() as file:
    ROWS = list(csv.DictReader(file))


@cache
def loaded(name, sessions):
    if sessions:
        return kvsim.load(loaded(name, ""), sessions=int(sessions))
    return kvsim.load(mirrored(f"{name}.tar.xz" if name == "claude-code" else f"{name}.jsonl"))


def simulated(row):
    """Return the figures of a row's simulation, under the names of the row's columns."""
    trace = loaded(row["trace"], row["sessions"])
    table = kvsim.simulate(
        trace.head(int(row["requests"])) if row["requests"] else trace,
        timing=TIMING,
        output_reuse=False,
        speedup=1 / int(row["stretch"]),
        capacity=row["capacity_blocks"],
        host_memory=row["host_blocks"],
        **{name: int(row[name]) for name in ("max_num_batched_tokens", "max_num_seqs")},
    )
    requests = table.per_request()
    counts = ("hit_tokens", "host_hit_tokens", "preemptions", "rejected", "steps")
    figures = {name: table[name].item() for name in counts}
    figures["sum_ttft_us"] = (requests["first_token_us"] - requests["arrival_us"]).sum()
    figures["sum_finish_us"] = requests["finish_us"].sum()
    return figures


def name_of(row):
    return "-".join(list(row.values())[:8])


@pytest.mark.parametrize("row", [row for row in ROWS if row["host_blocks"] == "0"], ids=name_of)
def test_golden_row(row):
    figures = simulated(row)
    assert figures == {name: int(row[name]) for name in figures}


@pytest.mark.parametrize("row", [row for row in ROWS if row["host_blocks"] != "0"], ids=name_of)
def test_a_host_tier_is_near_to_vllms_offloading(row):
    """Only the `vllm_` columns apply. The others are for a host in which running requests pin their prompts."""
    figures = simulated(row)
    assert figures["hit_tokens"] == pytest.approx(int(row["vllm_hit_tokens"]), rel=0.03)
    assert figures["sum_ttft_us"] == pytest.approx(int(row["vllm_sum_ttft_us"]), rel=0.15)
