"""Makes caches that follow a policy, for any driver, and reports where the policy went wrong if it does."""

import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from kvsim.cache._cache import Cache, Hook, Hooks
from kvsim.cache._lanes import LaneTable
from kvsim.errors import PolicyError
from kvsim.policy._gateway import Gateway, Needs, cache_view
from kvsim.policy._hooks import PolicyHooks, PythonHooks
from kvsim.policy.contract import CacheTier, Policy
from kvsim.policy.failure import HookFailure
from kvsim.policy.loader import PolicyFactory, overridden_hooks
from kvsim.policy.state import unpack
from kvsim.policy.views import CacheView, Leaf, Request

Result = TypeVar("Result")


@dataclass(eq=False)
class KeepingFactory(PolicyFactory):
    """A factory that keeps every instance that it makes, so that what they learned can be read afterwards."""

    made: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, factory: PolicyFactory) -> Self:
        """Return a keeping factory for the same policy."""
        return cls(factory.name, factory.source, factory.settings, factory.compiled, factory.contract)

    def make(self) -> Any:
        """Return a new instance, and keep it in `made`."""
        self.made.append(super().make())
        return self.made[-1]

    def check_repeated(self, same: bool) -> None:
        """Raise PolicyError unless repeating a simulation gave the `same` results."""
        if not same:
            raise PolicyError(
                f"{self.contract.noun} {self.name}: a second run gave other results, so what it learned in the first "
                "cannot be recovered. Draw random numbers with self.cache.random() or the random module, and keep "
                "state on self"
            )


class MadeCache(NamedTuple):
    """A cache, with the policy instance that it follows and the factory of that."""

    cache: Cache
    policy: Policy
    hooks: Hooks
    factory: PolicyFactory


class RequestLayout(Protocol):
    """What a policy's views need to know of a trace, or of a server's requests."""

    @property
    def block_size(self) -> int: ...
    @property
    def extra_columns(self) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class WithoutColumns:
    """The layout of requests that have no columns of the user's, as a server's have none."""

    block_size: int
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class CacheMaker:
    """Makes the caches of one replay or simulation, each with a fresh instance of the policy."""

    factory: PolicyFactory
    layout: RequestLayout
    attention_length: float
    """The position at which a token costs twice as much as the first, for `leaf.cost`."""
    tier_factories: dict[CacheTier, PolicyFactory] = field(default_factory=dict)
    """The policies of the tiers that do not follow `factory`."""
    made: list[MadeCache] = field(default_factory=list)
    packed: list[tuple[Policy, PolicyFactory, np.ndarray]] = field(default_factory=list)
    """The compiled policies whose state must be copied back to them at the end, and the words that hold it."""

    def make(
        self,
        capacity: int,
        seed: int,
        ttl: float = math.inf,
        lanes: LaneTable | None = None,
        tier: CacheTier = CacheTier.GPU,
    ) -> Cache:
        """Return a new cache of `capacity` slots for a tier. See `Cache` for the other arguments."""
        factory = self.tier_factories.get(tier, self.factory)
        policy = factory.make()
        hooks = self._hooks(policy, factory)
        cache = Cache(capacity, hooks, seed, ttl, lanes)
        if isinstance(hooks, PolicyHooks):
            hooks.gateway = Gateway(cache, self.layout.block_size, self.attention_length, self.layout.extra_columns)
            hooks.gateway.tier = tier
            # Plain assignment would fail if the policy is a frozen dataclass.
            object.__setattr__(policy, "cache", cache_view(CacheView, hooks.gateway))
        self.made.append(MadeCache(cache, policy, hooks, factory))
        return cache

    def show_queues(self, needs: list[Callable[[Cache], Needs]]) -> None:
        """Let each policy see its engine's waiting requests.

        `needs` has a function for each cache, in the order in which they were made.
        """
        for needs_of, made in zip(needs, self.made, strict=True):
            if isinstance(made.hooks, PolicyHooks):
                made.hooks.gateway.needs = needs_of(made.cache)

    def _hooks(self, policy: Policy, factory: PolicyFactory) -> Hooks:
        """Return the object through which a cache calls this policy."""
        overridden = sum(1 << hook for hook in overridden_hooks(policy))
        if not overridden:
            return Hooks()
        if not factory.compiled:
            return PythonHooks(overridden, [getattr(policy, hook.name.lower()) for hook in Hook], Leaf, Request)
        native: Hooks
        native, words = factory.compiled.bind(policy, overridden)
        if isinstance(factory, KeepingFactory):
            self.packed.append((policy, factory, words))
        return native

    def drive(self, driver: Callable[["CacheMaker"], Result], seed: int, runs_python: bool = False) -> Result:
        """Return `driver(self)`. If a hook fails, raise a PolicyError that names the line and the request.

        `runs_python` says that the driver also calls other code of the user's, such as a router.
        """
        try:
            return self._attempt(driver, seed, runs_python)
        except HookFailure as failure:
            in_python = replace(
                self,
                factory=replace(self.factory, compiled=None),
                tier_factories={tier: replace(factory, compiled=None) for tier, factory in self.tier_factories.items()},
                made=[],
                packed=[],
            )
            message = failure.located(lambda: in_python._attempt(driver, seed, runs_python))
            raise PolicyError(message) from failure.error

    def _attempt(self, driver: Callable[["CacheMaker"], Result], seed: int, runs_python: bool) -> Result:
        """Return `driver(self)`, turning an error inside a hook into a HookFailure."""
        factories = (self.factory, *self.tier_factories.values())
        runs_python = runs_python or any(factory.runs_python for factory in factories)
        try:
            with _seeded_and_quiet(seed) if runs_python else nullcontext():
                return driver(self)
        except (Exception, SystemExit) as error:
            for cache, policy, hooks, factory in self.made:
                if isinstance(hooks, PolicyHooks) and hooks.running >= 0:
                    hook = Hook(hooks.running).name.lower()
                    raise HookFailure(error, factory, policy, hook, cache.current) from None
            raise
        finally:
            # A cache and its hooks refer to each other, and may hold hundreds of megabytes.
            for made in self.made:
                made.cache.forget_hooks()
            for policy, factory, words in self.packed:
                assert factory.compiled
                unpack(policy, factory.compiled.slots, words)


@contextmanager
def _seeded_and_quiet(seed: int) -> Iterator[None]:
    """Seed the global generators that a policy may use, and keep its prints out of kvsim's own output."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
