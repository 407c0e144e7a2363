"""Turns paths into plain byte streams: walks folders, and opens archives and compression by content."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from kvsim.errors import TraceError
from kvsim.trace import limits

HEAD_BYTES = 1 << 16
CHUNK_BYTES = 1 << 20
# Agents keep their logs in these, so a copy of a home folder must not lose them.
_AGENTS_FOLDERS = (".claude", ".codex", ".gemini", ".pi")
_ROTATED = re.compile(r"(.+\.log)[.-](\d[\d_-]*)(\.[a-z]\w*)?")
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass
class Source:
    """One file's bytes. `place` sorts files into name order; `named` means that the user pointed at it.

    A reader may set `take_lines`, to be offered the JSON lines ahead and the number of the first.
    """

    name: str
    place: tuple[int | str, ...]
    named: bool
    stream: IO[bytes] = field(default_factory=io.BytesIO)
    head: bytes = b""
    path: Path | None = None
    is_workbook: bool = False
    take_lines: Callable[[bytes, int], tuple[int, int]] | None = None

    def seekable(self) -> Path | io.BytesIO:
        if self.path:
            return self.path
        held = io.BytesIO()
        while chunk := self.stream.read(CHUNK_BYTES):
            if held.write(chunk) and held.tell() > limits.MAX_BUFFERED_BYTES:
                raise TraceError(
                    f"{self.name}: a zip or Parquet file inside an archive or a pipe is limited to "
                    f"{limits.MAX_BUFFERED_BYTES / 2**30:g} GiB; pass it as a file of its own"
                )
        held.seek(0)
        return held


class _Pieces(io.RawIOBase):
    """A stream over a function that gives the next piece, and b"" at the end."""

    def __init__(self, name: str, more: Callable[[], bytes], first: bytes = b"") -> None:
        self.source_name, self.more, self.piece = name, more, memoryview(first)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self.piece:
            try:
                self.piece = memoryview(self.more())
            except _DAMAGE as error:
                raise _damaged(self.source_name, error) from error
        count = min(len(buffer), len(self.piece))
        buffer[:count], self.piece = self.piece[:count], self.piece[count:]
        return count


def _stream(name: str, more: Callable[[], bytes], first: bytes = b"") -> io.BufferedReader:
    return io.BufferedReader(_Pieces(name, more, first), CHUNK_BYTES)


def _damaged(name: str, error: BaseException) -> TraceError:
    return TraceError(f"{name}: cannot be read, it may be damaged or cut off ({error})")


class _Budget:
    """Counts what one input expands to, over all its layers and members."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size, self.piped, self.expanded = name, size, 0, 0

    def read_pipe(self, stream: IO[bytes]) -> bytes:
        piece = stream.read(CHUNK_BYTES)
        self.piped += len(piece)
        return piece

    def expand(self, stream: IO[bytes]) -> bytes:
        piece = stream.read(CHUNK_BYTES)
        self.expanded += len(piece)
        allowed = max(limits.EXPANSION_ALLOWANCE_BYTES, limits.MAX_EXPANSION * (self.size + self.piped))
        if self.expanded > min(allowed, limits.MAX_DECOMPRESSED_BYTES):
            raise TraceError(
                f"{self.name}: decompresses past the limit ({limits.MAX_DECOMPRESSED_BYTES / 2**30:g} GiB, or "
                f"{limits.MAX_EXPANSION:,} times its size); if it is a real trace, decompress it first"
            )
        return piece


def files_under(path: Path) -> list[Path]:
    """The files of a folder and its subfolders in name order, hidden ones aside."""
    if not path.is_dir():
        return [path]
    found, visited = [], set()
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _hidden(name))
        found += [Path(folder, name) for name in names if not _hidden(name) and Path(folder, name).is_file()]
    return sorted(found, key=lambda file: (*file.relative_to(path).parent.parts, *_oldest_first(file.name)))


def _oldest_first(name: str) -> tuple[str, ...]:
    """A request may begin in one file of a rotated log, and end in the next."""
    rotated = _ROTATED.fullmatch(name)
    if not rotated:
        return name, "~"
    return rotated[1], f"{999 - int(rotated[2]):03}" if len(rotated[2]) <= 3 else rotated[2]


def _refuse_folder(error: OSError) -> None:
    raise TraceError(f"{error.filename}: {error.strerror}")


def _hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..", *_AGENTS_FOLDERS)) or name == "__MACOSX"


def can_read_again(paths: Iterable[str | Path]) -> bool:
    return all(str(path) != "-" and (os.path.isfile(path) or os.path.isdir(path)) for path in paths)


