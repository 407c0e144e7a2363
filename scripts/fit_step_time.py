"""Fits the step time's constants, and prints their errors on models and GPUs that a fit did not see."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import eq
from pathlib import Path

import click
import measurements
import msgspec
import numpy as np

from kvsim.analysis.calibration.benchmark import Benchmark
from kvsim.analysis.calibration.fitting import Observation, fit_constants
from kvsim.analysis.calibration.held_out import Errors, check_fit
from kvsim.analysis.calibration.runs import LABELS
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Constants
from kvsim.parallel import parallel_map
from kvsim.report.table import TextTable
from kvsim.text import Numeral

# Round guesses, which the data are free to move: by a factor of e at little cost.
START = Constants(
    weight_read_efficiency=0.8,
    kv_read_efficiency=0.8,
    matmul_efficiency=0.65,
    attention_efficiency=0.55,
    peak_exponent=0.1,
    idle_queries=100,
    expert_efficiency=0.6,
    expert_exponent=0.9,
    link_efficiency=0.6,
    activation_passes=20,
    layer_us=40,
    expert_layer_us=20,
    all_reduce_us=5,
    launch_us=500,
    request_us=10,
    exchange_us=60,
    front_us=15_000,
    front_token_us=2,
)
NOISE = 0.1
FEWEST_RUNS_TO_CALIBRATE = 8
ABOUT_LONG_CONTEXTS = (
    "The long prompts ran on eight H200s. GLM-5 drafted one token, and MiniMax and DeepSeek R1 had expert parallelism, "
    "neither of which is simulated here. Qwen3.5's measured TTFT is over 4 s even for 1,024 tokens."
)

HeldOut = Callable[[Placement], Constants]


def fit(observations: Sequence[Observation]) -> Constants:
    found = fit_constants(observations, START, dict.fromkeys(START.__struct_fields__, 1.0), NOISE)
    return Constants(*(float(f"{value:.3g}") for value in msgspec.structs.astuple(found)))


def leaving_out(observations: Sequence[Observation], shares: Callable[[Iterable[bool]], bool]) -> HeldOut:
    """With `all`, a fit does not see this model on this GPU. With `any`, it sees neither of them anywhere."""

    @cache
    def without(pair: tuple[int, str]) -> Constants:
        return fit([each for each in observations if not shares(map(eq, measurements.pair_of(each.placement), pair))])

    return lambda placement: without(measurements.pair_of(placement))


def error_table(heading: str, ratios: dict[str, list[float]]) -> str:
    """From ratios of simulated to measured."""
    rows = []
    for name, found in ratios.items():
        errors = Errors.of(found)
        figures = f"{len(found):,}", f"{errors.median:.1%}", f"{errors.p90:.0%}", f"{np.median(found) - 1:+z.0%}"
        rows.append([name, *map(Numeral, figures)])
    return TextTable([heading, "rows", "median error", "90th percentile", "bias"], rows).markdown()


def kind_of(benchmark: Benchmark) -> str:
    return "mixtures of experts" if benchmark.placement.shape.expert_weights else "dense"


def held_out_tables(benchmarks: list[Benchmark], probes: list[measurements.Probe], held_out: HeldOut) -> list[str]:
    overall, by_pair = defaultdict(list), defaultdict(list)
    for each in benchmarks:
        run, simulated = each.run, each.simulate(held_out(each.placement))
        overall[f"TPOT, {kind_of(each)}"].append(simulated.tpot_ms / run.tpot_ms)
        if run.ttft_ms:
            overall["TTFT of the same runs"].append(simulated.ttft_ms / run.ttft_ms)
        by_pair[f"{run.labels['model']}, {each.placement.gpu.name}"].append(simulated.tpot_ms / run.tpot_ms)
    overall = defaultdict(list, sorted(overall.items()))
    for probe in sorted(probes, key=lambda probe: probe.kind, reverse=True):
        observation = probe.observation
        overall[probe.kind].append(probe.simulated_seconds(held_out(observation.placement)) / observation.seconds)
    return [error_table("time", overall), error_table("TPOT of the pair left out", by_pair)]


def request_log_table(folder: Path, held_out: HeldOut) -> str:
    rows = []
    for log in measurements.request_logs(folder):
        pairs = zip(*map(measurements.summary, (log.simulated(held_out(log.placement)), log.rows)), strict=True)
        cells = (
            f"{ours:,.{digits}f} ({ours / theirs - 1:+.0%})"
            for (ours, theirs), digits in zip(pairs, (1, 1, 0), strict=True)
        )
        rows.append([log.name, *cells])
    return TextTable(["simulated (error)", "mean TPOT, ms", "mean TTFT, s", "output tokens a second"], rows).markdown()


def deployments(benchmarks: list[Benchmark]) -> list[list[Benchmark]]:
    groups = defaultdict(list)
    for each in benchmarks:
        groups[tuple(map(each.run.labels.get, LABELS))].append(each)
    return [group for group in groups.values() if len(group) >= FEWEST_RUNS_TO_CALIBRATE]


def calibration_table(benchmarks: list[Benchmark]) -> str:
    groups, medians = deployments(benchmarks), []
    ratios: dict[str, list[float]] = defaultdict(list)
    for group, checked in zip(groups, parallel_map(check_fit, groups, None, "Calibrating"), strict=True):
        runs = [(each.run, each.held_out) for each in checked if each.held_out]
        tpot = [simulated.tpot_ms / run.tpot_ms for run, simulated in runs]
        ratios[f"TPOT, {kind_of(group[0])}"] += tpot
        ratios["TTFT"] += [simulated.ttft_ms / run.ttft_ms for run, simulated in runs if run.ttft_ms]
        medians.append((Errors.of(tpot).median, ", ".join(group[0].run.labels.values())))
    misses = [f"- {median:.1%}: {name}" for median, name in sorted(medians) if median > 0.05]
    verdict = f"\n{len(groups) - len(misses)} of {len(groups)} deployments have a median TPOT error of at most 5%."
    return "\n".join([error_table("calibrated, on runs left out", dict(sorted(ratios.items()))), verdict, *misses])


def servers_table(folder: Path, constants: Constants) -> str:
    ratios = defaultdict(list)
    for each in measurements.plain_servers(folder):
        pair = f"{each.run.labels['model']}, {each.placement.gpu.name}"
        ratios[pair].append(each.simulate(constants).tpot_ms / each.run.tpot_ms)
    return error_table("TPOT", ratios)


def long_context_table(folder: Path, constants: Constants) -> str:
    ratios = defaultdict(list)
    for each in measurements.long_prompts(folder):
        run, simulated = each.run, each.simulate(constants)
        ours, theirs = (times.ttft_ms + (run.output.mean - 1) * times.tpot_ms for times in (simulated, run))
        ratios[f"long prompts, {run.labels['model']}, TPOT"].append(simulated.tpot_ms / run.tpot_ms)
        ratios[f"long prompts, {run.labels['model']}, TTFT"].append(simulated.ttft_ms / run.ttft_ms)
        ratios[f"long prompts, {run.labels['model']}, whole request"].append(ours / theirs)
    for probe in measurements.long_decodes(folder):
        ratios[probe.kind].append(probe.simulated_seconds(constants) / probe.observation.seconds)
    return error_table("time", ratios)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace kvsim/hardware/constants.toml, and the page in results/hardware/.")
@click.option("--calibrate", is_flag=True, help="Instead, check `kvsim calibrate` on each deployment.")
def main(folder: Path, write: bool, calibrate: bool) -> None:
    benchmarks = measurements.closed_loops(folder)
    if calibrate:
        about = f"Each deployment of `tpot.csv` with {FEWEST_RUNS_TO_CALIBRATE} or more runs, calibrated by itself."
        paragraphs = [about, calibration_table(benchmarks)]
        measurements.report("calibration", "Errors after calibrating", "fit-step-time", paragraphs, write)
        return
    probes = measurements.prefills_and_decodes(folder) + measurements.attention_kernels(folder)
    observations = [found for each in benchmarks for found in each.observations(START)]
    observations += [probe.observation for probe in probes]
    constants = fit(observations)
    print(constants, end="\n\n", flush=True)
    if write:
        measurements.write_constants("constants.toml", constants, "fit_step_time.py. `Constants` in roofline.py")
    paragraphs = ["TPOT, TTFT and prefills come from full simulations. Bias is the median signed error."]
    for heading, shares in (("Both the model and the GPU left out", any), ("Only the pair left out", all)):
        held_out = leaving_out(observations, shares)
        tables = *held_out_tables(benchmarks, probes, held_out), request_log_table(folder, held_out)
        paragraphs += [f"## {heading}", *tables]
    paragraphs += ["## Tensor-parallel servers, never fitted", servers_table(folder, constants)]
    paragraphs += ["## Long contexts, never fitted", ABOUT_LONG_CONTEXTS, long_context_table(folder, constants)]
    measurements.report("step-time", "Errors of the step time", "fit-step-time", paragraphs, write)


if __name__ == "__main__":
    main()
