"""Groups the fit's errors by layout and by phase, and writes them into the package for `plan` and `simulate`."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import measurements
import msgspec

from kvsim.calibration.benchmark import Benchmark, Latency
from kvsim.calibration.phases import phases_measured
from kvsim.files import write_text
from kvsim.hardware.constants import Constants, fitted_constants
from kvsim.hardware.evidence import layout_groups
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time_errors import FILE_NAME, GroupErrors, StepTimeErrors, TimeErrors

# The TTFT of a shorter prompt says more about fixed delays outside the engine than about its steps.
SHORTEST_PROMPT_FOR_PREFILL = 4000

HeldOut = Callable[[Placement], Constants]


@dataclass(frozen=True)
class Ratio:
    """A measured time over the simulated one. `time` is a field of `GroupErrors`."""

    time: str
    value: float


def run_ratios(benchmark: Benchmark, simulated: Latency) -> Iterator[Ratio]:
    run = benchmark.run
    yield Ratio("decode", run.tpot_ms / simulated.tpot_ms)
    if not run.ttft_ms:
        return
    yield Ratio("ttft", run.ttft_ms / simulated.ttft_ms)
    if run.prompt.mean >= SHORTEST_PROMPT_FOR_PREFILL and "prefill" in phases_measured(benchmark, fitted_constants()):
        yield Ratio("prefill", run.ttft_ms / simulated.ttft_ms)


def probe_ratio(time: str, probe: measurements.Probe, held_out: HeldOut) -> Ratio:
    observation = probe.observation
    return Ratio(time, observation.seconds / probe.simulated_seconds(held_out(observation.placement)))


def group_errors(ratios: Iterable[Ratio]) -> GroupErrors:
    by_time = defaultdict(list)
    for ratio in ratios:
        by_time[ratio.time].append(ratio.value)
    return GroupErrors(**{time: TimeErrors.of(values) for time, values in by_time.items()})


def family(placement: Placement) -> str:
    return "experts" if placement.shape.expert_weights else "dense"


def family_ratios(
    closed_loops: Sequence[Benchmark], probes: Sequence[measurements.Probe], held_out: HeldOut
) -> dict[str, list[Ratio]]:
    """Of dense models and of mixtures of experts."""
    ratios = defaultdict(list)
    for benchmark in closed_loops:
        constants = held_out(benchmark.placement)
        steps = run_ratios(benchmark, benchmark.simulate(constants))
        ratios[family(benchmark.placement)] += [ratio for ratio in steps if ratio.time != "ttft"]
        # The TTFT that outputs quote is that of `kvsim simulate`, which delays each arrival.
        delayed = run_ratios(benchmark, measurements.with_waves_delayed(benchmark).simulate(constants))
        ratios[family(benchmark.placement)] += [ratio for ratio in delayed if ratio.time == "ttft"]
    for probe in probes:
        if probe.kind.startswith("prefill"):
            ratios[family(probe.observation.placement)].append(probe_ratio("prefill", probe, held_out))
    return ratios


def server_ratios(servers: Sequence[Benchmark], held_out: HeldOut) -> dict[str, list[Ratio]]:
    """By layout. A kind of layer is judged on the plain layouts alone, so that it is not blamed for the others."""
    ratios: dict[str, list[Ratio]] = defaultdict(list)
    for server in servers:
        layouts = layout_groups(server.placement, server.engine.prefill is not None)
        kinds = [kind for kind in ("latent", "recurrent") if kind in server.placement.shape.layer_kinds]
        for group in layouts or kinds:
            ratios[group] += run_ratios(server, server.simulate(held_out(server.placement)))
    return ratios


def long_context_ratios(
    long_prompts: Sequence[Benchmark], long_decodes: Sequence[measurements.Probe], held_out: HeldOut, fitted: Constants
) -> dict[str, list[Ratio]]:
    ratios: dict[str, list[Ratio]] = defaultdict(list)
    ratios["latent_at_long_contexts"] = [probe_ratio("decode", probe, held_out) for probe in long_decodes]
    for benchmark in long_prompts:
        kinds = benchmark.placement.shape.layer_kinds
        # No fit sees these runs.
        of_run = run_ratios(benchmark, benchmark.simulate(fitted))
        if "sparse" in kinds:
            ratios["sparse"] += of_run
        elif "recurrent" in kinds:
            # That server took over 4 s for four prompts of 1,024 tokens, so its TTFT is not the time of a prefill.
            ratios["recurrent_at_long_contexts"] += [ratio for ratio in of_run if ratio.time != "prefill"]
    return ratios


def gpus_with_only_deepseek(benchmarks: Sequence[Benchmark], held_out: HeldOut) -> dict[str, GroupErrors]:
    by_gpu = defaultdict(list)
    for benchmark in benchmarks:
        by_gpu[benchmark.placement.gpu.name].append(benchmark)
    return {
        gpu: group_errors(ratio for run in runs for ratio in run_ratios(run, run.simulate(held_out(run.placement))))
        for gpu, runs in sorted(by_gpu.items())
        if all(run.run.labels["model"] == "deepseek-r1" for run in runs)
    }


def write_errors(**parts: object) -> None:
    """Replace these fields of `StepTimeErrors` in its file. The check of `kvsim calibrate` runs apart from the fit."""
    path = measurements.ROOT / "kvsim/hardware" / FILE_NAME
    table = msgspec.toml.decode(path.read_bytes()) | msgspec.to_builtins(parts)
    errors = msgspec.convert(table, StepTimeErrors)
    groups = {f"formula.{name}": group for name, group in sorted(errors.formula.items())}
    groups |= {f'gpus_with_only_deepseek."{gpu}"': group for gpu, group in errors.gpus_with_only_deepseek.items()}
    groups["calibrated"] = errors.calibrated
    lines = [
        "# Written by scripts/fit_step_time.py. `StepTimeErrors` in step_time_errors.py explains the keys.",
        f"checked_gpus = {json.dumps(errors.checked_gpus)}",
    ]
    for heading, group in groups.items():
        lines += ["", f"[{heading}]"]
        for time, figures in msgspec.to_builtins(group).items():
            if figures:
                pairs = ", ".join(f"{key} = {round(value, 4)}" for key, value in figures.items())
                lines.append(f"{time} = {{ {pairs} }}")
    write_text(path, "\n".join(lines) + "\n")
