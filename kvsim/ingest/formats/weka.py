"""Reads WEKA's and AgentX's traces.

Each JSON object is a whole session, with its own clock and usually its own block ids. Its list of `requests` may
hold subagents, each with a list of its own.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kvsim.ingest.formats.calls import provider_of, stop_named
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import Row, RowError
from kvsim.trace.builder import Chain
from kvsim.trace.trace import UNKNOWN

_DEFAULT_BLOCK_SIZE = 64


@dataclass(slots=True, kw_only=True)
class _Call:
    """One request of a session. Times are in microseconds."""

    # The start of each subagent that the request is nested in, from the outermost, and then its own time.
    times: tuple[int, ...]
    # The index of each of those subagents in its parent's list. It is empty for the main agent.
    agent: tuple[int, ...]
    chain: Chain
    input_tokens: int
    output_tokens: int
    duration: int
    ttft: int
    stop: int
    model: str


class WekaReader(Reader):
    """Reads one whole session from each row."""

    name = "weka"

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("requests") and (row.has("block_size") or row.has("hash_id_scope"))

    def read(self, row: Row) -> None:
        self.own_clock = True
        scope = row.label("hash_id_scope", "local").lower()
        if scope not in ("local", "global"):
            raise RowError("hash_id_scope must be 'local' or 'global'")
        session_name = row.label("id", "unnamed")
        # Two rows may have the same id, and are still two sessions.
        session = (self.builder.file, self.builder.line, len(self.builder), session_name)
        self.declare_block_size(row.count("block_size", _DEFAULT_BLOCK_SIZE))
        calls = list(self._calls(row, scope=session if scope == "local" else None, times=(), agent=()))
        content = tuple((call.times, call.input_tokens, call.output_tokens) for call in calls)
        if self.is_repeat((session_name, content)):
            return
        # No field says whether a subagent's times count from its own start or from the session's. A request that is
        # earlier than its subagent's start proves the former.
        subagent_calls = [call for call in calls if call.agent]
        times_restart = any(call.times[-1] < call.times[-2] for call in subagent_calls)
        if subagent_calls:
            clock = "from 0" if times_restart else "on the session clock"
            self.row_counts[f"sessions with subagent times {clock}"] += 1
        for call in calls:
            self.builder.add(
                sum(call.times) if times_restart else call.times[-1],
                call.chain,
                call.input_tokens,
                call.output_tokens,
                duration=call.duration,
                ttft=call.ttft,
                session=session,
                agent=call.agent,
                kind=bool(call.agent),
                stop=call.stop,
                provider=provider_of(call.model),
                model=call.model,
            )

    def _calls(self, group: Row, scope: Hashable, times: tuple[int, ...], agent: tuple[int, ...]) -> Iterator[_Call]:
        """Yield the requests of a session or a subagent, with those of the subagents inside it.

        Equal ids are the same block only within one `scope`. `times` and `agent` are those of the group itself.
        """
        for index, entry in enumerate(group.children("requests")):
            try:
                entry_times = (*times, duration_of(entry, "t", self.options.time_unit or "s"))
                if entry.label("type").lower() == "subagent":
                    yield from self._calls(entry, scope, entry_times, (*agent, index))
                    continue
                model = entry.label("model")
                yield _Call(
                    times=entry_times,
                    agent=agent,
                    chain=self.chain_of((scope, model), entry.ids("hash_ids")),
                    input_tokens=entry.count("in"),
                    output_tokens=entry.count("out", 0),
                    duration=duration_of(entry, "api_time", "s", UNKNOWN),
                    ttft=duration_of(entry, "ttft", "s", UNKNOWN),
                    stop=stop_named(entry.label("stop")),
                    model=model,
                )
            except RowError as error:
                raise RowError(f"requests[{index}]: {error}") from None
