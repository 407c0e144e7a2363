"""Infers sessions from continued prefixes, for traces that name none."""

import numpy as np

from kvsim.trace.chains import Chains


def continues_session(length: int, shared: int, last_length: int, first_length: int, first_shared: int) -> bool:
    """Return whether a prompt of `length` blocks, of which `shared` were seen before, continues a session.

    It can continue only the session of the request that last used its deepest known block, which had `last_length`
    blocks. It does so if it extends that request's whole chain. It also does if it shares more than the `first_length`
    blocks of that session's first prompt, as when an agent rewrites the end of its history. Either way, it must share
    more than the `first_shared` blocks that the session's first request found in the cache already. That keeps a
    common system prompt from joining strangers.
    """
    extends_it = shared == last_length and (length > shared or first_shared > 0)
    return shared > first_shared and (extends_it or shared > first_length)


def infer_sessions(chains: Chains) -> np.ndarray:
    """Return a session number for each of `chains`, which are in replay order. Only earlier requests are used."""
    reuse = chains.reuse
    lengths = chains.length.tolist()
    shared_blocks = reuse.seen_blocks.tolist()
    last_users = reuse.deepest(reuse.earlier, -1).tolist()
    session_of: list[int] = []
    # By session: the blocks of its first request, and how many of those had been seen before.
    first_length: list[int] = []
    first_shared: list[int] = []
    for length, shared, last_user in zip(lengths, shared_blocks, last_users, strict=True):
        if last_user >= 0:
            session = session_of[last_user]
            if continues_session(length, shared, lengths[last_user], first_length[session], first_shared[session]):
                session_of.append(session)
                continue
        session_of.append(len(first_length))
        first_length.append(length)
        first_shared.append(shared)
    return np.array(session_of, np.int32)
