"""Fits the step time's constants, and prints their errors on models and GPUs that a fit did not see."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import eq
from pathlib import Path

import click
import held_out_errors
import measurements
import msgspec
import numpy as np
from held_out_errors import HeldOut

from kvsim.calibration.benchmark import Benchmark
from kvsim.calibration.fitting import Observation, fit_constants
from kvsim.calibration.held_out import CheckedRun, Errors, check_fit
from kvsim.calibration.runs import LABELS
from kvsim.hardware.constants import Constants
from kvsim.hardware.engines import ENGINES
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
    latent_heads=64,
    expert_efficiency=0.6,
    expert_exponent=0.9,
    expert_idle_tokens=16,
    expert_idle_width=256,
    link_efficiency=0.6,
    activation_passes=20,
    layer_us=40,
    routing_us=0.1,
    quantizing_us=10,
    all_reduce_us=5,
    launch_us=500,
    request_us=10,
    exchange_us=60,
    network_us=20,
    front_us=15_000,
    sglang_front_us=100_000,
    blackwell_overhead=1,
    hopper_fp8_slowdown=1,
    cdna_slowdown=1,
)
NOISE = 0.1
FEWEST_RUNS_TO_CALIBRATE = 8
# Beside a TPOT's. The older runs' clients and limits are less well known.
TTFT_WEIGHTS = {"tpot.csv": 0.15, "servers.csv": 0.7}
ABOUT = (
    "TPOT and TTFT come from full simulations. Bias is the median signed error. Where all requests have one length, "
    "they finish in waves, and the time outside the engine is added to their TTFT afterwards. `kvsim simulate` delays "
    "each arrival instead, which merges such waves more than real servers do: see the rows *with waves delayed*."
)
ABOUT_SERVERS = (
    "Every row of `servers.csv`, with its engine's defaults. Speculation is taken as two drafts at the default "
    "acceptance length. On B200s and B300s without prefill workers, SGLang was started to poll for new requests every "
    "10 or 30 steps. `kvsim simulate` has no such setting, so half that time is added to each arrival here. The last "
    "row of the second table leaves it out."
)
ABOUT_LONG_DECODES = (
    "These are the only measurements of a latent cache at agents' contexts, so the tables above, which leave them "
    "out, lack most of what settles its cost. The shipped constants have seen them."
)
ABOUT_LONG_PROMPTS = (
    "Medians over requests, on eight H200s. Two of these servers were held up by something that kvsim does not "
    "model. MiniMax's TTFT grows with clients × tokens while its TPOT stays flat, as if prompts queued outside the "
    "engine. Qwen3.5's TTFT is over 4 s for four prompts of 1,024 tokens."
)


def fit(observations: Sequence[Observation], near: Constants = START) -> Constants:
    found = fit_constants(observations, START, dict.fromkeys(START.__struct_fields__, 1.0), NOISE, near)
    return Constants(*(float(f"{value:.3g}") for value in msgspec.structs.astuple(found)))


def leaving_out(
    observations: Sequence[Observation], shares: Callable[[Iterable[bool]], bool], near: Constants
) -> HeldOut:
    """With `all`, a fit does not see this model on this GPU. With `any`, it sees neither of them anywhere."""

    @cache
    def without(pair: tuple[tuple[int, int], str]) -> Constants:
        seen = [each for each in observations if not shares(map(eq, measurements.pair_of(each.placement), pair))]
        return fit(seen, near)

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
            delayed = measurements.with_waves_delayed(each)
            overall["TTFT of the same runs"].append(simulated.ttft_ms / run.ttft_ms)
            overall["TTFT, with waves delayed"].append(delayed.simulate(held_out(each.placement)).ttft_ms / run.ttft_ms)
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


def calibration_table(groups: list[list[Benchmark]], checks: list[list[CheckedRun]]) -> str:
    medians = []
    ratios: dict[str, list[float]] = defaultdict(list)
    for group, checked in zip(groups, checks, strict=True):
        runs = [(each.run, each.held_out) for each in checked if each.held_out]
        tpot = [simulated.tpot_ms / run.tpot_ms for run, simulated in runs]
        ratios[f"TPOT, {kind_of(group[0])}"] += tpot
        ratios["TTFT"] += [simulated.ttft_ms / run.ttft_ms for run, simulated in runs if run.ttft_ms]
        medians.append((Errors.of(tpot).median, ", ".join(group[0].run.labels.values())))
    misses = [f"- {median:.1%}: {name}" for median, name in sorted(medians) if median > 0.05]
    verdict = f"\n{len(groups) - len(misses)} of {len(groups)} deployments have a median TPOT error of at most 5%."
    return "\n".join([error_table("calibrated, on runs left out", dict(sorted(ratios.items()))), verdict, *misses])


def groups_of(server: Benchmark) -> list[str]:
    setup = server.engine.setup
    features = {
        "prefill workers": setup.prefill_replicas,
        "data-parallel ranks": setup.data_parallel_size > 1,
        "speculation": setup.speculative_tokens,
        ENGINES[setup.engine]: True,
    }
    model = server.run.labels["model"]
    return ["all", model, *(f"with {name}" for name, has in features.items() if has), f"{model}, {setup.gpu}"]


def server_tables(servers: list[Benchmark], held_out: HeldOut) -> list[str]:
    tpot, ttft, unpolled = defaultdict(list), defaultdict(list), []
    for each in servers:
        run, constants = each.run, held_out(each.placement)
        for group in groups_of(each):
            tpot[group].append(each.simulate(constants).tpot_ms / run.tpot_ms)
            ttft[group].append(each.simulate(constants).ttft_ms / run.ttft_ms)
        plain = Benchmark(run, each.scenario) if isinstance(each, measurements.PollingBenchmark) else each
        unpolled.append(plain.simulate(constants).ttft_ms / run.ttft_ms)
    order = sorted(tpot, key=lambda group: (", " in group, group))
    return [
        error_table("TPOT", {group: tpot[group] for group in order}),
        error_table("TTFT", {group: ttft[group] for group in order} | {"all, without the wait for a poll": unpolled}),
    ]


def long_prompt_table(folder: Path, constants: Constants) -> str:
    ratios = defaultdict(list)
    for each in measurements.long_prompts(folder):
        run, simulated = each.run, each.simulate(constants)
        name = run.labels["model"] + ", data-parallel" * (each.placement.ranks > 1)
        ours, theirs = (times.ttft_ms + (run.output.mean - 1) * times.tpot_ms for times in (simulated, run))
        ratios[f"{name}, TPOT"].append(simulated.tpot_ms / run.tpot_ms)
        ratios[f"{name}, TTFT"].append(simulated.ttft_ms / run.ttft_ms)
        ratios[f"{name}, whole request"].append(ours / theirs)
    return error_table("time", ratios)


def long_decode_table(probes: list[measurements.Probe], constants: Constants) -> str:
    ratios = defaultdict(list)
    for probe in probes:
        ratios[probe.kind].append(probe.simulated_seconds(constants) / probe.observation.seconds)
    return error_table("fitted on these rows", ratios)


def fit_all(
    benchmarks: list[Benchmark], servers: list[Benchmark], probes: list[measurements.Probe]
) -> tuple[list[Observation], Constants]:
    """Servers' queues make their mixes of steps rough, so those are corrected a second time, near the answer."""
    settled = [found for each in benchmarks for found in each.observations(START, TTFT_WEIGHTS["tpot.csv"])]
    settled += [probe.observation for probe in probes]
    constants = START
    for _ in range(2):
        of_servers = (each.observations(constants, TTFT_WEIGHTS["servers.csv"]) for each in servers)
        observations = settled + [found for each in of_servers for found in each]
        constants = fit(observations, constants)
    return observations, constants


