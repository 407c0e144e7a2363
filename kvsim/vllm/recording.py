"""Writes a line for each request that a server finishes. `ingest/formats/recording.py` reads the lines.

A line holds no token and no name. Block hashes and ids are hashed again with a secret key, so whoever has only the file
cannot confirm a guess at a prompt or an id.
"""

import hashlib
import os
import queue
import secrets
import stat
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kvsim.errors import KvsimError
from kvsim.vllm._keyed_hash import keyed_ids
from kvsim.vllm.counters import Counters, Metric, logger
from kvsim.vllm.tracked import TrackedRequest

# Servers that are given the same secret here write traces that can be read as one. It is no setting, since vLLM logs
# its settings.
KEY_VARIABLE = "KVSIM_TRACE_KEY"
MIN_SECRET_LENGTH = 16
FORMAT_VERSION = 1
_LINE_OPENING = b'{"kvsim_recording":'
# Lines are dropped while this many wait for the disk.
MAX_PENDING_LINES = 1024
_CLOSING_SECONDS = 5.0


class Recorder:
    """Appends to one file from a thread of its own, so that a slow or full disk never holds up the scheduler."""

    def __init__(self, path: str, block_size: int, counters: Counters) -> None:
        """Raise KvsimError if the file cannot be written, or holds anything but a recording."""
        self._path = Path(path).expanduser()
        self._block_size = block_size
        self._counters = counters
        self._key = _key()
        self._key_name = self._keyed(b"")
        self._file = _open_for_appending(self._path)
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Both threads count the lines that are lost.
        self._counting = threading.Lock()
        self._has_stopped = False
        self._writer = threading.Thread(target=self._write_lines, name="kvsim-recording", daemon=True)
        self._writer.start()

    def record(
        self, tracked: TrackedRequest, hashes: Sequence[bytes], *, received_at: float, front_end_us: int, aborted: bool
    ) -> None:
        """Add a request that has ended.

        The server received it at `received_at`, in seconds since 1970, and took `front_end_us` to pass it on.
        """
        if self._has_stopped or self._lines.qsize() >= MAX_PENDING_LINES:
            self._count_lost_line()
            return

        def since_received(time_us: int | None) -> int | None:
            return None if time_us is None else front_end_us + time_us - tracked.arrival_us

        claims = tracked.claims
        # An answer's last token is never computed, so it fills no block.
        num_blocks = (tracked.input_tokens + max(tracked.output_tokens - 1, 0)) // self._block_size
        line = {
            "kvsim_recording": FORMAT_VERSION,
            "key": self._key_name,
            "arrival_us": round(received_at * 1e6),
            "ttft_us": since_received(tracked.first_token_us),
            "duration_us": since_received(tracked.end_us),
            "input_tokens": tracked.input_tokens,
            "output_tokens": tracked.output_tokens,
            "cached_tokens": tracked.hit_tokens,
            "aborted": aborted,
            "session": claims.session and self._keyed(claims.session),
            "agent": claims.agent and self._keyed(claims.agent),
            "hint": claims.hint,
            "block_size": self._block_size,
            # msgspec writes bytes in base64.
            "blocks": keyed_ids(hashes, min(num_blocks, len(hashes)), self._key),
        }
        self._lines.put(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        """Write the lines that are pending, unless the disk takes too long."""
        self._lines.put(None)
        self._writer.join(_CLOSING_SECONDS)

    def _keyed(self, name: bytes) -> str:
        """Return a name that stands for an id, and from which only the key's holder could confirm it."""
        return "k" + hashlib.blake2b(name, key=self._key, digest_size=8).hexdigest()

    def _count_lost_line(self) -> None:
        with self._counting:
            self._counters.totals[Metric.UNRECORDED_REQUESTS] += 1

    def _write_lines(self) -> None:
        """Write each line as it comes, until the recorder is closed. After an error, only count them."""
        while line := self._lines.get():
            if not self._has_stopped:
                try:
                    _append_whole(self._file, line)
                except OSError as error:
                    self._has_stopped = True
                    logger.error("kvsim: the recording has stopped: cannot write %s: %s", self._path, error.strerror)
            if self._has_stopped:
                self._count_lost_line()
            else:
                self._counters.totals[Metric.RECORDED_REQUESTS] += 1
        os.close(self._file)


def _key() -> bytes:
    """Return the 16-byte key: from the operator's secret if there is one, and else at random."""
    secret = os.environ.get(KEY_VARIABLE)
    if secret is None:
        return secrets.token_bytes(16)
    if len(secret) < MIN_SECRET_LENGTH:
        raise KvsimError(
            f"{KEY_VARIABLE} must have at least {MIN_SECRET_LENGTH} characters, or it could be guessed. "
            "`openssl rand -hex 16` makes one"
        )
    return hashlib.blake2b(os.fsencode(secret), digest_size=16).digest()


def _open_for_appending(path: Path) -> int:
    """Return a descriptor that appends to a new file or an earlier recording. Only the owner may read a new one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise KvsimError(f"cannot write the trace {path}: {error.strerror}") from error
    status = os.fstat(file)
    if stat.S_ISREG(status.st_mode) and status.st_size:
        if os.pread(file, len(_LINE_OPENING), 0) != _LINE_OPENING:
            os.close(file)
            raise KvsimError(f"cannot write the trace {path}: it exists, and is not a recording")
        if os.pread(file, 1, status.st_size - 1) != b"\n":
            # A crash cut the last line short, and the next one must not be lost with it.
            with suppress(OSError):
                os.write(file, b"\n")
    return file


def _append_whole(file: int, line: bytes) -> None:
    """Append a line. If the disk takes only part of it, remove that part, and raise the disk's error."""
    num_written = 0
    try:
        while num_written < len(line):
            num_written += os.write(file, line[num_written:])
    except OSError:
        if num_written:
            with suppress(OSError):
                os.ftruncate(file, os.lseek(file, 0, os.SEEK_CUR) - num_written)
        raise
