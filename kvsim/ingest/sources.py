"""Turns paths into plain streams of bytes.

Folders are walked, and archives and compressed files are opened. They are recognised by their content, never by
their names.
"""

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

# How much of the start of a file is looked at to tell what it is.
HEAD_BYTES = 1 << 16
CHUNK_BYTES = 1 << 20
# Hidden folders are skipped, except these, in which coding agents keep their logs.
AGENTS_FOLDERS = (".claude", ".codex", ".gemini", ".pi", ".qwen", ".cline")
# A name such as server.log.2.gz or server.log-20260314. The groups start with the log's name and its number or date.
_ROTATED_LOG = re.compile(r"(.+\.log)[.-](\d[\d_-]*)(\.[a-z]\w*)?")
_OLD_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"
_ZIP_ENCRYPTED_FLAG = 1
_DAMAGE_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass(kw_only=True)
class Source:
    """One plain file to read, which may come from a folder, an archive or a pipe."""

    # What messages call the file.
    name: str
    # The parts of its path, through any archives. Files are put in name order by these.
    path_parts: tuple[int | str, ...]
    # Whether the user named this very file, and not just a folder or archive that holds it.
    named_by_user: bool
    # The whole content, and a copy of its first HEAD_BYTES.
    stream: IO[bytes] = field(default_factory=io.BytesIO)
    head: bytes = b""
    # Set only if the content is a file on disk as it stands, not compressed or in an archive.
    path: Path | None = None
    # Whether it is a spreadsheet's workbook, which kvsim does not read.
    is_workbook: bool = False

    def seekable(self) -> Path | io.BytesIO:
        """Return the content in a form that allows seeking, as zip and Parquet need: a path, or a copy in memory."""
        if self.path:
            return self.path
        copy = io.BytesIO()
        while chunk := self.stream.read(CHUNK_BYTES):
            copy.write(chunk)
            if copy.tell() > limits.MAX_BUFFERED_BYTES:
                raise TraceError(
                    f"{self.name}: a zip or Parquet file inside an archive or a pipe is limited to "
                    f"{limits.MAX_BUFFERED_BYTES / 2**30:g} GiB; pass it as a file of its own"
                )
        copy.seek(0)
        return copy


class _ChunkStream(io.RawIOBase):
    """A stream of the bytes `first`, followed by whatever `next_chunk` returns until it returns b""."""

    def __init__(self, name: str, next_chunk: Callable[[], bytes], first: bytes = b"") -> None:
        self.source_name = name
        self.next_chunk = next_chunk
        self.unread = memoryview(first)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Copy the next bytes into `buffer`, and return how many. Raise TraceError if the source is damaged."""
        if not self.unread:
            try:
                self.unread = memoryview(self.next_chunk())
            except _DAMAGE_ERRORS as error:
                raise _damaged(self.source_name, error) from error
        count = min(len(buffer), len(self.unread))
        buffer[:count] = self.unread[:count]
        self.unread = self.unread[count:]
        return count


def _stream(name: str, next_chunk: Callable[[], bytes], first: bytes = b"") -> io.BufferedReader:
    """Return a buffered stream of the bytes `first`, followed by the chunks that `next_chunk` returns."""
    return io.BufferedReader(_ChunkStream(name, next_chunk, first), CHUNK_BYTES)


def _damaged(name: str, error: BaseException) -> TraceError:
    """Return the error for a file that could not be decompressed or unpacked."""
    return TraceError(f"{name}: cannot be read, it may be damaged or cut off ({error})")


class _ExpansionLimit:
    """Stops a small input from decompressing without end, by counting its bytes over all its layers and members."""

    def __init__(self, name: str, input_bytes: int) -> None:
        self.name = name
        self.input_bytes = input_bytes
        self.expanded_bytes = 0

    def read_pipe(self, stream: IO[bytes]) -> bytes:
        """Return the next chunk of a pipe. Its size is not known beforehand, so it is counted as it arrives."""
        chunk = stream.read(CHUNK_BYTES)
        self.input_bytes += len(chunk)
        return chunk

    def read_expanded(self, stream: IO[bytes]) -> bytes:
        """Return the next chunk of decompressed data, or raise TraceError if there has been too much."""
        chunk = stream.read(CHUNK_BYTES)
        self.expanded_bytes += len(chunk)
        allowed = max(limits.EXPANSION_ALLOWANCE_BYTES, limits.MAX_EXPANSION * self.input_bytes)
        if self.expanded_bytes > min(allowed, limits.MAX_DECOMPRESSED_BYTES):
            raise TraceError(
                f"{self.name}: decompresses past the limit ({limits.MAX_DECOMPRESSED_BYTES / 2**30:g} GiB, or "
                f"{limits.MAX_EXPANSION:,} times its size); if it is a real trace, decompress it first"
            )
        return chunk


def files_under(path: Path) -> list[Path]:
    """Return the files in a folder and its subfolders in name order, without hidden ones. A file gives itself."""
    if not path.is_dir():
        return [path]
    files = []
    # Symbolic links can lead to one folder twice, or in a circle.
    visited = set()
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder, followlinks=True):
        if (real_path := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        files += [Path(folder, name) for name in names if not _is_hidden(name) and Path(folder, name).is_file()]
    return sorted(files, key=lambda file: (*file.relative_to(path).parent.parts, *_sort_key(file.name)))


def _sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts files by name, but the files of a rotated log from the oldest to the newest.

    The order matters because a request may begin in one file of such a log, and end in the next.
    """
    rotated = _ROTATED_LOG.fullmatch(name)
    if not rotated:
        # "~" sorts after every digit, so the current file comes after its rotated ones.
        return name, "~"
    log_name, suffix, _ = rotated.groups()
    is_counter = len(suffix) <= 3
    # A higher counter is older, and a higher date is newer.
    return log_name, f"{999 - int(suffix):03}" if is_counter else suffix


