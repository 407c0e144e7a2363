"""Mooncake lines that have only the usual fields are read in batches, which must change no result and no error."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import kvsim
from kvsim.errors import TraceError
from kvsim.ingest.formats import mooncake

ODD_FIELDS = [
    {"timestamp": 12.5},
    {"timestamp": -1},
    {"timestamp": 10**9},
    {"timestamp": None, "delay": 40},
    {"output_length": 10**9 + 1},
    {"output_length": None},
    {"output_length": "7"},
    {"hash_ids": [], "input_length": 0},
    {"hash_ids": ["a]", "b"], "input_length": 8},
    {"hash_ids": [[1]]},
    {"block_size": 40},
    {"session_id": "s"},
]
DAMAGE = [(": ", ": 0"), (", ", " "), ("}", "} x"), ("}", ""), ("{", " \t{ "), ("}", "}\r"), ("}", "}\n"), ("]", "")]


def lines_of(rng, count, odd_share, start=0):
    """Yield Mooncake lines. About `odd_share` of them have an unusual field, and as many have damaged text."""
    order = rng.sample(["timestamp", "input_length", "output_length", "hash_ids", "block_size"], 5)
    for number in range(count):
        ids = [rng.randrange(3) for _ in range(rng.randint(1, 40))]
        values = {
            "timestamp": start + 30 * number + rng.randrange(90),
            "input_length": 4 * len(ids),
            "hash_ids": ids,
        }
        values |= {"output_length": rng.randrange(9), "block_size": 4}
        row = {name: values[name] for name in order}
        line = json.dumps(row | (rng.choice(ODD_FIELDS) if number > 1 and rng.random() < odd_share else {}))
        yield line.replace(*rng.choice(DAMAGE), 1) if number > 1 and rng.random() < odd_share else line


def outcome(path, **options):
    """Return all that loading a file gives: the trace's content, or the error message."""
    try:
        trace = kvsim.load(path, cache=False, **options)
    except TraceError as error:
        return str(error)
    return trace.to_frame().to_csv(), trace.whole_chains.reuse.seen_blocks.tolist(), trace.origin


@pytest.mark.parametrize("seed", range(40))
def test_batches_give_the_same_trace_or_error_as_single_rows(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(lines_of(rng, 300, odd_share=0.01, start=rng.choice([0, 0, 1_800_000_000]))))
    options = {"skip_bad_lines": seed % 4 > 0, "time_unit": rng.choice([None, None, "s", "us", "ns"])}
    monkeypatch.setattr(mooncake, "_MAX_BATCH_ROWS", 16)
    in_batches = outcome(path, **options)
    monkeypatch.setattr(mooncake, "_MAX_BATCH_ROWS", 1)
    assert in_batches == outcome(path, **options)


def test_nearly_every_plain_line_is_read_in_a_batch(tmp_path, monkeypatch):
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(lines_of(random.Random(0), 10_000, odd_share=0)))
    read_alone = []
    read = mooncake.MooncakeReader.read
    monkeypatch.setattr(mooncake.MooncakeReader, "read", lambda reader, row: read_alone.append(read(reader, row)))
    assert len(kvsim.load(path, cache=False)) == 10_000
    assert len(read_alone) < 10


def test_ids_in_a_dataframe_need_not_be_contiguous():
    ids = np.asfortranarray([[1, 2, 3], [1, 2, 4], [1, 5, 6], [1, 5, 6]], np.uint64)
    frame = pd.DataFrame({"timestamp": range(4), "input_length": 3 * 512, "hash_ids": list(ids)})
    assert kvsim.load(frame).whole_chains.reuse.seen_blocks.tolist() == [0, 2, 1, 3]
