"""The simulated twin of the server that was measured, whose step times can be swapped for those of other constants."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

from kvsim.calibration.step_mix import Amount, StepMix, prefills_alone
from kvsim.errors import KvsimError
from kvsim.hardware.constants import Constants
from kvsim.hardware.coverage import Phase
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.step_time import StepTime
from kvsim.serving.config import Setup
from kvsim.serving.engine.spec import Engine
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.workload.workload import Workload


@lru_cache(16)
def step_time_of(placement: Placement, constants: Constants) -> StepTime:
    """Return the formula's step times. The benchmarks of one deployment all ask for the same."""
    return Roofline(placement, constants).step_time(source="")


@dataclass(frozen=True, kw_only=True)
class MeasuredServer:
    """A deployment, together with the requests that it was measured on."""

    scenario: Scenario

    @classmethod
    def of(cls, workload: Workload, setup: Setup, lookups: Lookups | None = None) -> Self:
        """Return the server that `setup` describes. Its requests are sent as they are, and never compacted."""
        return cls(scenario=Scenario.of(workload, replace(setup, overlong="reject"), lookups=lookups))

    @property
    def engine(self) -> Engine:
        """The engine, with the step times of the general fit."""
        return self.scenario.engine

    @property
    def placement(self) -> Placement:
        """How the model is spread over the GPUs that decode."""
        assert self.scenario.hardware.deployment
        return self.scenario.hardware.deployment.placement

    @cached_property
    def prefill_placement(self) -> Placement:
        """How the model is spread over the GPUs that compute prompts. It differs only with prefill workers."""
        setup = self.engine.entry.setup
        assert setup.tensor_parallel_size
        return self.placement.resized(setup.tensor_parallel_size, setup.data_parallel_size)

    def placement_of(self, phase: Phase) -> Placement:
        """Return the placement of the workers that run a phase."""
        return self.prefill_placement if phase == "prefill" else self.placement

    @property
    def num_decode_ranks(self) -> int:
        """The ranks that decode, over all replicas."""
        return self.engine.setup.replicas * self.engine.ranks

    @property
    def num_prefill_ranks(self) -> int:
        """The ranks that compute prompts. They are the same ranks, unless there are prefill workers."""
        return self.engine.entry.setup.replicas * self.engine.entry.ranks

    def engine_with(self, constants: Constants) -> Engine:
        """Return the engine with the step times that these constants give."""
        engine = replace(self.engine, step_time=step_time_of(self.placement, constants))
        if not engine.prefill:
            return engine
        prefill_workers = engine.prefill._replace(step_time=step_time_of(self.prefill_placement, constants))
        return replace(engine, prefill=prefill_workers)

    def prefills(self, *, prompt_tokens: Amount, cached_tokens: Amount = 0, num_prompts: float = 1) -> StepMix:
        """Return what comes before the first token of the last of some equal prompts, if the server is idle."""
        mix = prefills_alone(
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            num_prompts=num_prompts,
            token_budget=self.engine.entry.step_limits.token_budget,
            span=self.placement.shape.span,
        )
        return mix._replace(handovers=1) if self.engine.prefill else mix

    def check_requests_fit(self, where: str) -> None:
        """Raise if the simulated server would reject a request that the real one served. `where` names the file."""
        engine = self.engine
        workload = self.scenario.workload
        if not engine.rejects(workload)[workload.trace.input_tokens > 0].any():
            return
        longest = workload.tokens.max()
        opening = f"{where}: its requests reach {longest:,} tokens"
        context_limit = engine.setup.max_model_len
        if context_limit and longest > context_limit:
            raise KvsimError(f"{opening}, past the context of {context_limit:,}. Give the engine's own --max-model-len")
        cache_tokens = min(engine.rank_capacity, engine.entry.rank_capacity) * workload.trace.block_size
        raise KvsimError(
            f"{opening}, and the cache would hold {cache_tokens:,}. "
            "Give the engine's own --capacity or --gpu-memory-utilization"
        )
