"""What is to be judged, against what, by which measure, and whether in a replay or in an engine."""

import inspect
import os
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsim.analysis.criteria import (
    MEAN_TTFT,
    MEASURE_NAMES,
    OF_A_REPLAY,
    OF_AN_ENGINE,
    RECOMPUTE_COST,
    THROUGHPUT,
    Criterion,
)
from kvsim.errors import KvsimError
from kvsim.policy.loader import EVICTION, Contract, PolicyFactory, find_policies, find_policy, named_policies
from kvsim.policy.snapshot import Snapshot
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.rules.contracts import PARTS, ROUTING
from kvsim.settings import DEFAULT_POLICY, ModelOptions, ReplayOptions
from kvsim.specs import parse_spec, split_list, unknown


@dataclass(frozen=True)
class Candidacy:
    """`setups` is empty for a replay. Otherwise each holds the baseline as its `part`."""

    part: str
    candidates: list[PolicyFactory]
    baseline: PolicyFactory
    criterion: Criterion
    rules: ReplayOptions
    setups: list[Setup]


def find_candidates(
    candidates: Any, baseline: Any, measure: str | None, rules: ReplayOptions, setups: list[Setup]
) -> Candidacy:
    """A `baseline` of "lru" stands for the default of whichever kind the candidates are."""
    if measure not in (None, *MEASURE_NAMES):
        raise KvsimError(unknown("measure", str(measure), MEASURE_NAMES))
    candidates = _listed(candidates)
    usual = isinstance(baseline, str) and baseline == DEFAULT_POLICY
    part = _part_of([*(candidates.values() if isinstance(candidates, dict) else candidates), *[baseline] * (not usual)])
    contract, defaults = PARTS[part], Setup(**vars(ModelOptions.within(rules)))
    factories = find_policies(candidates, contract)
    other = find_policy((getattr(defaults, part) or DEFAULT_ROUTER) if usual else baseline, contract)

    setups = [replace(each, **vars(ModelOptions.within(rules))) for each in setups]
    if contract == EVICTION and setups == [defaults] and measure in (None, *OF_A_REPLAY):
        return Candidacy(part, factories, other, OF_A_REPLAY[measure or RECOMPUTE_COST.name], rules, [])
    replay_flags = replace(rules, warmup=0 if rules.warmup == "0" else rules.warmup, **vars(ModelOptions())).flags()
    for wrong, problem in (
        (
            measure not in (None, *OF_AN_ENGINE),
            f"--measure {measure} is for a replay. In an engine, choose from: {', '.join(OF_AN_ENGINE)}",
        ),
        (replay_flags, f"{' '.join(replay_flags)} is for a replay, and means nothing in an engine"),
        (
            any(getattr(each, part) != getattr(defaults, part) for each in setups),
            f"the {contract.noun} is what is judged here: list it among the candidates, or give it as --baseline",
        ),
        (
            contract == ROUTING and max(each.replicas for each in setups) == 1,
            "a router needs replicas to choose from: add --replicas 4, say",
        ),
    ):
        if wrong:
            raise KvsimError(problem)
    criterion = OF_AN_ENGINE[measure] if measure else THROUGHPUT if setups[0].agents else MEAN_TTFT
    return Candidacy(part, factories, other, criterion, rules, [each.changed({part: other}) for each in setups])


def _listed(candidates: Any) -> Any:
    if not isinstance(candidates, str):
        return candidates if isinstance(candidates, dict | list | tuple) else [candidates]
    name, specs = parse_spec(candidates)[0], split_list(candidates)
    # One file may have a comma in its name, or before its first parameter.
    has_comma = "," in name or any("=" in parse_spec(spec)[0] for spec in specs)
    return [candidates] if has_comma and os.path.isfile(name) else specs


def _part_of(entrants: list[Any]) -> str:
    """What cannot be told is taken for a policy, whose loader then says what is wrong with it."""
    told = [(getattr(each, "__name__", str(each)), parts) for each in entrants if (parts := _parts_for(each))]
    shared = [part for part in PARTS if all(part in parts for _, parts in told)]
    if not shared:
        kinds = "; ".join(f"{name}: {' or '.join(PARTS[part].noun for part in parts)}" for name, parts in told)
        raise KvsimError(f"only things of one kind can be compared ({kinds})")
    if shared == ["router", "admission"]:
        raise KvsimError(f"{told[0][0]} could be a router or an admission rule: make the baseline round-robin or fcfs")
    return shared[0]


def _parts_for(entrant: Any) -> list[str]:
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
