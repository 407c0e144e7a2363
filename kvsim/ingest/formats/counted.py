"""Reconstructs which prompts share a prefix, for logs that have token counts but neither ids nor text.

An agent's prompt is taken to extend its previous prompt, unless it is shorter or follows a compaction.
"""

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
# If a subagent's first call hit this share of the main agent's latest prompt, it is a fork of that prompt. The call
# that writes a compaction's summary is one such fork.
_FORK_SHARE = 0.9


class ChainReconstruction:
    """Builds a chain for each call from the calls before it. Calls must be given in order of arrival."""

    def __init__(self, block_size: int, row_counts: Counter[str]) -> None:
        self.block_size = block_size
        self.row_counts = row_counts
        self.lanes = ChainBuilder()
        # Each call's chain without its partly filled last block, which is all that a later prompt can share.
        self.whole_chains: dict[Call, Chain] = {}
        # The latest call by session, agent and model, and by session and agent alone.
        self._latest: dict[Hashable, Call] = {}
        self._latest_on_any_model: dict[Hashable, Call] = {}
        # The latest chain in any session, by model and by whether a main agent sent it. Such calls are likely to have
        # the same system prompt.
        self._latest_of_kind: dict[Hashable, Chain] = {}

    def previous(self, call: Call) -> Call | None:
        """Return the call that this one continues: the one that the log names, or else its agent's latest."""
        if call.continues and call.continues in self.whole_chains and call.continues.model == call.model:
            return call.continues
        return self._latest.get((call.session, call.agent, call.model))

    def from_counts(self, call: Call) -> Chain:
        """Return a chain for a call of which only the token counts are known.

        The provider's hit count says what its cache held, not what the prompts share. So it is used only where nothing
        else is known: for how much a first prompt or a rewritten prompt shares with an earlier one.
        """
        reported_blocks = max(call.reported_hit_tokens, 0) // self.block_size
        previous = self.previous(call)
        if previous is None:
            base = self._base_of_first_call(call, reported_blocks)
            shared_blocks = reported_blocks
        else:
            base = self.whole_chains[previous]
            if previous.num_compactions != call.num_compactions:
                self.row_counts["prompts after a compaction"] += 1
                shared_blocks = reported_blocks
            elif call.input_tokens < previous.input_tokens:
                self.row_counts["prompts that shrank"] += 1
                shared_blocks = reported_blocks
            else:
                _, shared_blocks = base
        return self.lanes.extend(base, shared_blocks, call.input_tokens // self.block_size)

    def _base_of_first_call(self, call: Call, reported_blocks: int) -> Chain:
        """Return the earlier chain that explains the hits of an agent's first call, or the empty chain if none does."""
        if main_call := self._latest.get((call.session, None, call.model)):
            main_chain = self.whole_chains[main_call]
            _, main_blocks = main_chain
            if 0 < _FORK_SHARE * main_blocks <= reported_blocks:
                return main_chain
        similar_chain = self._latest_of_kind.get((call.model, call.agent is None), EMPTY_CHAIN)
        _, similar_blocks = similar_chain
        return similar_chain if similar_blocks >= reported_blocks else EMPTY_CHAIN

    def remember(self, call: Call, chain: Chain) -> None:
        """Record a call's chain, and set its `lifetime` and `follows` from its agent's previous call."""
        whole_blocks = call.input_tokens // self.block_size
        previous = self.previous(call)
        self.whole_chains[call] = self.lanes.extend(chain, whole_blocks, whole_blocks)
        self._latest_of_kind[call.model, call.agent is None] = self.whole_chains[call]
        if previous and not call.lifetime:
            call.lifetime = previous.lifetime
        if before := self._latest_on_any_model.get((call.session, call.agent)):
            if before.num_compactions < call.num_compactions:
                call.follows = Follows.COMPACTION
            elif before.model != call.model:
                call.follows = Follows.MODEL_CHANGE
        if call.session is not None:
            self._latest[call.session, call.agent, call.model] = call
            self._latest_on_any_model[call.session, call.agent] = call


class CountedReader(Reader):
    """The base of readers whose logs have no block ids. A subclass fills `calls`, and `complete` builds chains."""

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.calls: list[Call] = []

    def chain_for(self, call: Call, chains: ChainReconstruction) -> Chain:
        """Return the chain of a call's prompt."""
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
        """Build a chain for each of `calls` in order of arrival, and add them to the trace."""
        self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        chains = ChainReconstruction(self.chosen_block_size, self.row_counts)
        for call in sorted(self.calls, key=lambda call: (call.arrival, call.input_tokens, str(call.session))):
            chain = self.chain_for(call, chains)
            chains.remember(call, chain)
            self.builder.file, self.builder.line = call.place
            self.add(call, chain)
        self.lanes = chains.lanes
        self._warn_of_duplicates()
        self._check_calls_without_text()

    def _warn_of_duplicates(self) -> None:
        """Add a caveat if some calls look like duplicates, although no id proves it."""
        distinct = {
            (call.arrival, call.session, call.agent, call.model, call.input_tokens, call.prompt) for call in self.calls
        }
        if num_duplicates := len(self.calls) - len(distinct):
            self.caveats.append(
                f"{num_duplicates:,} requests equal another in time, session and prompt, and are kept. "
                "If they are duplicates, a request_id would tell."
            )

    def _check_calls_without_text(self) -> None:
        """Add caveats about the chains that rest on counts alone. Raise if nothing at all links any two calls."""
        without_text = [call for call in self.calls if call.prompt is None]
        if without_text:
            self.caveats.append(RECONSTRUCTED)
        num_without_session = sum(call.session is None for call in without_text)
        has_other_links = any(call.reported_hit_tokens > 0 or call.continues for call in without_text)
        if 1 < num_without_session == len(self.calls) and not has_other_links:
            raise TraceError(
                f"{self.trace_name}: its requests name no session, so there is no prefix information. "
                "If a column does, give --column session=NAME"
            )
        if num_without_session:
            self.caveats.append(
                f"{num_without_session:,} requests name no session, so they are not known to continue any prompt."
            )
