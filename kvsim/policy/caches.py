"""Makes caches that obey a policy, for any driver, and says where the policy went wrong if it does."""

import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from kvsim.cache._cache import Cache, Hook, Hooks
from kvsim.cache._lanes import LaneTable
from kvsim.errors import PolicyError
from kvsim.policy._gateway import Gateway, Needs, cache_view
from kvsim.policy._hooks import PolicyHooks, PythonHooks
from kvsim.policy.contract import Policy
from kvsim.policy.failure import HookFailure
from kvsim.policy.loader import PolicyFactory, overridden_hooks
from kvsim.policy.state import unpack
from kvsim.policy.views import CacheView, Leaf, Request
from kvsim.trace.trace import Trace

Result = TypeVar("Result")


@dataclass(eq=False)
class KeepingFactory(PolicyFactory):
    """Keeps what it has made, so that what those have learned can be read after the run."""

    made: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, factory: PolicyFactory) -> Self:
        return cls(factory.name, factory.source, factory.settings, factory.compiled, factory.contract)

    def make(self) -> Any:
        self.made.append(super().make())
        return self.made[-1]

    def check_repeated(self, same: bool) -> None:
        if not same:
            raise PolicyError(
                f"{self.contract.noun} {self.name}: a second run gave other results, so what it learned in the first "
                "cannot be recovered. Draw random numbers with self.cache.random() or the random module, and keep "
                "state on self"
            )


@dataclass
class CacheMaker:
    """Each cache gets a fresh copy of the policy."""

    factory: PolicyFactory
    trace: Trace
    attention_length: float
    made: list[tuple[Cache, Policy, Hooks]] = field(default_factory=list)
    packed: list[tuple[Policy, np.ndarray]] = field(default_factory=list)

    def make(self, capacity: int, seed: int, ttl: float = math.inf, lanes: LaneTable | None = None) -> Cache:
        policy = self.factory.make()
        hooks = self._hooks(policy)
        cache = Cache(capacity, hooks, seed, ttl, lanes)
        if isinstance(hooks, PolicyHooks):
            hooks.gateway = Gateway(cache, self.trace.block_size, self.attention_length, self.trace.extra_columns)
            object.__setattr__(policy, "cache", cache_view(CacheView, hooks.gateway))
        self.made.append((cache, policy, hooks))
        return cache

    def show_queues(self, needs: list[Callable[[Cache], Needs]]) -> None:
        """`needs` has an entry for each cache, in the order in which they were made."""
        for needs_of, (cache, _, hooks) in zip(needs, self.made, strict=True):
            if isinstance(hooks, PolicyHooks):
                hooks.gateway.needs = needs_of(cache)

    def _hooks(self, policy: Policy) -> Hooks:
        overridden = sum(1 << hook for hook in overridden_hooks(policy))
        if not overridden:
            return Hooks()
        if not self.factory.compiled:
            return PythonHooks(overridden, [getattr(policy, hook.name.lower()) for hook in Hook], Leaf, Request)
        native: Hooks
        native, words = self.factory.compiled.bind(policy, overridden)
        if isinstance(self.factory, KeepingFactory):
            self.packed.append((policy, words))
        return native

    def drive(self, driver: Callable[["CacheMaker"], Result], seed: int, runs_python: bool = False) -> Result:
        """Run `driver`, which makes its caches here. `runs_python` says that it runs a user's code of its own."""

        def attempt(maker: CacheMaker) -> Result:
            try:
                with _isolated(seed) if runs_python or maker.factory.runs_python else nullcontext():
                    return driver(maker)
            except (Exception, SystemExit) as error:
                for cache, policy, hooks in maker.made:
                    if isinstance(hooks, PolicyHooks) and hooks.running >= 0:
                        hook = Hook(hooks.running).name.lower()
                        raise HookFailure(error, maker.factory, policy, hook, cache.current) from None
                raise
            finally:
                # A cache and its hooks refer to each other, and may hold hundreds of megabytes.
                for cache, _, _ in maker.made:
                    cache.forget_hooks()
                for policy, words in maker.packed:
                    assert maker.factory.compiled
                    unpack(policy, maker.factory.compiled.slots, words)

        try:
            return attempt(self)
        except HookFailure as failure:
            # Compiled code has no traceback, and a bad answer has none anywhere. A second run finds the line.
            in_python = replace(self, factory=replace(self.factory, compiled=None), made=[], packed=[])
            raise PolicyError(failure.located(lambda: attempt(in_python))) from failure.error


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Seed the global generators that a policy may use, and keep its prints out of kvsim's own output."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
