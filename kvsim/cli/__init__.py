"""The `kvsim` command. Each subcommand imports what it needs when it runs, so that `--help` stays fast."""

import gc
import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from kvsim.cli import interrupt
from kvsim.errors import KvsimError
from kvsim.overwrite import inputs_protected
from kvsim.version import __version__

# Each command, and the module that holds it.
_MODULES = {
    **{name: name for name in ("simulate", "calibrate", "run", "evaluate", "explain", "diagnose", "curve", "fit")},
    **{name: name for name in ("plan", "bill", "inspect", "convert", "sweep", "repro", "models", "data", "cache")},
    **{f"new-{kind}": "new" for kind in ("policy", "router", "admission")},
}


class _ImportedOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> click.Command:
        return getattr(import_module(f"kvsim.cli.{self.data[name]}"), name.replace("-", "_"))


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        # kvsim does no linear algebra, and starting its threads is a good part of importing numpy.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            with inputs_protected():
                result = super().invoke(context)
            # A closed pipe or a full disk must come to light here, where it is handled.
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            raise
        except KeyboardInterrupt:
            print("\nStopped.", file=sys.stderr)
            sys.exit(interrupt.STATUS)
        except (KvsimError, OSError, MemoryError) as error:
            from kvsim.text import printable

            raise click.ClickException(printable(str(error) or "out of memory")) from error


@click.group(
    cls=_Commands,
    commands=_ImportedOnUse(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kvsim")
def main() -> None:
    """Replay LLM traffic through a prefix (KV) cache.

    A TRACE is a file, a folder, an archive or a data set's name. With none, commands use a built-in
    synthetic agent workload.
    """


def start() -> None:
    """The program. `main` is the same without its hold on signals, for callers in their own process."""
    # Imports and parsing make many objects and few cycles, so the usual threshold of 700 mostly wastes time.
    # Finished simulations do not wait for this one: `kvsim.parallel` collects after each.
    gc.set_threshold(100_000)
    interrupt.watch_for_ctrl_c()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(prog_name="kvsim")
    except OSError as error:
        sys.exit(f"Error: {error}")
    finally:
        # Python would otherwise search every library's objects for cycles as it exits.
        gc.freeze()
        # Output that could not be written is still buffered, and Python would fail on it again as it exits.
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
