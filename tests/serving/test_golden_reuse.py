"""The reuse of answers, against counts from vLLM's own scheduler."""

import csv

import pytest
from helpers import ROOT, TIMING

import kvsim

GOLDEN = ROOT / "tests" / "golden"
ROWS = list(csv.DictReader((GOLDEN / "reuse.csv").read_text().splitlines()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(list(row.values())[:3]))
def test_every_column_holds(row):
    table = kvsim.simulate(
        kvsim.load(GOLDEN / "workloads" / "conversations.jsonl", stagger=0),
        timing=TIMING,
        arrivals="closed",
        capacity=row["capacity_blocks"],
        max_num_batched_tokens=int(row["max_num_batched_tokens"]),
        max_num_seqs=int(row["max_num_seqs"]),
    )
    requests = table.per_request()
    counts = "capacity_blocks", "requests", "input_tokens", "hit_tokens", "preemptions", "steps"
    found = {name: table[name].item() for name in counts}
    found |= {name: table.attrs[name] for name in ("max_num_batched_tokens", "max_num_seqs")}
    found["sum_ttft_us"] = (requests["first_token_us"] - requests["arrival_us"]).sum()
    found["sum_finish_us"] = requests["finish_us"].sum()
    assert found == {name: int(value) for name, value in row.items()}
