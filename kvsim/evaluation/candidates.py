"""Works out what the user asked to have judged, against which baseline, by which measure, and with which driver."""

import inspect
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from kvsim.analysis.criteria import (
    ENGINE_CRITERIA,
    GOODPUT,
    MEAN_TTFT,
    MEASURE_NAMES,
    RECOMPUTE_COST,
    REPLAY_CRITERIA,
    SLOWDOWN,
    THROUGHPUT,
    Criterion,
)
from kvsim.analysis.driver import needs_simulation
from kvsim.errors import KvsimError
from kvsim.policy.loader import EVICTION, Contract, PolicyFactory, find_policies, find_policy, named_policies
from kvsim.policy.rule_contracts import PARTS, ROUTING
from kvsim.policy.snapshot import Snapshot
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.tiers import CACHE_NAMES, TIERS
from kvsim.settings import Flags, ReplayOptions, TargetOptions, flags_for
from kvsim.specs import parse_spec, split_list, unknown_name_message


@dataclass(frozen=True, kw_only=True)
class Candidacy:
    """The candidates of one evaluation, and the terms on which they are judged."""

    part: str
    """The setting that the candidates fill: "policy", "router", "admission", or a tier's, such as "host_policy"."""
    candidates: list[PolicyFactory]
    baseline: PolicyFactory
    criterion: Criterion
    rules: ReplayOptions
    setups: list[Setup]
    """The set-ups to judge them in. A replay uses only their capacities."""
    needs_simulation: bool
    """True to judge them in an engine, and False in a replay."""
    flags: Flags
    target: TargetOptions


def find_candidates(
    candidates: object,
    baseline: object,
    measure: str | None,
    rules: ReplayOptions,
    setups: list[Setup],
    target: TargetOptions,
    tier: str | None = None,
) -> Candidacy:
    """Load the candidates and their baseline, and choose the measure and the driver. Raise if they do not go together.

    With no `baseline`, the default policy, router or admission rule serves, whichever kind the candidates are.
    With a `tier`, eviction policies serve that cache alone.
    """
    if measure not in (None, *MEASURE_NAMES):
        raise KvsimError(unknown_name_message("measure", str(measure), MEASURE_NAMES))
    listed = _as_collection(candidates)
    entrants = list(listed.values() if isinstance(listed, dict) else listed)
    if baseline is not None:
        entrants.append(baseline)
    part = _common_part(entrants)
    contract = PARTS[part]
    given = Setup.given(*setups) | target.given()
    factories = find_policies(listed, contract)
    default_baseline = getattr(Setup, part) or DEFAULT_ROUTER
    baseline_factory = find_policy(default_baseline if baseline is None else baseline, contract)
    if tier is not None:
        part = _setting_in_tier(part, tier)
    if part in given:
        raise KvsimError(
            f"the {contract.noun} is what is judged here: list it among the candidates, or give it as --baseline"
        )

    needs_an_engine = None
    needs_a_replay = None
    if contract != EVICTION:
        needs_an_engine = f"the {contract.noun} {factories[0]}"
    elif tier:
        needs_an_engine = f"--tier {tier}"
    elif measure in ENGINE_CRITERIA.keys() - REPLAY_CRITERIA:
        needs_an_engine = f"--measure {measure}"
    if measure in REPLAY_CRITERIA.keys() - ENGINE_CRITERIA:
        needs_a_replay = f"--measure {measure}"
    in_an_engine = needs_simulation([*given, *rules.given()], needs_an_engine, needs_a_replay)

    if in_an_engine:
        if contract == ROUTING and max(setup.replicas for setup in setups) == 1:
            raise KvsimError("a router needs replicas to choose from: add --replicas 4, say")
        criterion = _engine_criterion(measure, setups[0], target)
        if tier == "gpu":
            setups = [_with_policy_in_tiers(setup, baseline_factory) for setup in setups]
        setups = [setup.changed({part: baseline_factory}) for setup in setups]
    else:
        criterion = REPLAY_CRITERIA[measure or RECOMPUTE_COST.name]
    return Candidacy(
        part=part,
        candidates=factories,
        baseline=baseline_factory,
        criterion=criterion,
        rules=rules,
        setups=setups,
        needs_simulation=in_an_engine,
        flags=given | flags_for(baseline=None if baseline is None else baseline_factory, measure=measure, tier=tier),
        target=target,
    )


