"""NVIDIA Dynamo: what it can route, and its flags. `RealRouter` says what each function must return.

Dynamo's front end is the API server as well as the router. Its workers wrap an engine, and take that engine's flags.
"""

from kvsim.launch import sglang, vllm
from kvsim.launch.service import ROUTER_PORT, Api, Service, WorkerGroup
from kvsim.launch.shell import THIS_HOST, FlagValues, ShellCommand

NAME = "Dynamo"
VERSION = "1.6.1"
# Its worker does not even import with vLLM 0.36.
ENGINE_VERSIONS = {"vllm": "0.31.0", "sglang": "0.5.21"}

# Its name for the rule of each simulated router.
_MODES = {"dynamo": "kv", "round-robin": "round-robin", "random": "random"}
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
    if service.router not in _MODES:
        return False
    # These size the engine's own API servers, which Dynamo does not start.
    if service.api_server_count or service.renderer_num_workers or service.rust_frontend:
        return False
    if service.engine != "sglang":
        return True
    # The older SGLang has other flags for data-parallel attention, and cannot speculate with one pool of memory.
    if any(group.ranks_share_experts for group in service.groups):
        return False
    return not (service.speculative_tokens and sglang.unifies_memory(service))


def adapt_worker(command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
    flags: FlagValues = {flag: value for flag, value in command.flags.items() if flag not in _API_SERVER_FLAGS}
    if service.engine == "vllm":
        flags = {"--model": service.checkpoint.name, **flags, "--host": None}
        if not service.has_latent_attention:
            # The older vLLM's default is 16.
            flags["--block-size"] = flags["--block-size"] or vllm.BLOCK_SIZE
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
        f"Install ai-dynamo[{service.engine}]=={VERSION}, which brings the release of the engine that it needs.",
        "It needs an etcd server at ETCD_HOST.",
    ]


def router_command(service: Service) -> ShellCommand | None:
    flags: FlagValues = {
        "--http-host": THIS_HOST,
        "--http-port": ROUTER_PORT,
        "--router-mode": _MODES[service.router],
        "--enable-anthropic-api": Api.MESSAGES in service.client_apis,
    }
    return ShellCommand(program=("python", "-m", "dynamo.frontend"), flags=flags, environment=_DISCOVERY)
