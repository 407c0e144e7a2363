"""Decides whether a policy runs compiled, and checks the compiled code against Python first."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvsim.errors import PolicyError
from kvsim.policy.loader import PolicyFactory, overridden_hooks
from kvsim.trace.chains import Chains

CROSS_CHECK_REQUESTS = 1000
AUTOMATIC_CROSS_CHECK_REQUESTS = 250
# A driver plays the first so many requests with a policy. Its answer has a row for each event, the request first.
CrossCheck = Callable[[PolicyFactory, int], np.ndarray]


def compiled_if_it_pays(factory: PolicyFactory, requests: int, compile: bool | None, play: CrossCheck) -> PolicyFactory:
    """The factory to use for a job of `requests` in all. `compile=None` leaves it to the policy."""
    policy = factory.make()
    if compile is False:
        return replace(factory, compiled=None) if factory.compiled else factory
    if factory.compiled or not overridden_hooks(policy) or not (compile or requests > policy.compile_above):
        return factory
    from kvsim.policy.compiler import compile_policy
    from kvsim.policy.isolation import run_isolated

    checked = CROSS_CHECK_REQUESTS if compile else AUTOMATIC_CROSS_CHECK_REQUESTS
    try:
        compiled = replace(factory, compiled=compile_policy(policy))
    except PolicyError as error:
        if not compile:
            return factory
        # A plain bug deserves Python's message, not numba's.
        play(factory, checked)
        raise PolicyError(f"policy {factory.name} cannot be compiled, so run it without --compile: {error}") from None
    # Otherwise the policy could remember these requests when the job itself begins.
    expected = run_isolated([factory], lambda: play(factory, checked))
    found = run_isolated([factory], lambda: play(compiled, checked))
    if (differs := (expected[: len(found)] != found[: len(expected)]).any(axis=1)).any():
        raise PolicyError(
            f"policy {factory.name} evicts other blocks compiled than in Python, first at request "
            f"{expected[np.argmax(differs), 0]}. Integers that pass 64 bits are the usual cause. "
            "Run it without --compile"
        )
    return compiled


def pressing_capacity(chains: Chains) -> int:
    """A size at which even the start of a trace evicts; at the job's own, a cross-check might test nothing."""
    return max(int((chains.length - chains.reuse.seen_blocks).sum()) // 3, 1)
