"""What grids of `run` and of `simulate` share: how lists become axes, and how traces and policies are named."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from kvsim.errors import KvsimError, PolicyError
from kvsim.ingest.load import load_trace
from kvsim.ingest.parse_cache import arrays_of
from kvsim.policy.loader import EVICTION, Contract, PolicyFactory, find_policy, policy_path
from kvsim.policy.snapshot import Snapshot
from kvsim.settings import LoadOptions
from kvsim.specs import check_settings, format_spec, parse_spec
from kvsim.sweeps.cell import CellFailure, digest
from kvsim.trace.trace import Trace

LOAD_OPTIONS = [each.name for each in LoadOptions.declared() if each.name != "seed"]


def listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def combinations(settings: Mapping[str, object]) -> Iterator[dict[str, object]]:
    for key, values in settings.items():
        if not listed(values):
            raise KvsimError(f"{key} is an empty list")
    for values in itertools.product(*map(listed, settings.values())):
        yield dict(zip(settings, values, strict=True))


def beside(folder: Path, name: object) -> str:
    return str(folder / str(name)) if (folder / str(name)).exists() else str(name)


def seeds_of(settings: Mapping[str, object]) -> list[int]:
    seeds = listed(settings.get("seeds", 0))
    if not seeds or not all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds):
        raise KvsimError("seeds is a list of whole numbers, 0 or more")
    return [seed for seed in seeds if isinstance(seed, int)]


def own_tables(settings: Mapping[str, object]) -> list[dict[str, object]]:
    """Of each trace."""
    entries = listed(settings.get("traces") or "synthetic")
    return [dict(each) if isinstance(each, Mapping) else {"trace": each} for each in entries]


def trace_tables(
    settings: Mapping[str, object], options: Iterable[str]
) -> Iterator[tuple[list[str], dict[str, object]]]:
    """Each trace's names and its `options`: those at the top, unless its own table sets them."""
    options = list(options)
    for own in own_tables(settings):
        check_settings("a trace", own, ("trace", *options))
        names = [str(name) for name in listed(own.pop("trace", "synthetic"))]
        yield names, {key: value for key, value in settings.items() if key in options} | own


def seeded_traces(
    names: list[str], options: Mapping[str, object], seeds: list[int], folder: Path
) -> Iterator[tuple[Trace, str, dict[int, dict[str, object]]]]:
    """A trace, a digest of its content, and the seeds that give it, each with the labels of its rows."""
    loading = LoadOptions.from_table(options)
    plain = {name: value for name, value in options.items() if not isinstance(value, Mapping)}
    # The seed moves sessions only under `window`, and draws `hints`. Otherwise all seeds share one trace.
    for alike in [[seed] for seed in seeds] if loading.window is not None or loading.hints else [seeds]:
        trace = load_trace(tuple(beside(folder, name) for name in names), replace(loading, seed=alike[0]))
        key = digest(*itertools.chain(*arrays_of(trace).items()), trace.block_size, trace.origin.synthetic)
        labels = {"trace": " ".join(names), **plain, "session_starts": str(trace.starts)}
        yield trace, key, {seed: {**labels, "seed": seed} for seed in alike}


def factories_of(
    entries: object, folder: Path, contract: Contract = EVICTION, key: str = "policy"
) -> dict[str, PolicyFactory | CellFailure]:
    """By name and parameters. A file that does not load fails its own cells, and no others."""
    found: dict[str, PolicyFactory | CellFailure] = {}
    for entry in listed(entries):
        table = dict(entry) if isinstance(entry, Mapping) else {key: entry}
        if not isinstance(table.get(key), str):
            raise KvsimError(f'each {contract.noun} is a name, or a table like {{ {key} = "mine.py", size = [1, 2] }}')
        name, fixed = parse_spec(str(table.pop(key)))
        path = policy_path(beside(folder, name) if name.endswith(".py") else name, contract)
        for parameters in combinations(fixed | table):
            spec = format_spec(name, parameters)
            try:
                found[spec] = factory = find_policy(format_spec(str(path), parameters), contract)
                factory.name = spec
            except PolicyError as error:
                found[spec] = CellFailure(str(error))
    return found


def factory_key(factory: PolicyFactory) -> str:
    assert isinstance(factory.source, Snapshot)
    return digest(factory.source.digest, sorted(factory.settings.items()))


def parameter_columns(spec: str, prefix: str = "param_") -> dict[str, object]:
    return {prefix + key: value for key, value in parse_spec(spec)[1].items()}
