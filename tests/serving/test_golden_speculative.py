"""Speculation against vLLM's own scheduler."""

import csv

import pytest
from helpers import ROOT, TIMING

import kvsim

GOLDEN = ROOT / "tests" / "golden"
ROWS = list(csv.DictReader((GOLDEN / "speculative.csv").read_text().splitlines()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(list(row.values())[:6]))
def test_within_one_percent(row):
    table = kvsim.simulate(
        GOLDEN / row["trace"],
        timing=TIMING,
        output_reuse=False,
        speedup=1 / int(row["stretch"]),
        capacity=row["capacity_blocks"],
        acceptance_length=float(row["acceptance_length"]),
        **{name: int(row[name]) for name in ("speculative_tokens", "max_num_batched_tokens", "max_num_seqs")},
    )
    requests = table.per_request()
    found = {name: table[name].item() for name in ("hit_tokens", "steps", "rejected")}
    found["sum_ttft_us"] = (requests["first_token_us"] - requests["arrival_us"]).sum()
    found["sum_finish_us"] = requests["finish_us"].sum()
    assert found == pytest.approx({name: int(row[name]) for name in found}, rel=0.01)
