"""First come, first served: start requests in their order of arrival.

Source: vLLM's default. It is also what the base class does, so there is nothing to override.
"""

from kvsim import Admission


class FirstComeFirstServed(Admission):
    pass
