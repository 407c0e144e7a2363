"""WEKA and AgentX: one object a session, with its own clock and, usually, its own ids."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from kvsim.ingest.formats.calls import provider_of, stop_named
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import Row, RowError
from kvsim.trace.builder import Chain
from kvsim.trace.trace import UNKNOWN


class _Call(NamedTuple):
    times: tuple[int, ...]  # of the subagent groups around it, and then its own
    chain: Chain
    input_tokens: int
    output_tokens: int
    duration: int
    agent: tuple[int, ...]
    stop: int
    model: str


class WekaReader(Reader):
    name = "weka"

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("requests") and (row.has("block_size") or row.has("hash_id_scope"))

    def read(self, row: Row) -> None:
        self.own_clock = True
        scope = row.label("hash_id_scope", "local").lower()
        if scope not in ("local", "global"):
            raise RowError("hash_id_scope must be 'local' or 'global'")
        session = (self.builder.file, self.builder.line, len(self.builder), row.label("id", "unnamed"))
        self.declare_block_size(row.count("block_size", 64))
        calls = list(self._calls(row, session if scope == "local" else None, (), ()))
        if self.is_repeat((session[-1], tuple((call.times, call.input_tokens, call.output_tokens) for call in calls))):
            return
        # No field says whose clock a subagent's times are on. One that precedes its group settles it.
        restarts = any(len(call.times) > 1 and call.times[-1] < call.times[-2] for call in calls)
        if any(len(call.times) > 1 for call in calls):
            self.rows[f"sessions with subagent times {'from 0' if restarts else 'on the session clock'}"] += 1
        for call in calls:
            self.builder.add(
                sum(call.times) if restarts else call.times[-1],
                call.chain,
                call.input_tokens,
                call.output_tokens,
                duration=call.duration,
                session=session,
                agent=call.agent,
                kind=bool(call.agent),
                stop=call.stop,
                provider=provider_of(call.model),
                model=call.model,
            )

    def _calls(self, group: Row, scope: Hashable, times: tuple[int, ...], agent: tuple[int, ...]) -> Iterator[_Call]:
        for index, entry in enumerate(group.children("requests")):
            try:
                own_times = (*times, duration_of(entry, "t", self.options.time_unit or "s"))
                if entry.label("type").lower() == "subagent":
                    yield from self._calls(entry, scope, own_times, (*agent, index))
                    continue
                model = entry.label("model")
                chain = self.chain_of((scope, model), entry.ids("hash_ids"))
                tokens = entry.count("in"), entry.count("out", 0)
                duration, stop = duration_of(entry, "api_time", "s", UNKNOWN), stop_named(entry.label("stop"))
                yield _Call(own_times, chain, *tokens, duration, agent, stop, model)
            except RowError as error:
                raise RowError(f"requests[{index}]: {error}") from None
