"""`sweep`: runs a grid of replays or simulations, and stores the rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import SweepArguments
from kvsim.api.frames import frame_of
from kvsim.api.keywords import public_function
from kvsim.sweeps.run import GridSpec, SweepResult, run_sweep

if TYPE_CHECKING:
    from pandas import DataFrame


def answer_sweep(grid: GridSpec, arguments: SweepArguments) -> Answer[SweepResult]:
    """Run the cells of a grid that have no stored result yet, and write the Parquet table."""
    result = run_sweep(grid, arguments.out, arguments.work, arguments.scheduler)
    return Answer(result=result, document=result, warnings=result.warnings)


@public_function(SweepArguments, positional=("out",))
def sweep(grid: GridSpec, *, arguments: SweepArguments) -> DataFrame:
    """Run a grid from a TOML file or a dict like one, write its rows to the Parquet file `out`, and return them.

    In a dict, `traces` may hold Traces as well as names and paths.
    `scheduler`, or `client`, is a Dask Client or its address. A cell that fails has an `error`, and gives a warning.
    """
    answer = answer_sweep(grid, arguments)
    failures = answer.result.failures
    result = deliver(answer, [f"{len(failures)} cells failed. The first: {failures[0]}"] if failures else [])
    return frame_of(result.rows, {"played": result.played, "reused": result.reused})
