"""Tests how the dates, units and columns of tables are read, and which files are left out."""

import tracemalloc
import zipfile
from datetime import datetime, timedelta

import fixtures
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import write_lines

import kvsim
from kvsim.errors import TraceError
from kvsim.ingest.records.columns import unit_in

START = datetime(2026, 3, 11, 9)
HOURS = [0, 1, 24, 49]


def load_times(tmp_path, times, **options):
    rows = "".join(f'"{time}",a,{100 + index}\n' for index, time in enumerate(times))
    (tmp_path / "t.csv").write_text("time,session,tokens\n" + rows)
    return kvsim.load(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %H:%M",
        "%d.%m.%y %H:%M",
        "%Y/%m/%d %H:%M:%S UTC",
        "%d %b %Y %H:%M",
        "%B %d, %Y %I:%M %p",
        "%a %b %d %Y %H:%M:%S GMT+0100",
        "%Y-%m-%d %H:%M:%S.%f -0500 EST",
        "%Y%m%dT%H%M%SZ",
    ],
)
def test_dates_as_people_write_them(tmp_path, spelling):
    trace = load_times(tmp_path, [(START + timedelta(hours=hours)).strftime(spelling) for hours in HOURS])
    assert (trace.arrival / 3.6e9).tolist() == HOURS


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["03/04/2026 9:00", "03/05/2026 9:00"], "day and month"),
        (["14/03/26 9:00", "15/03/26 9:00"], "day and month"),
        (["14/03/2026 9:00", "03/15/2026 9:00"], "line 3: .*another order"),
        (["09:00:00"], "not a whole date"),
        (["2026-03-04 09:00 EST"], "write its offset"),
        (["2026-02-30 09:00:00"], "valid date"),
        ([46085.375, 46085.5], "serial dates.*--time-unit days"),
    ],
)
def test_dates_that_could_be_misread_are_refused(tmp_path, times, message):
    with pytest.raises(TraceError, match=message):
        load_times(tmp_path, times)


def test_doubts_that_can_be_settled(cli, tmp_path):
    assert load_times(tmp_path, [46085.375, 46085.3756944444], time_unit="days").span_seconds == 60
    assert load_times(tmp_path, ["03/04/2026 9:00", "03/04/2026 9:01"]).span_seconds == 60
    load_times(tmp_path, ["03/12/2026 9:00", "03/13/2026 9:00"])
    assert "a pipe cannot be read again" in cli("inspect", "-", input=(tmp_path / "t.csv").read_text()).stderr


def test_units_in_names():
    names = {"totalMs": "ms", "TOTAL_MS": "ms", "totalms": "ms", "Latency (s)": "s", "ms_taken": "ms"}
    names |= {"startTimeUnixNano": "ns", "wait [µs]": "us", "waitMinutes": "minutes", "status": None, "min_wait": None}
    assert {name: unit_in(name) for name in names} == names


def test_an_end_has_its_own_unit():
    frame = pd.DataFrame({"start_s": [1], "end_time_ms": [1500], "session": "a", "tokens": 9})
    assert kvsim.load(frame).duration.tolist() == [500_000]


@pytest.mark.parametrize("name", ["mooncake", "table of counts"])
@pytest.mark.parametrize("saved", ["jsonl", "csv", "parquet", "frame"])
def test_tools_hints_and_numbers_of_the_user_s_own(tmp_path, name, saved):
    more = {"tool": ["ls", None, "cat", "ls", None], "hint_ms": [500, None, 0, 2000, 1], "rank": [-1.5, 2, None, 4, 5]}
    source = pd.DataFrame(fixtures.FIXTURES[name][1]).assign(**more, answer=["42", "a", "b", "c", "d"])
    if saved != "frame":
        write = {"jsonl": lambda path: source.to_json(path, orient="records", lines=True)}
        write.get(saved, getattr(source, f"to_{saved}", None))(tmp_path / f"t.{saved}")
        source = tmp_path / f"t.{saved}"
    trace = kvsim.load(source)
    assert [trace.tool_names[tool] for tool in trace.tool] == ["ls", "", "cat", "ls", ""]
    np.testing.assert_equal(trace.hint, [0.5, np.nan, 0, 2, 0.001])
    np.testing.assert_equal(trace.extra_columns, {"rank": [-1.5, 2, np.nan, 4, 5]})
    np.testing.assert_equal(
        kvsim.load(source, columns={"hint": "output_length" if name == "mooncake" else "output_tokens"}).hint, 40
    )


def test_a_hint_that_is_text_is_not_ours():
    assert not kvsim.load(pd.DataFrame(fixtures.table("counts")).assign(hint="try harder")).has_hints


@pytest.mark.parametrize("session", [1.2345678901234568e17, "1,23457E+17"])
def test_rounded_ids_are_refused(session):
    with pytest.raises(TraceError, match="rounded"):
        kvsim.load(pd.DataFrame(fixtures.table("counts")).assign(session=session))


def test_parquet_s_ids_never_become_python_objects_all_at_once(tmp_path):
    rows, length = 200, 50_000
    ids = pa.ListArray.from_arrays(np.arange(rows + 1) * length, np.tile(np.arange(length, dtype=np.int32), rows))
    pyarrow.parquet.write_table(pa.table({"time_s": range(rows), "input_ids": ids}), tmp_path / "t.parquet")
    kvsim.load(pd.DataFrame(fixtures.table("tokens")))
    tracemalloc.start()
    trace = kvsim.load(tmp_path / "t.parquet", cache=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert trace.chains.reuse.seen_blocks.sum() == (rows - 1) * length // 16
    assert peak < rows * length * 2


def write_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")


def test_a_workbook_has_its_own_message(cli, tmp_path):
    write_workbook(tmp_path / "t.xlsx")
    assert "Save the sheet as CSV" in cli.error("run", tmp_path / "t.xlsx")


@pytest.mark.parametrize("command", ["inspect", "run", "curve", "diagnose", "bill", "explain", "convert"])
def test_every_command_names_what_was_left_out(cli, tmp_path, command):
    rows = [{**row, "model": "claude-x"} for row in fixtures.table("counts")]
    write_lines(tmp_path / "logs/a.jsonl", [*rows, {**rows[0], "status": 500}])
    write_workbook(tmp_path / "logs/b.xlsx")
    (tmp_path / "logs/notes.txt").write_text("hello")
    options = {"convert": ["--out", tmp_path / "out.parquet"], "explain": ["--request", 2]}
    result = cli(command, tmp_path / "logs", *options.get(command, []))
    said = "".join(result.output.split())
    assert (result.exit_code, "b.xlsx" in said, "failedcalls(1)" in said) == (0, True, True), result.output
    assert "notes.txt" not in "".join(result.stderr.split())
