"""Defines Reader, the base class of every format's reader.

Some terms that the readers share:

- A request's *chain* is the sequence of blocks that its prompt consists of. Two requests share a prefix as far as
  their chains agree.
- A *caveat* is a doubt about the trace that is shown with every result. A *note* is a detail for `kvsim inspect`.
"""

from collections import Counter
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import Interner
from kvsim.ingest.formats.billing_terms import region_in_model_name
from kvsim.ingest.formats.calls import Call, CallColumns, LeftOut, Place, model_in
from kvsim.ingest.records.clock import Clock
from kvsim.ingest.records.json_text import Record
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.block_size import MixedBlockSizes, coarsen, settle_block_size
from kvsim.trace.builder import Builder, Chain, Lanes, Numbering
from kvsim.trace.measured import hit_gap_warnings
from kvsim.trace.trace import SYNTHETIC, UNKNOWN, Origin, Region, SourceLog, Trace

# The block size for logs that have no blocks of their own. It is vLLM's default.
DEFAULT_BLOCK_SIZE = 16
# The time unit is suspect if, of at least this many later turns, over this share arrive during the turn before.
_MIN_TURNS_TO_JUDGE = 20
_MAX_OVERLAPPING_SHARE = 0.8


class NoRequest(TraceError):
    """The input is in a known format, but every row was bad or was not a request."""


class InputFile(NamedTuple):
    """A file that was read. `name` and `path_parts` are those of its Source, and `unit` is "line" or "row"."""

    name: str
    path_parts: tuple[int | str, ...]
    unit: str


def find_roots(parents: dict[Hashable, Hashable]) -> dict[Hashable, Hashable]:
    """Return the furthest ancestor of each key. In a cycle, which only a broken log has, one member is the root."""
    roots: dict[Hashable, Hashable] = {}
    for key in parents:
        path: dict[Hashable, None] = {}
        while key in parents and key not in roots and key not in path:
            path[key] = None
            key = parents[key]
        roots.update(dict.fromkeys(path, roots.get(key, key)))
    return roots


