"""Keeps a command from writing an output over one of its inputs.

A command names its outputs as early as it can, with `will_write`, and every reader names what it is about to open, with
`will_read`. Whichever of a clashing pair comes second is refused. So a command that names its outputs first is refused
before it has done any work.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvsim.errors import KvsimError

# A file's device and inode, which are the same under any spelling of its path and through any link.
_Identity = tuple[int, int]
_STDIN_DESCRIPTOR = 0


class _NamedFile(NamedTuple):
    """A file, as a path or a descriptor, and the name that an error calls it by."""

    file: str | int
    name: str


_Files = dict[_Identity, _NamedFile]


@dataclass
class _FilesInUse:
    """The existing files that the current command has said it reads or writes."""

    inputs: _Files = field(default_factory=dict)
    outputs: _Files = field(default_factory=dict)


_files_in_use: ContextVar[_FilesInUse | None] = ContextVar("files_in_use", default=None)


@contextmanager
def inputs_protected(already_read: Iterable[str | Path] = ()) -> Iterator[None]:
    """Check reads against writes while the block runs. Outside such a block, nothing is checked."""
    token = _files_in_use.set(_FilesInUse())
    try:
        will_read(*already_read)
        yield
    finally:
        _files_in_use.reset(token)


def will_read(*paths: str | Path) -> None:
    """Record inputs, and raise KvsimError if one is an output. A folder stands for its files, and "-" for stdin."""
    in_use = _files_in_use.get()
    if in_use is None:
        return
    for path in paths:
        for file in _path_and_files_below(path):
            named = _NamedFile(_STDIN_DESCRIPTOR, "standard input") if file == "-" else _NamedFile(file, file)
            if output_name := _record(named, into=in_use.inputs, clashing_with=in_use.outputs):
                raise _refusal(output_name, named.name)


def will_write(*paths: str | Path | None) -> None:
    """Record outputs, and raise KvsimError if one is an input."""
    in_use = _files_in_use.get()
    if in_use is None:
        return
    for path in filter(None, paths):
        # The path is resolved as the writer will resolve it, so that `missing/../input` is caught too.
        named = _NamedFile(os.path.realpath(path), str(path))
        if input_name := _record(named, into=in_use.outputs, clashing_with=in_use.inputs):
            raise _refusal(named.name, input_name)


def _path_and_files_below(path: str | Path) -> Iterator[str]:
    yield str(path)
    visited = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        real_folder = os.path.realpath(folder)
        # Links may form a loop.
        if real_folder in visited:
            subfolders.clear()
        visited.add(real_folder)
        yield from (os.path.join(folder, name) for name in names)


def _record(named: _NamedFile, *, into: _Files, clashing_with: _Files) -> str | None:
    """Record a file. If `clashing_with` has the same file, return the name that it has there."""
    identity = _identity(named.file)
    if identity is None:
        return None
    into[identity] = named
    other = clashing_with.get(identity)
    # A file that has since been replaced leaves its inode free for another, so the match is checked again.
    if other and _identity(other.file) == identity:
        return other.name
    return None


def _identity(file: str | int) -> _Identity | None:
    """Return None for anything but an existing regular file. A pipe or a device is never replaced, so it is safe."""
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _refusal(output_name: str, input_name: str) -> KvsimError:
    other_name = "" if output_name == input_name else f" (as {input_name})"
    return KvsimError(f"{output_name} is being read{other_name}, and would be lost; choose another name")
