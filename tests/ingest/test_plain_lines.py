"""Plain Mooncake lines are decoded in batches, which must change nothing."""

import json
import random

import pytest

import kvsim
from kvsim.errors import TraceError
from kvsim.ingest import sources
from kvsim.ingest.formats import mooncake
from kvsim.ingest.records.clock import Clock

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


def lines_of(chance, count, odd_share, start=0):
    order = chance.sample(["timestamp", "input_length", "output_length", "hash_ids", "block_size"], 5)
    for number in range(count):
        ids = [chance.randrange(3) for _ in range(chance.randint(1, 40))]
        values = {
            "timestamp": start + 30 * number + chance.randrange(90),
            "input_length": 4 * len(ids),
            "hash_ids": ids,
        }
        values |= {"output_length": chance.randrange(9), "block_size": 4}
        row = {name: values[name] for name in order}
        line = json.dumps(row | (chance.choice(ODD_FIELDS) if number > 1 and chance.random() < odd_share else {}))
        yield line.replace(*chance.choice(DAMAGE), 1) if number > 1 and chance.random() < odd_share else line


def outcome(path, **options):
    try:
        trace = kvsim.load(path, cache=False, **options)
    except TraceError as error:
        return str(error)
    return trace.to_frame().to_csv(), trace.whole_chains.reuse.seen_blocks.tolist(), trace.origin


@pytest.mark.parametrize("seed", range(40))
def test_the_short_cut_changes_no_trace_and_no_error(tmp_path, monkeypatch, seed):
    chance, path = random.Random(seed), tmp_path / "log.jsonl"
    path.write_text("\n".join(lines_of(chance, 300, odd_share=0.01, start=chance.choice([0, 0, 1_800_000_000]))))
    monkeypatch.setattr(sources, "CHUNK_BYTES", 2000)
    options = {"skip_bad_lines": seed % 4 > 0, "time_unit": chance.choice([None, None, "s", "us", "ns"])}
    fast = outcome(path, **options)
    monkeypatch.setattr(Clock, "read_all", lambda clock, values: None)
    assert fast == outcome(path, **options)


def test_nearly_every_plain_line_takes_it(tmp_path, monkeypatch):
    path, parsed, read = tmp_path / "log.jsonl", [], mooncake.MooncakeReader.read
    path.write_text("\n".join(lines_of(random.Random(0), 10_000, odd_share=0)))
    monkeypatch.setattr(mooncake.MooncakeReader, "read", lambda reader, row: parsed.append(read(reader, row)))
    assert len(kvsim.load(path, cache=False)) == 10_000
    assert len(parsed) < 300
