"""Simulations in which a policy or rule meets every session for the first time, so that it cannot win by heart."""

from dataclasses import replace
from typing import Any

import numpy as np

from kvsim.analysis.intervals import FEWEST_SESSIONS
from kvsim.errors import KvsimError
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import Served
from kvsim.serving.run import Simulator, serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload

# With fewer, most of a simulation would be the sessions that its agents start in the middle of.
FEWEST_SESSIONS_AN_AGENT = 4


class FirstSightSimulator(Simulator):
    """Agents play each session at most once, and nothing that a simulation learns reaches another one."""

    def scenario(self, workload: Workload, setup: Setup, seed: int | None = None) -> Scenario:
        scenario = super().scenario(workload, setup, seed)
        if not scenario.load.agents:
            return scenario
        _check_enough_sessions(scenario, scenario.load.agents)
        return replace(scenario, load=replace(scenario.load, repeats_sessions=False))

    def serve(self, scenario: Scenario) -> Served:
        """If agents reach the last session, end the simulation there, since seats would stand empty afterwards."""
        served = serve_isolated(scenario)
        if not scenario.load.agents:
            return served
        # Sessions are numbered in the order in which they start.
        of_last_session = served.jobs["session"] == len(playable_sessions(scenario)) - 1
        if not of_last_session.any():
            return served
        last_start = int(served.jobs["arrival"][np.argmax(of_last_session)])
        return serve_isolated(replace(scenario, load=served.load.ending_at(last_start)))


def parts_of(scenario: Scenario) -> list[PolicyFactory]:
    """Return the scenario's eviction policies, router and admission rule."""
    return list(scenario.engine.parts.values())


def playable_sessions(scenario: Scenario) -> np.ndarray:
    """Return the sessions that have a request which the engine would not reject."""
    return scenario.workload.playable_sessions(scenario.engine.rejects(scenario.workload))


def serve_isolated(scenario: Scenario) -> Served:
    """Run one simulation, and discard whatever its policy and rules have learned."""
    scenario.workload.prepare_for(scenario.load)
    # The engine stays behind, since a user's functions and classes often cannot be pickled.
    fields: dict[str, Any] = run_isolated(parts_of(scenario), lambda: vars(serve_scenario(scenario)) | {"engine": None})
    fields["engine"] = scenario.engine
    return Served(**fields)


def _check_enough_sessions(scenario: Scenario, agents: int) -> None:
    sessions = len(playable_sessions(scenario))
    needed = max(FEWEST_SESSIONS_AN_AGENT * agents, FEWEST_SESSIONS)
    # If every request is rejected, the engine has the better message.
    if sessions == 0 or sessions >= needed:
        return
    remedies = "Give a trace with more sessions, or use --arrivals closed in place of --agents"
    if sessions >= FEWEST_SESSIONS:
        remedies += f", or give --agents {sessions // FEWEST_SESSIONS_AN_AGENT} at most"
    raise KvsimError(
        f"--agents {agents} needs at least {needed:,} sessions, and {scenario.workload.trace.label} has {sessions:,} "
        f"that this engine can serve. For a verdict each session is played only once, since a candidate could learn "
        f"a repeated one by heart. {remedies}"
    )
