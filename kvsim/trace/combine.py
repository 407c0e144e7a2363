"""Joins the traces of several sources, such as Claude Code's logs and Codex's, into one trace on one clock.

Sources share no session, agent, kind of request or block. Models and tools of the same name stay the same.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace.arrange import arrange
from kvsim.trace.block_size import coarsen
from kvsim.trace.builder import Numbering
from kvsim.trace.chains import Chains
from kvsim.trace.table import names_of_sources
from kvsim.trace.trace import COLUMNS, OPTIONAL_COLUMNS, SECOND, SYNTHETIC, Origin, Starts, Trace, number_by_first_use

# Two programs that log one call, such as an agent and its gateway, give it times that are at most this far apart.
_MAX_CLOCK_DIFFERENCE = 5 * SECOND
# Two sources are taken to have logged the same calls if this share of the smaller one has twins in the other. A few
# twins can be chance.
_MIN_TWIN_SHARE = 0.5
_MIN_TWINS = 2


def combine(name: str, parts: Sequence[Trace]) -> Trace:
    """Return one trace of all the parts' requests. `name` is what outputs will call it.

    Parts with calendar dates are lined up by them, and the others start with the earliest. Raise TraceError if the
    block sizes cannot be reconciled, or if a part repeats another.
    """
    if len(parts) == 1:
        return parts[0]
    own_clock = all(part.origin.own_clock and part.starts.rule == "recorded" for part in parts)
    block_size = _common_block_size(name, parts)
    # The order in which the user names the sources must change no result.
    parts = sorted(parts, key=lambda part: (_formats(part), len(part), int(part.input_tokens.sum())))
    parts = [arrange(coarsen(part, block_size)) for part in parts]
    epoch = min((part.origin.epoch or 0 for part in parts if _has_dates(part)), default=None)
    offsets = [(part.origin.epoch or 0) - (epoch or 0) if _has_dates(part) else 0 for part in parts]

    columns = _joined_columns(parts, offsets)
    model_names = Numbering({"": 0})
    columns["model"] = np.concatenate([_renumbered(part.model, part.model_names, model_names) for part in parts])
    tool_names = Numbering({"": 0})
    columns["tool"] = np.concatenate(
        [_renumbered(part.tool, _tool_names(part, number), tool_names) for number, part in enumerate(parts, start=1)]
    )
    trace = Trace(
        _chains_side_by_side([part.chains for part in parts]),
        **columns,
        block_size=block_size,
        starts=Starts(),
        session_names=_session_names(parts),
        session_start=np.concatenate([part.session_start + start for part, start in zip(parts, offsets, strict=True)]),
        origin=replace(_joined_origin(name, parts), epoch=epoch, own_clock=own_clock),
        extra_columns=_joined_extra_columns(parts),
        tool_names=list(map(str, tool_names)),
        model_names=list(map(str, model_names)),
    )
    trace.origin.caveats.extend(_clock_caveats(parts, offsets) if not own_clock else [])
    _refuse_copies(trace)
    trace.origin.caveats.extend(_twin_caveats(trace))
    return _with_sessions_by_start(trace.in_replay_order())


def _formats(part: Trace) -> str:
    """Return what a caveat calls a part. A converted trace keeps its caveats, so this names no file."""
    return ", ".join(dict.fromkeys(source.format for source in part.sources))


def _has_dates(part: Trace) -> bool:
    return part.origin.epoch is not None and part.starts.rule == "recorded"


def _common_block_size(name: str, parts: Sequence[Trace]) -> int:
    """Return the largest of the parts' block sizes. Raise TraceError unless it is a multiple of all the others."""
    sizes = [part.block_size for part in parts]
    if math.lcm(*sizes) == max(sizes):
        return max(sizes)
    described = ", ".join(dict.fromkeys(f"{part.block_size} tokens in {_formats(part)}" for part in parts))
    raise TraceError(
        f"{name}: a mix of block sizes that cannot be reconciled: {described}. One cache has one block size. "
        f"Replay them apart, or join the blocks of all into larger ones with --block-size {math.lcm(*sizes)}"
    )


