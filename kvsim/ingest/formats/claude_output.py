"""Output lengths in Claude Code's logs, where a line often has only the count with which its stream opened."""

from collections.abc import Hashable, Sequence

from kvsim.ingest.formats.calls import Call
from kvsim.ingest.formats.chat import BYTES_PER_TOKEN
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import Row
from kvsim.trace.trace import UNKNOWN

# A count under this share of what the answer's text suggests, or under the shortest of answers, is not the last.
_LEAST_SHARE, _SHORTEST_ANSWER = 0.75, 4

# The bytes of an answer's blocks, each under its hash, since lines may repeat a block.
BlockSizes = dict[int, int]


def block_sizes(message: Row) -> BlockSizes:
    parts = (block.value(name) for block in message.items("content") for name in ("text", "thinking", "input"))
    return {hash(text): len(text) for text in (str(part).encode(errors="surrogatepass") for part in parts if part)}


class Outputs:
    """Finds the opening counts, and puts the best that the log has in their place."""

    def __init__(self) -> None:
        self.final_counts: dict[tuple[Hashable, Hashable, int], int] = {}
        self.estimated: set[Call] = set()

    def note_result(self, row: Row, session: Hashable, agent: Hashable) -> None:
        """The result that a subagent hands to its parent has the true usage of its last call."""
        call = Call((0, 0), 0, UNKNOWN, 0)
        read_usage(call, [row.child("toolUseResult").child("usage")])
        if call.output_tokens:
            self.final_counts[session, agent, call.input_tokens] = call.output_tokens

    def settle(self, call: Call, sizes: BlockSizes) -> None:
        """For a call whose lines have no stop reason, and so may predate its end."""
        keys = [(call.session, agent, call.input_tokens) for agent in (call.agent, None) if call.agent is not None]
        estimate = -(-sum(sizes.values()) // BYTES_PER_TOKEN)
        if final := next(filter(None, map(self.final_counts.get, keys)), None):
            call.output_tokens = max(call.output_tokens, final)
        elif call.output_tokens < max(_LEAST_SHARE * estimate, _SHORTEST_ANSWER):
            call.output_tokens = max(call.output_tokens, estimate)
            self.estimated.add(call)

    def share_out(self, total: int, calls: Sequence[Call]) -> None:
        """Make the calls' outputs sum to a known total, in proportion to their estimates."""
        unsure = [call for call in calls if call in self.estimated] or calls
        rest, weight = total - sum(call.output_tokens for call in calls), sum(call.output_tokens + 1 for call in unsure)
        for call in unsure:
            own = call.output_tokens + 1
            more = rest * own // weight
            call.output_tokens, rest, weight = max(call.output_tokens + more, 0), rest - more, weight - own
        self.estimated.difference_update(calls)
