"""From whatever names a trace to a Trace that is ready to replay."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from kvsim.errors import TraceError
from kvsim.ingest.datasets import DataSet, manifest
from kvsim.ingest.parse_cache import read_cached
from kvsim.ingest.read import read_files, read_frame
from kvsim.overwrite import will_read
from kvsim.settings import LoadOptions, ReadOptions
from kvsim.specs import check_settings, parse_spec
from kvsim.trace.arrange import arrange
from kvsim.trace.block_size import coarsen
from kvsim.trace.hints import with_hints
from kvsim.trace.limits import MAX_TOKENS
from kvsim.trace.synthetic import SyntheticAgents, generate
from kvsim.trace.trace import SYNTHETIC, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

TraceSource: TypeAlias = "str | os.PathLike[str] | Trace | DataFrame"


def load_trace(sources: tuple[TraceSource, ...], loading: LoadOptions) -> Trace:
    options = ReadOptions.within(loading)
    if options.block_size is not None and not 1 <= options.block_size <= MAX_TOKENS:
        raise TraceError(f"--block-size must be from 1 to {MAX_TOKENS:,} tokens, not {options.block_size}")
    trace = _read(sources or ("synthetic",), options, loading.cache)
    if not trace.origin.inputs:
        names = [os.fspath(each) if isinstance(each, str | os.PathLike) else trace.origin.name for each in sources]
        trace = replace(trace, origin=replace(trace.origin, inputs={"sources": names, "read_options": asdict(options)}))
    trace = arrange(trace, loading.sessions, loading.stagger, loading.window, loading.concurrency, loading.seed)
    # A trace may be loaded again, to arrange it anew. A rule for start times then replaces the earlier one.
    given, earlier = {name: getattr(loading, name) for name in loading.given()}, trace.origin.load_options
    starts = {"stagger", "window", "concurrency"}
    kept = {name: value for name, value in earlier.items() if not (name in starts and starts & given.keys())}
    trace = replace(trace, origin=replace(trace.origin, load_options=kept | given))
    return with_hints(trace, loading.hints, loading.seed)


def load_dataset(name: str) -> Trace:
    """The data set, or the synthetic workload, even where a local file has the same name."""
    trace = (
        generate(SyntheticAgents()) if name == "synthetic" else load_trace((_fetched(manifest()[name]),), LoadOptions())
    )
    return arrange(replace(trace, origin=replace(trace.origin, name=name)))


def _read(sources: tuple[TraceSource, ...], options: ReadOptions, cache: bool) -> Trace:
    if len(sources) == 1 and isinstance(sources[0], Trace):
        return coarsen(sources[0], options.block_size)
    if len(sources) == 1 and hasattr(sources[0], "iloc"):
        return read_frame(sources[0], options)
    names = [os.path.expanduser(source) for source in sources if isinstance(source, str | os.PathLike)]
    if len(names) < len(sources):
        raise TraceError("a trace is given by paths, by the name of a data set, or by one DataFrame")
    if len(names) == 1 and not os.path.isfile(names[0]):
        name, settings = parse_spec(names[0])
        if name == "synthetic" and not os.path.exists(names[0]):
            check_settings(name, settings, (field.name for field in fields(SyntheticAgents)))
            return coarsen(generate(SyntheticAgents(**settings)), options.block_size)
    paths = [_locate(name) for name in names]
    will_read(*paths, *([options.tokenizer] if options.tokenizer else []))
    label = Path(os.path.abspath(names[0])).name if names[0] != "-" else "standard input"
    label += f" and {len(names) - 1} more" if len(names) > 1 else ""
    trace = read_cached(label, paths, options) if cache else read_files(label, paths, options)
    if any(
        dataset.synthetic and dataset.file in (Path(path).name for path in paths) for dataset in manifest().values()
    ):
        caveats = [*trace.origin.caveats, SYNTHETIC]
        trace = replace(trace, origin=replace(trace.origin, synthetic=True, caveats=caveats))
    return trace


def _locate(name: str) -> str | Path:
    """A path that exists wins over a data set of the same name."""
    if name == "-" or os.path.exists(name):
        return name
    if name not in manifest():
        raise TraceError(f"{name}: no such file, folder or data set (`kvsim data` lists the data sets)")
    return _fetched(manifest()[name])


def _fetched(dataset: DataSet) -> Path:
    if not dataset.path.is_file():
        from kvsim.ingest.download import Downloader, Unavailable

        try:
            Downloader().get(dataset)
        except Unavailable as error:
            raise TraceError(f"{dataset.name}: could not get this data set: {error}") from None
    return dataset.path
