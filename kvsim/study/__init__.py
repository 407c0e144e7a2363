"""The experiments that `kvsim repro` runs, each in a module of its own.

`validate`, `characterize`, `gap` and `ablation` repeat those of "LRU is harder to beat than the KV-cache papers
suggest", which this package calls the published study. The other six are kvsim's own.
"""

from collections.abc import Callable

from kvsim.study.ablation import ablation
from kvsim.study.characterize import characterize
from kvsim.study.checkpoints import checkpoints
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.study.gap import gap
from kvsim.study.hints import hints
from kvsim.study.leaderboard import leaderboard
from kvsim.study.levers import levers
from kvsim.study.lifetimes import lifetimes
from kvsim.study.tiers import tiers
from kvsim.study.validate import validate

# An experiment returns None if it does not apply to the trace.
EXPERIMENTS: dict[str, Callable[[StudyTrace], ExperimentResult | None]] = {
    "validate": validate,
    "characterize": characterize,
    "gap": gap,
    "ablation": ablation,
    "hints": hints,
    "levers": levers,
    "tiers": tiers,
    "lifetimes": lifetimes,
    "checkpoints": checkpoints,
    "leaderboard": leaderboard,
}