def _setting_in_tier(part: str, tier: str) -> str:
    """Return the setting that gives this cache its eviction policy. Raise if the candidates are no such policies."""
    if tier not in CACHE_NAMES:
        raise KvsimError(unknown_name_message("tier", str(tier), CACHE_NAMES))
    if part != "policy":
        raise KvsimError(f"--tier is for eviction policies, and not for the {PARTS[part].noun}")
    return next((kind.policy_setting for kind in TIERS if kind.name == tier), "policy")


def _with_policy_in_tiers(setup: Setup, policy: PolicyFactory) -> Setup:
    """Return the set-up with this policy in each of its tiers that would otherwise follow the GPU's."""
    followers = [kind for kind in TIERS if getattr(setup, kind.setting) and not getattr(setup, kind.policy_setting)]
    return setup.changed({kind.policy_setting: policy for kind in followers})


def _engine_criterion(measure: str | None, setup: Setup, target: TargetOptions) -> Criterion:
    """Return the named measure, or the default one for this load. Raise if the load cannot give it."""
    if measure is None:
        return THROUGHPUT if setup.agents else MEAN_TTFT
    criterion = ENGINE_CRITERIA[measure]
    if criterion == GOODPUT and not target.given():
        raise KvsimError("--measure goodput counts the requests that meet a target: add --ttft or --tpot")
    if criterion == SLOWDOWN and not (setup.agents or setup.arrivals == "closed"):
        raise KvsimError("at recorded times no session can be slowed down: add --agents or --arrivals closed")
    return criterion


def _as_collection(candidates: object) -> Sequence[object] | dict[str, object]:
    """Return the candidates as a list or a dict, splitting a string at the commas that separate them."""
    if not isinstance(candidates, str):
        return candidates if isinstance(candidates, dict | list | tuple) else [candidates]
    name = parse_spec(candidates)[0]
    specs = split_list(candidates)
    # One file may have a comma in its name, or before its first parameter.
    has_comma = "," in name or any("=" in parse_spec(spec)[0] for spec in specs)
    return [candidates] if has_comma and os.path.isfile(name) else specs


def _common_part(entrants: list[object]) -> str:
    """Return the one kind that all the entrants can be: "policy", "router" or "admission".

    An entrant whose kind cannot be told is taken for a policy, whose loader then says what is wrong with it.
    """
    recognised = []
    for entrant in entrants:
        if parts := _possible_parts(entrant):
            recognised.append((getattr(entrant, "__name__", str(entrant)), parts))
    shared = [part for part in PARTS if all(part in parts for _, parts in recognised)]
    if not shared:
        kinds = "; ".join(f"{name}: {' or '.join(PARTS[part].noun for part in parts)}" for name, parts in recognised)
        raise KvsimError(f"only things of one kind can be compared ({kinds})")
    if shared == ["router", "admission"]:
        # A name that both have, such as session-gate, is the router only beside another router.
        if not any(map(inspect.isfunction, entrants)):
            return "admission"
        first_name = recognised[0][0]
        raise KvsimError(f"{first_name} could be a router or an admission rule: make the baseline round-robin or fcfs")
    return shared[0]


def _possible_parts(entrant: object) -> list[str]:
    """Return the kinds that a name, file, class or function could be. `random` names both a policy and a router."""
    if inspect.isfunction(entrant):
        required_arguments = entrant.__code__.co_argcount - len(entrant.__defaults__ or ())
        if required_arguments < 2:
            return ["policy"]
        rules = ["router", "admission"]
        return [part for part in rules if PARTS[part].main_hook == entrant.__name__] or rules
    if not isinstance(entrant, str | os.PathLike):
        kind = entrant if isinstance(entrant, type) else type(entrant)
        return [part for part, contract in PARTS.items() if issubclass(kind, contract.base)]
    name = parse_spec(os.fspath(entrant))[0]
    by_name = [
        part
        for part, contract in PARTS.items()
        if name.replace("_", "-") in named_policies(Path(contract.folder), contract=contract)
    ]
    path = Path(name).expanduser()
    if by_name or not path.is_file():
        return by_name
    # A file that fails to load is left for the loader, which reports the line.
    with suppress(Exception, SystemExit), redirect_stdout(None):
        namespace = vars(Snapshot.take(path).run())
        by_class = [part for part, contract in PARTS.items() if _defines_class(namespace, contract)]
        by_function = [part for part in PARTS if inspect.isfunction(namespace.get(PARTS[part].main_hook))]
        return by_class or by_function
    return []


def _defines_class(namespace: dict[str, object], contract: Contract) -> bool:
    """Return whether a module defines, and does not merely import, a subclass of the contract's base class."""
    classes = (value for value in namespace.values() if isinstance(value, type))
    return any(issubclass(cls, contract.base) and cls.__module__ == namespace["__name__"] for cls in classes)