def open_sources(paths: Iterable[str | Path]) -> Iterator[Source]:
    """Every plain file in `paths`, once. Each stream is valid until the next is asked for."""
    opened = set()
    for path in paths:
        if str(path) == "-":
            yield from _open_pipe("standard input", sys.stdin.buffer)
            continue
        for file in files_under(Path(path)):
            if (real := os.path.realpath(file)) in opened:
                continue
            opened.add(real)
            try:
                with file.open("rb", buffering=CHUNK_BYTES) as stream:
                    if not file.is_file():
                        yield from _open_pipe(str(file), stream)
                        continue
                    source = Source(str(file), file.absolute().parts, file == Path(path), stream, path=file)
                    yield from _unwrap(source, _Budget(str(file), file.stat().st_size), 0)
            except OSError as error:
                raise TraceError(f"{file}: {error.strerror or error}") from error


def _open_pipe(name: str, stream: IO[bytes]) -> Iterator[Source]:
    budget = _Budget(name, 0)
    yield from _unwrap(Source(name, (name,), True, _stream(name, lambda: budget.read_pipe(stream))), budget, 0)


def _unwrap(source: Source, budget: _Budget, depth: int) -> Iterator[Source]:
    raw = source.stream
    head = raw.read(HEAD_BYTES)
    if source.path:
        raw.seek(0)
    stream = raw if source.path else _stream(source.name, lambda: raw.read(CHUNK_BYTES), head)
    source = replace(source, head=head, stream=stream)
    try:
        layers = _layers(source, budget)
        if layers is None:
            yield replace(source, is_workbook=source.is_workbook or head.startswith(_OLD_EXCEL))
            return
        if depth == limits.MAX_ARCHIVE_DEPTH:
            raise TraceError(f"{source.name}: archives nest past the limit of {limits.MAX_ARCHIVE_DEPTH}")
        for layer in layers:
            yield from _unwrap(layer, budget, depth + 1)
    except (*_DAMAGE, NotImplementedError) as error:
        raise _damaged(source.name, error) from error


def _layers(source: Source, budget: _Budget) -> Iterator[Source] | None:
    """What is inside, or None for a plain file."""
    head = source.head
    if head[257:262] == b"ustar":
        return _tar_members(source)
    if head.startswith(b"PK\x03\x04"):
        return _zip_members(source, budget)
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, head):
            return _decompressed(source, decompress(source.stream), budget)
    return None


def _decompressed(source: Source, inner: IO[bytes], budget: _Budget) -> Iterator[Source]:
    yield replace(source, stream=_stream(source.name, lambda: budget.expand(inner)), path=None)


def _through_arrow(codec: str, stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    inner: IO[bytes] = pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, mode="r"), codec)
    return inner


_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_through_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_through_arrow, "lz4"),
    rb"BZh[1-9]": bz2.open,
}


def _member(archive: Source, name: str, stream: IO[bytes]) -> Iterator[Source]:
    parts = tuple(part for part in name.split("/") if part != ".")
    if not any(map(_hidden, parts)):
        yield Source(f"{archive.name}/{'/'.join(parts)}", archive.place + parts, False, stream)


def _tar_members(source: Source) -> Iterator[Source]:
    with tarfile.open(fileobj=source.stream, mode="r|", bufsize=CHUNK_BYTES) as archive:
        for member in archive:
            if member.isfile() and not member.issparse() and (inner := archive.extractfile(member)):
                yield from _member(source, member.name, inner)
        # tarfile takes a missing or damaged header for the end, which would lose the later files silently.
        end_marker = archive.fileobj.read(tarfile.BLOCKSIZE) if archive.fileobj else b""
        if end_marker != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive has no end marker")
    # A compressed stream's checksum is checked only at its end.
    while source.stream.read(CHUNK_BYTES):
        pass


def _zip_members(source: Source, budget: _Budget) -> Iterator[Source]:
    with zipfile.ZipFile(source.seekable()) as archive:
        if not {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}.isdisjoint(archive.namelist()):
            yield replace(source, stream=io.BytesIO(), is_workbook=True)
            return
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise TraceError(f"{source.name}: it is encrypted; unpack it first")
            if not member.is_dir():
                with archive.open(member) as inner:
                    for each in _member(source, member.filename, inner):
                        yield from _decompressed(each, inner, budget)


def as_utf8(source: Source) -> Source:
    """The same text without a byte-order mark, and recoded if it is UTF-16 or UTF-32."""
    encoding = json.detect_encoding(source.head)
    if encoding == "utf-8":
        return source
    text = io.TextIOWrapper(source.stream, encoding, errors="replace", newline="")
    return with_content(source, iter(lambda: text.read(CHUNK_BYTES).encode(), b""))


def with_content(source: Source, pieces: Iterable[bytes]) -> Source:
    """The same file, as the bytes that were made from it."""
    rest = filter(None, pieces)
    stream = _stream(source.name, lambda: next(rest, b""))
    head = stream.read(HEAD_BYTES)
    return replace(source, head=head, stream=_stream(source.name, lambda: stream.read(CHUNK_BYTES), head))