def _refuse_folder(error: OSError) -> None:
    """Raise TraceError for a folder that cannot be listed, which os.walk would skip silently."""
    raise TraceError(f"{error.filename}: {error.strerror}")


def _is_hidden(name: str) -> bool:
    """Return whether a file or folder of this name is skipped when a folder or an archive is read."""
    return (name.startswith(".") and name not in (".", "..", *AGENTS_FOLDERS)) or name == "__MACOSX"


def write_ahead_log(database: Path) -> Path:
    """Return the file in which a SQLite database keeps its latest changes while it is open."""
    return Path(f"{database.resolve()}-wal")


def can_read_again(paths: Iterable[str | Path]) -> bool:
    """Return whether all the paths can be read a second time, which a pipe cannot."""
    return all(str(path) != "-" and (os.path.isfile(path) or os.path.isdir(path)) for path in paths)


def open_sources(paths: Iterable[str | Path]) -> Iterator[Source]:
    """Yield every plain file under `paths` once. A source's stream is valid until the next is asked for."""
    opened = set()
    for path in paths:
        if str(path) == "-":
            yield from _open_pipe("standard input", sys.stdin.buffer)
            continue
        for file in files_under(Path(path)):
            if (real_path := os.path.realpath(file)) in opened:
                continue
            opened.add(real_path)
            try:
                with file.open("rb", buffering=CHUNK_BYTES) as stream:
                    if not file.is_file():
                        yield from _open_pipe(str(file), stream)
                        continue
                    is_named = file == Path(path)
                    source = Source(
                        name=str(file),
                        path_parts=file.absolute().parts,
                        named_by_user=is_named,
                        stream=stream,
                        path=file,
                    )
                    yield from _unwrap(source, _ExpansionLimit(str(file), file.stat().st_size), depth=0)
            except OSError as error:
                raise TraceError(f"{file}: {error.strerror or error}") from error


def _open_pipe(name: str, stream: IO[bytes]) -> Iterator[Source]:
    """Yield the plain files in what a pipe delivers."""
    limit = _ExpansionLimit(name, input_bytes=0)
    source = Source(
        name=name, path_parts=(name,), named_by_user=True, stream=_stream(name, lambda: limit.read_pipe(stream))
    )
    yield from _unwrap(source, limit, depth=0)


def _unwrap(source: Source, limit: _ExpansionLimit, depth: int) -> Iterator[Source]:
    """Yield the source if it is a plain file, and else the plain files in it. `depth` counts the layers around it."""
    raw = source.stream
    head = raw.read(HEAD_BYTES)
    if source.path:
        raw.seek(0)
        stream = raw
    else:
        stream = _stream(source.name, lambda: raw.read(CHUNK_BYTES), head)
    source = replace(source, head=head, stream=stream)
    try:
        contents = _contents(source, limit)
        if contents is None:
            yield replace(source, is_workbook=source.is_workbook or head.startswith(_OLD_EXCEL_MAGIC))
            return
        if depth == limits.MAX_ARCHIVE_DEPTH:
            raise TraceError(f"{source.name}: archives nest past the limit of {limits.MAX_ARCHIVE_DEPTH}")
        for inner in contents:
            yield from _unwrap(inner, limit, depth + 1)
    except (*_DAMAGE_ERRORS, NotImplementedError) as error:
        raise _damaged(source.name, error) from error