class Reader:
    """Reads the rows of one format, from any number of files, into one Trace.

    A subclass sets `name`, and implements `recognises` and `read`. The caller calls `open` for each file, `read` for
    each of its rows, and `finish` at the end.
    """

    # The format's name, as --format takes it.
    name: ClassVar[str]
    # What to assume if neither the log nor the user says.
    usual_time_unit: ClassVar[str] = "s"
    usual_block_size: ClassVar[int | None] = None
    # Whether --column applies to the format.
    takes_columns: ClassVar[bool] = False
    # Whether a coding agent writes the format, in a folder that also holds the agent's other files.
    is_agent_log: ClassVar[bool] = False
    # The agents' formats that would recognise some of this one's own lines.
    resembles: ClassVar[tuple[str, ...]] = ()
    # Whether lines of plain text may stand among the records, as they do in a server's output.
    allows_text_lines: ClassVar[bool] = False

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        self.trace_name = trace_name
        self.options = options
        self.files: list[InputFile] = []
        self.is_one_file = False
        # How many records the reader would like to be offered next. See `try_batch`.
        self.batch_size = 1

        self.builder = Builder()
        self.clock = Clock(self.usual_time_unit, options.time_unit)
        self.interner = Interner()
        # A number for each model or other key that keeps prompts apart in the interner.
        self.namespaces = Numbering()
        # The tree that the chains lie in. A reader that has no ids to intern replaces it.
        self.lanes: Lanes = self.interner
        # The size that kvsim cut blocks at, if the log has no blocks, and the size that the log states, if it does.
        self.chosen_block_size: int | None = None
        self.declared_block_size: int | None = None

        # Whether each session's times count from its own start.
        self.own_clock = False
        self.synthetic = False
        # How many requests have an output length that was estimated from text.
        self.num_estimated_outputs = 0
        self.caveats: list[str] = []
        self.notes: list[str] = []
        # How many rows were skipped or merged, by a phrase that says why.
        self.row_counts: Counter[str] = Counter()
        self.left_out: Counter[LeftOut] = Counter()
        # For `is_repeat`: the first file that had each request, by the request's hash.
        self._first_file_with: dict[int, int] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        """Return whether a row shows its file to be in this format."""
        raise NotImplementedError

    def read(self, row: Row) -> None:
        """Read one row. For a bad row, raise RowError before adding anything, because the row may be skipped."""
        raise NotImplementedError

    def try_batch(self, records: list[Record]) -> bool:
        """Read several records at once and return True, or add none of them and return False.

        After False the caller gives them to `read` one by one. Only a reader that raises `batch_size` is asked.
        """
        return False

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        """Start on the next file. `unit` is "line" or "row", and `first_rows` are those that detection sampled."""
        self.builder.file = len(self.files)
        self.files.append(InputFile(source.name, source.path_parts, unit))

    def complete(self) -> None:
        """Add the requests that could not be added until all the files were read."""

    def is_repeat(self, content: Hashable, call_id: str | None = None) -> bool:
        """Return whether this request was read before, and if so count it as left out.

        `content` holds the request's time and prompt. Equal content in two files means that the files overlap. One
        file may really hold equal requests, so within a file only an equal `call_id` makes a repeat.
        """
        if self.is_one_file and not call_id:
            return False
        key = hash((content, call_id))
        if key not in self._first_file_with:
            self._first_file_with[key] = self.builder.file
            return False
        if not call_id and self._first_file_with[key] == self.builder.file:
            return False
        self.left_out[LeftOut.REPEATED] += 1
        return True

    def add(self, call: Call, chain: Chain) -> None:
        """Add a call to the trace as a request whose prompt is `chain`."""
        model = model_in(call.model)
        self.builder.add(
            call.arrival,
            chain,
            call.input_tokens,
            call.output_tokens,
            duration=call.duration,
            ttft=call.ttft,
            session=call.session,
            agent=call.agent,
            kind=call.agent is not None,
            stop=call.stop,
            reported_hit_tokens=call.reported_hit_tokens,
            provider=call.provider,
            model=model,
            lifetime=call.lifetime,
            tool=call.tool,
            hint=call.hint,
            follows=call.follows,
            written_tokens=call.written_tokens,
            written_5m_tokens=call.written_5m_tokens,
            service_tier=call.service_tier,
            region=region_in_model_name(model) or call.region,
            columns=call.extra_columns,
        )

    def add_all(self, calls: CallColumns, extra_columns: dict[str, list[float]]) -> None:
        """Add many calls of the current file. They have the columns `line`, `lane` and `length` besides a Call's."""
        count = len(calls["line"])
        labels: CallColumns = {"kind": [False] * count}
        if "agent" in calls:
            labels["kind"] = [agent is not None for agent in calls["agent"]]
        if "model" in calls:
            models = {key: model_in(key) for key in set(calls["model"])}
            labels["model"] = [models[key] for key in calls["model"]]
            if any(map(region_in_model_name, models.values())):
                regions = zip(labels["model"], calls.get("region", [Region.GLOBAL] * count), strict=True)
                labels["region"] = [region_in_model_name(model) or region for model, region in regions]
        self.builder.add_all(calls | labels, extra_columns)

    def chain_of(self, namespace: Hashable, ids: np.ndarray) -> Chain:
        """Return the chain for a list of block ids. Chains in different namespaces share no block."""
        return self.interner.insert(self.namespaces[namespace], ids), len(ids)

    def declare_block_size(self, size: int | None) -> None:
        """Note the block size that a row states, if any. Raise if an earlier row stated another."""
        if size == 0:
            raise RowError("the block size is 0")
        if size and self.declared_block_size and size != self.declared_block_size:
            raise MixedBlockSizes(
                f"{self.location}: a mix of block sizes, {size} here and {self.declared_block_size} before. "
                "Keep each size in a file or a folder of its own, and name them all"
            )
        self.declared_block_size = size or self.declared_block_size

    def describe_place(self, file: int, line: int) -> str:
        """Return a place as messages give it, such as "log.jsonl, line 3"."""
        return f"{self.files[file].name}, {self.files[file].unit} {line}"

    @property
    def place(self) -> Place:
        """Return the place of the row being read."""
        return self.builder.file, self.builder.line

    @property
    def location(self) -> str:
        """Return the place of the row being read, as messages give it."""
        return self.describe_place(self.builder.file, self.builder.line)

    def warn_if_unit_assumed(self) -> None:
        """Add a caveat if the times' unit was a guess. This is for formats that fix no unit."""
        if self.clock.assumed_unit:
            self.caveats.append(
                f"The times have no unit, and are taken as {self.clock.usual_unit}: --time-unit settles it."
            )

    def resolve_block_size(self) -> int:
        """Return the size of the blocks that the chains consist of, inferring it if the log does not state it."""
        if self.chosen_block_size:
            self.notes.append(f"The source has no blocks, so they are {self.chosen_block_size} tokens (--block-size).")
            return self.chosen_block_size
        column = self.builder.column
        size, caveat = settle_block_size(
            column("input_tokens"),
            column("length"),
            declared=self.declared_block_size,
            usual=self.usual_block_size,
            asked=self.options.block_size,
            place_of=lambda request: self.describe_place(column("file")[request], column("line")[request]),
        )
        if caveat:
            self.caveats.append(caveat)
        if not self.declared_block_size:
            self.notes.append(f"The ids' block size, {size}, is inferred from lengths and id counts.")
        return size

    def file_rank(self) -> np.ndarray:
        """Return each file's position in name order, so that the order of reading changes no result."""
        return np.argsort(sorted(range(len(self.files)), key=lambda file: self.files[file].path_parts))

    def finish(self) -> Trace:
        """Return the trace of all the rows read, or raise NoRequest if they held none."""
        self.complete()
        counts = ", ".join(f"{reason.value} ({count:,})" for reason in LeftOut if (count := self.left_out[reason]))
        left_out = [f"Left out: {counts}."] if counts else []
        if not len(self.builder):
            raise NoRequest(" ".join([f"{self.trace_name}: it is {self.name}, but holds no request.", *left_out]))
        block_size = self.resolve_block_size()
        origin = self._origin()
        trace = self.builder.finish(self.lanes, block_size, origin, self.file_rank())
        _check_durations(trace, origin)
        self._check_time_unit(trace, origin)
        origin.caveats.extend(hit_gap_warnings(trace))
        origin.caveats.extend(left_out)
        return coarsen(trace, self.options.block_size)

    def _origin(self) -> Origin:
        """Return the record of where the trace came from, and of what was assumed in reading it."""
        caveats = list(self.caveats)
        if self.num_estimated_outputs:
            caveats.append(
                f"In {self.num_estimated_outputs:,} of {len(self.builder):,} requests the log has only the opening "
                "count of the output. It is estimated from the answer's text, and is too low where the model's "
                "thinking is hidden."
            )
        caveats += self.clock.caveats
        if self.synthetic:
            caveats.append(SYNTHETIC)
        left_out = {f"{reason.value}, left out": count for reason, count in self.left_out.items()}
        return Origin(
            name=self.trace_name,
            format=self.name,
            time_unit=self.clock.unit(self.trace_name),
            own_clock=self.own_clock,
            files=len(self.files),
            synthetic=self.synthetic,
            sources=[SourceLog(format=self.name, stub_output_share=self.num_estimated_outputs / len(self.builder))],
            caveats=caveats,
            notes=self.notes,
            rows=dict(self.row_counts) | left_out,
        )

    def _check_time_unit(self, trace: Trace, origin: Origin) -> None:
        """Add a caveat, or raise, if the assumed time unit makes a session's turns overlap."""
        if not self.clock.assumed_unit or not _turns_mostly_overlap(trace):
            return
        unit = self.clock.usual_unit
        problem = f"times in {unit}, most turns arrive before their predecessor could have finished"
        # Fractions of a millisecond are a second sign that the times are in seconds.
        if self.clock.has_fractions and unit == "ms":
            raise TraceError(f"{self.trace_name}: with {problem}. Give --time-unit s, or --time-unit ms")
        origin.caveats.append(f"With {problem}. If the unit is another, set --time-unit.")


def _check_durations(trace: Trace, origin: Origin) -> None:
    """Remark on requests that take no time in a replay: in a caveat if most do, and else in a note."""
    num_instant = int(np.count_nonzero((trace.duration == UNKNOWN) & (trace.output_tokens == 0)))
    if num_instant:
        remarks = origin.caveats if num_instant > len(trace) / 2 else origin.notes
        remarks.append(f"{num_instant:,} requests have neither a duration nor an output length, so they hold no pins.")


def _turns_mostly_overlap(trace: Trace) -> bool:
    """Return whether nearly all later turns arrive before the turn before them has ended."""
    previous_turn = trace.turns[0]
    overlaps = (trace.arrival < trace.end[previous_turn])[previous_turn >= 0]
    return len(overlaps) >= _MIN_TURNS_TO_JUDGE and bool(overlaps.mean() > _MAX_OVERLAPPING_SHARE)
