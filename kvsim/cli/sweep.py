from pathlib import Path

import click

from kvsim.cli import options
from kvsim.groups import UnseededWork

_FAILURES_SHOWN = 5


@click.command()
@click.argument("grid", type=Path)
@click.option("--out", "-o", type=Path, metavar="FILE.parquet", help="[default: GRID's name, as .parquet]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@options.groups
def sweep(grid: Path, out: Path | None, scheduler: str | None, work: UnseededWork) -> None:
    """Run a TOML grid of replays or simulations, into Parquet.

    Finished cells are saved as they come. Run it again to resume, or after changing a policy or a trace.

    \b
    traces = ["claude-code"]
    policies = ["lru", "mine.py", { policy = "ttl", seconds = [60, 300] }]
    capacities = [50000, "8M-tokens"]
    seeds = [0, 1]

    A grid with `gpu` or `timing` is one of `kvsim simulate`, and takes any of its options: agents = [8, 16].
    """
    from kvsim.errors import KvsimError
    from kvsim.report import terminal
    from kvsim.sweeps.run import run_sweep

    result = run_sweep(grid, out, work, scheduler)
    cells = f"Cells played: {result.played:,}; reused: {result.reused:,}."
    terminal.say(f"Wrote {result.out}: {len(result.rows):,} rows. {cells}")
    terminal.warn(result.warnings)
    if failures := result.failures:
        listed = "\n".join(failures[:_FAILURES_SHOWN])
        raise KvsimError(f"{len(failures):,} of {len(result.rows):,} rows failed; see the `error` column.\n{listed}")
