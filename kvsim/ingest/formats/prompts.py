"""Turns prompts into chains. Only hashes are kept, and only while reading.

Text says what prompts share, and the log's counts say how long they are. So text goes into a tree of short pieces,
and that tree is then stretched to the counts.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import Interner, hash_blocks
from kvsim.ingest.formats.calls import Call, LoggedPrompt
from kvsim.ingest.formats.chat import BYTES_PER_TOKEN
from kvsim.ingest.formats.counted import RECONSTRUCTED, CountedReader, Reconstruction
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.records.row import RowError
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN, Chain
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_CHAIN_BLOCKS
from kvsim.trace.trace import UNKNOWN

APPROXIMATED = f"Tokens are approximated as {BYTES_PER_TOKEN} bytes of UTF-8 each; --tokenizer NAME counts them."
_PIECE_TOKENS = 4
# Marks a last token of fewer bytes than the others, which a longer text would fill.
_PART_FILLED = np.uint64(1 << 63)
# No tokenizer and chat template make more tokens of a text than this many times the estimate, and this many more.
_MOST_TOKENS = 3, 100
# A shorter text that begins another may do so by chance.
_TELLING_TOKENS = 64


class PromptTree:
    """The logged prompts. Each point in it gets its place in tokens from the first whole prompt that passes it."""

    def __init__(self, pieces: Interner, piece_tokens: int, calls: list[Call]) -> None:
        lane, length = np.array([call.prompt.chain for call in calls if call.prompt], np.int32).reshape(-1, 2).T.copy()
        nodes = Chains(*pieces.arrays(), lane, length).nodes()
        self.piece_tokens = piece_tokens
        self.parent, self.depth = nodes.parent.tolist(), nodes.depth.tolist()
        self.end_of = dict(zip((call for call in calls if call.prompt), nodes.of_chain.tolist(), strict=True))
        self.placed: dict[int, tuple[int, Chain]] = {0: (0, EMPTY_CHAIN)}
        self.last_to_end_at: dict[int, Call | None] = {0: None}
        self.same_prompt: dict[Hashable, tuple[int, Chain]] = {}
        self.partial_prompts = 0

    def chain_for(self, call: Call, prompt: LoggedPrompt, chains: Reconstruction) -> Chain:
        end, tokens = self.end_of[call], call.input_tokens
        extended = self._visit(end, call)
        same_tokens, same_chain = self.same_prompt.get((end, prompt.tail), (tokens, None))
        # Equal texts of unequal counts are the starts of longer prompts.
        is_whole = abs(same_tokens - tokens) <= tokens / 10 and not call.is_partial
        if is_whole and tokens <= _MOST_TOKENS[0] * prompt.tokens + _MOST_TOKENS[1]:
            if same_chain and same_tokens == tokens:
                return same_chain
            if chain := self._stretch(call, prompt, chains):
                self.same_prompt[end, prompt.tail] = tokens, chain
                return chain
        self.partial_prompts += 1
        call.continues = call.continues or extended
        return chains.from_counts(call)

    def _visit(self, end: int, call: Call) -> Call | None:
        """The earlier call whose whole text this one's extends, if there is one."""
        node = end
        while node not in self.last_to_end_at:
            self.last_to_end_at[node] = None
            node = self.parent[node]
        is_telling = node != end and self.depth[node] * self.piece_tokens >= _TELLING_TOKENS
        extended = self.last_to_end_at[node] if is_telling else None
        self.last_to_end_at[end] = call
        return extended

    def _stretch(self, call: Call, prompt: LoggedPrompt, chains: Reconstruction) -> Chain | None:
        """None if the text turns out to be only the new turn."""
        own, known, tokens = [], self.end_of[call], call.input_tokens
        while known not in self.placed:
            own.append(known)
            known = self.parent[known]
        shared, base = self.placed[known]
        shared, new_text = min(shared, tokens), prompt.tokens - self.depth[known] * self.piece_tokens
        if (previous := chains.previous(call)) and shared < previous.input_tokens / 2:
            growth = tokens - previous.input_tokens
            if growth >= new_text / 2 and tokens - shared > 1.5 * new_text + _TELLING_TOKENS:
                return None
        chain = chains.lanes.extend(base, shared // chains.block_size, -(-tokens // chains.block_size))
        # A count covers the text's last few bytes too, so that a prompt that extends this one shares all of it.
        end = max(self.depth[own[0]] * self.piece_tokens, shared) if own and tokens == prompt.tokens else tokens
        for node in own:
            done, whole = self.depth[node] - self.depth[known], self.depth[own[0]] - self.depth[known]
            self.placed[node] = shared + (end - shared) * done // whole, chain
        return chain


class PromptReader(CountedReader):
    """A reader of text or token ids. A call's `input_tokens` stay UNKNOWN where the log has no count."""

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.pieces = Interner()
        self.piece_tokens = math.gcd(_PIECE_TOKENS, options.block_size or DEFAULT_BLOCK_SIZE)
        self.approximates = False

    def tokens_of(self, text: str) -> np.ndarray:
        if self.options.tokenizer:
            return np.array(self._encode(text.encode(errors="backslashreplace").decode()), np.uint64)
        self.approximates = True
        data = text.encode(errors="surrogatepass")
        padding = -len(data) % BYTES_PER_TOKEN
        tokens = np.frombuffer(data + bytes(padding), f"<u{BYTES_PER_TOKEN}").astype(np.uint64)
        tokens[len(tokens) - bool(padding) :] |= _PART_FILLED
        return tokens

    def logged_prompt(self, model: Hashable, tokens: np.ndarray) -> LoggedPrompt:
        if len(tokens) > MAX_CHAIN_BLOCKS * (self.options.block_size or DEFAULT_BLOCK_SIZE):
            raise RowError(f"the prompt is longer than the limit of {MAX_CHAIN_BLOCKS:,} blocks")
        whole = len(tokens) - int(len(tokens) > 0 and tokens[-1] >= _PART_FILLED)
        whole -= whole % self.piece_tokens
        pieces = hash_blocks(tokens[:whole], self.piece_tokens)
        chain = self.pieces.insert(self.namespaces[model], pieces), len(pieces)
        return LoggedPrompt(chain, hash((model, tokens[whole:].tobytes())), len(tokens))

    @cached_property
    def tree(self) -> PromptTree:
        return PromptTree(self.pieces, self.piece_tokens, self.calls)

    def chain_for(self, call: Call, chains: Reconstruction) -> Chain:
        return self.tree.chain_for(call, call.prompt, chains) if call.prompt else chains.from_counts(call)

    def complete(self) -> None:
        uncounted = [call for call in self.calls if call.input_tokens == UNKNOWN]
        for call in sorted(uncounted, key=lambda call: call.arrival):
            before = call.continues
            history = max(before.input_tokens, 0) + before.output_tokens if before else 0
            call.input_tokens = history + (call.prompt.tokens if call.prompt else 0)
        if self.approximates and uncounted:
            self.caveats.append(APPROXIMATED)
        elif self.approximates:
            self.caveats.append(
                "Prompt lengths are the log's own. Where two prompts part is estimated from their text."
            )
        super().complete()
        if self.calls and (partial := self.tree.partial_prompts):
            self.caveats.append(
                f"In {partial:,} of {len(self.calls):,} requests the logged text is not the whole prompt (a preview, "
                "only the new turn, or far short of prompt_tokens), so it cannot be used. "
                + (RECONSTRUCTED if RECONSTRUCTED not in self.caveats else "Their counts are used.")
            )

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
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
