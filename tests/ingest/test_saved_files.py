"""A file as people really save it must give the same trace as a clean one, or an error that says why not."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import fixtures
import pyarrow
import pytest
from fixtures import CALLS, EPOCH, FIXTURES, date
from helpers import assert_is_the_workload, mooncake_rows, write_lines

import kvsim
from kvsim.errors import TraceError
from kvsim.ingest import _ids
from kvsim.ingest.records.row import Row, RowError
from kvsim.trace import limits


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def changed(value, key=str, number=lambda number: number):
    if isinstance(value, dict):
        return {key(name): changed(item, key, number) for name, item in value.items()}
    if isinstance(value, list):
        return [changed(item, key, number) for item in value]
    return number(value) if type(value) in (int, float) else value


def zipped(data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("deep/log.jsonl", data)
        archive.writestr("__MACOSX/deep/._log.jsonl", b"\0\5")
        archive.writestr("README.md", "# notes")
    return packed.getvalue()


def tarred(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for index, data in enumerate(members):
            member = tarfile.TarInfo(f"./{index}.jsonl")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


SAVED = {
    "byte-order mark": lambda rows: as_lines(rows).encode("utf-8-sig"),
    "CRLF": lambda rows: as_lines(rows).replace("\n", "\r\n").encode(),
    "CR": lambda rows: as_lines(rows).replace("\n", "\r").encode(),
    "UTF-16": lambda rows: as_lines(rows).encode("utf-16"),
    "UTF-16 with no mark": lambda rows: as_lines(rows).encode("utf-16-be"),
    "blank lines": lambda rows: ("\n \n" + as_lines(rows).replace("\n", "\n\n")).encode(),
    "no last newline": lambda rows: as_lines(rows).strip().encode(),
    "array": lambda rows: json.dumps(rows).encode(),
    "indented array": lambda rows: json.dumps(rows, indent=2).encode(),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "upper-case keys": lambda rows: as_lines(changed(rows, key=str.upper)).encode(),
    "numbers as strings": lambda rows: as_lines(changed(rows, number=str)).encode(),
    "numbers as 12.0": lambda rows: as_lines(changed(rows, number=lambda n: float(n) if n < 2**53 else n)).encode(),
    "NaN and half a surrogate": lambda rows: as_lines(
        {**row, "x": float("nan"), "y": "\ud83d"} for row in rows
    ).encode(),
}
PACKED = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "zip": zipped,
    "tar": tarred,
    "gz in zip in tar.gz": lambda data: gzip.compress(tarred(zipped(gzip.compress(data)))),
}


def load_bytes(tmp_path, data, name="saved", **options):
    (tmp_path / name).write_bytes(data)
    return kvsim.load(tmp_path / name, **options)


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.parametrize("way", SAVED)
def test_json_as_it_is_saved(tmp_path, name, way):
    assert_is_the_workload(load_bytes(tmp_path, SAVED[way](FIXTURES[name][1])))


# Only their order says whose lines are whose in AIPerf's delays, WEKA's starts, joined agents' logs and vLLM's.
@pytest.mark.parametrize(
    "name", sorted(set(FIXTURES) - {"aiperf", "weka", "codex", "gemini_cli", "pi", "vllm", "cline"})
)
def test_unsorted_rows(tmp_path, name):
    rows = random.Random(1).sample(FIXTURES[name][1], len(FIXTURES[name][1]))
    assert_is_the_workload(load_bytes(tmp_path, as_lines(rows).encode()))


def test_unsorted_codex_logs_in_nested_folders_among_other_files(tmp_path):
    for name in "ab":
        rows = fixtures.codex_lines(name)
        write_lines(tmp_path / "2026" / name / "rollout.jsonl", random.Random(1).sample(rows, len(rows)))
    strangers = {"notes.txt": "time flies", "a.png": "\x89PNG", "empty.jsonl": "", "config.json": '{\n"theme": 1\n}'}
    strangers |= {
        "app.jsonl": '{"time": 1, "text": "started"}',
        "costs.csv": "date,model,cost\n1,a,2",
        "x.toml": "[a]",
        "cut.json": '{"timestamp": 1, "lev',
    }
    for name, content in strangers.items():
        (tmp_path / name).write_text(content)
    trace = kvsim.load(tmp_path)
    assert_is_the_workload(trace)
    assert trace.origin.rows["files passed over"] == len(strangers)


@pytest.mark.parametrize("way", PACKED)
def test_packed_and_piped(cli, tmp_path, way):
    data = PACKED[way](as_lines(fixtures.mooncake()).encode())
    assert_is_the_workload(load_bytes(tmp_path, data))
    assert json.loads(cli("inspect", "-", "--json", input=data).stdout)["requests"] == len(CALLS)


@pytest.mark.parametrize("way", PACKED)
def test_a_cut_off_archive_is_an_error(tmp_path, way):
    data = PACKED[way](as_lines(fixtures.mooncake()).encode())
    with pytest.raises(TraceError, match="damaged or cut off"):
        load_bytes(tmp_path, data[: 1024 + 100 if way == "tar" else -9])


@pytest.mark.parametrize(
    "written",
    [
        lambda s: EPOCH + s,
        lambda s: (EPOCH + s) * 10**3,
        lambda s: (EPOCH + s) * 10**6,
        lambda s: (EPOCH + s) * 10**9,
        date,
        lambda s: date(s)[:19].replace("T", " "),
        lambda s: date(s + 7200 * (s % 2))[:-1] + ("+02:00" if s % 2 else "Z"),
    ],
)
def test_times_in_any_unit(tmp_path, written):
    rows = [{**row, "timestamp": written(row["timestamp"] // 1000)} for row in fixtures.mooncake()]
    assert_is_the_workload(load_bytes(tmp_path, as_lines(rows).encode()))


@pytest.mark.parametrize(
    "written", [lambda n: f"{n:x}-id", lambda n: 2**64 - 1 - n, lambda n: -n, lambda n: 2**70 + n, lambda n: f"é{n}"]
)
def test_ids_of_any_kind(tmp_path, written):
    rows = [{**row, "hash_ids": list(map(written, row["hash_ids"]))} for row in fixtures.mooncake()]
    assert_is_the_workload(load_bytes(tmp_path, as_lines(rows).encode()))


def table_text(delimiter=",", mark="."):
    lines = ["Time (s),Session,Prompt Tokens,Cached Tokens,Output Tokens"]
    lines += [f"{time}.5,{session},{count}.0,{hit},40" for session, time, count, hit in fixtures.each_call()]
    return "\n".join(lines).replace(",", delimiter).replace(".", mark) + "\n"


@pytest.mark.parametrize(
    "data",
    [
        table_text(";", ",").encode(),
        table_text("\t", ",").encode("utf-16"),
        table_text(" | ").encode(),
        ("Usage by session, März\n\n" + table_text()).encode("cp1252"),
        ("sep=;\n" + table_text(";") + ";;;;\n").encode("utf-8-sig"),
        table_text().replace("\n", "\r").encode(),
        table_text().replace("\n", ",\r\n").encode(),
    ],
)
def test_tables_as_they_are_saved(tmp_path, data):
    assert_is_the_workload(load_bytes(tmp_path, data))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('time_s,session,tokens\n1.5,a,"1,234"', 1234),
        ("time_s;session;tokens\n1,5;a;1.234", 1234),
        ("time_s;session;tokens\n1;a;12.000", 12_000),
        ("time_s,session,tokens\n1.5,a,12.000", 12),
        ("time_s;session;tokens\n1.500;a;9", "could mark decimals or thousands"),
        ("time,session,tokens\n01/02/2026,a,9", "day and month"),
        ("time,session,tokens\n1.78E+12,a,9", "rounded"),
        ("time,session,tokens\n1,a,9,7\n", "line 2: it has 4 fields"),
        ('time,session,tokens\n1,"a,9\n2,a,9\n', "line 2: broken quotes"),
        ("time,session,tokens,tokens\n1,a,9,7", "two columns"),
        ("session,time,tokens,note\na,1,9,x\nTotal,1,9,", "line 3: it is a row of totals"),
        ("time,session,tokens\nms,,count\n1,a,9", "line 2: .*a row of units"),
        ("time,tokens\n1,9", "no prefix information"),
        ("time,ids\n1,1 2 3", "--block-size"),
    ],
)
def test_what_a_table_may_mean(tmp_path, rows, expected):
    if isinstance(expected, int):
        assert load_bytes(tmp_path, rows.encode()).input_tokens.tolist() == [expected]
    else:
        with pytest.raises(TraceError, match=expected):
            load_bytes(tmp_path, rows.encode())


def test_a_last_line_that_is_still_being_written_is_skipped_with_a_warning(cli, tmp_path):
    for name, text in (
        ("a.jsonl", as_lines(fixtures.claude_code()) + '{"type": "assis'),
        ("b.csv", table_text() + "99,a"),
    ):
        (tmp_path / name).write_text(text)
        assert_is_the_workload(kvsim.load(tmp_path / name))
        assert "cut off" in cli("run", tmp_path / name).stderr


def test_bad_lines_are_counted_when_they_are_skipped(cli, tmp_path):
    (tmp_path / "t.jsonl").write_text("oops\n" + as_lines(fixtures.mooncake()) + '{"timestamp": -1}\n')
    assert "t.jsonl, line 1" in cli.error("inspect", tmp_path / "t.jsonl")
    found = cli.json("inspect", tmp_path / "t.jsonl", "--skip-bad-lines")
    assert (found["requests"], found["rows"]["bad lines skipped"]) == (5, 2)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.jsonl": "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"}, [], "Git LFS pointer"),
        ({"a.jsonl": as_lines(fixtures.claude_code() + fixtures.codex())}, [], "line 21: a mix of formats"),
        ({"a.jsonl": as_lines(fixtures.mooncake() + fixtures.dynamo())}, [], "line 6: a mix of formats"),
        (
            {"a.jsonl": as_lines([*fixtures.kvcache_ai(), {**fixtures.kvcache_ai()[0], "block_size": 32}])},
            [],
            "mix of block sizes",
        ),
        (
            {"a.jsonl": as_lines(fixtures.mooncake()), "b.jsonl": as_lines(mooncake_rows([[1, 2]]))},
            [],
            "mix of block sizes",
        ),
        ({"a.jsonl": as_lines(fixtures.mooncake())}, ["--block-size", 8], "blocks of 16 tokens"),
        ({"a.jsonl": as_lines(mooncake_rows([[1]], 2000))}, [], "ambiguous"),
        ({"a.jsonl": as_lines([*fixtures.mooncake(), *fixtures.kvcache_ai()])}, [], "--time-unit"),
        (
            {"a.json": json.dumps(fixtures.weka()[0]), "b.json": json.dumps(fixtures.weka()[1])[:-9]},
            [],
            "b.json, line 1",
        ),
        ({"a.json": json.dumps(fixtures.mooncake())[:-1]}, [], "never closes"),
        ({"a.txt": "hello"}, [], "holds no trace"),
    ],
)
def test_each_kind_of_bad_input_has_its_own_message(cli, tmp_path, files, options, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert message in cli.error("run", tmp_path, *options)


def test_format_picks_one_of_two_and_time_unit_settles_a_doubt(cli, tmp_path):
    write_lines(tmp_path / "b.jsonl", fixtures.codex())
    write_lines(
        tmp_path / "a.jsonl", [{**row, "timestamp": row["timestamp"] / 1000 + 0.5} for row in fixtures.mooncake()]
    )
    assert "--time-unit" in cli.json("inspect", tmp_path, "--format", "mooncake")["warnings"][0]
    assert_is_the_workload(kvsim.load(tmp_path, format="mooncake", time_unit="s"))


@pytest.mark.parametrize(
    ("limit", "value", "data", "message"),
    [
        ("MAX_LINE_BYTES", 2**21, b'{"a": "' + b"x" * 2**22, "longer than the limit"),
        ("MAX_LINE_BYTES", 2**21, b'[{"a": "' + b"x" * 2**22, "longer than the limit"),
        ("MAX_JSON_DEPTH", 200, b'{"a": ' * 10**5 + b"\n", "nested deeper"),
        ("MAX_CHAIN_BLOCKS", 4, as_lines(fixtures.mooncake()).encode(), "limit of 4 ids"),
        ("MAX_DECOMPRESSED_BYTES", 2**21, gzip.compress(b"\n" * 2**23), "decompresses past"),
        ("EXPANSION_ALLOWANCE_BYTES", 2**21, lzma.compress(b"\n" * 2**23), "decompresses past"),
        ("MAX_ARCHIVE_DEPTH", 2, gzip.compress(gzip.compress(gzip.compress(b"{}"))), "nest past"),
        ("MAX_BUFFERED_BYTES", 99, gzip.compress(zipped(b"{}")), "pass it as a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(tmp_path, monkeypatch, limit, value, data, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(TraceError, match=message):
        load_bytes(tmp_path, data)


def test_a_prompt_of_ten_million_tokens(tmp_path):
    rows = [{"time_s": at, "prompt": "word" * (10**7 + at)} for at in (0, 16)]
    assert load_bytes(tmp_path, as_lines(rows).encode()).chains.reuse.seen_blocks.tolist() == [0, 10**7 // 16]


@pytest.mark.parametrize("damage", [("]}", "]"), ("[1000,", "[1000,,"), ("1300,", "13x0,"), ('{"time', "{time")])
def test_long_lists_of_ids_are_checked_like_any_json(tmp_path, damage):
    lines = as_lines(mooncake_rows([list(range(1000, 1400)), list(range(1000, 1500))]))
    assert load_bytes(tmp_path, lines.encode()).chains.reuse.seen_blocks.tolist() == [0, 400]
    with pytest.raises(TraceError, match="line 1"):
        load_bytes(tmp_path, lines.replace(*damage, 1).encode())


def test_a_list_that_begins_like_an_earlier_one_is_read_the_same():
    draw = random.Random(0)
    scanner = _ids.ListScanner(max_ids=10**6, max_other_bytes=0)
    values = []
    for _ in range(3000):
        first = draw.choice([7, 99_990, 2**63])
        values = values[: max(len(values) - draw.choice([0, 0, 1, 9, 99]), 0)]
        values += range(first, first + draw.randint(1, 40))
        text = bytearray(json.dumps(values, separators=(draw.choice([",", ",", ",", ", "]), ":")).encode())
        if draw.random() < 0.3:
            text[draw.randrange(len(text))] = draw.choice(b'],"- 5')
        expected = _ids.scan(bytes(text), 10**6)
        scanned = scanner.scan(bytes(text))
        if expected is None or not len(expected):
            assert scanned is None, text
        else:
            assert scanned.tolist() == expected.tolist(), text


def test_the_id_scanner_agrees_with_the_standard_parser():
    draw = random.Random(0)
    items = [
        0,
        7,
        -3,
        2**63,
        -(2**63),
        -(2**63) - 1,
        2**64 - 1,
        2**64,
        10**19,
        10**25,
        "12",
        "012",
        "a,]",
        "é",
        "",
        'q"',
        1.5,
    ]
    scanned = 0
    for _ in range(20_000):
        values = [draw.choice([*items, draw.getrandbits(draw.randint(1, 66))]) for _ in range(draw.randint(0, 4))]
        first = 10 ** draw.randint(0, 9) - draw.randint(0, 6)
        values[1:1] = range(first, first + draw.choice([0, 9]))
        text = bytearray(
            json.dumps(
                values, separators=(draw.choice([",", ", ", " ,\n", ",\n"]), ":"), ensure_ascii=draw.random() < 0.5
            ).encode()
        )
        for _ in range(draw.choice([0, 0, 1, 2])):
            at = draw.randrange(len(text) + 1)
            text[at : at + draw.randint(0, 1)] = draw.choice([b"", *(bytes([byte]) for byte in b'[],"-0 9.e\\\0\xff')])
        ids = _ids.scan(bytes(text), 100)
        if ids is not None:
            scanned += 1
            parsed = json.loads(text)
            expected = [each % 2**64 if type(each) is int else _ids.id_of_text(each.encode()) for each in parsed]
            assert ids.tolist() == expected, text
            try:
                assert Row({"ids": parsed}).ids("ids").tolist() == expected, text
            except RowError:
                assert any(isinstance(each, str) and "." in each for each in parsed), text
    assert scanned > 4_000
