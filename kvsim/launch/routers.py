"""Lists the real routers, and finds one that routes a service's clients as the simulated router did."""

from dataclasses import replace
from typing import Protocol

from kvsim.launch import dynamo, llm_d, sglang_router, vllm_router
from kvsim.launch.service import Service, WorkerGroup
from kvsim.launch.shell import ShellCommand

# The simulated routers that follow a real one's cache-aware rule. The most widely available come first.
_CACHE_AWARE_ROUTERS = ("sglang", "sticky", "dynamo", "llm-d", "llm-d-affinity")


class RealRouter(Protocol):
    """The contents of a router's module."""

    NAME: str
    VERSION: str
    """The release that the module describes."""
    ENGINE_VERSIONS: dict[str, str]
    """The release of each engine that it needs, if that is not the one which the engine's module describes."""

    def can_route(self, service: Service) -> bool:
        """Return whether the router follows `service.router`'s rule, for these workers and these clients."""

    def adapt_worker(self, command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
        """Return a worker's command with whatever this router needs of it."""

    def notes(self, service: Service) -> list[str]:
        """Return sentences on what the reader must do besides running the command, such as sending a header."""

    def router_command(self, service: Service) -> ShellCommand | None:
        """Return the command that starts the router, or None if it is not started by a command."""


def needs_router(service: Service) -> bool:
    """Return whether anything must stand in front of the workers. A lone worker spreads requests over its own ranks."""
    if service.has_prefill_workers or service.groups[0].count > 1:
        return True
    return service.most_ranks > 1 and service.router_follows_prefixes


def find_real_router(service: Service) -> RealRouter | None:
    """Return the first router that can route the service as it was simulated, or None if none can."""
    candidates: tuple[RealRouter, ...] = (sglang_router, vllm_router, dynamo, llm_d)
    return next((router for router in candidates if router.can_route(service)), None)


def replaces_api_servers(service: Service) -> bool:
    """Return whether the service's router tokenizes prompts itself, so that the engine's API servers do not run."""
    return needs_router(service) and find_real_router(service) is dynamo


def cache_aware_routers(service: Service, *, with_a_command: bool = False) -> list[str]:
    """Return the simulated cache-aware routers that a real one would follow for this service's workers and clients."""
    names = []
    for name in _CACHE_AWARE_ROUTERS:
        routed = replace(service, router=name)
        router = find_real_router(routed)
        if router and (not with_a_command or router.router_command(routed)):
            names.append(name)
    return names


def router_notes(service: Service, name: str) -> str:
    """Return what the reader must do to route the service as the simulated router of this name does."""
    routed = replace(service, router=name)
    router = find_real_router(routed)
    return " ".join(router.notes(routed)) if router else ""