def _joined_columns(parts: Sequence[Trace], offsets: list[int]) -> dict[str, np.ndarray]:
    """Return the parts' columns one after another. Each part's labels are counted on from those of the one before."""
    steps = {
        "source": [len(part.sources) for part in parts],
        "session": [part.sessions for part in parts],
        **{name: [getattr(part, name).max() + 1 for part in parts] for name in ("agent", "kind", "input_order")},
    }
    lengths = [len(part) for part in parts]
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in (*COLUMNS, *OPTIONAL_COLUMNS)}
    for name, step in steps.items():
        columns[name] += np.repeat(np.cumsum(step) - step, lengths)
    columns["arrival"] += np.repeat(offsets, lengths)
    return columns


def _joined_extra_columns(parts: Sequence[Trace]) -> dict[str, np.ndarray]:
    """Return the users' own columns, with NaN where a part lacks one."""
    names = dict.fromkeys(name for part in parts for name in part.extra_columns)
    return {
        name: np.concatenate([part.extra_columns.get(name, np.full(len(part), np.nan)) for part in parts])
        for name in names
    }


def _renumbered(numbers: np.ndarray, names: Sequence[str], numbering: Numbering) -> np.ndarray:
    """Return indexes into `names` as the numbers that `numbering` gives those names."""
    new_numbers: np.ndarray = np.array([numbering[name] for name in names], np.int32)[numbers]
    return new_numbers


def _tool_names(part: Trace, part_number: int) -> list[str]:
    """Return the names of a part's tools. A converted trace has none, so its tools get names that no other has."""
    return part.tool_names or ["", *(f"tool {part_number}.{tool}" for tool in range(1, part.tool.max() + 1))]


def _session_names(parts: Sequence[Trace]) -> list[str]:
    """Return the names of all the parts' sessions. A name that several sessions have also gets its part's number."""
    names = [
        (part.session_name(session), number)
        for number, part in enumerate(parts, start=1)
        for session in range(part.sessions)
    ]
    num_parts_with = Counter(name for name, _ in set(names))
    return [name if num_parts_with[name] == 1 else f"{name} of source {number}" for name, number in names]


def _chains_side_by_side(all_chains: list[Chains]) -> Chains:
    """Return the chains of several trees in one tree, in which they share only the root."""
    lane_parents = []
    lanes = []
    num_lanes = 0
    for chains in all_chains:
        lane_parents.append(np.where(chains.lane_parent < 0, -1, chains.lane_parent + num_lanes))
        lanes.append(np.where(chains.lane < 0, -1, chains.lane + num_lanes))
        num_lanes += len(chains.lane_parent)
    return Chains(
        lane_parent=np.concatenate(lane_parents),
        lane_start=np.concatenate([chains.lane_start for chains in all_chains]),
        lane=np.concatenate(lanes),
        length=np.concatenate([chains.length for chains in all_chains]),
    )


def _with_sessions_by_start(trace: Trace) -> Trace:
    """Return the trace with its sessions numbered as they start, so that `--sessions N` draws on all the sources."""
    old_by_new = np.argsort(trace.session_start, kind="stable")
    return replace(
        trace,
        session=np.argsort(old_by_new).astype(np.int32)[trace.session],
        agent=number_by_first_use(trace.agent),
        kind=number_by_first_use(trace.kind),
        session_names=[trace.session_names[session] for session in old_by_new],
        session_start=trace.session_start[old_by_new],
    )


def _joined_origin(name: str, parts: Sequence[Trace]) -> Origin:
    """Return an origin that has all that the parts' origins say."""
    origins = [part.origin for part in parts]
    return Origin(
        name,
        " + ".join(dict.fromkeys(origin.format for origin in origins)),
        time_unit="; ".join(dict.fromkeys(origin.time_unit for origin in origins)),
        synthetic=any(origin.synthetic for origin in origins),
        sessions_inferred=any(origin.sessions_inferred for origin in origins),
        files=sum(origin.files for origin in origins),
        caveats=_attributed(parts, [origin.caveats for origin in origins]),
        skips=[skip for origin in origins for skip in origin.skips],
        notes=_attributed(parts, [origin.notes for origin in origins]),
        rows=dict(sum((Counter(origin.rows) for origin in origins), Counter[str]())),
        oracle_hints=", ".join(dict.fromkeys(origin.oracle_hints for origin in origins if origin.oracle_hints)),
        sources=[source for part in parts for source in part.sources],
    )


