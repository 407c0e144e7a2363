"""Collects requests in any order, and makes a `Trace` of them. Every reader and generator uses it."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace._chain_builder import ChainBuilder as ChainBuilder
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_REQUESTS
from kvsim.trace.sessions import infer_sessions
from kvsim.trace.trace import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    SECOND,
    UNKNOWN,
    Origin,
    Starts,
    Trace,
    number_by_first_use,
)

# The lane of its last block, and its length in blocks. `chains.py` explains lanes.
Chain = tuple[int, int]
EMPTY_CHAIN: Chain = (-1, 0)
# Python keeps a byte that is not UTF-8 as a surrogate. This maps the printable ones to their Latin-1 characters.
_SURROGATES_AS_LATIN = {0xDC00 + byte: byte for byte in range(0xA0, 0x100)}
# A time from here on is taken to count from 1970. This one is in 2001.
_EARLIEST_DATE = 10**9 * SECOND
# What `Builder` stores for every request, in the order in which `add` lists them.
_FIELDS = (
    *("arrival", "duration", "input_tokens", "output_tokens", "reported_hit_tokens", "lifetime"),
    *("session", "agent", "kind", "stop", "provider", "lane", "length", "file", "line"),
)


def legible(text: str) -> str:
    """Return a name in a form that can be printed, even if it was read from bytes that were not UTF-8."""
    return text.translate(_SURROGATES_AS_LATIN).encode(errors="backslashreplace").decode()


def _is_measured(ttft: int, duration: int, output_tokens: int) -> bool:
    """Return whether a logged TTFT is real. For an answer that was not streamed, loggers write 0 or its latency."""
    return ttft > 0 and (ttft != duration or output_tokens == 1)


def _agent_key(session: int, agent: Hashable) -> Hashable:
    """Return what tells an agent from all others. A main agent goes by its session, which is quicker to look up."""
    return session if agent is None else (session, agent)


class Numbering(dict[Hashable, int]):
    """A dictionary that gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def numbers_of(self, keys: Iterable[Hashable]) -> list[int]:
        return list(map(self.__getitem__, keys))


class Lanes(Protocol):
    """Anything that has laid chains out on lanes."""

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each lane's parent and start."""


def rebuilt_chains(bases: list[int], shared_blocks: list[int], length: np.ndarray) -> Chains:
    """Return chains of these lengths. Each begins with `shared_blocks` of an earlier one, its base, and is then new.

    A base of -1 stands for none.
    """
    builder = ChainBuilder()
    chains: list[Chain] = []
    for base, num_shared, num_blocks in zip(bases, shared_blocks, length.tolist(), strict=True):
        chains.append(builder.extend(chains[base] if base >= 0 else EMPTY_CHAIN, num_shared, num_blocks))
    lanes = np.array([lane for lane, _ in chains], np.int32)
    return Chains(*builder.arrays(), lanes, length.astype(np.int32)).balanced()


class SparseColumn:
    """A column in which only some requests have a value. It takes no memory for the others."""

    def __init__(self) -> None:
        self.requests = array("i")
        self.values = array("d")

    def set(self, request: int, value: float) -> None:
        self.requests.append(request)
        self.values.append(value)

    def set_from(self, first_request: int, values: Sequence[float]) -> None:
        """Set the values of consecutive requests."""
        self.requests.extend(range(first_request, first_request + len(values)))
        self.values.extend(values)

    def to_array(self, num_requests: int, missing_value: np.generic) -> np.ndarray:
        """Return the whole column, with `missing_value` wherever none was set."""
        column = np.full(num_requests, missing_value)
        column[self.requests] = self.values
        return column


