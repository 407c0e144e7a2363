"""Gets a data set from a mirror or from its public address. A file gets its final name only once it is verified."""

import hashlib
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from kvsim.errors import KvsimError
from kvsim.files import atomic_path, switched_on
from kvsim.ingest.datasets import DataSet
from kvsim.progress import progress

# How long to wait for a connection, and then for each chunk of data.
TIMEOUT_SECONDS = 30.0
RETRIES = 2
_CHUNK_BYTES = 1 << 16


class Unavailable(KvsimError):
    """The data set could not be downloaded, for example because there is no network."""


class WrongChecksum(KvsimError):
    """The file is not the one that the manifest describes."""


class Downloader:
    """Gets data sets. It remembers hosts that did not answer, so that it waits for each only once."""

    def __init__(self) -> None:
        # The error message for each host that did not answer.
        self.unreachable_hosts: dict[str, str] = {}

    def get(self, dataset: DataSet) -> str:
        """Put the verified data at `dataset.path`, and return a phrase that says where it came from."""
        if dataset.path.is_file():
            self.verify(dataset, dataset.path, f"{dataset.path} (delete it to get it again)")
            return "already here"
        if mirrored := dataset.mirrored_path:
            with atomic_path(dataset.path) as scratch:
                shutil.copyfile(mirrored, scratch)
                self.verify(dataset, scratch, str(mirrored))
            return "copied from the mirror"
        mirror = os.environ.get("KVSIM_MIRROR", "")
        offline = switched_on("KVSIM_OFFLINE")
        if re.match("https?://", mirror) and not offline:
            try:
                self.download(dataset, f"{mirror.rstrip('/')}/{dataset.file}")
                return "downloaded from the mirror"
            except Unavailable:
                pass  # The public address may still have it.
        if offline:
            raise Unavailable(f"{'not in the mirror' if mirror else 'no mirror is set'}, and KVSIM_OFFLINE is on")
        self.download(dataset, dataset.url)
        return "downloaded"

    def download(self, dataset: DataSet, url: str) -> None:
        """Download a data set from `url`, verify it, and move it to `dataset.path`."""
        with (
            atomic_path(dataset.path) as scratch,
            tempfile.TemporaryDirectory(dir=scratch.parent, prefix=".") as folder,
        ):
            fetched = self.fetch(dataset.name, url, folder)
            if dataset.checksum_of == "members":
                with fetched.open("rb") as downloaded:
                    _repack(dataset, downloaded, scratch, url)
            else:
                shutil.copymode(scratch, fetched)
                fetched.replace(scratch)
            self.verify(dataset, scratch, url)

    def fetch(self, name: str, url: str, folder: str) -> Path:
        """Download `url` into `folder` and return the file's path, or raise Unavailable.

        pooch is given no checksum, because it cannot check that of a git blob or of an archive's members.
        """
        import pooch
        import requests

        host = urlsplit(url).netloc
        if host in self.unreachable_hosts:
            raise Unavailable(self.unreachable_hosts[host])
        pooch.get_logger().setLevel("WARNING")
        source = pooch.create(folder, "", registry={name: None}, urls={name: url}, retry_if_failed=RETRIES)
        try:
            with progress(name, None) as advance:
                downloader = pooch.HTTPDownloader(_Progress(advance), _CHUNK_BYTES, timeout=TIMEOUT_SECONDS)
                return Path(source.fetch(name, downloader=downloader))
        except requests.HTTPError as error:
            raise Unavailable(f"{url} answered {error.response.status_code} {error.response.reason}") from None
        except (requests.ConnectionError, requests.Timeout) as error:
            self.unreachable_hosts[host] = f"cannot reach {host} in {RETRIES + 1} tries ({type(error).__name__})"
            raise Unavailable(self.unreachable_hosts[host]) from None
        except requests.RequestException as error:
            raise Unavailable(f"the download broke off ({type(error).__name__})") from None

    @staticmethod
    def verify(dataset: DataSet, path: Path, origin: str) -> None:
        """Raise WrongChecksum unless the file matches the manifest. `origin` names it in the message."""
        digest = hashlib.sha256()
        with path.open("rb") as file:
            if dataset.checksum_of == "members":
                for _, content in _chosen_members(dataset, file, origin):
                    digest.update(content)
            else:
                if dataset.checksum_of == "git-blob":
                    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
        if digest.hexdigest() != dataset.checksum:
            raise WrongChecksum(f"wrong checksum for {origin}: expected {dataset.checksum}, got {digest.hexdigest()}")


@dataclass
class _Progress:
    """Adapts kvsim's progress display to the interface that pooch expects of a progress bar."""

    update: Callable[[float], None]
    total: int = 0

    def reset(self) -> None:
        """Do nothing: pooch calls this when the download ends."""

    def close(self) -> None:
        """Do nothing: the caller closes the display."""


def _chosen_members(dataset: DataSet, file: IO[bytes], origin: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each member that the data set keeps, in the archive's order."""
    try:
        with tarfile.open(fileobj=file, mode="r:*") as archive:
            for member in archive:
                wanted = re.fullmatch(dataset.members, member.name)
                if wanted and member.size < dataset.member_bytes and (inner := archive.extractfile(member)):
                    yield wanted[1], inner.read()
    except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise WrongChecksum(f"wrong checksum for {origin}: it is not a whole archive") from error


def _repack(dataset: DataSet, downloaded: IO[bytes], target: Path, origin: str) -> None:
    """Write to `target` a smaller archive that has only the members which the data set keeps."""
    with lzma.open(target, "wb", preset=1) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in _chosen_members(dataset, downloaded, origin):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
