"""Lists the engines, and says what each one's module must have."""

from typing import Protocol

from kvsim.launch import sglang, vllm
from kvsim.launch.service import GpuFacts, Service, WorkerGroup
from kvsim.launch.shell import ShellCommand
from kvsim.models.shape import Shape


class RealEngine(Protocol):
    """The contents of an engine's module."""

    NAME: str
    VERSION: str
    """The release that the module describes."""
    NEEDS_FULL_LAYERS_TO_DROP_TOKENS: bool
    """True if a model with only window layers keeps every token in its cache."""

    def batch_limits(self, gpu: GpuFacts, stated_token_budget: int | None = None) -> tuple[int, int]:
        """Return the defaults for the most tokens and the most requests in one step."""

    def default_memory_share(self, gpu: GpuFacts, token_budget: int, gpus_stepping_together: int) -> float:
        """Return the share of each GPU's memory that the engine uses by default."""

    def defaults_to_fp8_cache(self, shape: Shape, gpu: GpuFacts) -> bool:
        """Return whether the engine picks an fp8 cache for this model on this GPU, if it is told nothing."""

    def graph_tokens(self, gpu: GpuFacts, num_gpus: int, drafts: int) -> int:
        """Return the tokens in the largest batch of decodes for which the engine captures a CUDA graph."""

    def front_end_size(self, ranks: int) -> tuple[int, int]:
        """Return the defaults for a worker's API server processes, and the prompts that each tokenizes at once."""

    def host_keeps_copies(self, gpu: GpuFacts) -> bool:
        """Return whether host memory stores a latent cache once for each GPU, rather than once for each machine."""

    def refusal(self, service: Service) -> str:
        """Return why the engine would not start this service, and what to change. Return "" if it would start."""

    def can_set(self, setting: str, value: object) -> bool:
        """Return whether the engine's command can carry this value of one of kvsim's settings, with no plug-in."""

    def preparation(self, service: Service, group: WorkerGroup) -> list[str]:
        """Return the lines that come before a worker's command: the files that it reads, and comments."""

    def worker_command(self, service: Service, group: WorkerGroup, machine: int) -> ShellCommand:
        """Return the command for one of a worker's machines, which are numbered from 0."""


# By the values of `--engine`.
ENGINES: dict[str, RealEngine] = {"vllm": vllm, "sglang": sglang}
