"""Lists the public data sets that kvsim can download, and says where their files are kept."""

import os
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DataSet:
    """One public data set, as traces/manifest.toml describes it."""

    name: str
    # The name of its file, both in the data folder and in a mirror.
    file: str
    url: str
    checksum: str
    # A one-line description, and the authors and licence.
    about: str
    credit: str
    # What the checksum covers: "file" (its SHA-256), "git-blob" (git's hash of the file), or "members" (the SHA-256
    # of the chosen members of an archive, one after another).
    checksum_of: str = "file"
    # The members to keep: those whose path matches this pattern and that are smaller than `member_bytes`. The
    # pattern's group is the name to keep each under.
    members: str = ""
    member_bytes: int = 0
    # Whether `kvsim repro` uses it.
    study: bool = False
    synthetic: bool = False

    @property
    def path(self) -> Path:
        """Return where the file is, or will be once it is downloaded."""
        return data_folder() / self.file

    @property
    def mirrored_path(self) -> Path | None:
        """Return the file's path in the folder that KVSIM_MIRROR names, or None if it is not there."""
        mirror = os.environ.get("KVSIM_MIRROR")
        return Path(mirror, self.file) if mirror and Path(mirror, self.file).is_file() else None

    @property
    def at_hand(self) -> bool:
        """Return whether the data set can be used without a download."""
        return self.path.is_file() or self.mirrored_path is not None


@cache
def manifest() -> dict[str, DataSet]:
    """Return the public data sets by name."""
    entries = tomllib.loads((files("kvsim.traces") / "manifest.toml").read_text(encoding="utf-8"))
    return {name: DataSet(name=name, **entry) for name, entry in entries.items()}


def data_folder() -> Path:
    """Return the folder for downloads: KVSIM_DATA, else traces/ in a checkout, else the user's data folder."""
    if chosen := os.environ.get("KVSIM_DATA"):
        return Path(chosen)
    beside_manifest = Path(str(files("kvsim.traces")))
    if (beside_manifest.parent / "pyproject.toml").is_file():
        return beside_manifest
    from platformdirs import user_data_path

    return user_data_path("kvsim")
