"""Writes what the fitting scripts produce: constants in kvsim/hardware/, and pages in results/hardware/."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvsim.files import write_text

ROOT = Path(__file__).parents[1]
PACKAGE_FOLDER = ROOT / "kvsim" / "hardware"
PAGES_FOLDER = ROOT / "results" / "hardware"


def write_toml(file_name: str, lines: Sequence[str], *, script: str, class_name: str) -> None:
    """Write a TOML file into the package, under a comment that names its script and the class that documents it."""
    module = Path(file_name).with_suffix(".py")
    comment = f"# Written by scripts/{script}. `{class_name}` in {module} explains the keys."
    write_text(PACKAGE_FOLDER / file_name, "\n".join([comment, *lines]) + "\n")


def write_constants(file_name: str, constants: msgspec.Struct, *, script: str) -> None:
    """Write a struct of numbers into the package as a TOML file."""
    lines = [f"{key} = {value:g}" for key, value in msgspec.structs.asdict(constants).items()]
    write_toml(file_name, lines, script=script, class_name=type(constants).__name__)


def publish_page(name: str, paragraphs: Sequence[str], *, make_target: str, write: bool) -> None:
    """Print a Markdown page, which ends by saying how to make it again. With `write`, also save it as NAME.md."""
    footer = (
        f"`make {make_target} MEASURED=FOLDER` writes this page. [The manual](../../docs/hardware.md) names the "
        "sources of the measurements."
    )
    page = "\n\n".join([*paragraphs, "---", footer])
    print(page)
    if write:
        PAGES_FOLDER.mkdir(exist_ok=True)
        write_text(PAGES_FOLDER / f"{name}.md", page + "\n")
