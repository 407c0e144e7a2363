"""The DataFrame that `kvsim.simulate` returns."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import pandas

from kvsim.api.aliases import Part
from kvsim.api.frames import frame_of, result_at
from kvsim.errors import KvsimError
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.policy.rule_contracts import PARTS
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.measures import listed
from kvsim.serving.run import Simulator
from kvsim.serving.summary import Simulation
from kvsim.serving.workload.workload import Workload
from kvsim.settings import WorkOptions
from kvsim.specs import unknown_name_message
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SimulationFrame(pandas.DataFrame):
    """The rows of `kvsim simulate`. A filtered or copied table is a plain DataFrame, without the methods below."""

    _metadata = ["_simulation"]  # noqa: RUF012
    _simulation: Simulation
    # The trace and the settings are not in `_metadata`, so a pickle leaves them out: a user's policy may not pickle.
    _inputs: tuple[Trace, list[Setup]] | None = None

    @classmethod
    def of(cls, simulation: Simulation, trace: Trace, setups: list[Setup]) -> Self:
        """Return the table of a simulation. It keeps the trace and the settings, to simulate a row again."""
        frame = cls(frame_of((to_dict(replace(row, by_source=None)) for row in simulation.rows), {}))
        size_columns = list(SIZES.values())
        frame[size_columns] = frame[size_columns].fillna(float("inf"))
        frame.attrs.update(to_dict(simulation.meta))
        frame._simulation = simulation
        frame._inputs = (trace, setups)
        return frame

    def per_request(self, row: int = 0, unfinished: bool = False) -> pandas.DataFrame:
        """Return the simulated times of each finished request of that row. With several seeds, they are the first's.

        `unfinished` adds the requests that were still waiting or running at the end.
        """
        result = result_at(self._simulation.results, row)
        frame = pandas.DataFrame(listed(result.arrivals, unfinished))
        frame.attrs.update(self.attrs)
        return frame

    def by_source(self, row: int = 0) -> pandas.DataFrame:
        """Return that row's throughput, latency and hits for each of the sources that were read together."""
        by_source = result_at(self._simulation.results, row).row.by_source
        if by_source is None:
            raise KvsimError("the trace has only one source, so the table's own row has its figures")
        return frame_of(map(to_dict, by_source), self.attrs).set_index("source")

    def learned(
        self, row: int = 0, part: Literal["policy", "router", "admission"] = "policy", replica: int = 0
    ) -> Part:
        """Return that row's router, or a replica's admission rule or GPU eviction policy, as the simulation left it.

        The row is simulated again in this process. Raise KvsimError if the second simulation gives other times.
        """
        original = result_at(self._simulation.results, row)
        if not self._inputs:
            raise KvsimError("a pickled table has lost its trace and policies; call kvsim.simulate again")
        if part not in PARTS:
            raise KvsimError(unknown_name_message("part", part, PARTS))
        trace, setups = self._inputs
        work = WorkOptions(seed=self._simulation.meta.provenance.seed, compile=original.row.compiled)
        simulator = Simulator(work)
        scenario = simulator.scenarios(Workload(trace), setups)[row]
        workers = scenario.engine.entry
        num_ranks = workers.setup.replicas * workers.ranks
        if replica not in range(num_ranks):
            raise KvsimError(f"replica must be from 0 to {num_ranks - 1}, not {replica!r}")

        factory = KeepingFactory.of(getattr(scenario.engine, part))
        (repeated,) = simulator.run([scenario.with_part(part, factory)], keep_requests=True)
        factory.check_repeated(all(map(np.array_equal, repeated.requests.values(), original.requests.values())))

        if not factory.made:
            # The engine makes no instance of a rule that overrides nothing.
            return factory.make()
        if part == "router":
            return factory.made[-1]
        # A rank has one admission rule. It has a policy for its GPU cache, and then one for each tier of its own.
        instances_per_rank = 1
        if part == "policy":
            instances_per_rank += sum(not tier.kind.shared for tier in workers.tiers)
        # These ranks' instances are the last that were made, so the index counts from the end.
        return factory.made[(replica - num_ranks) * instances_per_rank]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Return a plot of throughput, latency and hits against the last setting that varies. A path also saves it."""
        from kvsim.report.simulation_plots import plot_simulation

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_simulation(self._simulation.meta, self._simulation.rows, path)
