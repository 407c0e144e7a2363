"""A table's rows are read in batches, whose size must change no result and no error."""

import csv
import json
import random

import pytest
from test_mooncake_batches import outcome

from kvsim.ingest.formats import table
from kvsim.ingest.records import delimited

ODD_CELLS = [
    {"timestamp": "x"},
    {"timestamp": ""},
    {"session": "NA"},
    {"session": " s1 "},
    {"session": "1.23457E+17"},
    {"session": "two\nlines"},
    {"prompt_tokens": "1,600"},
    {"prompt_tokens": 0},
    {"prompt_tokens": 10**9 + 1},
    {"prompt_tokens": -1},
    {"output_tokens": ""},
    {"output_tokens": "7.0"},
    {"latency_s": ""},
    {"latency_s": "0,5"},
    {"status": "429"},
    {"model": "text-embedding-3"},
    {"salt": "other"},
    {"tenant": "text"},
    {"tenant": ""},
    {"request_id": "same"},
]


def rows_of(rng, content):
    """Yield rows with a random choice of columns. A few of them have an unusual cell."""
    optional = ["output_tokens", "cached_tokens", "latency_s", "ttft_s", "status", "model", "salt", "agent", "tool"]
    optional += ["hint", "tenant", "request_id", "service_tier"]
    names = ["timestamp", "session", "prompt_tokens", *content, *rng.sample(optional, rng.randrange(len(optional)))]
    time_of = rng.choice([int, lambda time: time + 0.25, lambda time: f"2026-03-14 09:{time // 60:02}:{time % 60:02}"])
    for number in range(200):
        ids = [rng.randrange(2) for _ in range(rng.randint(1, 9))]
        row = {"timestamp": time_of(number + rng.randrange(3)), "session": f"s{rng.randrange(9)}"}
        row |= {"prompt_tokens": 16 * len(ids), "block_ids": ids, "prompt": "".join(str(id) * 64 for id in ids)}
        row |= {"output_tokens": rng.randrange(3), "cached_tokens": rng.choice([0, 16]), "status": 200, "salt": ""}
        row |= {"latency_s": rng.choice([0.5, 1.25]), "ttft_s": rng.choice([0, 0.5]), "hint": rng.choice([3, 4.5])}
        row |= {"model": rng.choice(["gpt-5", "m"]), "agent": rng.choice(["", "helper"]), "tool": rng.choice(["", "t"])}
        row |= {"tenant": rng.randrange(3), "request_id": number, "service_tier": rng.choice(["", "flex"])}
        if number > 20 and rng.random() < 0.03:
            row |= rng.choice(ODD_CELLS)
        yield {name: row[name] for name in names}


@pytest.mark.parametrize("seed", range(40))
def test_batches_give_the_same_trace_or_error_as_single_rows(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = list(rows_of(rng, content=rng.choice([[], [], ["block_ids"], ["prompt"]])))
    path = tmp_path / "table"
    with path.open("w", newline="") as file:
        if seed % 3:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps({name: cell for name, cell in row.items() if cell != ""}) + "\n" for row in rows)

    def outcome_in_batches(num_rows, num_bytes):
        monkeypatch.setattr(table, "_BATCH_ROWS_OF_COUNTS", num_rows)
        monkeypatch.setattr(table, "_BATCH_ROWS_OF_PROMPTS", num_rows)
        monkeypatch.setattr(delimited, "_BATCH_BYTES", num_bytes)
        return outcome(path, skip_bad_lines=seed % 4 > 0)

    assert outcome_in_batches(16, 1000) == outcome_in_batches(1, 1)
