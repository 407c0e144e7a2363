"""Infers sessions from continued prefixes, for traces that name none."""

import numpy as np

from kvsim.trace.chains import Chains


def infer_sessions(chains: Chains) -> np.ndarray:
    """Number the sessions of `chains`, which are in replay order, using earlier requests only.

    A request can continue only the last user of its deepest known block. It does if it extends that whole
    chain, or if it shares more with it than that session's first request held, as when an agent rewrites
    the end of its history. Either way it must share more than the session found already there when it
    began, which is what keeps a common system prompt from joining strangers.
    """
    reuse = chains.reuse
    lengths = chains.length.tolist()
    session: list[int] = []
    found_there: list[int] = []
    first_length: list[int] = []
    for length, shared, earlier in zip(
        lengths, reuse.seen_blocks.tolist(), reuse.deepest(reuse.earlier, -1).tolist(), strict=True
    ):
        if earlier >= 0:
            candidate = session[earlier]
            extends = shared == lengths[earlier] and (length > shared or found_there[candidate] > 0)
            if shared > found_there[candidate] and (extends or shared > first_length[candidate]):
                session.append(candidate)
                continue
        session.append(len(found_there))
        found_there.append(shared)
        first_length.append(length)
    return np.array(session, np.int32)
