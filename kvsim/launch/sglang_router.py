"""sglang-router: what it can route, and its flags. `RealRouter` says what each function must return."""

from kvsim.launch.service import ROUTER_PORT, Api, Service, WorkerGroup
from kvsim.launch.sglang import BOOTSTRAP_PORT
from kvsim.launch.shell import THIS_HOST, FlagValues, Repeated, ShellCommand

NAME = "sglang-router"
VERSION = "0.3.2"
ENGINE_VERSIONS: dict[str, str] = {}

# Its flags for the rule of each simulated router.
_POLICIES: dict[str, FlagValues] = {
    "round-robin": {"--policy": "round_robin"},
    "random": {"--policy": "random"},
    "sglang": {"--policy": "cache_aware"},
    "sticky": {"--policy": "manual", "--assignment-mode": "min_load"},
}


def can_route(service: Service) -> bool:
    # It answers 404 on Anthropic's API, and 400 to Codex, whose tool calls lack an `id`.
    if service.engine != "sglang" or service.router not in _POLICIES or service.client_apis != {Api.CHAT}:
        return False
    # With data-parallel attention, its `--dp-aware` sends every request to the first rank.
    if service.most_ranks > 1 and service.router_follows_prefixes:
        return False
    # With prefill workers its cache-aware rule scatters a chat's turns.
    return not (service.has_prefill_workers and service.router == "sglang")


def adapt_worker(command: ShellCommand, service: Service, group: WorkerGroup) -> ShellCommand:
    return command


def notes(service: Service) -> list[str]:
    return ["Clients must name their session in the header X-SMG-Routing-Key."] if service.router == "sticky" else []


def router_command(service: Service) -> ShellCommand | None:
    # By default its metrics are served on every interface.
    flags = {"--host": THIS_HOST, "--port": ROUTER_PORT, "--prometheus-host": THIS_HOST, **_POLICIES[service.router]}
    if service.has_prefill_workers:
        prefill, decode = service.groups
        flags["--pd-disaggregation"] = True
        flags["--prefill"] = Repeated([url, str(BOOTSTRAP_PORT)] for url in prefill.urls)
        flags["--decode"] = Repeated(decode.urls)
    else:
        flags["--worker-urls"] = service.groups[0].urls
    return ShellCommand(program=("python", "-m", "sglang_router.launch_router"), flags=flags)
