"""Decides whether a policy runs compiled, and first checks that the compiled code evicts what Python does."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvsim.errors import PolicyError
from kvsim.policy.loader import PolicyFactory, overridden_hooks
from kvsim.trace.chains import Chains

# How many requests the check covers when the user asks for compiling, and when kvsim chooses it.
CROSS_CHECK_REQUESTS = 1000
AUTOMATIC_CROSS_CHECK_REQUESTS = 250

# Simulates the first so many requests with a policy. Returns a row for each event, with the request in column 0.
CrossCheck = Callable[[PolicyFactory, int], np.ndarray]


def compiled_if_it_pays(factory: PolicyFactory, requests: int, compile: bool | None, play: CrossCheck) -> PolicyFactory:
    """Return the factory to use for a job of `requests` requests in all, with or without compiled code.

    With `compile=None` the policy's `compile_above` decides, and a policy that numba rejects stays in Python.
    """
    policy = factory.make()
    if compile is False:
        return replace(factory, compiled=None) if factory.compiled else factory
    if factory.compiled or not overridden_hooks(policy):
        return factory
    if compile is None and requests <= policy.compile_above:
        return factory
    # Importing numba is slow, so it waits until it is needed.
    from kvsim.policy.compiler import compile_policy

    num_checked = CROSS_CHECK_REQUESTS if compile else AUTOMATIC_CROSS_CHECK_REQUESTS
    try:
        compiled = replace(factory, compiled=compile_policy(policy))
    except PolicyError as error:
        if not compile:
            return factory
        # If the cause is an ordinary bug, this raises Python's message for it, which is clearer than numba's.
        play(factory, num_checked)
        raise PolicyError(f"policy {factory.name} cannot be compiled, so run it without --compile: {error}") from None
    _check_same_events(factory, compiled, play, num_checked)
    return compiled


def _check_same_events(in_python: PolicyFactory, compiled: PolicyFactory, play: CrossCheck, requests: int) -> None:
    """Raise PolicyError if the two forms of a policy behave differently on the first `requests` requests."""
    from kvsim.policy.isolation import run_isolated

    # Without isolation, the policy could remember these requests when the real job begins.
    expected = run_isolated([in_python], lambda: play(in_python, requests))
    actual = run_isolated([in_python], lambda: play(compiled, requests))
    num_events = min(len(expected), len(actual))
    differs = (expected[:num_events] != actual[:num_events]).any(axis=1)
    if differs.any():
        raise PolicyError(
            f"policy {in_python.name} evicts other blocks compiled than in Python, first at request "
            f"{expected[np.argmax(differs), 0]}. Integers that pass 64 bits are the usual cause. "
            "Run it without --compile"
        )


def pressing_capacity(chains: Chains) -> int:
    """Return a capacity that forces evictions on these chains: a third of their distinct blocks.

    At the job's own capacity, the first few requests might evict nothing, and a cross-check would test nothing.
    """
    distinct_blocks = int((chains.length - chains.reuse.seen_blocks).sum())
    return max(distinct_blocks // 3, 1)
