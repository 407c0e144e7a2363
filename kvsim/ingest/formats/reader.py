"""What every format's reader is given, and what it must provide."""

from collections import Counter
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import Interner
from kvsim.ingest.formats.calls import Call, LeftOut, Place
from kvsim.ingest.records.clock import Clock
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.block_size import coarsen, settle_block_size
from kvsim.trace.builder import Builder, Chain, Lanes, Numbering
from kvsim.trace.trace import SYNTHETIC, UNKNOWN, Origin, Trace

# As in vLLM.
DEFAULT_BLOCK_SIZE = 16
# Shares of the input tokens. Rounding to blocks, a warm start and reused output explain less than this.
_FAR_APART = 0.2


class NoRequest(TraceError):
    """Every row was bad, or was no request."""


class InputFile(NamedTuple):
    """`unit` is what its records are counted in: lines or rows."""

    name: str
    place: tuple[int | str, ...]
    unit: str


def roots(parents: dict[Hashable, Hashable]) -> dict[Hashable, Hashable]:
    """Each key's furthest ancestor. In a cycle, which only a broken log has, one member stands for all."""
    found: dict[Hashable, Hashable] = {}
    for key in parents:
        path: dict[Hashable, None] = {}
        while key in parents and key not in found and key not in path:
            path[key] = None
            key = parents[key]
        found.update(dict.fromkeys(path, found.get(key, key)))
    return found


