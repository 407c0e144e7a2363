"""The contracts of routers and admission rules, built in or not. docs/rules.md is the reference."""

import ctypes
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from kvsim.policy._gateway import ContractError
from kvsim.policy.loader import EVICTION, Contract
from kvsim.serving.rules._views import EngineRequest, Replicas, ReplicaView, RuleCaller

MOST_SECONDS_A_CALL = 10.0


class Router:
    """Picks a replica for each arrival. With nothing overridden, this is round-robin.

    Each simulation works on a fresh copy. Keywords of `__init__` are the parameters in `name:key=value`.
    """

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView | int | None:
        """One of `replicas`, or its index; or None, to hold it for `route_held`. A rejected request is never shown."""
        return request.index % len(replicas)

    def route_held(
        self, held: Collection[EngineRequest], replicas: Replicas
    ) -> tuple[EngineRequest, ReplicaView | int] | float | None:
        """One of `held`, which is in order of arrival, and its replica; or, to send nobody, a time to be asked again.

        It is also asked again after it has sent one, and whenever a request is held or finishes. None waits for just
        that, so it is no answer while every replica is empty.
        """

    def on_first_token(self, request: EngineRequest, replica: ReplicaView) -> None:
        """A request's answer has begun."""

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        """A request has had its last token, and has been released."""


class Admission:
    """Picks the waiting request that a replica tries next. With nothing overridden, this is first come, first served.

    Each replica works on a fresh copy. Preempted requests go first, without asking.
    """

    watches_slots: ClassVar[bool] = True
    """If not, an answer stands until a request arrives, starts or finishes, or until its time. That is quicker."""

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float | None:
        """One of `waiting`, which is in order of arrival; or, to start nobody, a time to be asked again.

        It is also asked again whenever anything changes on the replica. None waits for just that, so it is no
        answer while nothing runs. If the chosen request does not fit, nobody starts.
        """
        return waiting[0]

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        """A request has joined the queue."""

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        """A request has been admitted for the first time."""

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        """A request has had its last token, and has been released."""


ROUTING = Contract("router", Router, "route", "policies/routers")
ADMISSION = Contract("admission rule", Admission, "choose", "policies/admission")
# What a user can replace, by its field in `Setup`.
PARTS = {"policy": EVICTION, "router": ROUTING, "admission": ADMISSION}


class _NoAnswer(ContractError):
    def __str__(self) -> str:
        return f"one call has run for {MOST_SECONDS_A_CALL:g} s without an answer"


@contextmanager
def stopping_endless_calls(rules: Sequence[RuleCaller]) -> Iterator[None]:
    """Raise inside a rule that does not return. It counts processor time, so a debugger may stop for longer."""
    if not rules:
        yield
        return
    caller, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        calls, since = -1, 0.0
        while not done.wait(MOST_SECONDS_A_CALL / 20):
            if calls != (calls := sum(rule.calls for rule in rules)) or not calls % 2:
                since = time.process_time()
            elif time.process_time() - since > MOST_SECONDS_A_CALL:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(caller), ctypes.py_object(_NoAnswer))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