class Builder:
    """Collects requests with `add`, and then makes a trace of them with `finish`."""

    def __init__(self) -> None:
        # Where the requests that are being added come from. A reader keeps these up to date.
        self.file = 0
        self.line = 0
        self.sessions = Numbering()
        self.agents = Numbering()
        self.kinds = Numbering()
        self.tools = Numbering({"": 0})
        self.models = Numbering({"": 0})
        # The `_FIELDS` of one request after another.
        self._values = array("q")
        self._optional: defaultdict[str, SparseColumn] = defaultdict(SparseColumn)
        self._extra: defaultdict[str, SparseColumn] = defaultdict(SparseColumn)

    def __len__(self) -> int:
        return len(self._values) // len(_FIELDS)

    def add(
        self,
        arrival: int,
        chain: Chain,
        input_tokens: int,
        output_tokens: int,
        *,
        duration: int = UNKNOWN,
        ttft: int = UNKNOWN,
        session: Hashable = None,
        agent: Hashable = None,
        kind: Hashable = "",
        stop: int = 0,
        reported_hit_tokens: int = UNKNOWN,
        provider: int = 0,
        model: str = "",
        lifetime: int = 0,
        tool: str | None = None,
        hint: float | None = None,
        follows: int = 0,
        written_tokens: int = UNKNOWN,
        written_5m_tokens: int = 0,
        service_tier: int = 0,
        region: int = 0,
        repeated_output_tokens: int = UNKNOWN,
        columns: Mapping[str, float] | None = None,
    ) -> None:
        """Add a request. `RequestTable` explains the columns, and `columns` holds the user's own numbers by name.

        `session` is the session's name, or a tuple that ends in its name; or None to have it inferred. `agent` need
        only be unique within its session.
        """
        if tool:
            self._optional["tool"].set(len(self), self.tools[tool])
        if model:
            self._optional["model"].set(len(self), self.models[model])
        if hint is not None:
            self._optional["hint"].set(len(self), hint)
        if follows:
            self._optional["follows"].set(len(self), follows)
        if written_tokens != UNKNOWN:
            self._optional["written_tokens"].set(len(self), written_tokens)
        if written_5m_tokens:
            self._optional["written_5m_tokens"].set(len(self), written_5m_tokens)
        if service_tier:
            self._optional["service_tier"].set(len(self), service_tier)
        if region:
            self._optional["region"].set(len(self), region)
        if repeated_output_tokens != UNKNOWN:
            self._optional["repeated_output_tokens"].set(len(self), repeated_output_tokens)
        if _is_measured(ttft, duration, output_tokens):
            self._optional["ttft"].set(len(self), ttft)
        if columns:
            for name, value in columns.items():
                self._extra[name].set(len(self), value)
        session_number = UNKNOWN if session is None else self.sessions[session]
        agent_number = self.agents[_agent_key(session_number, agent)]
        self._values.fromlist([
            arrival, duration, input_tokens, output_tokens, reported_hit_tokens, lifetime, session_number,
            agent_number, self.kinds[kind], stop, provider, *chain, self.file, self.line,
        ])  # fmt: skip

    def add_all(self, columns: Mapping[str, Sequence[Any]], extra_columns: Mapping[str, Sequence[float]]) -> None:
        """Add many requests of the current file, as `add` would one by one.

        `columns` has a list for `line`, for `lane` and `length` in place of the chain, and for each of `add`'s
        arguments that is given. `extra_columns` has the user's own numbers, with NaN for none.
        """
        count = len(columns["line"])
        first = len(self)
        names = columns.get("session", [None] * count)
        sessions = [UNKNOWN if name is None else self.sessions[name] for name in names]
        labels = {
            "session": sessions,
            "agent": self.agents.numbers_of(
                map(_agent_key, sessions, columns["agent"]) if "agent" in columns else sessions
            ),
            "kind": self.kinds.numbers_of(columns["kind"]),
        }
        defaults = {"duration": UNKNOWN, "reported_hit_tokens": UNKNOWN, "file": self.file}
        rows = array("q", [defaults.get(name, 0) for name in _FIELDS]) * count
        for index, name in enumerate(_FIELDS):
            if name in columns or name in labels:
                rows[index :: len(_FIELDS)] = array("q", labels.get(name) or columns[name])
        self._values += rows

        for name, numbering in (("tool", self.tools), ("model", self.models)):
            if any(columns.get(name, ())):
                self._optional[name].set_from(first, [numbering[label or ""] for label in columns[name]])
        if "hint" in columns:
            self._optional["hint"].set_from(first, [np.nan if hint is None else hint for hint in columns["hint"]])
        for name in ("written_tokens", "service_tier", "region"):
            if name in columns:
                self._optional[name].set_from(first, columns[name])
        if "ttft" in columns:
            durations = columns.get("duration", [UNKNOWN] * count)
            times = zip(columns["ttft"], durations, columns.get("output_tokens", [0] * count), strict=True)
            ttfts = [ttft if _is_measured(ttft, duration, output) else UNKNOWN for ttft, duration, output in times]
            self._optional["ttft"].set_from(first, ttfts)
        for name, values in extra_columns.items():
            self._extra[name].set_from(first, values)

    def set_optional(self, name: str, request: int, value: float) -> None:
        """Set an optional column of a request that has been added. Requests count from 0, in the order of adding."""
        self._optional[name].set(request, value)

    def join_sessions(self, joined_to: dict[Hashable, Hashable], as_subagents: bool) -> None:
        """Merge each session in `joined_to` into the one that it maps to: as a subagent, or as more turns."""
        new_numbers = [self.sessions[joined_to.get(key, key)] for key in list(self.sessions)]
        # UNKNOWN is -1, so it indexes this last entry and stays as it is.
        new_numbers.append(UNKNOWN)
        self.column("session")[:] = np.array(new_numbers)[self.column("session")]
        if not as_subagents:
            self.column("agent")[:] = self.column("session")

    def column(self, name: str) -> np.ndarray:
        """Return a writable view of one of the `_FIELDS`. No request can be added while the view exists."""
        return np.frombuffer(self._values, np.int64).reshape(-1, len(_FIELDS))[:, _FIELDS.index(name)]

    def finish(self, lanes: Lanes, block_size: int, origin: Origin, file_rank: np.ndarray | None = None) -> Trace:
        """Return the trace, and empty the builder.

        `lanes` is what made the chains. `file_rank` is each file's place in the order of their names.
        """
        if len(self) > MAX_REQUESTS:
            raise TraceError(f"{origin.name}: more than the limit of {MAX_REQUESTS:,} requests")
        lane = self.column("lane").astype(np.int32)
        length = self.column("length").astype(np.int32)
        columns = self._built_in_columns(file_rank)
        columns["partial"] = length.astype(np.int64) * block_size > columns["input_tokens"]
        if not origin.own_clock:
            first_arrival = int(columns["arrival"].min())
            columns["arrival"] -= first_arrival
            if first_arrival >= _EARLIEST_DATE:
                origin = replace(origin, epoch=first_arrival)
        extra_columns = {name: column.to_array(len(self), np.float64("nan")) for name, column in self._extra.items()}
        # Free the rows before the tree is laid out, to lower the peak of memory.
        self._values = array("q")

        trace = Trace(
            Chains(*lanes.arrays(), lane, length).balanced(),
            **columns,
            block_size=block_size,
            session_names=[],
            session_start=np.empty(0, np.int64),
            origin=origin,
            starts=Starts(),
            extra_columns=extra_columns,
            tool_names=[legible(str(name)) for name in self.tools] if "tool" in columns else [],
            model_names=[legible(str(name)) for name in self.models],
        )
        return self._with_sessions(trace.in_replay_order())

    def _built_in_columns(self, file_rank: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return the columns that `add` was given, each in its own type, and `input_order`."""
        columns: dict[str, np.ndarray] = {
            name: self.column(name).astype(dtype) for name, dtype in COLUMNS.items() if name in _FIELDS
        }
        for name, column in self._optional.items():
            columns[name] = column.to_array(len(self), OPTIONAL_COLUMNS[name])
        file = self.column("file") if file_rank is None else file_rank[self.column("file")]
        columns["input_order"] = np.argsort(np.lexsort((self.column("line"), file))).astype(np.int32)
        return columns

    def _with_sessions(self, trace: Trace) -> Trace:
        """Return the trace with missing sessions inferred, and with every session's final number, name and start."""
        names = [legible(str(key[-1] if isinstance(key, tuple) else key)) for key in self.sessions]
        session = trace.session
        agent = trace.agent
        is_unnamed = session == UNKNOWN
        if is_unnamed.any():
            inferred = infer_sessions(trace.whole_chains.take(is_unnamed))
            session[is_unnamed] = len(names) + inferred
            agent[is_unnamed] = agent.max() + 1 + inferred
            if names:
                names += [f"inferred {number}" for number in range(inferred.max() + 1)]

        # Sessions that share a clock are numbered by arrival, and others by their place in the files.
        order = np.argsort(trace.input_order) if trace.origin.own_clock else np.arange(len(trace))
        new_session = np.empty_like(session)
        new_session[order] = number_by_first_use(session[order])
        first_rows = np.unique(new_session, return_index=True)[1]
        return replace(
            trace,
            session=new_session,
            agent=number_by_first_use(agent),
            kind=number_by_first_use(trace.kind),
            session_names=[names[number] for number in session[first_rows]] if names else [],
            session_start=np.zeros(len(first_rows), np.int64) if trace.origin.own_clock else trace.arrival[first_rows],
            origin=replace(trace.origin, sessions_inferred=bool(is_unnamed.any())),
        )
