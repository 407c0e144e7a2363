"""`kvsim.sweep`."""

from typing import TYPE_CHECKING

from kvsim.api.command import Output, command
from kvsim.api.frames import frame_of, warn
from kvsim.groups import UnseededWork
from kvsim.sweeps.run import GridSpec, run_sweep

if TYPE_CHECKING:
    import pandas
    from distributed import Client


@command
def sweep(
    grid: GridSpec, out: Output = None, *, scheduler: "Client | str | None" = None, work: UnseededWork
) -> "pandas.DataFrame":
    """`kvsim sweep`, from a TOML file or a dict like one. `scheduler`, or `client`, is a Dask Client or an address.

    It writes the Parquet file `out` and returns its rows. A cell that failed has an `error`, and gives a warning.
    """
    result = run_sweep(grid, out, work, scheduler)
    warn(result.warnings)
    if failures := result.failures:
        warn([f"{len(failures)} cells failed. The first: {failures[0]}"])
    return frame_of(result.rows, {"played": result.played, "reused": result.reused})
