"""What grids of replays and of simulations share: how lists become axes, and how traces and policies are loaded."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kvsim.analysis.digests import trace_digest
from kvsim.errors import KvsimError, PolicyError
from kvsim.ingest.load import load_trace
from kvsim.policy.loader import EVICTION, Contract, PolicyFactory, find_policy, policy_path
from kvsim.settings import LoadOptions
from kvsim.specs import check_settings, format_spec, parse_spec
from kvsim.sweeps.cell import CellFailure
from kvsim.trace.trace import Trace

# A grid lists its seeds under `seeds`.
LOAD_OPTIONS = [option.name for option in LoadOptions.declared() if option.name != "seed"]


@dataclass(frozen=True, kw_only=True)
class TraceEntry:
    """One of a grid's traces, before it is loaded."""

    name: str
    """What the table's `trace` column calls it."""
    sources: list[str | Trace]


@dataclass(frozen=True, kw_only=True)
class SeededTrace:
    """A loaded trace, and the seeds that all give that same trace."""

    trace: Trace
    content_digest: str
    labels_by_seed: dict[int, dict[str, object]]
    """The first columns of each seed's rows: the trace's name, the options as they were written, and the seed."""


def as_list(value: object) -> list[object]:
    """Return a grid's value as a list, since any key takes either one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def combinations(settings: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """Yield a table with one value for each key, for each combination of the lists in `settings`."""
    for key, values in settings.items():
        if not as_list(values):
            raise KvsimError(f"{key} is an empty list")
    for values in itertools.product(*map(as_list, settings.values())):
        yield dict(zip(settings, values, strict=True))


def resolve_in(folder: Path, name: object) -> str:
    """Return the path of `name` in the grid's folder if it exists there, and otherwise the name itself."""
    path = folder / str(name)
    return str(path) if path.exists() else str(name)


def seeds_of(settings: Mapping[str, object]) -> list[int]:
    """Return the grid's seeds, or raise KvsimError if they are not valid seeds."""
    entries = as_list(settings.get("seeds", 0))
    seeds = [seed for seed in entries if type(seed) is int and 0 <= seed < 2**32]
    if not seeds or len(seeds) < len(entries):
        raise KvsimError("seeds is a list of whole numbers, 0 or more")
    return seeds


def trace_entries(settings: Mapping[str, object]) -> list[dict[str, object]]:
    """Return each entry of the grid's `traces` as a table. A bare name becomes `{"trace": name}`."""
    entries = as_list(settings.get("traces") or "synthetic")
    return [dict(entry) if isinstance(entry, Mapping) else {"trace": entry} for entry in entries]


def traces_with_options(
    settings: Mapping[str, object], option_names: Iterable[str]
) -> Iterator[tuple[TraceEntry, dict[str, object]]]:
    """Yield each trace and its options: those at the top of the grid, unless its own entry sets them."""
    option_names = list(option_names)
    top_level = {key: value for key, value in settings.items() if key in option_names}
    traces_by_label: dict[str, list[Trace]] = {}

    def name_of(source: str | Trace) -> str:
        """Number the later of several Traces with one label, such as the two parts of a split."""
        if not isinstance(source, Trace):
            return source
        namesakes = traces_by_label.setdefault(source.label, [])
        if source not in namesakes:
            namesakes.append(source)
        number = namesakes.index(source) + 1
        return source.label if number == 1 else f"{source.label} ({number})"

    for entry in trace_entries(settings):
        check_settings("a trace", entry, ("trace", *option_names))
        given = as_list(entry.pop("trace", "synthetic"))
        sources = [source if isinstance(source, Trace) else str(source) for source in given]
        yield TraceEntry(name=" ".join(map(name_of, sources)), sources=sources), top_level | entry


def seeded_traces(
    entry: TraceEntry, options: Mapping[str, object], seeds: list[int], folder: Path
) -> Iterator[SeededTrace]:
    """Load a trace once for each seed if the seed changes it, and otherwise once for all the seeds."""
    loading = LoadOptions.from_table(options)
    sources = tuple(source if isinstance(source, Trace) else resolve_in(folder, source) for source in entry.sources)
    # A table, such as `columns`, cannot be a column's value.
    option_labels = {name: value for name, value in options.items() if not isinstance(value, Mapping)}
    # The seed places the sessions under `window`, and draws the `hints`. Nothing else in a trace is random.
    depends_on_seed = loading.window is not None or bool(loading.hints)
    seed_groups = [[seed] for seed in seeds] if depends_on_seed else [seeds]
    for seed_group in seed_groups:
        trace = load_trace(sources, replace(loading, seed=seed_group[0]))
        labels = {"trace": entry.name, **option_labels, "session_starts": str(trace.starts)}
        yield SeededTrace(
            trace=trace,
            content_digest=trace_digest(trace),
            labels_by_seed={seed: {**labels, "seed": seed} for seed in seed_group},
        )


def load_factories(
    entries: object, folder: Path, contract: Contract = EVICTION, key: str = "policy"
) -> dict[str, PolicyFactory | CellFailure]:
    """Load policies, routers or admission rules, and return a factory for each spec that their parameters give.

    An entry is a spec, or a table that has the name under `key` and may list several values for each parameter.
    A file that does not load gives a CellFailure, so that only its own cells fail.
    """
    factories: dict[str, PolicyFactory | CellFailure] = {}
    for entry in as_list(entries):
        table = dict(entry) if isinstance(entry, Mapping) else {key: entry}
        if not isinstance(table.get(key), str):
            raise KvsimError(f'each {contract.noun} is a name, or a table like {{ {key} = "mine.py", size = [1, 2] }}')
        name, spec_parameters = parse_spec(str(table.pop(key)))
        path = policy_path(resolve_in(folder, name) if name.endswith(".py") else name, contract)
        for parameters in combinations(spec_parameters | table):
            spec = format_spec(name, parameters)
            try:
                factory = find_policy(format_spec(str(path), parameters), contract)
            except PolicyError as error:
                factories[spec] = CellFailure(str(error))
            else:
                factory.name = spec
                factories[spec] = factory
    return factories


def parameter_columns(spec: str, prefix: str = "param_") -> dict[str, object]:
    """Return a column for each parameter in a spec, such as `param_seconds` for `ttl:seconds=60`."""
    _, parameters = parse_spec(spec)
    return {prefix + name: value for name, value in parameters.items()}
