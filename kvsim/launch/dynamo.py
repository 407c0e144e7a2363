"""NVIDIA Dynamo: what it can route, and its flags. `RealRouter` says what each function must return.

Dynamo's front end is the API server as well as the router. Its workers wrap an engine, and take that engine's flags.
"""

from kvsim.launch.service import ROUTER_PORT, Api, Service, WorkerGroup
from kvsim.launch.shell import THIS_HOST, FlagValues, ShellCommand

NAME = "Dynamo"
VERSION = "1.6.1"

# Its name for the rule of each simulated router.
_MODES = {"dynamo": "kv", "round-robin": "round-robin", "random": "random", "least-loaded": "least-loaded"}
# The front end and the workers find each other through etcd.
_DISCOVERY = {"ETCD_ENDPOINTS": "http://ETCD_HOST:2379"}
# The flags of the engines' own API servers, which are not started.
_API_SERVER_FLAGS = (
    "--port",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "--reasoning-parser",
    "--enable-prompt-tokens-details",
    "--enable-cache-report",
)
_CACHE_EVENTS_PORT = 5557


def can_route(service: Service) -> bool:
    # Only its cache-aware rule tells a worker's ranks apart.
    return service.router in _MODES and (service.router != "least-loaded" or service.most_ranks == 1)


def adapt_worker(command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
    flags: FlagValues = {flag: value for flag, value in command.flags.items() if flag not in _API_SERVER_FLAGS}
    if service.engine == "vllm":
        flags = {"--model": service.checkpoint.name, **flags, "--host": None}
        if service.has_prefill_workers:
            flags["--disaggregation-mode"] = group.role.split()[0]
    flags["--dyn-tool-call-parser"] = service.checkpoint.family.dynamo_tool_parser
    flags["--dyn-reasoning-parser"] = service.checkpoint.family.dynamo_reasoning_parser
    if service.router == "dynamo":
        flags["--kv-events-config"] = _cache_events(service, group)
    return ShellCommand(
        program=("python", "-m", f"dynamo.{service.engine}"),
        flags=flags,
        environment={**_DISCOVERY, **command.environment},
    )


def _cache_events(service: Service, group: WorkerGroup) -> dict[str, object]:
    """Return the setting with which an engine tells Dynamo what it caches. By default it tells nothing."""
    network_endpoint = f"tcp://*:{_CACHE_EVENTS_PORT}"
    if service.engine == "sglang":
        return {"publisher": "zmq", "endpoint": network_endpoint}
    # The events hold the prompts' tokens, so they stay off the network where they can. Several ranks need TCP ports.
    endpoint = "ipc://kv-events" if group.ranks == 1 else network_endpoint
    return {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}


def notes(service: Service) -> list[str]:
    return [
        "It needs an etcd server at ETCD_HOST.",
        "Install ai-dynamo without its extras, which would bring older engines.",
    ]


def router_command(service: Service) -> ShellCommand | None:
    flags: FlagValues = {
        "--http-host": THIS_HOST,
        "--http-port": ROUTER_PORT,
        "--router-mode": _MODES[service.router],
        "--enable-anthropic-api": Api.MESSAGES in service.client_apis,
    }
    return ShellCommand(program=("python", "-m", "dynamo.frontend"), flags=flags, environment=_DISCOVERY)
