"""llm-d: what it can route. It is installed in Kubernetes, so it has no command, and `plan` never chooses it."""

from kvsim.launch.service import Api, Service, WorkerGroup
from kvsim.launch.shell import ShellCommand

NAME = "llm-d"
VERSION = "of August 2026"
ENGINE_VERSIONS: dict[str, str] = {}

# Its set-up for the rule of each simulated router.
_SETUPS = {"llm-d": "its Helm chart's default scorers", "llm-d-affinity": "the set-up of its optimized-baseline guide"}


def can_route(service: Service) -> bool:
    # Nothing has shown that it finds the prefixes in requests to Anthropic's API.
    return service.router in _SETUPS and Api.MESSAGES not in service.client_apis


def adapt_worker(command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
    return command


def notes(service: Service) -> list[str]:
    return [f"Install llm-d with {_SETUPS[service.router]}."]


def router_command(service: Service) -> ShellCommand | None:
    return None
