"""Loads a trace from whatever names it (paths, a data set, a DataFrame, "synthetic"), ready to replay."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from kvsim.errors import TraceError
from kvsim.ingest.datasets import DataSet, manifest
from kvsim.ingest.parse_cache import read_cached
from kvsim.ingest.read import read_files, read_frame
from kvsim.overwrite import will_read
from kvsim.settings import LoadOptions, ReadOptions
from kvsim.specs import check_settings, parse_spec
from kvsim.trace.arrange import arrange
from kvsim.trace.block_size import coarsen
from kvsim.trace.combine import combine
from kvsim.trace.hints import with_hints
from kvsim.trace.limits import MAX_TOKENS
from kvsim.trace.period import in_period
from kvsim.trace.synthetic import SyntheticAgents, generate
from kvsim.trace.trace import SYNTHETIC, Trace
from kvsim.trace.validity import check_trace

if TYPE_CHECKING:
    from pandas import DataFrame

TraceSource: TypeAlias = "str | os.PathLike[str] | Trace | DataFrame"

# The options that each set when sessions start. Only one such rule applies to a trace.
_START_OPTIONS = {"stagger", "window", "concurrency"}


def load_trace(sources: tuple[TraceSource, ...], loading: LoadOptions) -> Trace:
    """Read the sources into one trace, then choose and time its sessions as `loading` asks.

    With no source, the trace is the synthetic workload.
    """
    options = ReadOptions.within(loading)
    if options.block_size is not None and not 1 <= options.block_size <= MAX_TOKENS:
        raise TraceError(f"--block-size must be from 1 to {MAX_TOKENS:,} tokens, not {options.block_size}")
    trace = _read(sources or ("synthetic",), options, loading.cache)
    if not trace.origin.inputs:
        names = [
            os.fspath(source) if isinstance(source, str | os.PathLike) else trace.origin.name for source in sources
        ]
        trace = _with_origin(trace, inputs={"sources": names, "read_options": asdict(options)})
    trace = in_period(trace, loading.since, loading.until)
    trace = arrange(trace, loading.sessions, loading.stagger, loading.window, loading.concurrency, loading.seed)
    trace = _record_load_options(trace, loading)
    return with_hints(trace, loading.hints, loading.seed)


def _with_origin(trace: Trace, **changes: Any) -> Trace:
    """Return the trace with some fields of its origin changed."""
    return replace(trace, origin=replace(trace.origin, **changes))


def _record_load_options(trace: Trace, loading: LoadOptions) -> Trace:
    """Return the trace with the options that the user gave added to its origin.

    A Trace may be loaded again to arrange it anew. A new rule for start times then replaces the earlier one.
    """
    new = {name: getattr(loading, name) for name in loading.given()}
    earlier = trace.origin.load_options
    if not _START_OPTIONS.isdisjoint(new):
        earlier = {name: value for name, value in earlier.items() if name not in _START_OPTIONS}
    return _with_origin(trace, load_options=earlier | new)


def load_dataset(name: str) -> Trace:
    """Return a public data set, or the synthetic workload, even if a local file has the same name."""
    if name == "synthetic":
        trace = generate(SyntheticAgents())
    else:
        trace = load_trace((_download_if_needed(manifest()[name]),), LoadOptions())
    return arrange(_with_origin(trace, name=name))


def _read(sources: tuple[TraceSource, ...], options: ReadOptions, cache: bool) -> Trace:
    """Return the trace that the sources hold, with its times as recorded. `cache` allows the parse cache."""
    parts = []
    names = []
    paths = []
    for source in _without_repeated_names(sources):
        if isinstance(source, Trace):
            check_trace(source)
            parts.append(coarsen(source, options.block_size))
            names.append(source.origin.name)
        elif hasattr(source, "iloc"):
            parts.append(read_frame(source, options))
            names.append(parts[-1].origin.name)
        elif not isinstance(source, str | os.PathLike):
            raise TraceError("a trace is given by paths, names of data sets, Traces or DataFrames")
        else:
            name = os.path.expanduser(source)
            names.append(name)
            if name == "-" or os.path.exists(name):
                paths.append(name)
            else:
                parts.append(_read_by_name(name, options, cache))
    if paths:
        parts.append(_read_paths(_trace_name(paths), paths, options, cache))
    return combine(_trace_name(names), parts)


def _without_repeated_names(sources: tuple[TraceSource, ...]) -> list[TraceSource]:
    """Return the sources with each name or path only once."""
    return list({source if isinstance(source, str) else id(source): source for source in sources}.values())


def _read_by_name(name: str, options: ReadOptions, cache: bool) -> Trace:
    """Return the public data set or the synthetic workload of this name. Its blocks are not any other source's."""
    if name in manifest():
        trace = _read_paths(name, [_download_if_needed(manifest()[name])], options, cache)
        return _with_origin(trace, sources=[replace(source, format=name) for source in trace.sources])
    generator, settings = parse_spec(name)
    if generator != "synthetic":
        raise TraceError(f"{name}: no such file, folder or data set (`kvsim data` lists the data sets)")
    check_settings(generator, settings, (field.name for field in fields(SyntheticAgents)))
    return coarsen(generate(SyntheticAgents(**settings)), options.block_size)


def _read_paths(name: str, paths: Sequence[str | Path], options: ReadOptions, cache: bool) -> Trace:
    """Return the trace in these files and folders, marked as synthetic if one of them is a synthetic data set."""
    will_read(*paths, *([options.tokenizer] if options.tokenizer else []))
    read = read_cached if cache else read_files
    trace = read(name, paths, options)
    file_names = {Path(path).name for path in paths}
    if any(dataset.synthetic and dataset.file in file_names for dataset in manifest().values()):
        trace = _with_origin(trace, synthetic=True, caveats=[*trace.origin.caveats, SYNTHETIC])
    return trace


def _trace_name(paths: list[str]) -> str:
    """Return what outputs call a trace that was read from these paths."""
    first = "standard input" if paths[0] == "-" else Path(os.path.abspath(paths[0])).name
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1} more"


def _download_if_needed(dataset: DataSet) -> Path:
    """Return the path of a data set's file, getting the file first if it is not there."""
    if not dataset.path.is_file():
        from kvsim.ingest.download import Downloader, Unavailable

        try:
            Downloader().get(dataset)
        except Unavailable as error:
            raise TraceError(f"{dataset.name}: could not get this data set: {error}") from None
    return dataset.path
