"""The base classes of routers and admission rules, which say when each hook is called and what it must return.

Built-in rules and users' rules follow the same contracts. `rule_views.py` describes the hooks' arguments, and
docs/rules.md is the user's guide.
"""

from collections.abc import Collection
from typing import ClassVar

from kvsim.policy.contract import CacheTier
from kvsim.policy.loader import EVICTION, Contract
from kvsim.policy.rule_views import EngineRequest, Replicas, ReplicaView


class Router:
    """Picks a replica for each request that arrives. With no hook overridden, it is round-robin.

    Each simulation gets a fresh instance. The keywords of `__init__` are the parameters in `--router name:key=value`.
    """

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView | int | None:
        """Return the replica that should serve the request, or its index.

        Return None to hold the request in the router, and send it later from `route_held`. This hook is not called
        for a request that the engine rejects.
        """
        return request.index % len(replicas)

    def route_held(
        self, held: Collection[EngineRequest], replicas: Replicas
    ) -> tuple[EngineRequest, ReplicaView | int] | float | None:
        """Return one of the `held` requests, which are in order of arrival, and the replica to send it to.

        To send nothing yet, return the time at which to be asked again. The router is also asked again after it has
        sent a request, and whenever a request is held or finishes. Return None to wait for such an event alone. That
        is an error while every replica is empty, since the event might never come.
        """

    def on_first_token(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called when a request produces its first token."""

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called when a request has produced its last token and released its blocks."""


class Admission:
    """Picks the waiting request that a replica tries to start next. With no hook overridden, it picks the earliest.

    Each replica gets a fresh instance. A preempted request restarts without the rule being asked.
    """

    watches_slots: ClassVar[bool] = True
    """Whether `choose` must be asked again whenever anything changes on the replica, such as its free slots.

    If False, an answer is reused until a request arrives, starts or finishes, or until the time that the answer
    named. That makes a simulation quicker.
    """

    shares_queue: ClassVar[bool] = False
    """Whether `choose` gets the engine's own list of waiting requests, instead of a fresh copy for each call.

    Sharing is quicker when the queue is long. The rule must then not change the list, and must copy it to keep it.
    """

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | float | None:
        """Return the request to start next, from `waiting`, which is in order of arrival.

        If that request does not fit, nothing starts in this step. To start nothing, return the time at which to be
        asked again. Return None to wait until something changes on the replica. That is an error while no request is
        running, since nothing might ever change.
        """
        return waiting[0]

    def on_arrival(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called when a request has joined the replica's queue."""

    def on_start(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called when a request has been admitted for the first time."""

    def on_finish(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called when a request has produced its last token and released its blocks.

        In a real server it is also called when a client aborts a request that has started. `output_tokens` is then 0
        if the prompt had not been computed yet.
        """

    def on_abort(self, request: EngineRequest, replica: ReplicaView) -> None:
        """Called, only in a real server, when a client aborts a request that has not started. It has left the queue.

        A rule that overrides another `on_` hook and not this one still finds the request waiting. If it chooses that
        request, it sees it start and finish at once.
        """


ROUTING = Contract(noun="router", base=Router, main_hook="route", folder="policies/routers")
ADMISSION = Contract(noun="admission rule", base=Admission, main_hook="choose", folder="policies/admission")
# The three things that a user can replace, by the name of the setting that selects each.
PARTS = {"policy": EVICTION, "router": ROUTING, "admission": ADMISSION}
# The settings that give a tier an eviction policy of its own, in place of `policy`.
TIER_POLICY_SETTINGS = {CacheTier.HOST: "host_policy", CacheTier.DISK: "disk_policy", CacheTier.POOL: "pool_policy"}
# Every setting whose value is a policy or a rule.
PART_SETTINGS = PARTS | dict.fromkeys(TIER_POLICY_SETTINGS.values(), EVICTION)
