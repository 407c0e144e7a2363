"""What routers and admission rules can see: requests, replicas, and all the replicas at once.

These are protocols, so that any engine can supply them and a rule need not know which engine it runs in. The
simulator's implementations are in `kvsim.serving.rules`. docs/rules.md is the user's guide.

A view is read-only, and shows only what has already happened. It is also live: an attribute gives the value at the
moment when it is read. Times are in seconds, and sizes are in cache blocks unless the name says tokens.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol


class EngineRequest(Protocol):
    """A request that has arrived. Every hook gets the same object for it, so it can be a key of a dict."""

    @property
    def index(self) -> int:
        """The request's place in the order of arrival, counted from 0."""

    @property
    def arrival(self) -> float:
        """The time at which the request arrived."""

    @property
    def session(self) -> int:
        """The id of the request's session. An agent and its subagents share one session."""

    @property
    def agent(self) -> int:
        """The id of the agent that sent the request. Each subagent has its own."""

    @property
    def turn(self) -> int:
        """How many requests the same agent sent before this one."""

    @property
    def kind(self) -> int:
        """A number for the type of request, where the trace distinguishes types."""

    @property
    def input_tokens(self) -> int:
        """The length of the prompt, in tokens."""

    @property
    def blocks(self) -> int:
        """The number of full blocks in the prompt."""

    @property
    def hint(self) -> float | None:
        """The hint that the client sent with the request, or None if it sent none."""

    def column(self, name: str) -> float | None:
        """Return the request's value in an extra column of the trace, or None if the value is missing."""

    @property
    def started(self) -> bool:
        """Whether the engine has admitted the request. This stays true after a preemption."""

    @property
    def hit_tokens(self) -> int | None:
        """The prompt tokens that were cached when the request was first admitted, or None before then."""

    @property
    def finished(self) -> bool:
        """Whether the request has produced its last token."""

    @property
    def end(self) -> float:
        """The time at which the request finished. Reading it any earlier is an error."""

    @property
    def output_tokens(self) -> int:
        """The length of the answer, in tokens. Reading it before the request has finished is an error."""

    @property
    def stop(self) -> int:
        """Why the answer ended, as a `kvsim.Stop`. Reading it before the request has finished is an error."""

    @property
    def tool(self) -> int:
        """A number for the tool that the answer called. Reading it before the request has finished is an error."""


class PrefixRecord(Protocol):
    """A router's own estimate of what one replica has cached, kept from the prompts that it sent there.

    The record is an LRU cache of the replica's size. It is not told what the replica really evicts.
    """

    def matched(self, request: EngineRequest) -> int:
        """Return how many leading blocks of the request's prompt are in the record."""

    def add(self, request: EngineRequest) -> None:
        """Add the request's prompt to the record, evicting the least recently used blocks to make room."""


class ReplicaView(Protocol):
    """One replica of the engine, with its queue and its caches."""

    @property
    def index(self) -> int:
        """The replica's place among the router's replicas, counted from 0."""

    @property
    def now(self) -> float:
        """The current time."""

    @property
    def block_size(self) -> int:
        """The number of tokens in a block."""

    @property
    def capacity(self) -> int:
        """The number of blocks that fit in the GPU's cache."""

    @property
    def host_capacity(self) -> int:
        """The number of blocks that fit in the host tier, or 0 if there is no host tier."""

    @property
    def available(self) -> int:
        """The GPU slots that a new request could take: those that are empty or hold a block that nobody is using."""

    @property
    def waiting(self) -> int:
        """The number of requests in the queue, including preempted ones."""

    @property
    def running(self) -> int:
        """The number of running requests."""

    @property
    def load(self) -> int:
        """The number of waiting and running requests together."""

    @property
    def blocks_to_compute(self) -> int:
        """The prompt blocks still to be computed. A waiting request counts those that were not cached on arrival."""

    def matched(self, request: EngineRequest) -> int:
        """Return how many leading blocks of the request's prompt are in the GPU's cache."""

    def matched_in_host(self, request: EngineRequest) -> int:
        """Return how many leading blocks of the request's prompt are in the host tier, or 0 if there is none."""

    def matched_on_disk(self, request: EngineRequest) -> int:
        """Return how many leading blocks of the request's prompt are in the disk tier, or 0 if there is none."""

    def pinned(self, request: EngineRequest) -> int:
        """Return how many leading blocks of the request's prompt are in use by running requests."""

    def ever_sent(self, request: EngineRequest) -> int:
        """Return the longest prefix, in blocks, that the prompt shares with any prompt ever sent to this replica."""

    def active_blocks_with(self, request: EngineRequest) -> int:
        """Return the number of distinct prompt blocks of the waiting and running requests, if this one joined them."""

    def best_matched(self) -> EngineRequest | None:
        """Return the waiting request with the most blocks in the GPU's cache, or None if no request waits.

        The earliest wins a tie. This is much quicker than calling `matched` for every waiting request.
        """

    def cached_waiting(self, share: float) -> list[EngineRequest]:
        """Return the waiting requests with at least `share` of their blocks on the GPU, or that much in the host tier.

        They are in the order of the queue. This is much quicker than calling `matched` for every waiting request.
        """

    def new_record(self, tokens: float = math.inf) -> PrefixRecord:
        """Return an empty record of this replica's cache, which keeps only the first `tokens` of each prompt."""


