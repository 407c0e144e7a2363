"""Where kvsim keeps its own files, and how it writes any file."""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvsim.errors import KvsimError
from kvsim.overwrite import will_write


def cache_folder() -> Path:
    """Return the folder for what kvsim can rebuild: parsed traces and compiled policies."""
    if folder := os.environ.get("KVSIM_CACHE"):
        return Path(folder)
    from platformdirs import user_cache_path

    return user_cache_path("kvsim")


def code_files(*packages: str, suffixes: Collection[str] = (".py", ".so", ".pyd")) -> list[Path]:
    """Return the code files in these folders or files of kvsim. Cache keys hash them, to change when the code does."""
    root = Path(__file__).parent
    files = []
    for package in packages:
        files += [root / package, *(root / package).rglob("*")]
    return sorted(file for file in files if file.suffix in suffixes)


def switched_on(variable: str) -> bool:
    """Return whether an environment variable is set to anything other than a way of saying no."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


@contextmanager
def naming_a_full_disk(target: str | Path) -> Iterator[None]:
    """Add the file's name to the error of a write that ran out of space, which the system leaves it out of."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise


def check_writable(target: str | Path) -> None:
    """Raise the error that writing this file would raise, and leave nothing behind.

    A missing folder is no error if it can be made, since `atomic_path` makes it.
    """
    if os.path.isdir(target) or str(target).endswith(os.sep):
        raise KvsimError(f"cannot write {target}: it is a folder")
    if os.path.exists(target) and not os.path.isfile(target):
        # A pipe or a device is written in place, and to open it now could block or end its reader.
        if not os.access(target, os.W_OK):
            raise KvsimError(f"cannot write {target}: {os.strerror(errno.EACCES)}")
        return
    try:
        destination = Path(os.path.realpath(target))
        nearest_folder = next(folder for folder in destination.parents if os.path.lexists(folder))
        # Only a real attempt knows of read-only mounts, access lists and names that are too long.
        probe = nearest_folder / _scratch_name(destination)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise KvsimError(f"cannot write {target}: {error.strerror}") from error


def _scratch_name(destination: Path) -> str:
    """Return a fresh, hidden name for the file that is written before it replaces `destination`."""
    return f".{destination.name}.{os.urandom(4).hex()}.part"


@contextmanager
def atomic_path(target: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `target` only if the block finishes without an exception."""
    will_write(target)
    target = Path(target)
    if target.is_dir():
        raise KvsimError(f"cannot write {target}: it is a folder")
    if target.exists() and not target.is_file():
        # A pipe or a device must be written to, never replaced.
        yield target
        return
    destination = Path(os.path.realpath(target))
    scratch = destination.with_name(_scratch_name(destination))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    except OSError as error:
        raise KvsimError(f"cannot write {target}: {error.strerror}") from error
    try:
        with naming_a_full_disk(target):
            yield scratch
        scratch.replace(destination)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(target: str | Path, text: str) -> None:
    """Write a text file atomically, in UTF-8 with Unix line ends."""
    with atomic_path(target) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
