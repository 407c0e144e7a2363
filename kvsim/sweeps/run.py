"""Runs a sweep: plays the cells that are missing, and assembles the table."""

import math
import tomllib
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.analysis.driver import simulates
from kvsim.errors import KvsimError
from kvsim.files import check_writable
from kvsim.overwrite import inputs_protected, will_write
from kvsim.parallel import WorkerDied, as_finished
from kvsim.settings import WorkOptions
from kvsim.sweeps import store
from kvsim.sweeps.cell import CellFailure, CellOutcome
from kvsim.sweeps.grid import own_tables
from kvsim.sweeps.replays import ReplayGrid
from kvsim.sweeps.simulations import PLURALS, SimulationGrid
from kvsim.sweeps.worker import CellRunner

if TYPE_CHECKING:
    from distributed import Client

    from kvsim.analysis.runner import Player

MOST_ROWS = 100_000
GridSpec = str | Path | Mapping[str, object]


@dataclass(frozen=True)
class SweepResult:
    """`played` and `reused` count cells, which in a grid of `run` include LRU and Belady beside every row."""

    out: Path
    rows: list[dict[str, object]]
    played: int
    reused: int
    warnings: list[str]

    @property
    def failures(self) -> list[str]:
        def describe(row: dict[str, object]) -> str:
            engine = "".join(
                f"{key} {row[key]}, " for key in ("admission", "router", "replicas", "agents") if row.get(key)
            )
            size = row["capacity_blocks"] or "inf"
            return f"{row['trace']}, {row['policy']}, capacity {size}, {engine}seed {row['seed']}: {row['error']}"

        return [describe(row) for row in self.rows if row["error"]]


def read_grid(spec: GridSpec) -> ReplayGrid | SimulationGrid:
    """Paths in a file are relative to that file."""
    name, folder = ("the sweep", Path()) if isinstance(spec, Mapping) else (str(spec), Path(spec).parent)
    try:
        settings = dict(spec) if isinstance(spec, Mapping) else tomllib.loads(Path(spec).read_text("utf-8-sig"))
        if (rows := _rows(settings)) > MOST_ROWS:
            raise KvsimError(f"its lists give {rows:,} rows, and the most is {MOST_ROWS:,}")
        return SimulationGrid.of(settings, folder) if _simulates(settings) else ReplayGrid.of(settings, folder)
    except OSError as error:
        raise KvsimError(f"{name}: {error.strerror}") from None
    except KvsimError as error:
        raise type(error)(f"{name}: {error}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise KvsimError(f"{name}: not valid TOML: {error}") from None


def _rows(entry: object) -> int:
    """Keys multiply, and a list's entries add up."""
    if isinstance(entry, Mapping):
        return math.prod(map(_rows, entry.values()))
    return sum(map(_rows, entry)) if isinstance(entry, list | tuple) else 1


def _simulates(settings: Mapping[str, object]) -> bool:
    keys = {key for table in (settings, *own_tables(settings)) for key in table}
    if (command := settings.get("command")) not in (None, "run", "simulate"):
        raise KvsimError(f'command is "run" or "simulate", not {command!r}')
    stated = {command: f'command = "{command}"'}
    return simulates(sorted(PLURALS.get(key, key) for key in keys), stated.get("simulate"), stated.get("run"))


def run_sweep(spec: GridSpec, out: str | Path | None, work: WorkOptions, client: "Client | str | None") -> SweepResult:
    if out is None and isinstance(spec, Mapping):
        raise KvsimError("a grid that is no file needs `out`, the name of its table")
    out = Path(out or Path(str(spec)).with_suffix(".parquet"))
    store.check_replaceable(out)
    with inputs_protected([] if isinstance(spec, Mapping) else [spec]):
        will_write(out, store.journal_path(out))
        check_writable(out)
        check_writable(store.journal_path(out))
        grid = read_grid(spec)
    results: dict[str, CellOutcome] = {**store.read_journal(out)}
    missing = {key: cell for key, cell in grid.cells.items() if key not in results}
    runner, save = CellRunner(missing, work.compile), store.open_journal(out)
    if client is None or not missing:
        finished = _play_here(runner, work.jobs)
    else:
        from kvsim.sweeps.cluster import play_on_cluster

        finished = play_on_cluster(runner, client)
    # If saving fails, the workers must be stopped now, and not while Python is shutting down.
    with closing(finished):
        for key, result in finished:
            results[key] = result
            if not isinstance(result, CellFailure):
                save(missing[key], result)
    rows, caveats = grid.table(results)
    store.write_result(out, rows, caveats)
    return SweepResult(out, rows, len(missing), len(grid.cells) - len(missing), caveats)


@contextmanager
def player_on(scheduler: "Client | str | None") -> Iterator["Player | None"]:
    """For a search. With no scheduler it plays on this machine's cores, and Dask is not imported."""
    if scheduler is None:
        yield None
        return
    from kvsim.sweeps.cluster import scenario_player

    with ExitStack() as stack:
        yield scenario_player(scheduler, stack)


def _play_here(runner: CellRunner, jobs: int | None) -> Generator[tuple[str, CellOutcome], None, None]:
    # Compiled before the workers fork, so that it is done once.
    for key in runner.cells:
        runner.prepare(key)
    keys = list(runner.cells)
    with closing(as_finished(runner.play, keys, jobs, "sweeping", isolate=True)) as finished:
        for index, result in finished:
            yield keys[index], CellFailure(str(result)) if isinstance(result, WorkerDied) else result
