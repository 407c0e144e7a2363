"""Plays cells on a Dask cluster. Its workers need kvsim installed, and none of the user's files."""

import secrets
from collections.abc import Generator
from contextlib import ExitStack, suppress

from kvsim.errors import KvsimError
from kvsim.progress import progress
from kvsim.sweep.cell import CellFailure, CellOutcome, source_digest
from kvsim.sweep.worker import CellRunner
from kvsim.version import __version__

try:
    import distributed
except ImportError:
    raise KvsimError('a cluster needs an extra: pip install ".[dask]" in the checkout') from None

CONNECT_SECONDS = 10


class _Supply(distributed.WorkerPlugin):
    """The scheduler hands a plugin to each worker once, also to one that joins later.

    Scattered data would not do: it is lost with the workers that hold it.
    """

    def __init__(self, runner: CellRunner, source: str) -> None:
        self.runner, self.source = runner, source

    def setup(self, worker: distributed.Worker) -> None:
        worker.log_event("kvsim", {"supplied": self.source})


def _play(supply_name: str, key: str) -> CellOutcome:
    supply: _Supply = distributed.get_worker().plugins[supply_name]
    if supply.source != source_digest(supply.runner.cells[key].CODE):
        return CellFailure(f"a worker's kvsim ({__version__}) has other code than the one that started the sweep")
    return supply.runner.play(key)


def play_on_cluster(
    runner: CellRunner, client: distributed.Client | str
) -> Generator[tuple[str, CellOutcome], None, None]:
    """`client` is a Client, or a scheduler's address."""
    name, cells = f"kvsim-{secrets.token_hex(8)}", list(runner.cells.values())
    with ExitStack() as stack:
        try:
            if isinstance(client, str):
                client = stack.enter_context(distributed.Client(client, timeout=CONNECT_SECONDS, set_as_default=False))
            assert not isinstance(client, str)
            client.register_plugin(_Supply(runner, source_digest(cells[0].CODE)), name=name)
        except (OSError, ValueError, ImportError) as error:
            raise KvsimError(f"cannot use the Dask cluster: {error}") from None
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
                client.unregister_worker_plugin(name)
