"""Works out output lengths in Claude Code's logs.

A line is often written while its answer is still streaming. It then has the count with which the stream opened,
usually a few tokens, and not the final one.
"""

import math
from collections.abc import Hashable, Sequence

from kvsim.ingest.formats.calls import Call
from kvsim.ingest.formats.chat import BYTES_PER_TOKEN
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import Row

# A count is taken to be an opening count if it is under this share of what the answer's text suggests, or under the
# length of the shortest real answers.
_MIN_SHARE_OF_ESTIMATE = 0.75
_MIN_ANSWER_TOKENS = 4

# The size in bytes of each content block of an answer. The key is the block's hash, because lines may repeat a block.
BlockSizes = dict[int, int]


def block_sizes(message: Row) -> BlockSizes:
    """Return the sizes of a message's text, thinking and tool inputs."""
    sizes = {}
    for block in message.children_or_empty("content"):
        for name in ("text", "thinking", "input"):
            if content := block.value(name):
                text = str(content).encode(errors="surrogatepass")
                sizes[hash(text)] = len(text)
    return sizes


class OutputLengths:
    """Replaces opening counts with the best figure that the log offers."""

    def __init__(self) -> None:
        # The true output tokens of subagents' last calls, by session, agent and input tokens.
        self.final_counts: dict[tuple[Hashable, Hashable, int], int] = {}
        # The calls whose output length is only an estimate from their text.
        self.estimated: set[Call] = set()

    def note_subagent_result(self, row: Row, session: Hashable, agent: Hashable) -> None:
        """Keep the usage in the result that a subagent hands to its parent, which is that of its last call."""
        last_call = Call(place=(0, 0), arrival=0)
        read_usage(last_call, [row.child("toolUseResult").child("usage")])
        if last_call.output_tokens:
            self.final_counts[session, agent, last_call.input_tokens] = last_call.output_tokens

    def correct(self, call: Call, sizes: BlockSizes) -> None:
        """Raise the output tokens of a call whose lines have no stop reason, and so may predate its end."""
        if final_count := self._final_count(call):
            call.output_tokens = max(call.output_tokens, final_count)
            return
        estimate = math.ceil(sum(sizes.values()) / BYTES_PER_TOKEN)
        if call.output_tokens < max(_MIN_SHARE_OF_ESTIMATE * estimate, _MIN_ANSWER_TOKENS):
            call.output_tokens = max(call.output_tokens, estimate)
            self.estimated.add(call)

    def _final_count(self, call: Call) -> int | None:
        """Return the output tokens that a subagent's result gave for this call, or None."""
        if call.agent is None:
            return None
        # Some results do not name their agent.
        named = self.final_counts.get((call.session, call.agent, call.input_tokens))
        return named or self.final_counts.get((call.session, None, call.input_tokens))

    def match_total(self, total: int, calls: Sequence[Call]) -> None:
        """Make the calls' output tokens add up to a known total, by adjusting the estimated ones in proportion."""
        adjustable = [call for call in calls if call in self.estimated] or calls
        tokens_left = total - sum(call.output_tokens for call in calls)
        # One is added to each weight so that a call with no output gets a share too.
        weight_left = sum(call.output_tokens + 1 for call in adjustable)
        for call in adjustable:
            weight = call.output_tokens + 1
            share = tokens_left * weight // weight_left
            call.output_tokens = max(call.output_tokens + share, 0)
            tokens_left -= share
            weight_left -= weight
        self.estimated.difference_update(calls)
