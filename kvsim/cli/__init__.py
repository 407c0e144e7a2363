"""The `kvsim` command. Each subcommand calls `api/` and prints the answer.

A subcommand imports what it needs only when it runs, so that `--help` and the other subcommands start quickly.
"""

import gc
import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from kvsim.cli import interrupt
from kvsim.cli.help import COMMAND_SECTIONS, GroupWithSections
from kvsim.errors import KvsimError
from kvsim.overwrite import inputs_protected
from kvsim.version import __version__


class _LazyCommands(UserDict[str, Any]):
    """The subcommands by name. Looking one up imports its module."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in self.data:
            raise KeyError(name)
        # `new-policy`, `new-router` and `new-admission` share the module `new`.
        module = import_module(f"kvsim.cli.{name.partition('-')[0]}")
        return getattr(module, name.replace("-", "_"))


class _MainGroup(GroupWithSections):
    """Runs a subcommand, and reports the failures that a user can cause in one line, without a traceback."""

    def invoke(self, context: click.Context) -> object:
        # kvsim does no linear algebra, and starting OpenBLAS's threads is a good part of importing numpy.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            with inputs_protected():
                result = super().invoke(context)
            # A closed pipe or a full disk must come to light here, where it is handled.
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            # click ends quietly on this one, as `kvsim ... | head` should.
            raise
        except KeyboardInterrupt:
            print("\nStopped.", file=sys.stderr)
            sys.exit(interrupt.EXIT_STATUS)
        except (KvsimError, OSError, MemoryError) as error:
            from kvsim.text import printable

            raise click.ClickException(printable(str(error) or "out of memory")) from error


@click.group(
    cls=_MainGroup,
    commands=_LazyCommands.fromkeys(name for commands in COMMAND_SECTIONS.values() for name in commands),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kvsim")
def main() -> None:
    """Simulate the prefix (KV) cache of an LLM service on a trace of its requests.

    Most commands take a TRACE: a file, a folder, an archive or the name of a public data set. Without one, they use a
    built-in synthetic workload of coding agents. `kvsim COMMAND --help` lists a command's options.
    """


def start() -> None:
    """Run `main` as a program, which owns the process's signals and standard output."""
    interrupt.watch_for_ctrl_c()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(prog_name="kvsim")
    except OSError as error:
        sys.exit(f"Error: {error}")
    finally:
        _discard_unwritable_output()
        # Python would otherwise search all objects for cycles as it exits, which is a sixth of a short command's time.
        gc.freeze()


def _discard_unwritable_output() -> None:
    """Drop output that is still buffered after a failed write, or Python would report the failure again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
