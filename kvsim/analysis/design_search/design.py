"""What a search chooses between: a layout, a number of workers, an amount of host memory, and settings of levers."""

from dataclasses import dataclass, replace

from kvsim.serving.config import Setup

# Host memory is bought in this many equal steps, up to what the machines hold.
MEMORY_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One way to put a model on GPUs, which can be deployed at any size."""

    setup: Setup
    fewest_workers: int
    most_workers: int
    prefill_share: float = 0
    """The share of the workers that a search first gives to prefill. With 0, all workers are `setup.replicas`."""


@dataclass(frozen=True, kw_only=True)
class Design:
    """A layout at one size, with a setting for each lever."""

    layout: Layout
    workers: int
    prefill_share: float = 0
    memory_steps: int = 0
    pools_memory: bool = False
    """Whether the host memory is one pool for all replicas, instead of a cache for each."""
    choices: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a lever's name and one of its values. A lever that is not named stays as the layout has it."""

    def choosing(self, lever: str, value: str | None) -> "Design":
        """Return this design with that value of a lever, or with None, without the lever."""
        choices = {choice for choice in self.choices if choice[0] != lever}
        if value:
            choices.add((lever, value))
        return replace(self, choices=frozenset(choices))

    def choice(self, lever: str) -> str | None:
        return dict(self.choices).get(lever)

    def sized_setup(self) -> Setup:
        """Return the layout's set-up with this many workers, before any lever or host memory is applied."""
        if not self.prefill_share:
            return replace(self.layout.setup, replicas=self.workers)
        prefill_workers = min(max(round(self.workers * self.prefill_share), 1), self.workers - 1)
        return replace(self.layout.setup, replicas=self.workers - prefill_workers, prefill_replicas=prefill_workers)
