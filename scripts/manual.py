"""Runs the examples in the README and under docs/, and writes what they print into the pages.

    python scripts/manual.py [PAGE ...]

A page's examples run from top to bottom in one empty folder, as a reader would type them:

- A code block whose opening fence has `title="NAME"` is saved there as the file NAME.
- In a `console` block, each line that starts with `$ ` is run by bash, and its standard output follows it.

`tests/test_manual.py` fails if a page differs from what this script would write.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from kvsim.files import write_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_CODE_BLOCK = re.compile(r"^```(?P<info>[^\n]*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r'title="(?P<name>[^"]+)"')
# A backslash at the end of a line continues the command on the next.
_COMMAND = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)$", re.MULTILINE)


def with_current_output(page: str, folder: Path) -> str:
    """Run the examples of a Markdown page in `folder`, and return the page with what they printed."""

    def run_block(block: re.Match[str]) -> str:
        if file := _FILE_NAME.search(block["info"]):
            path = folder / file["name"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block["body"])
        if block["info"] != "console":
            return block[0]
        session = [f"$ {command}\n{_output_of(command, folder)}" for command in _COMMAND.findall(block["body"])]
        return f"```console\n{''.join(session)}```"

    return _CODE_BLOCK.sub(run_block, page)


def _output_of(command: str, folder: Path) -> str:
    """Run a shell command with this environment's kvsim, and return its standard output. Raise if it fails."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "100"}
    process = subprocess.run(["bash", "-c", command], cwd=folder, env=environment, capture_output=True, text=True)
    # `head` hides the exit status of the command before it, which shows only by printing nothing.
    if process.returncode or ("|" in command and not process.stdout):
        raise RuntimeError(f"this example failed: {command}\n{process.stderr}")
    return "".join(f"{line.rstrip()}\n" for line in process.stdout.rstrip().splitlines())


if __name__ == "__main__":
    if mirror := os.environ.get("KVSIM_MIRROR"):
        os.environ["KVSIM_MIRROR"] = mirror if "://" in mirror else os.path.abspath(mirror)
    for page_path in map(Path, sys.argv[1:] or PAGES):
        with tempfile.TemporaryDirectory() as scratch:
            text = with_current_output(page_path.read_text(), Path(scratch))
        write_text(page_path, text)
