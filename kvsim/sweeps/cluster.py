"""Plays a sweep's cells, or a search's scenarios, on a Dask cluster.

The cluster's workers need kvsim installed, and none of the user's files.
"""

import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Generic, TypeVar

from kvsim.analysis.digests import source_digest
from kvsim.analysis.runner import Player
from kvsim.errors import KvsimError
from kvsim.progress import progress
from kvsim.serving.run import SimulationRow, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.sweeps.cell import CellFailure, CellOutcome, SimulationCell
from kvsim.sweeps.worker import CellRunner, one_at_a_time
from kvsim.version import __version__

try:
    import distributed
except ImportError:
    raise KvsimError('a cluster needs an extra: pip install ".[dask]" in the checkout') from None

CONNECT_SECONDS = 10
Payload = TypeVar("Payload")


class _SharedData(distributed.WorkerPlugin, Generic[Payload]):
    """Data that every task needs, with a hash of the kvsim source that made it.

    It is a plugin because the scheduler hands a plugin to each worker once, also to one that joins later. Dask's
    scattered data would not do: that is lost with the workers that hold it.
    """

    def __init__(self, payload: Payload, source_digest: str) -> None:
        self.payload = payload
        self.source_digest = source_digest

    def setup(self, worker: distributed.Worker) -> None:
        worker.log_event("kvsim", {"supplied": self.source_digest})


def _play(plugin_name: str, key: str) -> CellOutcome:
    """Run on a worker, and play one cell of a sweep."""
    shared: _SharedData[CellRunner] = distributed.get_worker().plugins[plugin_name]
    if shared.source_digest != source_digest(shared.payload.cells[key].CODE):
        return CellFailure(f"a worker's kvsim ({__version__}) has other code than the one that started the sweep")
    return shared.payload.play(key)


def _simulate(plugin_name: str, scenario: Scenario) -> SimulationRow:
    """Run on a worker, and simulate a scenario that was sent without its workload."""
    shared: _SharedData[Workload] = distributed.get_worker().plugins[plugin_name]
    if shared.source_digest != source_digest(SimulationCell.CODE):
        raise KvsimError(f"a worker's kvsim ({__version__}) has other code than the one that started the search")
    with one_at_a_time:
        return simulate(replace(scenario, workload=shared.payload)).row


@contextmanager
def _reporting_failure() -> Iterator[None]:
    """Turn a failure to reach or use the cluster into a KvsimError."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise KvsimError(f"cannot use the Dask cluster: {error}") from None


def _connect(client: distributed.Client | str, stack: ExitStack) -> distributed.Client:
    """Return the Client that was given, or one connected to that address until the stack closes."""
    if not isinstance(client, str):
        return client
    with _reporting_failure():
        return stack.enter_context(distributed.Client(client, timeout=CONNECT_SECONDS, set_as_default=False))


def _send_to_workers(client: distributed.Client, payload: object, code: tuple[str, ...], stack: ExitStack) -> str:
    """Give every worker the payload until the stack closes, and return the name of the plugin that holds it."""
    name = f"kvsim-{secrets.token_hex(8)}"

    def withdraw() -> None:
        with suppress(Exception):
            client.unregister_worker_plugin(name)

    with _reporting_failure():
        client.register_plugin(_SharedData(payload, source_digest(code)), name=name)
    stack.callback(withdraw)
    return name


def scenario_player(scheduler: distributed.Client | str, stack: ExitStack) -> Player:
    """Return a function that simulates scenarios on the cluster. A workload is sent to each worker only once."""
    client = _connect(scheduler, stack)
    plugin_names: dict[Workload, str] = {}

    def submit(scenario: Scenario) -> distributed.Future:
        workload = scenario.workload
        if workload not in plugin_names:
            # A copy leaves behind what has been precomputed on the trace.
            copy = replace(workload, trace=workload.trace.take(slice(None)))
            plugin_names[workload] = _send_to_workers(client, copy, SimulationCell.CODE, stack)
        without_workload = replace(scenario, workload=None)  # type: ignore[arg-type]
        return client.submit(_simulate, plugin_names[workload], without_workload, pure=False)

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
    """Yield the key and the outcome of each of the runner's cells, as the cluster finishes them."""
    cells = list(runner.cells.values())
    with ExitStack() as stack:
        client = _connect(scheduler, stack)
        name = _send_to_workers(client, runner, cells[0].CODE, stack)
        # The priorities keep the cells in order, so that a worker finishes with one trace before it starts another.
        cell_keys = {
            client.submit(_play, name, cell.key, key=f"{name}-{cell.key}", priority=-index): cell.key
            for index, cell in enumerate(cells)
        }
        try:
            with progress("sweeping", len(cells)) as advance:
                for future in distributed.as_completed(cell_keys, loop=client.loop):
                    try:
                        result = future.result()
                    except Exception as error:
                        result = CellFailure(f"{type(error).__name__}: {error}")
                    yield cell_keys[future], result
                    future.release()
                    advance(1)
        finally:
            with suppress(Exception):
                client.cancel(list(cell_keys))
