"""Plays a sweep's cells, or a search's scenarios, on a Dask cluster.

Its workers need kvsim installed, and none of the user's files.
"""

import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Generic, TypeVar

from kvsim.analysis.runner import Player
from kvsim.errors import KvsimError
from kvsim.progress import progress
from kvsim.serving.run import SimulationRow, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.sweeps.cell import CellFailure, CellOutcome, SimulationCell, source_digest
from kvsim.sweeps.worker import CellRunner, one_at_a_time
from kvsim.version import __version__

try:
    import distributed
except ImportError:
    raise KvsimError('a cluster needs an extra: pip install ".[dask]" in the checkout') from None

CONNECT_SECONDS = 10
Goods = TypeVar("Goods")


class _Supply(distributed.WorkerPlugin, Generic[Goods]):
    """The scheduler hands a plugin to each worker once, also to one that joins later.

    Scattered data would not do: it is lost with the workers that hold it.
    """

    def __init__(self, goods: Goods, source: str) -> None:
        self.goods, self.source = goods, source

    def setup(self, worker: distributed.Worker) -> None:
        worker.log_event("kvsim", {"supplied": self.source})


def _play(supply_name: str, key: str) -> CellOutcome:
    supply: _Supply[CellRunner] = distributed.get_worker().plugins[supply_name]
    if supply.source != source_digest(supply.goods.cells[key].CODE):
        return CellFailure(f"a worker's kvsim ({__version__}) has other code than the one that started the sweep")
    return supply.goods.play(key)


def _simulate(supply_name: str, scenario: Scenario) -> SimulationRow:
    supply: _Supply[Workload] = distributed.get_worker().plugins[supply_name]
    if supply.source != source_digest(SimulationCell.CODE):
        raise KvsimError(f"a worker's kvsim ({__version__}) has other code than the one that started the search")
    with one_at_a_time:
        return simulate(replace(scenario, workload=supply.goods)).row


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise KvsimError(f"cannot use the Dask cluster: {error}") from None


def _connected(client: distributed.Client | str, stack: ExitStack) -> distributed.Client:
    """`client` is a Client, or a scheduler's address."""
    if not isinstance(client, str):
        return client
    with _reporting_failure():
        return stack.enter_context(distributed.Client(client, timeout=CONNECT_SECONDS, set_as_default=False))


def _supplied(client: distributed.Client, goods: object, code: tuple[str, ...], stack: ExitStack) -> str:
    """The name under which workers have them, until the stack closes."""
    name = f"kvsim-{secrets.token_hex(8)}"

    def withdraw() -> None:
        with suppress(Exception):
            client.unregister_worker_plugin(name)

    with _reporting_failure():
        client.register_plugin(_Supply(goods, source_digest(code)), name=name)
    stack.callback(withdraw)
    return name


def scenario_player(scheduler: distributed.Client | str, stack: ExitStack) -> Player:
    """A workload travels to each worker once, and each scenario without it."""
    client, names = _connected(scheduler, stack), dict[Workload, str]()

    def submit(scenario: Scenario) -> distributed.Future:
        if (workload := scenario.workload) not in names:
            bare = replace(workload, trace=workload.trace.take(slice(None)))
            names[workload] = _supplied(client, bare, SimulationCell.CODE, stack)
        return client.submit(_simulate, names[workload], replace(scenario, workload=None), pure=False)  # type: ignore[arg-type]

    def play(scenarios: Sequence[Scenario]) -> list[SimulationRow]:
        futures = list(map(submit, scenarios))
        with progress("simulating", len(futures)) as advance, _reporting_failure():
            for _ in distributed.as_completed(futures, loop=client.loop):
                advance(1)
            return [future.result() for future in futures]

    return play


def play_on_cluster(
    runner: CellRunner, scheduler: distributed.Client | str
) -> Generator[tuple[str, CellOutcome], None, None]:
    cells = list(runner.cells.values())
    with ExitStack() as stack:
        client = _connected(scheduler, stack)
        name = _supplied(client, runner, cells[0].CODE, stack)
        futures = {
            client.submit(_play, name, cell.key, key=f"{name}-{cell.key}", priority=-index): cell.key
            for index, cell in enumerate(cells)
        }
        try:
            with progress("sweeping", len(cells)) as advance:
                for future in distributed.as_completed(futures, loop=client.loop):
                    try:
                        result = future.result()
                    except Exception as error:
                        result = CellFailure(f"{type(error).__name__}: {error}")
                    yield futures[future], result
                    future.release()
                    advance(1)
        finally:
            with suppress(Exception):
                client.cancel(list(futures))
