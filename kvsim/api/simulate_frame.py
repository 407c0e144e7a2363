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
from kvsim.policy.rule_contracts import PARTS, TIER_POLICY_SETTINGS
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.measures import per_request_table
from kvsim.serving.run import Simulator
from kvsim.serving.scenario import Scenario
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
        frame = pandas.DataFrame(per_request_table(result.arrivals, unfinished))
        frame.attrs.update(self.attrs)
        return frame

    def by_source(self, row: int = 0) -> pandas.DataFrame:
        """Return that row's throughput, latency and hits for each of the sources that were read together."""
        by_source = result_at(self._simulation.results, row).row.by_source
        if by_source is None:
            raise KvsimError("the trace has only one source, so the table's own row has its figures")
        return frame_of(map(to_dict, by_source), self.attrs).set_index("source")

    def learned(
        self,
        row: int = 0,
        part: Literal["policy", "router", "admission"] = "policy",
        replica: int = 0,
        tier: Literal["gpu", "host", "disk", "pool"] = "gpu",
    ) -> Part:
        """Return that row's router, or a replica's admission rule or eviction policy, as the simulation left it.

        `tier` says which cache's eviction policy. All replicas have the same one in the shared pool.
        The row is simulated again in this process. Raise KvsimError if the second simulation gives other times.
        """
        original = result_at(self._simulation.results, row)
        if not self._inputs:
            raise KvsimError("a pickled table has lost its trace and policies; call kvsim.simulate again")
        if part not in PARTS:
            raise KvsimError(unknown_name_message("part", part, PARTS))
        trace, setups = self._inputs
        work = WorkOptions(seed=self._simulation.meta.provenance.seed)
        scenario = Simulator(work).scenarios(Workload(trace), setups)[row]
        setting = _setting_of(scenario, part, tier)
        # A row does not say which of several policies were compiled, and the others may not compile.
        is_unclear = original.row.compiled and len(scenario.engine.policies) > 1
        simulator = Simulator(replace(work, compile=None if is_unclear else original.row.compiled))
        workers = scenario.engine.entry
        num_ranks = workers.setup.replicas * workers.ranks
        if replica not in range(num_ranks):
            raise KvsimError(f"replica must be from 0 to {num_ranks - 1}, not {replica!r}")

        # Each tier gets its policy by name, so that the factory below makes the instances of one tier alone.
        engine = scenario.engine
        for tier_setting in TIER_POLICY_SETTINGS.values():
            scenario = scenario.with_part(tier_setting, getattr(engine, tier_setting) or engine.policy)
        factory = KeepingFactory.of(getattr(scenario.engine, setting))
        (repeated,) = simulator.run([scenario.with_part(setting, factory)], keep_requests=True)
        factory.check_repeated(all(map(np.array_equal, repeated.requests.values(), original.requests.values())))

        if not factory.made:
            # The engine makes no instance of a rule that overrides nothing.
            return factory.make()
        if part == "router" or tier == "pool":
            return factory.made[-1]
        # These ranks' instances are the last that were made, so the index counts from the end.
        return factory.made[replica - num_ranks]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Return a plot of throughput, latency and hits against the last setting that varies. A path also saves it."""
        from kvsim.report.simulation_plots import plot_simulation

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_simulation(self._simulation.meta, self._simulation.rows, path)


def _setting_of(scenario: Scenario, part: str, tier: str) -> str:
    """Return the setting that selects this part, in this tier. Raise if the scenario has no such tier."""
    if tier == "gpu":
        return part
    if part != "policy":
        raise KvsimError(f"only an eviction policy belongs to a tier, and the {PARTS[part].noun} does not")
    kinds = {present.kind.name: present.kind for present in scenario.engine.tiers}
    if tier not in kinds:
        raise KvsimError(f"that row has no tier {tier!r}; its caches are {', '.join(['gpu', *kinds])}")
    return kinds[tier].policy_setting
