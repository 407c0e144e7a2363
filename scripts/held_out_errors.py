"""Groups the step-time formula's held-out errors, and writes them to kvsim/hardware/step_time_errors.toml.

fit_step_time.py calls this. `kvsim plan` takes its range of step times from that file, and outputs quote it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import fit_outputs
import measurements
import msgspec

from kvsim.calibration.benchmarks.phases import phases_measured
from kvsim.calibration.benchmarks.simulated import Benchmark, Latency
from kvsim.hardware.constants import Constants, fitted_constants
from kvsim.hardware.evidence import layout_groups
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time_errors import FILE_NAME, GroupErrors, StepTimeErrors, TimeErrors

# The TTFT of a shorter prompt says more about fixed delays outside the engine than about its steps.
SHORTEST_PROMPT_FOR_PREFILL = 4000

# Gives the constants for a placement, from a fit that did not see that placement's measurements.
HeldOut = Callable[[Placement], Constants]


@dataclass(frozen=True)
class Ratio:
    """A measured time divided by the simulated one."""

    time: str
    """Which time this is, as a field of `GroupErrors`: "decode", "prefill" or "ttft"."""
    value: float


def benchmark_ratios(benchmark: Benchmark, simulated: Latency) -> Iterator[Ratio]:
    """Yield a ratio for each time that a benchmark measured. Its TTFT also counts as a prefill if it mostly was one."""
    measured = benchmark.measured
    yield Ratio("decode", measured.tpot_ms / simulated.tpot_ms)
    if not measured.ttft_ms:
        return
    yield Ratio("ttft", measured.ttft_ms / simulated.ttft_ms)
    has_long_prompts = measured.prompt.mean >= SHORTEST_PROMPT_FOR_PREFILL
    if has_long_prompts and "prefill" in phases_measured(benchmark, fitted_constants()):
        yield Ratio("prefill", measured.ttft_ms / simulated.ttft_ms)


def probe_ratio(time: str, probe: measurements.Probe, held_out: HeldOut) -> Ratio:
    """Return a probe's ratio, under constants that were fitted without it."""
    observation = probe.observation
    return Ratio(time, observation.seconds / probe.simulated_seconds(held_out(observation.placement)))


def group_errors(ratios: Iterable[Ratio]) -> GroupErrors:
    """Return the summary of a group's ratios, for each time that has any."""
    by_time = defaultdict(list)
    for ratio in ratios:
        by_time[ratio.time].append(ratio.value)
    return GroupErrors(**{time: TimeErrors.of(values) for time, values in by_time.items()})


def family(placement: Placement) -> str:
    """Return the name of the group that holds either all dense models or all mixtures of experts."""
    return "experts" if placement.shape.expert_weights else "dense"


def family_ratios(
    closed_loops: Sequence[Benchmark], probes: Sequence[measurements.Probe], held_out: HeldOut
) -> dict[str, list[Ratio]]:
    """Return the ratios of the closed loops and the prefills, for dense models and for mixtures of experts."""
    ratios = defaultdict(list)
    for benchmark in closed_loops:
        constants = held_out(benchmark.placement)
        undelayed = benchmark_ratios(benchmark, benchmark.simulate(constants))
        ratios[family(benchmark.placement)] += [ratio for ratio in undelayed if ratio.time != "ttft"]
        # The TTFT that outputs quote is that of `kvsim simulate`, which delays each arrival.
        delayed = benchmark_ratios(benchmark, measurements.with_waves_delayed(benchmark).simulate(constants))
        ratios[family(benchmark.placement)] += [ratio for ratio in delayed if ratio.time == "ttft"]
    for probe in probes:
        if probe.kind.startswith("prefill"):
            ratios[family(probe.observation.placement)].append(probe_ratio("prefill", probe, held_out))
    return ratios


def server_ratios(servers: Sequence[Benchmark], held_out: HeldOut) -> dict[str, list[Ratio]]:
    """Return the servers' ratios, by layout and by kind of layer.

    A kind of layer is judged only on plain replicas, so that it is not blamed for the errors of a layout.
    """
    ratios: dict[str, list[Ratio]] = defaultdict(list)
    for benchmark in servers:
        layouts = layout_groups(benchmark.placement, benchmark.server.engine.prefill is not None)
        kinds = [kind for kind in ("latent", "recurrent") if kind in benchmark.placement.shape.layer_kinds]
        for group in layouts or kinds:
            ratios[group] += benchmark_ratios(benchmark, benchmark.simulate(held_out(benchmark.placement)))
    return ratios


def long_context_ratios(
    long_prompts: Sequence[Benchmark], long_decodes: Sequence[measurements.Probe], held_out: HeldOut, fitted: Constants
) -> dict[str, list[Ratio]]:
    """Return the ratios at long contexts, by kind of layer. `fitted` is the fit to all data."""
    ratios: dict[str, list[Ratio]] = defaultdict(list)
    ratios["latent_at_long_contexts"] = [probe_ratio("decode", probe, held_out) for probe in long_decodes]
    for benchmark in long_prompts:
        kinds = benchmark.placement.shape.layer_kinds
        # No fit sees these benchmarks, so they are held out already.
        new_ratios = benchmark_ratios(benchmark, benchmark.simulate(fitted))
        if "sparse" in kinds:
            ratios["sparse"] += new_ratios
        elif "recurrent" in kinds:
            # That server took over 4 s for four prompts of 1,024 tokens, so its TTFT is not the time of a prefill.
            ratios["recurrent_at_long_contexts"] += [ratio for ratio in new_ratios if ratio.time != "prefill"]
    return ratios


def gpus_with_only_deepseek(benchmarks: Sequence[Benchmark], held_out: HeldOut) -> dict[str, GroupErrors]:
    """Return the errors on each GPU on which no model but DeepSeek R1 was measured, by the GPU's name."""
    by_gpu = defaultdict(list)
    for benchmark in benchmarks:
        by_gpu[benchmark.placement.gpu.name].append(benchmark)
    errors = {}
    for gpu, gpu_benchmarks in sorted(by_gpu.items()):
        if any(benchmark.measured.labels["model"] != "deepseek-r1" for benchmark in gpu_benchmarks):
            continue
        ratios: list[Ratio] = []
        for benchmark in gpu_benchmarks:
            ratios += benchmark_ratios(benchmark, benchmark.simulate(held_out(benchmark.placement)))
        errors[gpu] = group_errors(ratios)
    return errors


def write_errors(**fields: object) -> None:
    """Replace some fields of `StepTimeErrors` in its file. The others stay, since a separate command writes them."""
    path = fit_outputs.PACKAGE_FOLDER / FILE_NAME
    table = msgspec.toml.decode(path.read_bytes()) | msgspec.to_builtins(fields)
    errors = msgspec.convert(table, StepTimeErrors)
    groups = {f"formula.{name}": group for name, group in sorted(errors.formula.items())}
    groups |= {f'gpus_with_only_deepseek."{gpu}"': group for gpu, group in errors.gpus_with_only_deepseek.items()}
    groups["calibrated"] = errors.calibrated
    groups["real_agents"] = errors.real_agents
    lines = [f"checked_gpus = {json.dumps(errors.checked_gpus)}"]
    for heading, group in groups.items():
        lines += ["", f"[{heading}]"]
        for time, figures in msgspec.to_builtins(group).items():
            if figures:
                pairs = ", ".join(f"{key} = {round(value, 4)}" for key, value in figures.items())
                lines.append(f"{time} = {{ {pairs} }}")
    fit_outputs.write_toml(FILE_NAME, lines, script="fit_step_time.py", class_name="StepTimeErrors")
