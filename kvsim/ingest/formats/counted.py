"""Defines CountedReader, the base of the readers whose logs have no block ids."""

from array import array

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats._reconstruction import ChainReconstruction
from kvsim.ingest.formats.calls import Call, CallColumns
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE, Reader
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN, Chain, Numbering
from kvsim.trace.trace import UNKNOWN

RECONSTRUCTED = (
    "Chains are reconstructed from token counts: a prompt is taken to extend its agent's previous one, "
    "unless it shrank or was compacted."
)


class CountedReader(Reader):
    """Collects calls, and builds their chains in `complete`, once they can be taken in order of arrival.

    A subclass fills `calls`. If a log may have millions and needs no more than their columns, it uses `add_counted`.
    """

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.calls: list[Call] = []
        # For each request in the builder that waits for its chain: a number for its model, salt and so on.
        self.key_of_request = array("q")
        self._key_numbers = Numbering()

    def add_counted(self, calls: CallColumns, extra_columns: dict[str, list[float]]) -> None:
        """Add many calls of the current file that have only token counts. They have a column `line` too."""
        self.add_all(calls, extra_columns)
        if "model" in calls:
            self.key_of_request.extend(self._key_numbers.numbers_of(calls["model"]))
        else:
            self.key_of_request += array("q", [self._key_numbers[""]]) * len(calls["line"])

    def chain_for(self, call: Call, chains: ChainReconstruction) -> Chain:
        """Return the chain of a call that has a `prompt`."""
        return chains.from_counts(call)

    def check_has_prefix_information(self, advice: str) -> None:
        """Raise, or add a caveat, if no call has text and each is in a session of its own.

        This is for formats that make up a session for a call that names none. `advice` says how to log sessions.
        """
        sessions_without_text = {call.session for call in self.calls if call.prompt is None}
        if len(self.calls) <= 1 or len(sessions_without_text) < len(self.calls):
            return
        problem = f"two calls share a session, so there is no prefix information. {advice}, or log the prompts"
        # With the provider's hit counts the trace can still be billed, and they show what first calls share.
        if not any(call.reported_hit_tokens > 0 for call in self.calls):
            raise TraceError(f"{self.trace_name}: no {problem}")
        self.caveats.append(f"No {problem}.")

    def complete(self) -> None:
        """Add `calls` to the builder, and give a chain to every request there."""
        self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        self.calls.sort(key=lambda call: (call.arrival, call.input_tokens, str(call.session)))
        for call in self.calls:
            self.builder.file, self.builder.line = call.place
            self.add(call, EMPTY_CHAIN)
            self.key_of_request.append(self._key_numbers[call.model])
        if not self.key_of_request:
            return
        keys = np.frombuffer(self.key_of_request, np.int64)
        chains = ChainReconstruction(self.builder, keys, self.calls, self.chosen_block_size, self.row_counts)
        order = self._order_of_arrival()
        chains.build(order, lambda call: self.chain_for(call, chains))
        self.lanes = chains.lanes
        self._warn_of_duplicates(order)
        self._check_calls_without_text()

    def _order_of_arrival(self) -> np.ndarray:
        """Return the builder's rows by arrival. Ties go by length and session, so the files' order does not matter."""
        if self.calls:
            # They were sorted before they were added.
            return np.arange(len(self.calls), dtype=np.int32)
        column = self.builder.column
        order = np.argsort(column("arrival"), kind="stable").astype(np.int32)
        # Sorting by several keys is slow, and few requests need it.
        is_like_next = np.diff(column("arrival")[order]) == 0
        is_tied = np.append(is_like_next, False) | np.append(False, is_like_next)
        tied = order[is_tied]
        # A request without a session has the number -1, which indexes the last entry.
        names = [*map(str, self.builder.sessions), str(None)]
        session_rank = np.argsort(sorted(range(len(names)), key=names.__getitem__))[column("session")[tied]]
        keys = column("line")[tied], session_rank, column("input_tokens")[tied], column("arrival")[tied]
        order[is_tied] = tied[np.lexsort(keys)]
        return order

    def _warn_of_duplicates(self, order: np.ndarray) -> None:
        """Add a caveat if some calls look like duplicates, although no id proves it. `order` is that of arrival."""
        sorted_by = [self.builder.column(name) for name in ("arrival", "input_tokens", "session")]
        # The places in `order` whose request is like the next in all of these.
        positions = np.arange(len(order) - 1)
        for column in sorted_by:
            positions = positions[column[order[positions]] == column[order[positions + 1]]]
        columns = [*sorted_by, self.builder.column("agent"), np.asarray(self.key_of_request)]
        rows = np.union1d(order[positions], order[positions + 1]).tolist()
        distinct = {
            (*(column[row] for column in columns), self.calls[row].prompt if self.calls else None) for row in rows
        }
        if num_duplicates := len(rows) - len(distinct):
            self.caveats.append(
                f"{num_duplicates:,} requests equal another in time, session and prompt, and are kept. "
                "If they are duplicates, a request_id would tell."
            )

    def _check_calls_without_text(self) -> None:
        """Add caveats about the chains that rest on counts alone. Raise if nothing at all links any two calls."""
        lacks_text = np.ones(len(self.builder), bool)
        lacks_text[: len(self.calls)] = [call.prompt is None for call in self.calls]
        if lacks_text.any():
            self.caveats.append(RECONSTRUCTED)
        num_without_session = np.count_nonzero(lacks_text & (self.builder.column("session") == UNKNOWN))
        has_hits = (self.builder.column("reported_hit_tokens") > 0).any()
        has_other_links = has_hits or any(call.continues for call in self.calls)
        if 1 < num_without_session == len(self.builder) and not has_other_links:
            raise TraceError(
                f"{self.trace_name}: its requests name no session, so there is no prefix information. "
                "If a column does, give --column session=NAME"
            )
        if num_without_session:
            self.caveats.append(
                f"{num_without_session:,} requests name no session, so they are not known to continue any prompt."
            )
