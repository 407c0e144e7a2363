"""Tells AIPerf's sessions from those of other Mooncake dialects, and rebuilds their whole prompts.

In AIPerf's files a session's later rows hold only the new turn, which the client appends to the conversation so far.
Other tools write the whole prompt in every row, under the same field names. So the rows must show which it is.
"""

import math

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.reader import Reader
from kvsim.trace.builder import EMPTY_CHAIN, Chain, ChainBuilder
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_TOKENS
from kvsim.trace.trace import UNKNOWN

# A row is short if it has at most this share of the tokens of its session's first row.
_SHORT_TURN_SHARE = 0.75
# Of the rows that follow another, the share that are longer than it: under the first figure for new turns, and at
# least the second for whole prompts.
_MAX_GROWING_SHARE_OF_TURNS = 0.8
_MIN_GROWING_SHARE_OF_PROMPTS = 2 / 3


def rows_are_new_turns(reader: Reader, block_size: int, has_delays: bool) -> bool:
    """Return whether the later rows of the sessions that were read hold only new turns, and tell the user which.

    A whole prompt usually starts with the same block as its session's previous prompt. A new turn never does.
    """
    session = reader.builder.column("session")
    order = np.lexsort((reader.builder.column("arrival"), session))
    continues_session = (session[order[1:]] == session[order[:-1]]) & (session[order[1:]] != UNKNOWN)
    if not continues_session.any():
        return False
    starts_alike = _first_blocks_match(reader, order[:-1][continues_session], order[1:][continues_session], block_size)
    mostly_alike = len(starts_alike) > 0 and starts_alike.mean() >= 0.5

    if has_delays:
        are_new_turns = not mostly_alike
    elif starts_alike.any():
        are_new_turns = False
    else:
        tokens = reader.builder.column("input_tokens")[order]
        are_new_turns = _lengths_show_new_turns(reader.trace_name, tokens, continues_session)

    if are_new_turns:
        reader.caveats.append(
            "A session's later rows are taken to hold only the new turn, as in AIPerf, and are added to its "
            "earlier inputs and outputs. If they are whole prompts, give --column session=session_id."
        )
    else:
        remarks = reader.notes if mostly_alike else reader.caveats
        remarks.append(
            "Each row is taken as a whole prompt. If later rows hold only the new turn, give --format aiperf."
        )
    return are_new_turns


def _first_blocks_match(reader: Reader, earlier: np.ndarray, later: np.ndarray, block_size: int) -> np.ndarray:
    """Return whether each pair of requests starts with the same block, leaving out the pairs that cannot show it."""
    lane = reader.builder.column("lane").astype(np.int32)
    length = reader.builder.column("length").astype(np.int32)
    lane_parent, lane_start = reader.lanes.arrays()
    chains = Chains(lane_parent=lane_parent, lane_start=lane_start, lane=lane, length=length)
    first_block = chains.cut(np.minimum(length, 1)).lane
    # A partly filled first block gets another id once the prompt has grown.
    fills_first_block = reader.builder.column("input_tokens")[earlier] >= block_size
    comparable = fills_first_block & (length[earlier] > 0) & (length[later] > 0)
    matches: np.ndarray = first_block[earlier] == first_block[later]
    return matches[comparable]


def _lengths_show_new_turns(trace_name: str, tokens: np.ndarray, continues_session: np.ndarray) -> bool:
    """Return True if the lengths look like new turns and False if like whole prompts. Raise if they look like neither.

    A whole prompt is usually longer than the one before, and a new turn is far shorter than its session's first row.
    `tokens` is sorted by session and time. `continues_session` says, for each row but the first, whether it is in the
    same session as the row before.
    """
    is_first = np.append(True, ~continues_session)
    tokens_of_first = tokens[is_first][np.cumsum(is_first) - 1]
    is_short = (tokens <= _SHORT_TURN_SHARE * tokens_of_first)[1:]
    second_rows_are_short = is_short[continues_session & is_first[:-1]].mean() > 0.5
    later_rows_are_short = is_short[continues_session].mean() > 0.5
    growing_share = (np.diff(tokens) > 0)[continues_session].mean()
    if second_rows_are_short and later_rows_are_short and growing_share < _MAX_GROWING_SHARE_OF_TURNS:
        return True
    if not second_rows_are_short and growing_share >= _MIN_GROWING_SHARE_OF_PROMPTS:
        return False
    raise TraceError(
        f"{trace_name}: no row begins like the one before it in its session, and their lengths do not show "
        "why. If a later row holds only the new turn, give --format aiperf; if each is a whole prompt, "
        "--column session=session_id"
    )


def join_turns(reader: Reader, block_size: int) -> None:
    """Change each later request of a session to the whole conversation: all earlier inputs and outputs, then its own.

    The added blocks follow the session's own answers, so they are shared with no other session.
    """
    lanes = ChainBuilder(*reader.lanes.arrays())
    # These are views, so writing to them changes the requests.
    session = reader.builder.column("session")
    lane = reader.builder.column("lane")
    length = reader.builder.column("length")
    input_tokens = reader.builder.column("input_tokens")
    output_tokens = reader.builder.column("output_tokens")

    # The chain, input tokens and output tokens of each session's latest request.
    latest: dict[int, tuple[Chain, int, int]] = {}
    for request in np.argsort(reader.builder.column("arrival"), kind="stable").tolist():
        chain = int(lane[request]), int(length[request])
        if session[request] in latest or not length[request]:
            previous_chain, previous_input, previous_output = latest.get(session[request], (EMPTY_CHAIN, 0, 0))
            input_tokens[request] += previous_input + previous_output
            if input_tokens[request] > MAX_TOKENS:
                raise TraceError(f"{reader.trace_name}: a session grows past the limit of {MAX_TOKENS:,} tokens")
            num_blocks = math.ceil(input_tokens[request] / block_size)
            chain = lanes.extend(previous_chain, previous_input // block_size, num_blocks)
            lane[request], length[request] = chain
        if session[request] != UNKNOWN:
            latest[session[request]] = chain, int(input_tokens[request]), int(output_tokens[request])
    reader.lanes = lanes
