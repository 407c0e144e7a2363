"""Records what the benchmarks behind a timing file measured: which deployment, which phases, and at what sizes.

`kvsim plan` trusts calibrated step times only near what was measured, and keeps the formula's wide range elsewhere.
"""

from typing import TYPE_CHECKING, Annotated, Literal, Self

import msgspec

if TYPE_CHECKING:
    from kvsim.hardware.placement import Placement

Phase = Literal["prefill", "decode"]
PHASES: tuple[Phase, ...] = ("prefill", "decode")
# A benchmark counts as evidence for contexts and batches that are within this factor of its own.
NEAR = 2

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class MeasuredLayout(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The deployment that was benchmarked, with everything that a step's time depends on.

    The model is identified by its dimensions, since its name may be any path.
    """

    layers: int
    hidden_size: int
    experts: int
    weight_dtype: str
    kv_dtype: str
    gpu: str
    engine: str
    tensor_parallel_size: int
    data_parallel_size: int
    expert_parallel: bool
    speculative_tokens: int
    prefill_workers: bool

    @classmethod
    def of(cls, placement: "Placement", prefill_workers: bool) -> Self:
        """Return the description of a placement, with or without separate prefill workers."""
        return cls(
            layers=placement.shape.layers,
            hidden_size=placement.shape.hidden_size,
            experts=placement.shape.experts,
            weight_dtype=placement.weight_dtype,
            kv_dtype=placement.kv_dtype,
            gpu=placement.gpu.name,
            engine=placement.engine,
            tensor_parallel_size=placement.tensor_parallel_size,
            data_parallel_size=placement.ranks,
            expert_parallel=placement.expert_parallel,
            speculative_tokens=placement.drafts,
            prefill_workers=prefill_workers,
        )


class PhaseMeasurement(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A benchmark, or some of a log's requests, whose TTFT was mostly a prefill or whose TPOT was mostly decoding."""

    phase: Phase
    context_tokens: _Positive
    """The prompt's length for a prefill, and the context halfway through the output for a decode."""
    batch: _Positive
    """The requests that one replica decoded at once. It is 1 for a prefill."""
    measured_over_fitted: _Positive
    """The measured time divided by the time that the file predicts. Far from 1, the fit missed this benchmark."""

    @classmethod
    def rounded(cls, *, phase: Phase, context_tokens: float, batch: float, measured_over_fitted: float) -> Self:
        """Return a measurement with only as many digits as are worth writing to a file."""
        return cls(
            phase=phase,
            context_tokens=round(context_tokens),
            batch=round(batch, 1),
            measured_over_fitted=float(f"{measured_over_fitted:.3g}"),
        )


class Coverage(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The deployment and the benchmarks that a timing file was fitted to. This is the file's `measured` table."""

    layout: MeasuredLayout
    benchmarks: tuple[PhaseMeasurement, ...] = ()
    # The options that `kvsim calibrate` had, or "" for none. They are the defaults of a command that uses the file.
    model: str = ""
    gpu: str = ""
    stated_weight_dtype: str = ""
    stated_kv_dtype: str = ""

    def of_phase(self, phase: Phase) -> list[PhaseMeasurement]:
        """Return the benchmarks that measured a phase, at any size."""
        return [benchmark for benchmark in self.benchmarks if benchmark.phase == phase]

    def near(self, phase: Phase, context_tokens: float, batch: float) -> list[PhaseMeasurement]:
        """Return the benchmarks that measured a phase at about this context length and batch size."""
        return [
            benchmark
            for benchmark in self.of_phase(phase)
            if _is_near(benchmark.context_tokens, context_tokens) and _is_near(benchmark.batch, batch)
        ]

    @property
    def unmeasured_phases(self) -> list[Phase]:
        """The phases that no benchmark measured at any size."""
        return [phase for phase in PHASES if not self.of_phase(phase)]


def _is_near(measured: float, wanted: float) -> bool:
    """Return True if two sizes are within a factor of `NEAR` of each other."""
    return measured / NEAR <= wanted <= measured * NEAR
