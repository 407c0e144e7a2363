"""Reconstructs chains for logs that have token counts and nothing else."""

from collections import Counter
from collections.abc import Hashable

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE, Reader
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN, Chain, ChainBuilder
from kvsim.trace.trace import Follows

RECONSTRUCTED = (
    "Chains are reconstructed from token counts: a prompt is taken to extend its agent's previous one, "
    "unless it shrank or was compacted."
)
# A first call that hit nearly all of its session's latest prompt is a fork of it, as a compaction call is.
_FORK_SHARE = 0.9


class Reconstruction:
    """The chains of calls that come in order of arrival."""

    def __init__(self, block_size: int, tally: Counter[str]) -> None:
        self.block_size, self.tally = block_size, tally
        self.lanes = ChainBuilder()
        self.whole_chains: dict[Call, Chain] = {}
        self._latest: dict[Hashable, Call] = {}
        self._latest_on_any_model: dict[Hashable, Call] = {}
        self._latest_of_kind: dict[Hashable, Chain] = {}

    def previous(self, call: Call) -> Call | None:
        if call.continues in self.whole_chains and call.continues and call.continues.model == call.model:
            return call.continues
        return self._latest.get((call.session, call.agent, call.model))

    def from_counts(self, call: Call) -> Chain:
        """A provider's hit count says what happened, not what could have. So it never shapes a continuing prompt.

        It is used only where nothing else is known: as the length of what a first or rewritten prompt shares.
        """
        shared, previous = max(call.reported, 0) // self.block_size, self.previous(call)
        if previous is None:
            main = self._latest.get((call.session, None, call.model))
            base = self.whole_chains[main] if main else EMPTY_CHAIN
            if not 0 < _FORK_SHARE * base[1] <= shared:
                base = self._latest_of_kind.get((call.model, call.agent is None), EMPTY_CHAIN)
                shared = shared if base[1] >= shared else 0
        else:
            base = self.whole_chains[previous]
            if previous.epoch == call.epoch and call.input_tokens >= previous.input_tokens:
                shared = base[1]
            else:
                self.tally["prompts after a compaction" if previous.epoch != call.epoch else "prompts that shrank"] += 1
        return self.lanes.extend(base, shared, call.input_tokens // self.block_size)

    def remember(self, call: Call, chain: Chain) -> None:
        """Also fills in what the call inherits from its agent's previous one."""
        whole = call.input_tokens // self.block_size
        previous = self.previous(call)
        self.whole_chains[call] = self.lanes.extend(chain, whole, whole)
        self._latest_of_kind[call.model, call.agent is None] = self.whole_chains[call]
        call.lifetime = call.lifetime or (previous.lifetime if previous else 0)
        if before := self._latest_on_any_model.get((call.session, call.agent)):
            if before.epoch < call.epoch:
                call.follows = Follows.COMPACTION
            elif before.model != call.model:
                call.follows = Follows.MODEL_CHANGE
        if call.session is not None:
            self._latest[call.session, call.agent, call.model] = call
            self._latest_on_any_model[call.session, call.agent] = call


class CountedReader(Reader):
    """A reader that fills `calls`."""

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.calls: list[Call] = []

    def chain_for(self, call: Call, chains: Reconstruction) -> Chain:
        return chains.from_counts(call)

    def check_prefixes_show(self, advice: str) -> None:
        """For a format in which a call that names no session is given one of its own."""
        if not 1 < len(self.calls) == len({call.session for call in self.calls if call.prompt is None}):
            return
        problem = f"two calls share a session, so there is no prefix information. {advice}, or log the prompts"
        # The provider's own counts still make a bill, and show what first calls share.
        if not any(call.reported > 0 for call in self.calls):
            raise TraceError(f"{self.trace_name}: no {problem}")
        self.caveats.append(f"No {problem}.")

    def complete(self) -> None:
        self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        chains = Reconstruction(self.chosen_block_size, self.rows)
        for call in sorted(self.calls, key=lambda call: (call.arrival, call.input_tokens, str(call.session))):
            chain = self.chain_for(call, chains)
            chains.remember(call, chain)
            self.builder.file, self.builder.line = call.place
            self.add(call, chain)
        self.lanes = chains.lanes
        distinct = {
            (call.arrival, call.session, call.agent, call.model, call.input_tokens, call.prompt) for call in self.calls
        }
        if twins := len(self.calls) - len(distinct):
            self.caveats.append(
                f"{twins:,} requests equal another in time, session and prompt, and are kept. If they are duplicates, "
                "a request_id would tell."
            )
        if counted := [call for call in self.calls if call.prompt is None]:
            self.caveats.append(RECONSTRUCTED)
        alone = sum(call.session is None for call in counted)
        if 1 < alone == len(self.calls) and not any(call.reported > 0 or call.continues for call in counted):
            raise TraceError(
                f"{self.trace_name}: its requests name no session, so there is no prefix information. "
                "If a column does, give --column session=NAME"
            )
        if alone:
            self.caveats.append(f"{alone:,} requests name no session, so they are not known to continue any prompt.")