def write_calibrated_errors(groups: list[list[Benchmark]], checks: list[list[CheckedRun]]) -> None:
    ratios: list[held_out_errors.Ratio] = []
    for group, checked_runs in zip(groups, checks, strict=True):
        for benchmark, checked in zip(group, checked_runs, strict=True):
            if checked.held_out:
                ratios += held_out_errors.run_ratios(benchmark, checked.held_out)
    held_out_errors.write_errors(calibrated=held_out_errors.group_errors(ratios))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace the files in kvsim/hardware/, and the page in results/hardware/.")
@click.option("--calibrate", is_flag=True, help="Instead, check `kvsim calibrate` on each deployment.")
def main(folder: Path, write: bool, calibrate: bool) -> None:
    benchmarks = measurements.closed_loops(folder)
    if calibrate:
        about = f"Each deployment of `tpot.csv` with {FEWEST_RUNS_TO_CALIBRATE} or more runs, calibrated by itself."
        groups = deployments(benchmarks)
        checks = list(parallel_map(check_fit, groups, None, "Calibrating"))
        if write:
            write_calibrated_errors(groups, checks)
        paragraphs = [about, calibration_table(groups, checks)]
        measurements.report("calibration", "Errors after calibrating", "fit-step-time", paragraphs, write)
        return
    servers, long_decodes = measurements.servers(folder), measurements.long_decodes(folder)
    probes = measurements.prefills_and_decodes(folder) + measurements.attention_kernels(folder) + long_decodes
    observations, constants = fit_all(benchmarks, servers, probes)
    print(constants, end="\n\n", flush=True)
    if write:
        measurements.write_constants("constants.toml", constants, "fit_step_time.py. `Constants` in constants.py")
    pair_left_out, both_left_out = (leaving_out(observations, shares, constants) for shares in (all, any))
    if write:
        ratios = held_out_errors.family_ratios(benchmarks, probes, both_left_out)
        ratios |= held_out_errors.server_ratios(servers, pair_left_out)
        long_prompts = measurements.long_prompts(folder)
        ratios |= held_out_errors.long_context_ratios(long_prompts, long_decodes, pair_left_out, constants)
        measured = [*observations, *measurements.request_logs(folder)]
        held_out_errors.write_errors(
            checked_gpus=sorted({measurement.placement.gpu.name for measurement in measured}),
            formula={group: held_out_errors.group_errors(of_group) for group, of_group in ratios.items()},
            gpus_with_only_deepseek=held_out_errors.gpus_with_only_deepseek(benchmarks + servers, pair_left_out),
        )
    paragraphs = [ABOUT]
    paragraphs += ["## Servers, with each pair of model and GPU left out", ABOUT_SERVERS]
    paragraphs += server_tables(servers, pair_left_out)
    for heading, held_out in (("both the model and the GPU", both_left_out), ("only the pair", pair_left_out)):
        tables = *held_out_tables(benchmarks, probes, held_out), request_log_table(folder, held_out)
        paragraphs += [f"## The other runs, with {heading} left out", *tables]
    paragraphs += ["## Long decodes", ABOUT_LONG_DECODES, long_decode_table(long_decodes, constants)]
    paragraphs += ["## Long prompts, never fitted", ABOUT_LONG_PROMPTS, long_prompt_table(folder, constants)]
    measurements.report("step-time", "Errors of the step time", "fit-step-time", paragraphs, write)


if __name__ == "__main__":
    main()
