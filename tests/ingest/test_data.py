"""Tests the download of data sets, against a server on loopback."""

import hashlib
import io
import socket
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from kvsim.ingest import datasets, download

CONTENT = b'{"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}\n' * 3


def github_archive():
    packed = io.BytesIO()
    members = {"r/README.md": b"no", "r/traces/trace_0001.json": b"one", "r/traces/trace_0002.json": b"x" * 99}
    members |= {"r/traces/trace_0600.json": b"two", "r/traces/trace_0601.json": b"no"}
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        bodies = {"/good": CONTENT, "/cut": CONTENT, "/corrupt": CONTENT[::-1], "/archive": github_archive()}
        if self.path == "/flaky" and len(self.server.asked) > 2:
            bodies["/flaky"] = CONTENT
        if self.path not in bodies:
            self.send_error(503 if self.path == "/flaky" else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(bodies[self.path])))
        self.end_headers()
        self.wfile.write(bodies[self.path][: 20 if self.path == "/cut" else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Replaces the manifest with one data set at a path of the test's server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("KVSIM_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for variable in ("KVSIM_OFFLINE", "KVSIM_MIRROR"):
        monkeypatch.delenv(variable, raising=False)
    real = datasets.manifest()

    def one(path, like="mooncake-conversation", port=server.server_port, **changes):
        changes = {"checksum": hashlib.sha256(CONTENT).hexdigest(), **changes}
        dataset = replace(real[like], name="set", url=f"http://127.0.0.1:{port}{path}", **changes)
        monkeypatch.setattr(datasets, "manifest", lambda: {"set": dataset})
        return dataset

    one.asked = server.asked
    yield one
    server.shutdown()
    server.server_close()


def files_left():
    return list(datasets.data_folder().glob("*")) + list(datasets.data_folder().glob(".*"))


def test_a_download_is_verified_and_done_once(cli, offer):
    dataset = offer("/good")
    assert "downloaded" in cli.output("data", "--study")
    assert "already here" in cli.output("data", "--study")
    assert dataset.path.read_bytes() == CONTENT
    assert offer.asked == ["/good"]


def test_a_download_is_tried_again(cli, offer):
    dataset = offer("/flaky")
    cli.output("data", "set")
    assert (offer.asked, files_left()) == (["/flaky"] * 3, [dataset.path])


def test_a_wrong_checksum_fails_and_leaves_nothing(cli, offer):
    offer("/corrupt")
    assert "wrong checksum" in cli.error("data", "--study")
    assert files_left() == []


@pytest.mark.parametrize(("path", "reason"), [("/cut", "broke off"), ("/gone", "404")])
def test_what_cannot_be_got_is_said_and_leaves_nothing(cli, offer, path, reason):
    offer(path)
    result = cli("data", "--study")
    assert result.exit_code == 0
    assert reason in result.stderr
    assert files_left() == []
    assert reason in cli.error("data", "set")


def test_a_host_that_never_answers_is_given_up_on(cli, offer, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        offer("/good", port=mute.getsockname()[1])
        result = cli("data", "--study")
    assert result.exit_code == 0
    assert "cannot reach" in result.stderr


def test_offline_asks_no_server(cli, offer, monkeypatch):
    offer("/good")
    monkeypatch.setenv("KVSIM_OFFLINE", "1")
    result = cli("data", "--study")
    assert (result.exit_code, offer.asked) == (0, [])
    assert "KVSIM_OFFLINE" in result.stderr


def test_the_mirror_comes_first_and_is_verified_too(cli, offer, tmp_path, monkeypatch):
    dataset = offer("/good")
    monkeypatch.setenv("KVSIM_MIRROR", str(tmp_path))
    (tmp_path / dataset.file).write_bytes(b"other")
    assert "wrong checksum" in cli.error("data", "--study")
    assert files_left() == []
    (tmp_path / dataset.file).write_bytes(CONTENT)
    assert "from the mirror" in cli.output("data", "--study")
    assert offer.asked == []


def test_a_file_damaged_later_is_noticed(cli, offer):
    dataset = offer("/good")
    cli.output("data", "set")
    dataset.path.write_bytes(CONTENT[:-9])
    assert "wrong checksum" in cli.error("data", "--study")


def test_only_the_wanted_members_of_an_archive_are_kept(cli, offer):
    dataset = offer("/archive", "claude-code", member_bytes=50, checksum=hashlib.sha256(b"onetwo").hexdigest())
    cli.output("data", "set")
    with tarfile.open(dataset.path) as archive:
        assert archive.getnames() == ["trace_0001.json", "trace_0600.json"]


def test_a_git_blob_id_serves_as_a_checksum(cli, offer):
    offer("/good", "mooncake-arxiv", checksum=hashlib.sha1(b"blob %d\0" % len(CONTENT) + CONTENT).hexdigest())
    assert "verified" in cli.output("data", "set")


def test_the_list_names_every_data_set(cli):
    listed = cli.output("data")
    assert all(name in listed for name in ("mooncake-arxiv", "claude-code", "agentx", "bailian-coder"))
