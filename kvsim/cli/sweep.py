"""`kvsim sweep`."""

from pathlib import Path

import click

from kvsim.api.arguments import SweepArguments
from kvsim.cli.options import command
from kvsim.errors import KvsimError

_MAX_FAILURES_SHOWN = 5


@command(SweepArguments, click.Argument(["grid"], type=Path), main_options=("out",))
def sweep(grid: Path, arguments: SweepArguments) -> None:
    """Run a grid of replays or simulations, and write the rows to a Parquet file.

    Each cell of the grid is saved as it finishes. Run the command again to resume, or after changing a policy or a
    trace: only the missing cells are run. GRID is a TOML file like this:

    \b
    traces = ["claude-code"]
    policies = ["lru", "mine.py", { policy = "ttl", seconds = [60, 300] }]
    capacities = [50000, "8M-tokens"]
    seeds = [0, 1]

    A grid with `gpu` or `timing` is simulated, and takes any option of `kvsim simulate`, like agents = [8, 16].
    """
    from kvsim.api.sweep import answer_sweep
    from kvsim.report import terminal

    answer = answer_sweep(grid, arguments)
    result = answer.result
    terminal.say(
        f"Wrote {result.out}: {len(result.rows):,} rows. Cells played: {result.played:,}; reused: {result.reused:,}."
    )
    terminal.warn(answer.warnings)
    if failures := result.failures:
        examples = "\n".join(failures[:_MAX_FAILURES_SHOWN])
        raise KvsimError(f"{len(failures):,} of {len(result.rows):,} rows failed; see the `error` column.\n{examples}")
