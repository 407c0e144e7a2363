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


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(list(row.values())[:8]))
def test_golden_row(row):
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
    found = {name: table[name].item() for name in ("hit_tokens", "host_hit_tokens", "preemptions", "rejected", "steps")}
    found["sum_ttft_us"] = (requests["first_token_us"] - requests["arrival_us"]).sum()
    found["sum_finish_us"] = requests["finish_us"].sum()
    assert found == {name: int(row[name]) for name in found}