class Reader:
    """Reads the rows of one format, from any number of files, into one Trace.

    `read` raises RowError for a bad row, and must have added nothing by then, since the row may be skipped.
    """

    name: ClassVar[str]
    usual_time_unit: ClassVar[str] = "s"
    usual_block_size: ClassVar[int | None] = None
    takes_columns: ClassVar[bool] = False
    is_agent_log: ClassVar[bool] = False
    # Whether lines of plain text may stand among its records, as in a server's output.
    among_other_lines: ClassVar[bool] = False

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        self.trace_name, self.options = trace_name, options
        self.builder = Builder()
        self.clock = Clock(self.usual_time_unit, options.time_unit)
        self.ids = Interner()
        # What made the chains: the ids, unless they had to be reconstructed.
        self.lanes: Lanes = self.ids
        self.namespaces = Numbering()
        self.own_clock = self.synthetic = self.is_one_file = False
        self.chosen_block_size: int | None = None
        self.declared_block_size: int | None = None
        self.stub_outputs = 0
        self.files: list[InputFile] = []
        self.caveats: list[str] = []
        self.notes: list[str] = []
        self.rows: Counter[str] = Counter()
        self.left_out: Counter[LeftOut] = Counter()
        self._first_file_with: dict[int, int] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        raise NotImplementedError

    def read(self, row: Row) -> None:
        raise NotImplementedError

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        self.builder.file = len(self.files)
        self.files.append(InputFile(source.name, source.place, unit))

    def complete(self) -> None:
        """Add the requests that had to wait for the last file."""

    def is_repeat(self, content: Hashable, call_id: str | None = None) -> bool:
        """Whether this request was read before, and so is left out. `content` holds its time and prompt.

        One file may well hold equal requests, so there it takes an id to tell.
        """
        if self.is_one_file and not call_id:
            return False
        key, known = hash((content, call_id)), len(self._first_file_with)
        first_file = self._first_file_with.setdefault(key, self.builder.file)
        repeated = first_file != self.builder.file or (bool(call_id) and len(self._first_file_with) == known)
        if repeated:
            self.left_out[LeftOut.REPEATED] += 1
        return repeated

    def add(self, call: Call, chain: Chain) -> None:
        model = call.model
        # A salt, an adapter or an image stands after the model's name.
        while isinstance(model, tuple):
            model = model[0]
        self.builder.add(
            call.arrival,
            chain,
            call.input_tokens,
            call.output_tokens,
            duration=call.duration,
            session=call.session,
            agent=call.agent,
            kind=call.agent is not None,
            stop=call.stop,
            reported_hit_tokens=call.reported,
            provider=call.provider,
            model=str(model),
            lifetime=call.lifetime,
            tool=call.tool,
            hint=call.hint,
            follows=call.follows,
            written_tokens=call.written,
            written_5m_tokens=call.written_5m,
            columns=call.columns,
        )

    def chain_of(self, namespace: Hashable, ids: np.ndarray) -> Chain:
        return self.ids.insert(self.namespaces[namespace], ids), len(ids)

    def declare_block_size(self, size: int | None) -> None:
        if size == 0:
            raise RowError("the block size is 0")
        if size and self.declared_block_size and size != self.declared_block_size:
            raise TraceError(
                f"{self.here}: a mix of block sizes, {size} here and "
                f"{self.declared_block_size} before. One cache has one block size: replay them apart"
            )
        self.declared_block_size = size or self.declared_block_size

    def place_in(self, file: int, line: int) -> str:
        return f"{self.files[file].name}, {self.files[file].unit} {line}"

    @property
    def place(self) -> Place:
        return self.builder.file, self.builder.line

    @property
    def here(self) -> str:
        return self.place_in(self.builder.file, self.builder.line)

    def doubt_offsets(self) -> None:
        """For a format that sets no unit for bare numbers."""
        if self.clock.assumed_unit:
            self.caveats.append(f"The times have no unit, and are taken as {self.clock.usual}: --time-unit settles it.")

    def block_size(self) -> int:
        """The size of the blocks that the chains were built with."""
        if self.chosen_block_size:
            self.notes.append(f"The source has no blocks, so they are {self.chosen_block_size} tokens (--block-size).")
            return self.chosen_block_size
        size, caveat = settle_block_size(
            self.builder.column("input_tokens"),
            self.builder.column("length"),
            declared=self.declared_block_size,
            usual=self.usual_block_size,
            asked=self.options.block_size,
            place_of=lambda request: self.place_in(*(self.builder.column(name)[request] for name in ("file", "line"))),
        )
        self.caveats += [caveat] if caveat else []
        if not self.declared_block_size:
            self.notes.append(f"The ids' block size, {size}, is inferred from lengths and id counts.")
        return size

    def file_rank(self) -> np.ndarray:
        return np.argsort(sorted(range(len(self.files)), key=lambda file: self.files[file].place))

    def finish(self) -> Trace:
        self.complete()
        counts = ", ".join(f"{what.value} ({count:,})" for what, count in self.left_out.items())
        left_out = [f"Left out: {counts}."] if counts else []
        if not len(self.builder):
            raise NoRequest(" ".join([f"{self.trace_name}: it is {self.name}, but holds no request.", *left_out]))
        block_size = self.block_size()
        if self.stub_outputs:
            self.caveats.append(
                f"In {self.stub_outputs:,} of {len(self.builder):,} requests the log has only the opening count of the "
                "output. It is estimated from the answer's text, and is too low where the model's thinking is hidden."
            )
        origin = Origin(
            name=self.trace_name,
            format=self.name,
            time_unit=self.clock.unit(self.trace_name),
            own_clock=self.own_clock,
            files=len(self.files),
            synthetic=self.synthetic,
            stub_output_share=self.stub_outputs / len(self.builder),
            caveats=self.caveats + self.clock.caveats + [SYNTHETIC] * self.synthetic,
            notes=self.notes,
            rows=dict(self.rows) | {f"{what.value}, left out": count for what, count in self.left_out.items()},
        )
        trace = self.builder.finish(self.lanes, block_size, origin, self.file_rank())
        timeless = int(np.count_nonzero((trace.duration == UNKNOWN) & (trace.output_tokens == 0)))
        if timeless:
            remark = f"{timeless:,} requests have neither a duration nor an output length, so they hold no pins."
            (origin.caveats if timeless > len(trace) / 2 else origin.notes).append(remark)
        if self.clock.assumed_unit and _mostly_overlapping(trace):
            problem = f"times in {self.clock.usual}, most turns arrive before their predecessor could have finished"
            # Fractions of a millisecond are a second sign that these are seconds.
            if self.clock.fractions and self.clock.usual == "ms":
                raise TraceError(f"{self.trace_name}: with {problem}. Give --time-unit s, or --time-unit ms")
            origin.caveats.append(f"With {problem}. If the unit is another, set --time-unit.")
        origin.caveats.extend([*_disagreement(trace), *left_out])
        return coarsen(trace, self.options.block_size)


def _disagreement(trace: Trace) -> list[str]:
    """The log's own hits are the one check on a reading that does not rest on the same assumptions."""
    reports = trace.reported_hit_tokens != UNKNOWN
    if not reports.any():
        return []
    total = max(int(trace.input_tokens[reports].sum()), 1)
    reported = int(trace.reported_hit_tokens[reports].sum()) / total
    reusable = int(trace.whole_chains.reuse.seen_blocks[reports].sum()) * trace.block_size / total
    if abs(reported - reusable) <= _FAR_APART:
        return []
    meaning = (
        "Either its cache was warm before the log began, or the log hides what prompts share and hits are undercounted."
        if reported > reusable
        else "Either its cache lost that much, or the log hides what tells prompts apart and hits are overcounted."
    )
    return [
        f"The log reports hits on {reported:.0%} of input tokens, far from the {reusable:.0%} of an unlimited "
        f"replay. {meaning}"
    ]


def _mostly_overlapping(trace: Trace) -> bool:
    previous = trace.turns[0]
    early = (trace.arrival < trace.end[previous])[previous >= 0]
    return len(early) >= 20 and bool(early.mean() > 0.8)
