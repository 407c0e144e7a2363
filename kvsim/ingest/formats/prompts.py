"""Builds chains from the text or token ids of logged prompts. Only hashes of them are kept, and only while reading.

The text shows what prompts share, and the log's token counts show how long they really are. The two rarely agree,
because kvsim has neither the model's tokenizer nor its chat template. So the text is first put into a tree of
*pieces* of a few tokens each. Positions in that tree are then scaled so that each prompt ends at its logged count.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import Interner, hash_blocks
from kvsim.ingest.formats._reconstruction import ChainReconstruction
from kvsim.ingest.formats.calls import Call, LoggedAnswer, LoggedPrompt
from kvsim.ingest.formats.chat import ANSWER_ROLE, BYTES_PER_TOKEN, render_answer
from kvsim.ingest.formats.counted import RECONSTRUCTED, CountedReader
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.records.row import RowError
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN, Chain
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_CHAIN_BLOCKS
from kvsim.trace.trace import UNKNOWN

APPROXIMATED = f"Tokens are approximated as {BYTES_PER_TOKEN} bytes of UTF-8 each; --tokenizer NAME counts them."
_PIECE_TOKENS = 4
# This bit marks an approximated last token that has fewer bytes than the others. A longer text would fill it up.
_PARTLY_FILLED = np.uint64(1 << 63)
# No tokenizer makes more than this many tokens for each approximated one, and no chat template adds more than this.
# If the logged count is higher still, the logged text is not the whole prompt.
_MAX_TOKENS_PER_ESTIMATE = 3
_MAX_TEMPLATE_TOKENS = 100
# Fewer tokens than this prove nothing. For example, a text this short may be the start of another by chance.
_SIGNIFICANT_TOKENS = 64


def _approximate_tokens(data: bytes) -> np.ndarray:
    """Return a token for every BYTES_PER_TOKEN bytes of a text."""
    padding = -len(data) % BYTES_PER_TOKEN
    tokens = np.frombuffer(data + bytes(padding), f"<u{BYTES_PER_TOKEN}").astype(np.uint64)
    if padding:
        tokens[-1] |= _PARTLY_FILLED
    return tokens


def _bytes_of(approximate_tokens: np.ndarray) -> bytes:
    """Return the text that `_approximate_tokens` made these tokens from."""
    return approximate_tokens.astype(f"<u{BYTES_PER_TOKEN}").tobytes().rstrip(b"\0")


class PromptTree:
    """The radix tree of all the logged prompts, whose nodes are given positions in real tokens as calls arrive.

    A node gets its position from the first whole prompt that passes through it.
    """

    def __init__(self, pieces: Interner, piece_tokens: int, calls: list[Call]) -> None:
        piece_chains = {call: call.prompt.chain for call in calls if call.prompt}
        lane, length = np.array(list(piece_chains.values()), np.int32).reshape(-1, 2).T.copy()
        lane_parent, lane_start = pieces.arrays()
        nodes = Chains(lane_parent=lane_parent, lane_start=lane_start, lane=lane, length=length).nodes()
        self.pieces = pieces
        self.piece_tokens = piece_tokens
        # Each node's parent, and the number of pieces from the root to the node's end. Node 0 is the root.
        self.parent = nodes.parent.tolist()
        self.depth = nodes.depth.tolist()
        self.end_node = dict(zip(piece_chains, nodes.of_chain.tolist(), strict=True))
        # For each node that has a position: the real tokens up to its end, and a chain that passes through it.
        self.positions: dict[int, tuple[int, Chain]] = {0: (0, EMPTY_CHAIN)}
        # For each node that any call has passed through: the latest call whose text ends there, if any.
        self.last_to_end_at: dict[int, Call | None] = {0: None}
        # The token count and the chain of each whole prompt so far, by its end node and the hash of its tail.
        self.by_text: dict[Hashable, tuple[int, Chain]] = {}
        self.num_partial_prompts = 0

    def chain_for(self, call: Call, prompt: LoggedPrompt, chains: ChainReconstruction) -> Chain:
        """Return a call's chain: from its text if that is the whole prompt, and else from its counts."""
        end_node = self.end_node[call]
        tokens = call.input_tokens
        extended_call = self._visit(end_node, call)
        earlier_tokens, earlier_chain = self.by_text.get((end_node, prompt.tail_hash), (tokens, None))
        # If equal texts have clearly unequal counts, they are only the starts of longer prompts.
        agrees_with_earlier = abs(earlier_tokens - tokens) <= tokens / 10
        is_long_enough = tokens <= _MAX_TOKENS_PER_ESTIMATE * prompt.num_tokens + _MAX_TEMPLATE_TOKENS
        if agrees_with_earlier and is_long_enough and not call.is_partial:
            if earlier_chain and earlier_tokens == tokens:
                return earlier_chain
            if chain := self._chain_from_text(call, prompt, chains):
                self.by_text[end_node, prompt.tail_hash] = tokens, chain
                earlier = chains.previous(call) or self._latest_call_above(end_node)
                if earlier and earlier.prompt and earlier.answers:
                    call.repeated_output_tokens = self._repeated_tokens(prompt, earlier.prompt, earlier.answers)
                return chain
        self.num_partial_prompts += 1
        chains.link(call, call.continues or extended_call)
        return chains.from_counts(call)

    def _visit(self, end_node: int, call: Call) -> Call | None:
        """Record a call's path through the tree. Return the earlier call whose whole text it extends, if any."""
        node = end_node
        while node not in self.last_to_end_at:
            self.last_to_end_at[node] = None
            node = self.parent[node]
        extends_enough = node != end_node and self.depth[node] * self.piece_tokens >= _SIGNIFICANT_TOKENS
        extended_call = self.last_to_end_at[node] if extends_enough else None
        self.last_to_end_at[end_node] = call
        return extended_call

    def _latest_call_above(self, node: int) -> Call | None:
        """Return the latest call with the longest text that a text ending at this node extends, if there is one."""
        while node:
            node = self.parent[node]
            if call := self.last_to_end_at[node]:
                return call
        return None

    def _repeated_tokens(self, prompt: LoggedPrompt, earlier: LoggedPrompt, answers: tuple[LoggedAnswer, ...]) -> int:
        """Return how many leading tokens of an earlier prompt's answer a prompt repeats.

        Return UNKNOWN if it repeats all that was logged. The model may have written more, which only lengths can show.
        """
        lane, num_pieces = prompt.chain
        _, start = earlier.chain
        most_tokens = 0
        for answer in answers:
            following = self.pieces.ids_between(lane, start, min(start + len(answer.pieces), num_pieces))
            differs = np.append(following != answer.pieces[: len(following)], True)
            num_equal = int(differs.argmax())
            if num_equal == len(answer.pieces):
                return UNKNOWN
            if answer.is_in_order:
                most_tokens = max(most_tokens, num_equal * self.piece_tokens - answer.num_leading_tokens)
        return most_tokens

    def _chain_from_text(self, call: Call, prompt: LoggedPrompt, chains: ChainReconstruction) -> Chain | None:
        """Return a chain that shares what the call's text shares, and give positions to the nodes that are new.

        Return None if the text turns out to be only the new turn of a conversation.
        """
        tokens = call.input_tokens
        new_nodes = []
        shared_node = self.end_node[call]
        while shared_node not in self.positions:
            new_nodes.append(shared_node)
            shared_node = self.parent[shared_node]
        shared_tokens, base = self.positions[shared_node]
        shared_tokens = min(shared_tokens, tokens)
        shared_depth = self.depth[shared_node]

        new_text_tokens = prompt.num_tokens - shared_depth * self.piece_tokens
        previous = chains.previous(call)
        if previous and shared_tokens < previous.input_tokens / 2:
            # The text does not repeat the previous prompt. The counts show whether the real prompt did.
            grew_by_new_text = tokens - previous.input_tokens >= new_text_tokens / 2
            has_unlogged_tokens = tokens - shared_tokens > 1.5 * new_text_tokens + _SIGNIFICANT_TOKENS
            if grew_by_new_text and has_unlogged_tokens:
                return None

        chain = chains.lanes.extend(base, shared_tokens // chains.block_size, math.ceil(tokens / chains.block_size))
        end_depth = self.depth[self.end_node[call]]
        # The last node stands for the text's last few bytes too, so a prompt that extends this one shares all of it.
        end_position = tokens
        if tokens == prompt.num_tokens:
            # The count is that of the logged tokens themselves, so positions need no scaling.
            end_position = max(end_depth * self.piece_tokens, shared_tokens)
        for node in new_nodes:
            offset = (end_position - shared_tokens) * (self.depth[node] - shared_depth) // (end_depth - shared_depth)
            self.positions[node] = shared_tokens + offset, chain
        return chain


class PromptReader(CountedReader):
    """The base of readers whose logs may have the text or the token ids of prompts.

    A subclass sets a call's `prompt` with `logged_prompt`, and leaves its `input_tokens` UNKNOWN if the log has no
    count.
    """

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.pieces = Interner()
        # A block must be a whole number of pieces.
        self.piece_tokens = math.gcd(_PIECE_TOKENS, options.block_size or DEFAULT_BLOCK_SIZE)
        # Whether any text was cut into tokens without a tokenizer.
        self.approximates = False

    def tokens_of(self, text: str) -> np.ndarray:
        """Return a text's tokens: those of --tokenizer, or else one for every BYTES_PER_TOKEN bytes."""
        if self.options.tokenizer:
            return np.array(self._encode(text.encode(errors="backslashreplace").decode()), np.uint64)
        self.approximates = True
        return _approximate_tokens(text.encode(errors="surrogatepass"))

    def logged_prompt(self, model: Hashable, tokens: np.ndarray) -> LoggedPrompt:
        """Add a prompt's tokens to the tree of pieces, and return what identifies the prompt."""
        if len(tokens) > MAX_CHAIN_BLOCKS * (self.options.block_size or DEFAULT_BLOCK_SIZE):
            raise RowError(f"the prompt is longer than the limit of {MAX_CHAIN_BLOCKS:,} blocks")
        num_full_tokens = len(tokens)
        if num_full_tokens and tokens[-1] >= _PARTLY_FILLED:
            num_full_tokens -= 1
        tail_start = num_full_tokens - num_full_tokens % self.piece_tokens
        pieces = hash_blocks(tokens[:tail_start], self.piece_tokens)
        chain = self.pieces.insert(self.namespaces[model], pieces), len(pieces)
        tail = tokens[tail_start:].tobytes()
        return LoggedPrompt(chain, tail_hash=hash((model, tail)), tail=tail, num_tokens=len(tokens))

    def answer_in_ids(self, prompt: LoggedPrompt, ids: np.ndarray) -> LoggedAnswer:
        """Return what identifies an answer of these token ids, after a prompt that was logged as ids too."""
        tail = np.frombuffer(prompt.tail, np.uint64)
        return self._logged_answer(np.concatenate([tail, ids]), num_leading_tokens=len(tail))

    def answer_in_text(self, prompt: LoggedPrompt, text: str, opening: str = "") -> LoggedAnswer:
        """Return what identifies an answer of this text, which the next prompt would have after `opening`."""
        tail = np.frombuffer(prompt.tail, np.uint64)
        if self.options.tokenizer:
            tokens = np.concatenate([tail, self.tokens_of(opening + text)])
        else:
            tokens = _approximate_tokens(_bytes_of(tail) + (opening + text).encode(errors="surrogatepass"))
        return self._logged_answer(tokens, num_leading_tokens=len(tail) + len(self.tokens_of(opening)))

    def answers_in_message(self, prompt: LoggedPrompt, message: object) -> tuple[LoggedAnswer, ...]:
        """Return a call's `answers`, given the message that answered a prompt from `render_chat`."""
        text, is_in_order = render_answer(message)
        if not text:
            return ()
        return (self.answer_in_text(prompt, text, ANSWER_ROLE)._replace(is_in_order=is_in_order),)

    def _logged_answer(self, tokens: np.ndarray, num_leading_tokens: int) -> LoggedAnswer:
        # The last token is never computed, and in a text it may merge with what follows.
        num_pieces = max(len(tokens) - 1, 0) // self.piece_tokens
        pieces = hash_blocks(tokens[: num_pieces * self.piece_tokens], self.piece_tokens)
        return LoggedAnswer(pieces, num_leading_tokens)

    @cached_property
    def tree(self) -> PromptTree:
        """Return the tree of the prompts. Use it only once all the calls have been read."""
        return PromptTree(self.pieces, self.piece_tokens, self.calls)

    def chain_for(self, call: Call, chains: ChainReconstruction) -> Chain:
        return self.tree.chain_for(call, call.prompt, chains) if call.prompt else chains.from_counts(call)

    def complete(self) -> None:
        """Give a length to each call that has no count, then build the chains."""
        without_count = [call for call in self.calls if call.input_tokens == UNKNOWN]
        for call in sorted(without_count, key=lambda call: call.arrival):
            previous = call.continues
            history_tokens = max(previous.input_tokens, 0) + previous.output_tokens if previous else 0
            call.input_tokens = history_tokens + (call.prompt.num_tokens if call.prompt else 0)
        if self.approximates and without_count:
            self.caveats.append(APPROXIMATED)
        elif self.approximates:
            self.caveats.append(
                "Prompt lengths are the log's own. Where two prompts part is estimated from their text."
            )
        super().complete()
        for request, call in enumerate(self.calls):
            if call.repeated_output_tokens != UNKNOWN:
                self.builder.set_optional("repeated_output_tokens", request, call.repeated_output_tokens)
        if self.calls and (num_partial := self.tree.num_partial_prompts):
            self.caveats.append(
                f"In {num_partial:,} of {len(self.calls):,} requests the logged text is not the whole prompt "
                "(a preview, only the new turn, or far short of prompt_tokens), so it cannot be used. "
                + (RECONSTRUCTED if RECONSTRUCTED not in self.caveats else "Their counts are used.")
            )

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        """Return the function that turns text into token ids, loading --tokenizer on first use."""
        name = str(self.options.tokenizer)
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise TraceError('--tokenizer needs an extra: pip install ".[tokenizer]" in the checkout') from None
        try:
            file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
            tokenizer = Tokenizer.from_file(str(file)) if file.is_file() else Tokenizer.from_pretrained(name)
        except Exception as error:
            raise TraceError(f"cannot load the tokenizer {name}: {str(error).splitlines()[0]}") from None
        tokenizer.truncation = tokenizer.padding = None
        compiled = tokenizer.compile()
        self.notes.append(f"Tokens are those of {name}, with no chat template.")
        return lambda text: compiled.encode(text, add_special_tokens=False).ids
