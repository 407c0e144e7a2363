"""Round-robin: with R replicas, the i-th arrival goes to replica i mod R. Rejected requests count as arrivals.

This is what the base class does, so there is nothing to override.
"""

from kvsim import Router


class RoundRobin(Router):
    pass
