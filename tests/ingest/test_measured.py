"""What a log measured of each request: its hits, TTFT and latency. Also `--since` and `--until`."""

import fixtures
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import write_lines

import kvsim
from kvsim.errors import KvsimError
from kvsim.ingest import parse_cache
from kvsim.trace.export import write_trace

pytestmark = pytest.mark.filterwarnings("ignore")
MONDAY = 1_793_577_600  # 2026-11-02, at midnight UTC


def table(**columns):
    rows = {"time_s": [0, 10], "session_id": "a", "prompt_tokens": [1600, 3200], "completion_tokens": 20}
    return pd.DataFrame(rows | columns)


def measurements(trace):
    return trace.reported_hit_tokens.tolist(), trace.ttft.tolist(), trace.duration.tolist()


def test_measurements_survive_the_parse_cache_and_conversion(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KVSIM_NO_CACHE", raising=False)
    monkeypatch.setattr(parse_cache, "_TICK_NANOSECONDS", -1)
    source = tmp_path / "log.csv"
    table(cached_tokens=[0, 1600], ttft_ms=[250.5, None], latency_ms=[900, 800]).to_csv(source)
    expected = [0, 1600], [250_500, -1], [900_000, 800_000]
    assert measurements(kvsim.load(source)) == expected
    monkeypatch.setattr(parse_cache, "read_files", None)
    assert measurements(kvsim.load(source)) == expected
    write_trace(kvsim.load(source), tmp_path / "log.parquet")
    assert measurements(kvsim.load(tmp_path / "log.parquet", cache=False)) == expected


@pytest.mark.parametrize(
    ("columns", "ttft"),
    [
        ({"ttft": [0.25, 0.1]}, [250_000, 100_000]),
        ({"Time To First Token (ms)": [250, 100]}, [250_000, 100_000]),
        ({"ttft": [250, 100], "latency_ms": 900}, [250_000, 100_000]),
        ({"ttft": [250, 100]}, [250_000, 100_000]),
        ({"first_token_time": [0.25, 10.1]}, [250_000, 100_000]),
        ({"ttft_s": [250, 100], "latency_s": 0.9}, [-1, -1]),
        # Neither of these answers was streamed.
        ({"ttft_ms": [0, 900], "latency_ms": 900}, [-1, -1]),
    ],
)
def test_a_tables_ttft(columns, ttft):
    assert kvsim.load(table(**columns)).ttft.tolist() == ttft


def test_no_measurement_becomes_a_column_that_policies_read(tmp_path):
    trace = kvsim.load(table(ttft_ms=9, tpot_ms=20, latency=1, elapsed_ms=1000, queue_time=0.1, priority=3))
    assert list(trace.extra_columns) == ["priority"]
    # Version 2 of the converted form stored a table's TTFT like this.
    write_trace(trace.with_columns(ttft_ms=[9, 9]), tmp_path / "old.parquet")
    assert "extra_ttft_ms" in pq.read_schema(tmp_path / "old.parquet").names
    assert list(kvsim.load(tmp_path / "old.parquet").extra_columns) == ["priority"]


def test_dynamos_ttft(tmp_path):
    rows = [row for row in fixtures.dynamo() if "request" in row["event"]]
    for row in rows:
        row["event"]["request"]["ttft_ms"] = 12.5
    assert set(kvsim.load(write_lines(tmp_path / "t.jsonl", rows)).ttft) == {12_500}


def test_a_gateway_has_a_ttft_only_for_streamed_answers(tmp_path):
    rows = fixtures.litellm()
    for row in rows:
        row["completionStartTime"] = row["endTime"]
    rows[0]["completionStartTime"] = rows[0]["startTime"] + 0.25
    assert kvsim.load(write_lines(tmp_path / "t.jsonl", rows)).ttft.tolist() == [250_000, -1, -1, -1, -1]


def aiperf_record(second, play, prompt, cached=None, **metadata):
    values = {"usage_prompt_tokens": prompt, "usage_completion_tokens": 20, "usage_prompt_cache_read_tokens": cached}
    metrics = {name: {"value": value, "unit": "tokens"} for name, value in values.items() if value is not None}
    metrics["time_to_first_token"] = {"value": 40.5, "unit": "ms"}
    metrics["request_latency"] = {"value": 300.0, "unit": "ms"}
    names = {"conversation_id": "chat", "x_correlation_id": play, "root_correlation_id": play}
    return {"metadata": {"request_start_ns": (MONDAY + second) * 10**9, **names, **metadata}, "metrics": metrics}


def test_aiperfs_records(tmp_path):
    rows = [
        aiperf_record(0, "first", 1600),
        aiperf_record(1, "child", 320, conversation_id="chat::sub", root_correlation_id="first"),
        aiperf_record(2, "first", 3200, cached=1600),
        aiperf_record(3, "second", 1600),
        aiperf_record(4, "second", 3200) | {"error": {"code": 500, "message": "down"}},
    ]
    trace = kvsim.load(write_lines(tmp_path / "profile_export.jsonl", rows))
    assert measurements(trace) == ([0, 0, 1600, 0], [40_500] * 4, [300_000] * 4)
    assert (trace.session.tolist(), trace.agent.tolist()) == ([0, 0, 0, 1], [0, 1, 0, 2])
    assert trace.session_names == ["chat", "chat"]
    assert trace.chains.reuse.seen_blocks.tolist() == [0, 0, 100, 0]


def long_session(**columns):
    prompts = [100_000 + 1_008 * turn for turn in range(200)]
    rows = {"time_s": range(200), "session_id": "a", "prompt_tokens": prompts, "completion_tokens": 800}
    return pd.DataFrame(rows | columns)


@pytest.mark.parametrize(("extra_hits", "is_warned"), [(0, False), (800, False), (-6000, True)])
def test_a_gap_in_hits_is_judged_by_computed_tokens(extra_hits, is_warned):
    """Missing 6,000 more tokens a turn is 3 points of hits, and five times the prefill. Reusing answers is no gap."""
    hits = [0] + [100_000 + 1_008 * turn + extra_hits for turn in range(199)]
    warnings = kvsim.load(long_session(cached_tokens=hits)).origin.warnings
    assert any("computed tokens against" in warning for warning in warnings) == is_warned


def week():
    """Return a session for each of five days, with three turns. Friday's has lost its prefix."""
    rows = [
        (MONDAY + day * 86_400 + turn * 60, f"day {day}", 16_000 + 160 * turn, 15_840 + 160 * turn if turn else 0)
        for day in range(5)
        for turn in range(3)
    ]
    frame = pd.DataFrame(rows, columns=["timestamp", "session_id", "prompt_tokens", "cached_tokens"])
    frame.loc[frame.session_id == "day 4", "cached_tokens"] = 0
    return frame.assign(completion_tokens=10)


@pytest.mark.parametrize(
    ("period", "sessions", "requests"),
    [
        ({"until": "2026-11-03"}, ["day 0"], 3),
        ({"since": "2026-11-06"}, ["day 4"], 3),
        ({"since": "2026-11-03T01:01+01:00", "until": "2026-11-04 00:01"}, ["day 1", "day 2"], 3),
        ({"since": "1d", "until": "48h"}, ["day 1"], 3),
        ({"until": "61"}, ["day 0"], 2),
    ],
)
def test_a_period(period, sessions, requests):
    trace = kvsim.load(week(), **period)
    assert (trace.session_names, len(trace), trace.arrival[0]) == (sessions, requests, 0)
    assert any("reports hits" in warning and "lost" in warning for warning in trace.origin.warnings) == (
        sessions == ["day 4"]
    )


@pytest.mark.parametrize(
    ("source", "since", "message"),
    [
        (week(), "2027-01-01", "no request arrived in that period. Its requests are from 2026-11-02 00:00:00"),
        (week(), "Monday", "takes a date like"),
        (table(), "2026-11-02", "has no calendar dates"),
    ],
)
def test_a_period_that_cannot_be_used(source, since, message):
    with pytest.raises(KvsimError, match=message):
        kvsim.load(source, since=since)
