"""vllm-router: what it can route, and its flags. `RealRouter` says what each function must return."""

from dataclasses import replace

from kvsim.launch.service import ROUTER_PORT, Api, Service, WorkerGroup
from kvsim.launch.shell import THIS_HOST, FlagValues, Repeated, ShellCommand

NAME = "vllm-router"
VERSION = "0.1.17"
ENGINE_VERSIONS: dict[str, str] = {}

# Its name for the rule of each simulated router.
_POLICIES = {
    "round-robin": "round_robin",
    "random": "random",
    "sglang": "cache_aware",
    "sticky": "sticky_least_loaded",
}


def can_route(service: Service) -> bool:
    if service.router not in _POLICIES:
        return False
    # SGLang's workers reject its hand-over from prefill to decode.
    if service.has_prefill_workers and service.engine != "vllm":
        return False
    # It takes one number of ranks for all workers.
    if service.router_follows_prefixes and len({group.ranks for group in service.groups}) > 1:
        return False
    # To match prefixes it asks a vLLM worker for the prompt's tokens, and it does not do so for Anthropic's API.
    return service.router != "sglang" or (service.engine == "vllm" and Api.MESSAGES not in service.client_apis)


def adapt_worker(command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
    if service.router != "sglang" or "--headless" in command.flags:
        return command
    # This opens the endpoint that gives a prompt's tokens. Without it, the router silently ignores prefixes.
    return replace(command, flags=command.flags | {"--enable-scale-out": True})


def notes(service: Service) -> list[str]:
    if service.router != "sticky":
        return []
    sentences = ["Clients must name their session in the header X-Session-ID."]
    if Api.MESSAGES in service.client_apis:
        sentences.append('Start Claude Code with ANTHROPIC_CUSTOM_HEADERS="X-Session-ID: $(uuidgen)".')
    return sentences


def router_command(service: Service) -> ShellCommand | None:
    flags: FlagValues = {"--host": THIS_HOST, "--port": ROUTER_PORT, "--policy": _POLICIES[service.router]}
    if service.most_ranks > 1 and service.router_follows_prefixes:
        flags["--intra-node-data-parallel-size"] = service.most_ranks
    if service.has_prefill_workers:
        prefill, decode = service.groups
        flags["--vllm-pd-disaggregation"] = True
        flags["--prefill"] = Repeated(prefill.urls)
        flags["--decode"] = Repeated(decode.urls)
    else:
        flags["--worker-urls"] = service.groups[0].urls
    return ShellCommand(program=("vllm-router",), flags=flags)
