"""Makes numpy record types whose fields can be used as attributes, both in Python and in compiled code."""

from operator import itemgetter
from typing import Any

import numpy as np


def record_type(fields: list[Any]) -> np.dtype:
    """Return a dtype with these fields. It acts like one of `np.record`, but is several times quicker in Python."""

    def attribute(name: str) -> property:
        return property(itemgetter(name), lambda record, value: record.__setitem__(name, value))

    attributes = {name: attribute(name) for name, *_ in fields}
    record_class = type("Record", (np.void,), attributes)
    return np.dtype((record_class, fields))
