"""Gives the lines that deploy an evaluation's winners."""

from dataclasses import dataclass

from kvsim.launch import plugin
from kvsim.launch.checkpoints import find_checkpoint
from kvsim.launch.engines import ENGINES
from kvsim.launch.lines import launch_lines, plugin_lines
from kvsim.launch.routers import find_real_router
from kvsim.models.config import Model
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class WinnerLaunch:
    """How to run a candidate that won, or why no real server can."""

    candidate: str
    lines: list[str]
    """Lines for a shell. There are none if there is an obstacle."""
    needs_plugin: bool
    obstacle: str | None


def launch_after_replay(candidate: PolicyFactory, model: Model | None) -> WinnerLaunch:
    """Return the line for an eviction policy. A replay knows no GPUs, so the line has only the plug-in's flags."""
    if not candidate.overridden:
        return _without_lines(candidate, "It is LRU, which every engine runs already.")
    rules = {"policy": candidate.spec}
    shape = model.shape if model else None
    if obstacle := plugin.obstacle_in_rules(rules, shape):
        return _without_lines(candidate, obstacle)
    lines = plugin_lines(find_checkpoint(model, None, None), rules, shape)
    return WinnerLaunch(candidate=candidate.name, lines=lines, needs_plugin=True, obstacle=None)


def launch_after_simulation(candidate: PolicyFactory, part: str, scenario: Scenario) -> WinnerLaunch:
    """Return the lines that start the scenario, in which the candidate fills the setting `part`."""
    service = scenario.service
    if obstacle := _obstacle(candidate, part, scenario):
        return _without_lines(candidate, obstacle)
    needs_plugin = plugin.is_used(service)
    return WinnerLaunch(candidate=candidate.name, lines=launch_lines(service), needs_plugin=needs_plugin, obstacle=None)


def _obstacle(candidate: PolicyFactory, part: str, scenario: Scenario) -> str:
    """Return a sentence on why no launch line can carry the candidate, or "" if one can."""
    service = scenario.service
    if part == "router":
        is_real = candidate.is_builtin and not candidate.settings and find_real_router(service)
        return "" if is_real else "No router that kvsim knows follows this rule for these workers and clients."
    if part not in plugin.SETTINGS:
        return "kvsim's plug-in runs policies only for the GPU's cache and for host memory."
    if not candidate.overridden or ENGINES[service.engine].can_set(part, candidate.name):
        return ""
    return plugin.obstacle(service)


def _without_lines(candidate: PolicyFactory, obstacle: str) -> WinnerLaunch:
    return WinnerLaunch(candidate=candidate.name, lines=[], needs_plugin=False, obstacle=obstacle)
