"""Counts from a separate block-by-block implementation, whose LRU was checked against vLLM's block pool."""

import csv
from functools import cache

import pytest
from helpers import ROOT, mirrored

import kvsim

with (ROOT / "tests" / "golden_counts.csv").open() as file:
    ROWS = list(csv.DictReader(file))


@cache
def loaded(name, sessions):
    """Return a trace, cut to the number of sessions in a cell of the CSV file unless that is empty."""
    if not sessions:
        return kvsim.load(mirrored(name))
    return kvsim.load(loaded(name, ""), sessions=int(sessions))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(list(row.values())[:6]))
def test_golden_row(row):
    trace = loaded(row["trace"], row["sessions"])
    table = kvsim.run(trace, row["policy"], int(row["capacity"]), hold=row["hold"], partial_block=row["partial_block"])
    for measure in ("requests", "blocks", "hit_blocks", "overflow_blocks"):
        assert table[measure].item() == int(row[measure]), measure