def _contents(source: Source, limit: _ExpansionLimit) -> Iterator[Source] | None:
    """Return what is directly inside an archive or a compressed file, or None for a plain file."""
    head = source.head
    if head[257:262] == b"ustar":
        return _tar_members(source)
    if head.startswith(b"PK\x03\x04"):
        return _zip_members(source, limit)
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, head):
            return _decompressed(source, decompress(source.stream), limit)
    return None


def _decompressed(source: Source, inner: IO[bytes], limit: _ExpansionLimit) -> Iterator[Source]:
    """Yield the source with `inner`, its decompressed data, as its stream, counted against the limit."""
    yield replace(source, stream=_stream(source.name, lambda: limit.read_expanded(inner)), path=None)


def _decompress_with_arrow(codec: str, stream: IO[bytes]) -> IO[bytes]:
    """Return a stream that decompresses a format which the standard library lacks."""
    import pyarrow

    inner: IO[bytes] = pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, mode="r"), codec)
    return inner


# The function that opens each kind of compressed file, by the pattern of the file's first bytes.
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_decompress_with_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_decompress_with_arrow, "lz4"),
    rb"BZh[1-9]": bz2.open,
}


def _member(archive: Source, name: str, stream: IO[bytes]) -> Source | None:
    """Return a source for one member of an archive, or None if it is hidden."""
    parts = tuple(part for part in name.split("/") if part != ".")
    if any(map(_is_hidden, parts)):
        return None
    return Source(
        name=f"{archive.name}/{'/'.join(parts)}",
        path_parts=archive.path_parts + parts,
        named_by_user=False,
        stream=stream,
    )


def _tar_members(source: Source) -> Iterator[Source]:
    """Yield the files in a tar archive, and check that the archive is complete."""
    with tarfile.open(fileobj=source.stream, mode="r|", bufsize=CHUNK_BYTES) as archive:
        for member in archive:
            stream = archive.extractfile(member) if member.isfile() and not member.issparse() else None
            if stream and (inner := _member(source, member.name, stream)):
                yield inner
        # tarfile takes a missing or damaged header for the end, which would lose the later files silently.
        end_marker = archive.fileobj.read(tarfile.BLOCKSIZE) if archive.fileobj else b""
        if end_marker != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive has no end marker")
    # A compressed stream's checksum is checked only at its end.
    while source.stream.read(CHUNK_BYTES):
        pass


def _zip_members(source: Source, limit: _ExpansionLimit) -> Iterator[Source]:
    """Yield the files in a zip archive. A workbook is a zip archive too, and is yielded as one empty file."""
    with zipfile.ZipFile(source.seekable()) as archive:
        if not {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}.isdisjoint(archive.namelist()):
            yield replace(source, stream=io.BytesIO(), is_workbook=True)
            return
        for member in archive.infolist():
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise TraceError(f"{source.name}: it is encrypted; unpack it first")
            if not member.is_dir():
                with archive.open(member) as stream:
                    if inner := _member(source, member.filename, stream):
                        yield from _decompressed(inner, stream, limit)


def as_utf8(source: Source) -> Source:
    """Return the source without a byte-order mark, and converted to UTF-8 if it is UTF-16 or UTF-32."""
    encoding = json.detect_encoding(source.head)
    if encoding == "utf-8":
        return source
    text = io.TextIOWrapper(source.stream, encoding, errors="replace", newline="")
    return with_content(source, iter(lambda: text.read(CHUNK_BYTES).encode(), b""))


def with_content(source: Source, chunks: Iterable[bytes]) -> Source:
    """Return a source with the same name and path parts, whose content is these chunks."""
    rest = filter(None, chunks)
    stream = _stream(source.name, lambda: next(rest, b""))
    head = stream.read(HEAD_BYTES)
    return replace(source, head=head, stream=_stream(source.name, lambda: stream.read(CHUNK_BYTES), head))
