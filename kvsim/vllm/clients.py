"""Reads what a client says about its request, and works out the request's session and agent.

All of it is untrusted. A value of the wrong type is ignored, a long one is cut, and the tables have a fixed size.
"""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from kvsim.trace.sessions import continues_session
from kvsim.vllm._mirror import Entry, Mirror
from kvsim.vllm.served_policy import HORIZON_REQUESTS

# The keys of `vllm_xargs` that are read.
AGENT_KEY = "kvsim_agent"
HINT_KEY = "kvsim_hint"
# Ids that agree in this many first characters count as one.
MAX_ID_LENGTH = 1024
# A longer hint is taken as this one, which is about 30 years.
MAX_HINT_SECONDS = 1e9
# A cache takes numbers of 32 bits. It has forgotten one long before it comes round again.
NUMBER_LIMIT = 1 << 31


class Claims(NamedTuple):
    """What a client says about a request. The ids are digests, so that their size is fixed."""

    session: bytes | None = None
    agent: bytes | None = None
    hint: float | None = None

    @classmethod
    def read(cls, session_id: object, cache_salt: str | None, xargs: Mapping[str, object] | None) -> Self:
        """Return the claims in a request's fields. Two salts never share a session, as they share no block."""
        xargs = xargs or {}
        return cls(
            session=_digest(session_id, cache_salt or ""),
            agent=_digest(xargs.get(AGENT_KEY), ""),
            hint=_hint(xargs.get(HINT_KEY)),
        )


def _hint(seconds: object) -> float | None:
    """Return a hint as a policy may see it, or None if it is no number from 0 up. NaN is none."""
    if isinstance(seconds, int | float) and not isinstance(seconds, bool) and seconds >= 0:
        return float(min(seconds, MAX_HINT_SECONDS))
    return None


def _digest(name: object, scope: str) -> bytes | None:
    """Return 16 bytes that stand for an id within a scope, or None if `name` is no id."""
    if isinstance(name, int):
        name = str(name % 2**64)
    if not isinstance(name, str) or not name:
        return None
    text = repr((scope[:MAX_ID_LENGTH], name[:MAX_ID_LENGTH]))
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


@dataclass(slots=True)
class Agent:
    """One conversation within a session."""

    number: int
    session: int
    num_requests: int = 0


class _InferredSession(NamedTuple):
    """A session that no client named, with its first prompt's blocks, and how many of those had been seen before."""

    number: int
    first_length: int
    first_shared: int


class Agents:
    """Numbers the sessions and agents that were heard from most recently."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._session_numbers = itertools.count()
        self._agent_numbers = itertools.count()
        self._session_named = lru_cache(HORIZON_REQUESTS)(self._new_session)
        self._agent_named = lru_cache(HORIZON_REQUESTS)(self._new_agent)

    def sender_of(self, entry: Entry, num_blocks: int, claims: Claims) -> Agent:
        """Return the agent that sent a request of `num_blocks`, which has just been added to the mirror."""
        if claims.session is None:
            return self._agent_named(self._infer_session(entry, num_blocks), None)
        return self._agent_named(self._session_named(claims.session), claims.agent)

    def _new_session(self, name: bytes | None) -> int:
        return next(self._session_numbers) % NUMBER_LIMIT

    def _new_agent(self, session: int, name: bytes | None) -> Agent:
        return Agent(next(self._agent_numbers) % NUMBER_LIMIT, session)

    def _infer_session(self, entry: Entry, length: int) -> int:
        """Return the session that a prompt continues, by the rule for logs, or else a new one."""
        # The index must be given this request's record before the answer says which session belongs in it.
        record: list = [length, None]
        shared, last_record = self._mirror.replace_last_user(entry, record)
        session = None
        if last_record is not None:
            last_length, last_session = last_record
            if continues_session(length, shared, last_length, last_session.first_length, last_session.first_shared):
                session = last_session
        record[1] = session or _InferredSession(self._new_session(None), length, shared)
        return record[1].number
