"""Runs a sweep: plays the cells that are missing, and assembles the table."""

import math
import tomllib
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.analysis.driver import needs_simulation
from kvsim.errors import KvsimError
from kvsim.files import check_writable
from kvsim.overwrite import inputs_protected, will_write
from kvsim.parallel import WorkerDied, as_finished
from kvsim.policy.rule_contracts import TIER_POLICY_SETTINGS
from kvsim.settings import WorkOptions
from kvsim.sweeps import store
from kvsim.sweeps.cell import CellFailure, CellOutcome
from kvsim.sweeps.grid import trace_entries
from kvsim.sweeps.replays import ReplayGrid
from kvsim.sweeps.simulations import PLURALS, SimulationGrid
from kvsim.sweeps.worker import CellRunner

if TYPE_CHECKING:
    from distributed import Client

    from kvsim.analysis.runner import Player

MAX_ROWS = 100_000
_SETTINGS_OF_A_FAILURE = (*TIER_POLICY_SETTINGS.values(), "admission", "router", "replicas", "agents")
# A TOML file's path, or a dict with the same keys.
GridSpec = str | Path | Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """A finished sweep.

    `played` and `reused` count cells and not rows. In a grid of replays, a row also needs LRU's and Belady's cells.
    """

    out: Path
    rows: list[dict[str, object]]
    played: int
    reused: int
    warnings: list[str]

    @property
    def failures(self) -> list[str]:
        """A line for each row that failed, with its settings and its error."""
        return [_describe_failure(row) for row in self.rows if row["error"]]


def _describe_failure(row: Mapping[str, object]) -> str:
    settings = [str(row["trace"]), str(row["policy"]), f"capacity {row['capacity_blocks'] or 'inf'}"]
    settings += [f"{key} {row[key]}" for key in _SETTINGS_OF_A_FAILURE if row.get(key)]
    settings.append(f"seed {row['seed']}")
    return f"{', '.join(settings)}: {row['error']}"


def read_grid(spec: GridSpec) -> ReplayGrid | SimulationGrid:
    """Return the grid that a file or a dict describes, with its traces loaded. A file's paths are relative to it."""
    name = "the sweep" if isinstance(spec, Mapping) else str(spec)
    folder = Path() if isinstance(spec, Mapping) else Path(spec).parent
    try:
        settings = dict(spec) if isinstance(spec, Mapping) else tomllib.loads(Path(spec).read_text("utf-8-sig"))
        num_rows = _count_rows(settings)
        if num_rows > MAX_ROWS:
            raise KvsimError(f"its lists give {num_rows:,} rows, and the most is {MAX_ROWS:,}")
        return SimulationGrid.of(settings, folder) if _simulates(settings) else ReplayGrid.of(settings, folder)
    except OSError as error:
        raise KvsimError(f"{name}: {error.strerror}") from None
    except KvsimError as error:
        raise type(error)(f"{name}: {error}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise KvsimError(f"{name}: not valid TOML: {error}") from None


def _count_rows(entry: object) -> int:
    """Return how many rows a part of a grid gives. The keys of a table multiply, and the entries of a list add up."""
    if isinstance(entry, Mapping):
        return math.prod(map(_count_rows, entry.values()))
    return sum(map(_count_rows, entry)) if isinstance(entry, list | tuple) else 1


def _simulates(settings: Mapping[str, object]) -> bool:
    """Return True for a grid of simulations, and False for a grid of replays. Raise if it has options of both."""
    keys = {key for table in (settings, *trace_entries(settings)) for key in table}
    command = settings.get("command")
    if command not in (None, "run", "simulate"):
        raise KvsimError(f'command is "run" or "simulate", not {command!r}')
    option_names = sorted(PLURALS.get(key, key) for key in keys)
    asks_for_an_engine = 'command = "simulate"' if command == "simulate" else None
    asks_for_a_replay = 'command = "run"' if command == "run" else None
    return needs_simulation(option_names, asks_for_an_engine, asks_for_a_replay)


def run_sweep(spec: GridSpec, out: str | Path | None, work: WorkOptions, client: "Client | str | None") -> SweepResult:
    """Play the cells that the journal lacks, here or on the Dask cluster `client`, and write the whole table."""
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
    runner = CellRunner(missing, work.compile)
    save = store.open_journal(out)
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

    rows, warnings = grid.table(results)
    store.write_result(out, rows, warnings)
    return SweepResult(
        out=out, rows=rows, played=len(missing), reused=len(grid.cells) - len(missing), warnings=warnings
    )


@contextmanager
def cluster_simulator(scheduler: "Client | str | None") -> Iterator["Player | None"]:
    """Yield a function that simulates a search's scenarios on a Dask cluster, or None if there is no scheduler."""
    if scheduler is None:
        yield None
        return
    from kvsim.sweeps.cluster import scenario_player

    with ExitStack() as stack:
        yield scenario_player(scheduler, stack)


def _play_here(runner: CellRunner, jobs: int | None) -> Generator[tuple[str, CellOutcome], None, None]:
    """Yield the key and the outcome of each of the runner's cells, as this machine's cores finish them."""
    # Policies are compiled before the workers fork, so that each is compiled only once.
    for key in runner.cells:
        runner.prepare_policies(key)
    keys = list(runner.cells)
    with closing(as_finished(runner.play, keys, jobs, "sweeping", isolate=True)) as finished:
        for index, result in finished:
            yield keys[index], CellFailure(str(result)) if isinstance(result, WorkerDied) else result
