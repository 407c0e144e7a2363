"""What is to be judged, against what, by which measure, and whether in a replay or in an engine."""

import inspect
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from kvsim.analysis.criteria import (
    GOODPUT,
    MEAN_TTFT,
    MEASURE_NAMES,
    OF_A_REPLAY,
    OF_AN_ENGINE,
    RECOMPUTE_COST,
    SLOWDOWN,
    THROUGHPUT,
    Criterion,
)
from kvsim.analysis.driver import simulates
from kvsim.errors import KvsimError
from kvsim.policy.loader import EVICTION, Contract, PolicyFactory, find_policies, find_policy, named_policies
from kvsim.policy.rule_contracts import PARTS, ROUTING
from kvsim.policy.snapshot import Snapshot
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.settings import Flags, ReplayOptions, TargetOptions, flags_for
from kvsim.specs import parse_spec, split_list, unknown


@dataclass(frozen=True)
class Candidacy:
    """`part` is the setting that the candidates fill. Of `setups`, a replay takes only the capacities."""

    part: str
    candidates: list[PolicyFactory]
    baseline: PolicyFactory
    criterion: Criterion
    rules: ReplayOptions
    setups: list[Setup]
    simulates: bool
    flags: Flags
    target: TargetOptions


def find_candidates(
    candidates: object,
    baseline: object,
    measure: str | None,
    rules: ReplayOptions,
    setups: list[Setup],
    target: TargetOptions,
) -> Candidacy:
    """With no `baseline`, it is the default of whichever kind the candidates are."""
    if measure not in (None, *MEASURE_NAMES):
        raise KvsimError(unknown("measure", str(measure), MEASURE_NAMES))
    listed = _listed(candidates)
    part = _part_of([*(listed.values() if isinstance(listed, dict) else listed), *[baseline] * (baseline is not None)])
    contract, given = PARTS[part], Setup.given(*setups) | target.given()
    factories = find_policies(listed, contract)
    other = find_policy(getattr(Setup, part) or DEFAULT_ROUTER if baseline is None else baseline, contract)
    if part in given:
        raise KvsimError(
            f"the {contract.noun} is what is judged here: list it among the candidates, or give it as --baseline"
        )

    flags = given | flags_for(baseline=None if baseline is None else other, measure=measure)
    for_an_engine = f"--measure {measure}" if measure in OF_AN_ENGINE.keys() - OF_A_REPLAY else None
    for_a_replay = f"--measure {measure}" if measure in OF_A_REPLAY.keys() - OF_AN_ENGINE else None
    for_an_engine = for_an_engine if contract == EVICTION else f"the {contract.noun} {factories[0]}"
    if not simulates([*given, *rules.given()], for_an_engine, for_a_replay):
        return Candidacy(
            part, factories, other, OF_A_REPLAY[measure or RECOMPUTE_COST.name], rules, setups, False, flags, target
        )
    if contract == ROUTING and max(each.replicas for each in setups) == 1:
        raise KvsimError("a router needs replicas to choose from: add --replicas 4, say")
    criterion = OF_AN_ENGINE[measure] if measure else THROUGHPUT if setups[0].agents else MEAN_TTFT
    if criterion == GOODPUT and not target.given():
        raise KvsimError("--measure goodput counts the requests that meet a target: add --ttft or --tpot")
    if criterion == SLOWDOWN and not (setups[0].agents or setups[0].arrivals == "closed"):
        raise KvsimError("at recorded times no session can be slowed down: add --agents or --arrivals closed")
    return Candidacy(
        part, factories, other, criterion, rules, [each.changed({part: other}) for each in setups], True, flags, target
    )


def _listed(candidates: object) -> Sequence[object] | dict[str, object]:
    if not isinstance(candidates, str):
        return candidates if isinstance(candidates, dict | list | tuple) else [candidates]
    name, specs = parse_spec(candidates)[0], split_list(candidates)
    # One file may have a comma in its name, or before its first parameter.
    has_comma = "," in name or any("=" in parse_spec(spec)[0] for spec in specs)
    return [candidates] if has_comma and os.path.isfile(name) else specs


def _part_of(entrants: list[object]) -> str:
    """What cannot be told is taken for a policy, whose loader then says what is wrong with it."""
    told = [(getattr(each, "__name__", str(each)), parts) for each in entrants if (parts := _parts_for(each))]
    shared = [part for part in PARTS if all(part in parts for _, parts in told)]
    if not shared:
        kinds = "; ".join(f"{name}: {' or '.join(PARTS[part].noun for part in parts)}" for name, parts in told)
        raise KvsimError(f"only things of one kind can be compared ({kinds})")
    if shared == ["router", "admission"]:
        # A name that both have, such as session-gate, is the router only beside another router.
        if not any(map(inspect.isfunction, entrants)):
            return "admission"
        raise KvsimError(f"{told[0][0]} could be a router or an admission rule: make the baseline round-robin or fcfs")
    return shared[0]


def _parts_for(entrant: object) -> list[str]:
    """The kinds that it could be. `random`, for one, names both a policy and a router."""
    if inspect.isfunction(entrant):
        if entrant.__code__.co_argcount - len(entrant.__defaults__ or ()) < 2:
            return ["policy"]
        rules = ["router", "admission"]
        return [part for part in rules if PARTS[part].main_hook == entrant.__name__] or rules
    if not isinstance(entrant, str | os.PathLike):
        kind = entrant if isinstance(entrant, type) else type(entrant)
        return [part for part, contract in PARTS.items() if issubclass(kind, contract.base)]
    name = parse_spec(os.fspath(entrant))[0]
    named = [
        part
        for part, contract in PARTS.items()
        if name.replace("_", "-") in named_policies(Path(contract.folder), contract=contract)
    ]
    if named or not (path := Path(name).expanduser()).is_file():
        return named
    with suppress(Exception, SystemExit), redirect_stdout(None):
        defined = vars(Snapshot.take(path).run())
        by_class = [part for part, contract in PARTS.items() if _defines_class(defined, contract)]
        return by_class or [part for part, each in PARTS.items() if inspect.isfunction(defined.get(each.main_hook))]
    return []


def _defines_class(defined: dict[str, object], contract: Contract) -> bool:
    classes = (value for value in defined.values() if isinstance(value, type))
    return any(issubclass(each, contract.base) and each.__module__ == defined["__name__"] for each in classes)
