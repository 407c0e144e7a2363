"""LRU with a time to live: a block also expires once it has been idle for more than `seconds`.

Source: the prompt caches of API providers, which work this way.
"""

from kvsim import Policy, Request


class TTL(Policy):
    def __init__(self, seconds: float = 300.0) -> None:
        if seconds < 0:
            raise ValueError("seconds cannot be negative")
        self.seconds = float(seconds)

    def lifetime(self, request: Request) -> float:
        return self.seconds
