"""Reads the trace that kvsim's plug-in records inside vLLM. `vllm/recording.py` writes it."""

import base64
import binascii
from array import array
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import LeftOut
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.chains import Chains
from kvsim.trace.trace import UNKNOWN, Trace

NEWEST_VERSION = 1
# A column that takes each request's place in the order of reading through the sorting of the trace.
_ROW_COLUMN = "row"


def _block_ids(row: Row) -> np.ndarray:
    """Return the ids of the request's full blocks: its prompt's, and then its answer's."""
    try:
        return np.frombuffer(base64.b64decode(row.value("blocks", ""), validate=True), "<i8").astype(np.int64)
    except (binascii.Error, TypeError, ValueError):
        raise RowError("blocks must be 8 bytes for each block, in base64") from None


class RecordingReader(Reader):
    """Adds each request as it is read. At the end, it finds how much of each answer the agent's next prompt has."""

    name = "recording"
    usual_time_unit = "us"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.keys: set[str] = set()
        # The lanes and lengths of two chains for each request: its prompt, and its prompt with its answer.
        self.chain_lanes = array("i")
        self.chain_lengths = array("i")

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("kvsim_recording")

    def read(self, row: Row) -> None:
        if row.count("kvsim_recording") > NEWEST_VERSION:
            raise TraceError(f"{self.location}: a later version of kvsim recorded this. Upgrade kvsim to read it")
        output_tokens = row.count("output_tokens")
        if row.keyword("aborted") == "true" and not output_tokens:
            self.left_out[LeftOut.FAILED] += 1
            return
        block_size = row.count("block_size")
        self.declare_block_size(block_size)
        input_tokens = row.count("input_tokens")
        ids = _block_ids(row)
        if len(ids) < input_tokens // block_size:
            raise RowError(f"blocks has {len(ids):,} blocks, too few for {input_tokens:,} tokens")
        arrival = self.clock.read(row, "arrival_us", "us")
        duration = duration_of(row, "duration_us", "us")
        ttft = duration_of(row, "ttft_us", "us", UNKNOWN)
        reported = row.count("cached_tokens", UNKNOWN)
        session = row.label("session", None)
        agent = row.label("agent", None)
        hint = row.number("hint", None)
        key = row.label("key")
        prompt = self.chain_of(key, ids[: input_tokens // block_size])
        if self.is_repeat((arrival, prompt, duration)):
            return

        self.keys.add(key)
        for lane, length in (prompt, self.chain_of(key, ids)):
            self.chain_lanes.append(lane)
            self.chain_lengths.append(length)
        self.builder.add(
            arrival,
            prompt,
            input_tokens,
            output_tokens,
            duration=duration,
            ttft=ttft,
            session=session,
            agent=agent if session else None,
            reported_hit_tokens=reported,
            hint=hint,
            columns={_ROW_COLUMN: len(self.builder)},
        )

    def complete(self) -> None:
        if len(self.keys) > 1:
            self.caveats.append(
                f"The requests were recorded under {len(self.keys):,} keys, and what they share across keys cannot be "
                "seen. Give every server, at every start, the same KVSIM_TRACE_KEY."
            )

    def finish(self) -> Trace:
        trace = super().finish()
        return replace(trace, extra_columns={}, repeated_output_tokens=self._repeated_output_tokens(trace))

    def _repeated_output_tokens(self, trace: Trace) -> np.ndarray:
        """Return, by request, the tokens of its agent's previous answer that are in whole blocks of its prompt."""
        assert self.declared_block_size
        chains = Chains(*self.interner.arrays(), np.array(self.chain_lanes), np.array(self.chain_lengths))
        prompt = 2 * trace.extra_columns[_ROW_COLUMN].astype(np.int64)
        previous, _ = trace.turns
        repeated = np.zeros(len(trace), np.int32)
        for request in np.flatnonzero(previous >= 0):
            num_shared = chains.shared_length(prompt[request], prompt[previous[request]] + 1)
            repeated[request] = max(num_shared * self.declared_block_size - trace.input_tokens[previous[request]], 0)
        return repeated
