"""Writes a trace as an input file for AIPerf, which replays it against a real server.

The file is in AIPerf's dialect of Mooncake's format. A conversation's first line has a time and block ids. Each later
line has only the pause before it and the length of the new turn, which AIPerf appends to the history together with the
server's own answer. A history can thus only grow, so a prompt that was rewritten starts another conversation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvsim.errors import KvsimError
from kvsim.files import atomic_path
from kvsim.progress import progress
from kvsim.trace.trace import Trace

# A request is the next turn of a conversation if it keeps this share of the previous prompt...
_MIN_SHARE_KEPT = 0.9
# ...and if the history that AIPerf would send is at most this many times as long as the prompt on record.
_MAX_LENGTH_RATIO = 1.1


@dataclass(kw_only=True)
class _Conversation:
    name: str
    latest_request: int
    history_tokens: int
    """All that AIPerf has sent and received in it so far."""


@dataclass(kw_only=True)
class Written:
    """How near AIPerf's replay of a file comes to the trace that it was written from."""

    conversations: int = 0
    rewrites: int = 0
    """The conversations that start because an agent rewrote its prompt."""
    input_tokens: int = 0
    """The tokens of all the prompts that AIPerf will send, without a chat template."""


def write_for_aiperf(trace: Trace, path: str | Path) -> Written:
    """Write a JSON line for each request, and return what AIPerf will make of them."""
    if not str(path).lower().endswith(".jsonl"):
        raise KvsimError(f"cannot write {path}: for AIPerf, the name must end in .jsonl")
    if trace.lacks_output_lengths:
        raise KvsimError(f"{trace.label} lacks the output lengths of most requests, and AIPerf needs them")
    written = Written()
    with atomic_path(path) as scratch, scratch.open("wb") as file, progress(f"writing {path}", len(trace)) as advance:
        for line in _lines(trace, written):
            file.write(msgspec.json.encode(line) + b"\n")
            advance(1)
    return written


def _lines(trace: Trace, written: Written) -> Iterator[dict[str, object]]:
    """Yield each request's line, and count it in `written`."""
    conversation_of_agent: dict[int, _Conversation] = {}
    for request, block_ids in enumerate(trace.whole_chains.balanced().block_ids()):
        agent = int(trace.agent[request])
        # A server takes neither an empty prompt nor an empty answer.
        prompt_tokens = max(int(trace.input_tokens[request]), 1)
        output_tokens = max(int(trace.output_tokens[request]), 1)
        line: dict[str, object]
        conversation = conversation_of_agent.get(agent)
        if conversation and _is_next_turn(trace, request, conversation):
            new_tokens = max(prompt_tokens - conversation.history_tokens, 1)
            line = {"delay": round(1000 * float(trace.idle_gaps[request]))}
        else:
            if conversation:
                written.rewrites += 1
            name = f"session-{trace.session[request]}-conversation-{written.conversations}"
            conversation = _Conversation(name=name, latest_request=request, history_tokens=0)
            conversation_of_agent[agent] = conversation
            written.conversations += 1
            new_tokens = prompt_tokens
            # A partly filled block gets no id, since AIPerf refuses an id that stands for two lengths.
            line = {"timestamp": (int(trace.arrival[request]) + 500) // 1000, "hash_ids": block_ids.tolist()}
            # AIPerf passes over these fields. With them, kvsim can read the file back.
            line |= {"block_size": trace.block_size, "time_unit": "ms"}
            if trace.origin.synthetic:
                line["synthetic"] = True
        written.input_tokens += conversation.history_tokens + new_tokens
        conversation.history_tokens += new_tokens + output_tokens
        conversation.latest_request = request
        yield {"session_id": conversation.name, "input_length": new_tokens, "output_length": output_tokens, **line}


def _is_next_turn(trace: Trace, request: int, conversation: _Conversation) -> bool:
    """Return whether appending a turn to the conversation makes nearly the request's prompt."""
    chains = trace.whole_chains
    previous = conversation.latest_request
    keeps_history = chains.shared_length(previous, request) >= _MIN_SHARE_KEPT * chains.length[previous]
    longest_history = _MAX_LENGTH_RATIO * trace.input_tokens[request] + trace.block_size
    return bool(keeps_history and conversation.history_tokens <= longest_history)