def _attributed(parts: Sequence[Trace], remarks_by_part: list[list[str]]) -> list[str]:
    """Return each distinct remark once, after the formats of the parts that it is about."""
    formats_with: dict[str, list[str]] = {}
    for part, remarks in zip(parts, remarks_by_part, strict=True):
        for remark in remarks:
            formats = formats_with.setdefault(remark, [])
            # A mix has named its own sources already, and outputs know the mark of synthetic data by its exact words.
            if len(part.sources) == 1 and remark != SYNTHETIC and _formats(part) not in formats:
                formats.append(_formats(part))
    return [f"{', '.join(formats)}: {remark}" if formats else remark for remark, formats in formats_with.items()]


def _clock_caveats(parts: Sequence[Trace], offsets: list[int]) -> list[str]:
    """Return a sentence for each assumption that lining the parts up took, and one if they never overlap."""
    caveats = []
    if undated := [part for part in parts if not _has_dates(part)]:
        formats = ", ".join(dict.fromkeys(map(_formats, undated)))
        caveat = f"{formats}: With no calendar dates to go by, its first request is put at the start of the trace."
        if any(part.origin.format == "kvsim" for part in undated):
            caveat += " A converted trace keeps no date: convert logs together to keep them in step."
        caveats.append(caveat)
    caveats += _attributed(parts, [[f"Its {part.starts}."] if part.starts.rule != "recorded" else [] for part in parts])

    starts = np.array(offsets)
    ends = starts + [part.end.max() for part in parts]
    order = np.argsort(starts)
    if (starts[order][1:] > ends[order][:-1]).all():
        caveats.append(
            "The sources' dates do not overlap, so at their recorded times they never share the cache or the GPUs. "
            "--window, --concurrency or --agents runs them together."
        )
    return caveats


def _sources_with_twins(trace: Trace, time: np.ndarray, max_difference: int) -> list[tuple[int, int]]:
    """Return the pairs of sources in which most of the smaller one's requests have a twin in the other.

    Twins have the same prompt length and output length, and their `time` differs by at most `max_difference`.
    """
    order = np.lexsort((time, trace.output_tokens, trace.input_tokens))
    source = trace.source[order]
    is_twin_of_next = (
        (np.diff(source) != 0)
        & (np.diff(trace.input_tokens[order]) == 0)
        & (np.diff(trace.output_tokens[order]) == 0)
        & (np.diff(time[order]) <= max_difference)
    )
    pairs = np.sort(np.column_stack([source[:-1], source[1:]])[is_twin_of_next], axis=1)
    sizes = np.bincount(trace.source)
    return [
        (one, other)
        for (one, other), num_twins in Counter(map(tuple, pairs.tolist())).items()
        if num_twins >= _MIN_TWINS and num_twins > _MIN_TWIN_SHARE * min(sizes[one], sizes[other])
    ]


def _refuse_copies(trace: Trace) -> None:
    """Raise TraceError if two sources are one log, as a log and its converted form are."""
    # Converting loses the date, but keeps each request's time from the first of its source.
    first_arrival = np.full(len(trace.sources), trace.arrival.max())
    np.minimum.at(first_arrival, trace.source, trace.arrival)
    own_time = trace.arrival - first_arrival[trace.source]
    for one, other in _sources_with_twins(trace, own_time, max_difference=0):
        if trace.sources[one].format == trace.sources[other].format:
            raise TraceError(
                f"{trace.origin.name}: {trace.source_names[one]} and {trace.source_names[other]} hold the same "
                "requests, which would count twice. Leave one of them out"
            )


def _twin_caveats(trace: Trace) -> list[str]:
    """Return a sentence for each pair of sources that seem to have logged the same calls."""
    names = names_of_sources([replace(source, file="") for source in trace.sources])
    return [
        f"{names[one]} and {names[other]} seem to have logged the same calls, which then count twice: most have the "
        "same lengths at the same times. If so, read only one of them."
        for one, other in _sources_with_twins(trace, trace.arrival, _MAX_CLOCK_DIFFERENCE)
    ]
