"""Names for the types that the public functions take. Only type checkers and editors need to import this module."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from kvsim.ingest.load import TraceSource
from kvsim.policy.contract import Policy
from kvsim.policy.rule_contracts import Admission, Router

# One trace, or several files that are read as one. None stands for the built-in synthetic workload.
Sources: TypeAlias = "TraceSource | list[TraceSource] | tuple[TraceSource, ...] | None"

# An eviction policy, a router or an admission rule: a name, a path, a class, a function or an instance.
Part: TypeAlias = str | os.PathLike[str] | Callable[..., object] | Policy | Router | Admission

# One of those, several, or a dict that gives each a name.
Parts: TypeAlias = Part | Iterable[Part] | Mapping[str, Part]

# A file to write, or None to write nothing.
Output: TypeAlias = str | Path | None

# A saved copy of a server's /metrics, or an earlier and a later one.
Scrapes: TypeAlias = str | Path | Sequence[str | Path] | None
