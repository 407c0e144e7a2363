"""The experiments of "LRU is harder to beat than the KV-cache papers suggest" and two more, a file each."""

from collections.abc import Callable

from kvsim.analysis.study.ablation import ablation
from kvsim.analysis.study.characterize import characterize
from kvsim.analysis.study.gap import gap
from kvsim.analysis.study.leaderboard import leaderboard
from kvsim.analysis.study.lifetimes import lifetimes
from kvsim.analysis.study.outcome import Outcome, Subject
from kvsim.analysis.study.validate import validate

EXPERIMENTS: dict[str, Callable[[Subject], Outcome]] = {
    "validate": validate,
    "characterize": characterize,
    "gap": gap,
    "ablation": ablation,
    "lifetimes": lifetimes,
    "leaderboard": leaderboard,
}
