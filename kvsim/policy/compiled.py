"""A policy's compiled code. This is apart from `compiler.py` so that holding one does not import numba."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvsim.errors import PolicyError
from kvsim.policy._hooks import NativeHooks
from kvsim.policy.contract import Policy
from kvsim.policy.state import Slots, pack

if TYPE_CHECKING:
    from numba.core.ccallback import CFunc


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The machine code of a policy class, which any instance with the same attributes can use."""

    function: "CFunc"
    """The one entry point for all the hooks."""
    slots: Slots
    """Where the code expects each attribute of `self`."""
    mentioned: set[str]
    """Every global and attribute name that the code mentions."""

    def bind(self, policy: Policy, overridden: int) -> tuple[NativeHooks, np.ndarray]:
        """Return hooks that run the code on this instance's state, and the words that hold that state."""
        slots, words = pack(policy, self.mentioned)
        if slots != self.slots:
            raise PolicyError(f"{type(policy).__name__}.__init__ does not set the same attributes every time")
        keep_alive = (self, policy, words)
        return NativeHooks(overridden, self.function.address or 0, words.ctypes.data, keep_alive), words
