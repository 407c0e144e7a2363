"""Puts together the shell lines that start a service, and finds the flags in which two services differ."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from kvsim import text
from kvsim.launch import plugin, vllm
from kvsim.launch.checkpoints import UNKNOWN_CHECKPOINT, UNKNOWN_PARSER, Checkpoint
from kvsim.launch.engines import ENGINES
from kvsim.launch.routers import RealRouter, find_real_router, needs_router
from kvsim.launch.service import (
    DRAFT_MODEL,
    FIRST_HOST,
    POOL_MASTER_PORT,
    ROUTER_PORT,
    WORKER_PORT,
    Api,
    Service,
    WorkerGroup,
)
from kvsim.launch.shell import THIS_HOST, ShellCommand, comment
from kvsim.models.shape import Shape


def refusal(service: Service) -> str:
    """Return a message that says why the engine would not start the service, or "" if it would."""
    engine = ENGINES[service.engine]
    reason = engine.refusal(service)
    if not reason:
        return ""
    place = f" on {service.gpu.name}" if service.gpu else ""
    return f"{engine.NAME} {engine.VERSION} will not start this model{place}: {reason}"


def launch_lines(service: Service) -> list[str]:
    """Return the commands that start a service, with comments. Words in capitals are the reader's to fill in."""
    lines = []
    if service.groups[0].uses_pool:
        lines.append(comment("The shared pool's master, on POOL_HOST"))
        lines.append(str(ShellCommand(program=("mooncake_master",), flags={"--port": POOL_MASTER_PORT})))
    for group in service.groups:
        lines += _worker_lines(service, group)
    if needs_router(service):
        lines += _router_lines(service)
    if Api.MESSAGES in service.client_apis:
        lines.append(_claude_code_note(service))
    return [*_names_to_fill_in(service), *lines, *_settings_without_a_flag(service)]


def plugin_lines(checkpoint: Checkpoint, rules: Mapping[str, str | None], shape: Shape | None) -> list[str]:
    """Return the shortest command that runs these rules in vLLM, for when nothing is known of the service."""
    command = ShellCommand(program=("vllm", "serve", checkpoint.name), flags=plugin.flags(rules, shape))
    return [comment(f"{vllm.NAME} {vllm.VERSION}. Add your usual flags."), comment(plugin.CAUTION), str(command)]


def changed_flags(before: Service, after: Service) -> dict[str, str]:
    """Return what must be added to the commands of one service to get another's, by the name of each program.

    The other engine's flags are given too, since a user who named no `--engine` may be running either.
    """
    changes: dict[str, str] = {}
    for name in ENGINES:
        if name == after.engine:
            changes |= _worker_changes(before, after)
            continue
        on_engine = (replace(before, engine=name), replace(_with_defaults_of(before, after), engine=name))
        if _suits_another_engine(*on_engine):
            changes |= _worker_changes(*on_engine)
    return changes | _router_change(before, after)


def _with_defaults_of(before: Service, after: Service) -> Service:
    """Return `after` without the changes that the simulated engine made by itself, which no other engine needs.

    SGLang runs more requests in a larger cache, for example, and keeps more memory free on more GPUs.
    """
    groups = tuple(
        replace(
            new_group,
            max_num_seqs=new_group.max_num_seqs if after.limits_sequences else old_group.max_num_seqs,
            # The engines mean different things by this share, so not even a stated one carries over.
            memory_share=old_group.memory_share,
        )
        for old_group, new_group in zip(before.groups, after.groups, strict=True)
    )
    return replace(after, groups=groups)


def _suits_another_engine(before: Service, after: Service) -> bool:
    """Return whether a change is worth showing for these services' engine, which is not the one that was simulated."""
    # Which router will do depends on the engine.
    if before.router != after.router or plugin.is_used(after):
        return False
    return not (refusal(before) or refusal(after))


def _real_router(service: Service) -> RealRouter | None:
    return find_real_router(service) if needs_router(service) else None


def _worker_command(service: Service, group: WorkerGroup, machine: int = 0) -> ShellCommand:
    command = ENGINES[service.engine].worker_command(service, group, machine)
    router = _real_router(service)
    return router.adapt_worker(command, service, group) if router else command


def _worker_lines(service: Service, group: WorkerGroup) -> list[str]:
    engine = ENGINES[service.engine]
    router = _real_router(service)
    version = router.ENGINE_VERSIONS.get(service.engine, engine.VERSION) if router else engine.VERSION
    heading = f"{engine.NAME} {version}: {group.count:,} × {group.role} of {text.count(group.gpus, 'GPU')}"
    if group.machines > 1:
        heading += f", on {group.machines} machines with a line for each. {FIRST_HOST} is the first of them"
    elif group.count > 1 or service.has_prefill_workers:
        heading += ", each on a machine or in a container of its own"
    commands = [str(_worker_command(service, group, machine)) for machine in range(group.machines)]
    return [comment(heading), *engine.preparation(service, group), *commands]