class PerReplica(Protocol):
    """One number for each replica, indexed like the replicas.

    `+`, `-`, `*` and `/` work replica by replica, with a plain number or with another `PerReplica`. Unlike the other
    views this one is a copy: it keeps its values, and a rule may change them.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> float: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...
    def __add__(self, other: "PerReplica | float", /) -> "PerReplica": ...
    def __radd__(self, other: float, /) -> "PerReplica": ...
    def __sub__(self, other: "PerReplica | float", /) -> "PerReplica": ...
    def __rsub__(self, other: float, /) -> "PerReplica": ...
    def __mul__(self, other: "PerReplica | float", /) -> "PerReplica": ...
    def __rmul__(self, other: float, /) -> "PerReplica": ...
    def __truediv__(self, other: "PerReplica | float", /) -> "PerReplica": ...
    def __rtruediv__(self, other: float, /) -> "PerReplica": ...

    def min(self) -> float:
        """Return the smallest value."""

    def max(self) -> float:
        """Return the largest value."""

    def argmin(self) -> int:
        """Return the index of the first replica with the smallest value."""

    def argmax(self) -> int:
        """Return the index of the first replica with the largest value."""

    def at_least(self, limit: float) -> list[int]:
        """Return the indices of the replicas whose value is `limit` or more."""

    def least(self, exact: Callable[[int], float] | None = None) -> list[int]:
        """Return the indices of all the replicas that tie for the smallest value, in ascending order.

        Pass `exact` when the true cost of a replica is slow to compute. The values are then taken as lower bounds on
        `exact(index)`, which is called only for the replicas that could still have the smallest cost.
        """


class Replicas(Protocol):
    """The sequence of all the replicas behind a router.

    It also answers some of `ReplicaView`'s questions for every replica at once. In a large fleet that is far quicker
    than a loop over the replicas.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> ReplicaView: ...
    def __iter__(self) -> Iterator[ReplicaView]: ...

    @property
    def available(self) -> PerReplica:
        """The GPU slots that a new request could take on each replica."""

    @property
    def waiting(self) -> PerReplica:
        """The number of requests in each replica's queue."""

    @property
    def running(self) -> PerReplica:
        """The number of requests running on each replica."""

    @property
    def load(self) -> PerReplica:
        """The number of waiting and running requests on each replica."""

    @property
    def blocks_to_compute(self) -> PerReplica:
        """The prompt blocks that each replica has still to compute."""

    def ever_sent(self, request: EngineRequest) -> PerReplica:
        """Return, for each replica, the longest prefix of the request's prompt that was ever routed there."""

    def ever_held(self, request: EngineRequest) -> PerReplica:
        """Return `ever_sent`, extended by any answer that the replica wrote. No replica can match more than this."""

    def active_blocks_with(self, request: EngineRequest) -> PerReplica:
        """Return, for each replica, the distinct prompt blocks of its requests if this one joined them."""
