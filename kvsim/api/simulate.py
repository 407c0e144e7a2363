"""`kvsim.simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas

from kvsim.api.command import Output, Part, command
from kvsim.api.frames import frame_of, keeping_the_result, row_of, warn
from kvsim.api.load import Sources, as_trace
from kvsim.errors import KvsimError
from kvsim.groups import GoodputTarget
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.report.simulation import write_outputs
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.measures import listed
from kvsim.serving.rules.contracts import PARTS
from kvsim.serving.run import Simulator
from kvsim.serving.summary import Simulation, run_simulation
from kvsim.serving.workload.workload import Workload
from kvsim.settings import LoadOptions, RowOptions, WorkOptions
from kvsim.specs import unknown
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SimulationFrame(pandas.DataFrame):
    """The rows of `kvsim simulate`. What is derived from it is a plain DataFrame."""

    _metadata = ["_simulation"]  # noqa: RUF012
    _simulation: Simulation
    # Left out of a pickle, which a user's own policy could not enter.
    _inputs: tuple[Trace, list[Setup]] | None = None

    def per_request(self, row: int = 0, unfinished: bool = False) -> pandas.DataFrame:
        """Each finished request of that row's simulation, or of its first seed's, with its simulated times.

        `unfinished` adds those that were still there at the end.
        """
        frame = pandas.DataFrame(listed(row_of(self._simulation.results, row).arrivals, unfinished))
        frame.attrs.update(self.attrs)
        return frame

    def learned(
        self, row: int = 0, part: Literal["policy", "router", "admission"] = "policy", replica: int = 0
    ) -> Part:
        """That row's router, or a replica's admission rule or GPU policy, as the simulation left the object.

        The row is simulated again for this, and must give the same times.
        """
        first = row_of(self._simulation.results, row)
        if not self._inputs:
            raise KvsimError("a pickled table has lost its trace and policies; call kvsim.simulate again")
        if part not in PARTS:
            raise KvsimError(unknown("part", part, PARTS))
        simulator = Simulator(WorkOptions(seed=self._simulation.meta.provenance.seed, compile=first.row.compiled))
        scenario = simulator.scenarios(Workload(self._inputs[0]), self._inputs[1])[row]
        entry = scenario.engine.entry
        if replica not in range(ranks := entry.setup.replicas * entry.ranks):
            raise KvsimError(f"replica must be from 0 to {ranks - 1}, not {replica!r}")
        factory = KeepingFactory.of(getattr(scenario.engine, part))
        (again,) = simulator.run([scenario.with_part(part, factory)], keep_requests=True)
        factory.check_repeated(all(map(np.array_equal, again.requests.values(), first.requests.values())))
        if part == "router" or not factory.made:
            # The engine makes no copy of a rule that overrides nothing.
            return factory.made[-1] if factory.made else factory.make()
        caches = 1 + sum(not tier.kind.shared for tier in entry.tiers) if part == "policy" else 1
        return factory.made[(replica - ranks) * caches]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Throughput, latency and hits against the last setting that varies. It is saved if there is a path."""
        from kvsim.report.simulation_plots import plot_simulation

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_simulation(self._simulation.meta, self._simulation.rows, path)


@command
def simulate(
    trace: Sources = None,
    *,
    per_request: Output = None,
    plot: Output = None,
    setups: list[Setup],
    target: GoodputTarget,
    rows: RowOptions,
    loading: LoadOptions,
    work: WorkOptions,
) -> SimulationFrame:
    """`kvsim simulate` as a DataFrame, with `per_request(row)`, `learned(row)`, `figure()`, and `meta` in `attrs`.

    `trace` is a Trace or anything that `load` takes. A list may also be one value, or text with commas:

        kvsim.simulate("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=[8, 16])

    A policy, a router or an admission rule is a name, a path, a class, an instance or a function.
    """
    trace = as_trace(trace, loading)
    simulation = run_simulation(trace, setups, work, target, rows, keep_requests=True, single=bool(per_request))
    with keeping_the_result():
        write_outputs(simulation, per_request, None, rows.unfinished)
    with keeping_the_result():
        write_outputs(simulation, None, plot, rows.unfinished)
    warn(simulation.meta.provenance.warnings)
    frame = SimulationFrame(frame_of(map(to_dict, simulation.rows), {}))
    frame[list(SIZES.values())] = frame[list(SIZES.values())].fillna(float("inf"))
    frame.attrs.update(to_dict(simulation.meta))
    frame._simulation, frame._inputs = simulation, (trace, setups)
    return frame