def _router_lines(service: Service) -> list[str]:
    router = find_real_router(service)
    if not router:
        apis = " and ".join(sorted(service.client_apis))
        return [comment(f"No router that kvsim knows routes {apis} to these workers as {service.router} was simulated")]
    lines = [comment(f"{router.NAME} {router.VERSION}, to which clients send their requests")]
    lines += map(comment, router.notes(service))
    if command := router.router_command(service):
        lines.append(str(command))
    return lines


def _claude_code_note(service: Service) -> str:
    """Return a comment on how to point Claude Code at the service. A server refuses the names of Claude's models."""
    server, port = ("router", ROUTER_PORT) if needs_router(service) else ("replica", WORKER_PORT)
    note = (
        f"For Claude Code, set ANTHROPIC_BASE_URL to port {port} of the {server}, and ANTHROPIC_DEFAULT_OPUS_MODEL, "
        f"ANTHROPIC_DEFAULT_SONNET_MODEL and ANTHROPIC_DEFAULT_HAIKU_MODEL to {service.checkpoint.name}"
    )
    if service.engine == "sglang":
        # vLLM and Dynamo strip that header themselves.
        note += ". Set CLAUDE_CODE_ATTRIBUTION_HEADER=0, or a header that changes will break every cached prefix"
    return comment(note)


def _names_to_fill_in(service: Service) -> list[str]:
    """Return a comment that explains the addresses, and one for each name that kvsim does not know."""
    checkpoint = service.checkpoint
    sentences = [f"Fill in the addresses in capitals. {THIS_HOST} is that of the machine that runs the line"]
    if checkpoint.name == UNKNOWN_CHECKPOINT:
        weights = f" with {checkpoint.wanted_dtype} weights" if checkpoint.wanted_dtype else ""
        sentences.append(f"{UNKNOWN_CHECKPOINT} is a checkpoint of this model{weights}")
    if UNKNOWN_PARSER in _worker_command(service, service.groups[0]).flags.values():
        sentences.append(f"{UNKNOWN_PARSER} is the parser of this model's tool calls, which its model card names")
    if service.speculative_tokens and not service.drafts_itself:
        sentences.append(f"{DRAFT_MODEL} is an EAGLE-3 draft model for it")
    return [comment(sentence) for sentence in sentences]


def _settings_without_a_flag(service: Service) -> list[str]:
    """Return comments that list the settings which were simulated, and which no line carries."""
    stated = service.stated_settings
    unset = {setting: flag for setting, (value, flag) in stated.items() if not _is_set(service, setting, value)}
    if not unset:
        return []
    sentences = [f"Simulated, but not set by these lines: {' '.join(chain(*unset.values()))}"]
    if unset.keys() & service.rules.keys():
        sentences.append(plugin.obstacle(service))
    return [comment(sentence) for sentence in sentences]


def _is_set(service: Service, setting: str, value: object) -> bool:
    if setting == "capacity":
        return service.groups[0].pins_cache_size
    if setting in plugin.SETTINGS and (setting not in service.rules or plugin.is_used(service)):
        return True
    return ENGINES[service.engine].can_set(setting, value)


def _worker_changes(before: Service, after: Service) -> dict[str, str]:
    """Return the changes to the workers' commands. If they differ by role, each is named after its role."""
    engine = ENGINES[after.engine]
    changes_by_role = {}
    for old_group, new_group in zip(before.groups, after.groups, strict=True):
        old = _worker_command(before, old_group)
        new = _worker_command(after, new_group)
        change = new.changes_from(old) if new.program == old.program else str(new)
        # A file that the command reads is written first, by a line of its own.
        old_preparation = engine.preparation(before, old_group)
        files = [line for line in engine.preparation(after, new_group) if line not in old_preparation]
        changes_by_role[new_group.role] = "; ".join([*(line for line in files if not line.startswith("#")), change])
    distinct_changes = set(changes_by_role.values())
    if len(distinct_changes) == 1:
        change = distinct_changes.pop()
        return {engine.NAME: change} if change else {}
    return {f"{engine.NAME} ({role}s)": change for role, change in changes_by_role.items() if change}


def _router_change(before: Service, after: Service) -> dict[str, str]:
    """Return the change to the router's command, or all of it if the router is a new one."""
    router = _real_router(after)
    new = router.router_command(after) if router else None
    if not (router and new):
        return {}
    old = router.router_command(before) if _real_router(before) is router else None
    change = new.changes_from(old) if old else str(new)
    return {router.NAME: change} if change else {}
