"""`kvsim.simulate`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas

from kvsim.analysis.evaluation.contest import PARTS
from kvsim.analysis.simulation.run import Simulation, run_simulation, simulate_all
from kvsim.analysis.simulation.scenarios import plan_scenarios
from kvsim.api.frames import frame_of, row_of, warn
from kvsim.errors import KvsimError
from kvsim.ingest.load import as_trace
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.policy.caches import KeepingFactory
from kvsim.policy.loader import find_policies
from kvsim.serving.workload.workload import Workload
from kvsim.settings import ServingOptions, WorkOptions
from kvsim.specs import check_settings, split_list, unknown
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SimulationFrame(pandas.DataFrame):
    """The rows of `kvsim simulate`. What is derived from it is a plain DataFrame."""

    _metadata = ["_simulation"]  # noqa: RUF012
    _simulation: Simulation
    # Left out of a pickle, which a user's own policy could not enter.
    _inputs: tuple[Trace, ServingOptions] | None = None

    def per_request(self, row: int = 0) -> pandas.DataFrame:
        """Each finished request of that row's simulation, with its simulated times."""
        frame = pandas.DataFrame(row_of(self._simulation.results, row).requests)
        frame.attrs.update(self.attrs)
        return frame

    def learned(self, row: int = 0, part: Literal["policy", "router", "admission"] = "policy", replica: int = 0) -> Any:
        """That row's router, or a replica's admission rule or GPU policy, as the simulation left the object.

        The row is simulated again for this, and must give the same times.
        """
        first = row_of(self._simulation.results, row)
        if not self._inputs:
            raise KvsimError("a pickled table has lost its trace and policies; call kvsim.simulate again")
        if part not in PARTS:
            raise KvsimError(unknown("part", part, PARTS))
        if replica not in range(first.row.replicas):
            raise KvsimError(f"replica must be from 0 to {first.row.replicas - 1}, not {replica!r}")
        scenarios = plan_scenarios(Workload(self._inputs[0]), self._inputs[1])
        engine = scenarios.each[row].engine
        factory: Any = KeepingFactory.of(getattr(engine, part))
        scenario = replace(scenarios.each[row], engine=replace(engine, **{part: factory}))
        work = WorkOptions(seed=self._simulation.meta.setup.seed, compile=first.row.compiled)
        (again,) = simulate_all(scenarios, [scenario], work, keep_requests=True)
        factory.check_repeated(all(map(np.array_equal, again.requests.values(), first.requests.values())))
        if part == "router" or not factory.made:
            # The engine makes no copy of a rule that overrides nothing.
            return factory.made[-1] if factory.made else factory.make()
        tiers = 1 + bool(engine.host_blocks) + bool(engine.disk_blocks) if part == "policy" else 1
        return factory.made[(replica - engine.replicas) * tiers]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Throughput, latency and hits against the last setting that varies. It is saved if there is a path."""
        from kvsim.report.simulation_plots import plot_simulation

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_simulation(self._simulation.meta, self._simulation.rows, path)


def serving_options(settings: Mapping[str, Any], owner: str = "simulate") -> ServingOptions:
    """From keywords. A list may also be one value, or text with commas; policies and rules may be objects."""
    declared = {each.name: each for each in ServingOptions.declared()}
    check_settings(owner, settings, declared)
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name in PARTS:
            given[name] = tuple(find_policies(value, PARTS[name]))
            continue
        if declared[name].container:
            listed = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
            given[name] = tuple(int(each) if str(each).isdecimal() else each for each in listed)
        given[name] = declared[name].typed(given[name])
    return ServingOptions(**given)


def simulate(
    trace: Any = None,
    *,
    seed: int = WorkOptions.seed,
    compile: bool | None = None,
    jobs: int | None = None,
    **settings: Any,
) -> SimulationFrame:
    """`kvsim simulate` as a DataFrame, with `per_request(row)`, `learned(row)`, `figure()`, and the set-up in `attrs`.

    `trace` is a Trace or anything that `load` takes. `settings` are the command's flags, with underscores:

        kvsim.simulate("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=[8, 16])

    A policy, a router or an admission rule is a name, a path, a class, an instance or a function.
    """
    options, work = serving_options(settings), WorkOptions(seed=seed, compile=compile, jobs=jobs)
    trace = as_trace(trace)
    simulation = run_simulation(trace, options, work, keep_requests=True)
    warn(simulation.meta.setup.warnings)
    frame = SimulationFrame(frame_of(map(to_dict, simulation.rows), {}))
    frame[["host_blocks", "disk_blocks"]] = frame[["host_blocks", "disk_blocks"]].fillna(float("inf"))
    frame.attrs.update(to_dict(simulation.meta))
    frame._simulation, frame._inputs = simulation, (trace, options)
    return frame
