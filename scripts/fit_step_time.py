"""Fits the constants of the step-time formula, and reports its errors on models and GPUs that a fit did not see.

FOLDER holds the measurements that docs/hardware.md lists.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import click
import error_summary
import fit_outputs
import held_out_errors
import measurements
import msgspec
import step_time_pages
from held_out_errors import HeldOut

from kvsim.calibration.benchmarks.record import LABELS
from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.calibration.fitting import Observation, fit_constants
from kvsim.calibration.held_out import check_benchmarks
from kvsim.hardware.constants import Constants
from kvsim.hardware.placement import Placement
from kvsim.parallel import parallel_map

# The fit starts from these round guesses, and is pulled only weakly towards them.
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
    verifying_us=1000,
    expansion_passes=4,
    request_us=10,
    exchange_us=60,
    network_us=20,
    front_us=15_000,
    sglang_front_us=100_000,
    # This was timed with Hugging Face's tokenizers 0.22 and GPT-2's vocabulary, on code and prose.
    tokenizing_us=2,
    handover_us=50_000,
    blackwell_overhead=1,
    hopper_fp8_slowdown=1,
    amd_latent_slowdown=1,
    cdna_slowdown=1,
)
# How far a constant may move from its guess at little cost, as a natural logarithm: 1 is a factor of e.
PRIOR_WIDTH = 1.0
# The relative error that is expected of a measurement.
NOISE = 0.1
# How much a TTFT weighs in the fit, where a TPOT weighs 1. Less is known of the older closed loops' clients and limits.
CLOSED_LOOP_TTFT_WEIGHT = 0.15
SERVER_TTFT_WEIGHT = 0.7
MIN_BENCHMARKS_TO_CALIBRATE = 8


class ModelAndGpu(NamedTuple):
    """What a held-out fit leaves out."""

    model: tuple[int, int]
    """The hidden size and the number of experts. Llama 2 70B thus counts as Llama 3.1 70B, whose layers it has."""
    gpu: str

    @classmethod
    def of(cls, placement: Placement) -> "ModelAndGpu":
        """Return the model and the GPU of a placement."""
        return cls(model=(placement.shape.hidden_size, placement.shape.experts), gpu=placement.gpu.name)


def fit(observations: Sequence[Observation], first_guess: Constants = START) -> Constants:
    """Return the constants that best fit the observations, to three significant digits."""
    # Most benchmarks have short prompts and no cache hits, and so cannot tell tokenizing from prefilling.
    prior_widths = {name: PRIOR_WIDTH for name in START.__struct_fields__ if name != "tokenizing_us"}
    constants = fit_constants(
        observations, prior=START, prior_widths=prior_widths, noise=NOISE, first_guess=first_guess
    )
    return Constants(**{name: float(f"{value:.3g}") for name, value in msgspec.structs.asdict(constants).items()})


def fit_all(
    closed_loops: list[Benchmark], servers: list[Benchmark], probes: list[measurements.Probe]
) -> tuple[list[Observation], Constants]:
    """Return the observations that all measurements give, and the constants that are fitted to them.

    Which steps a server runs depends on its queues, and so on the constants. The servers are therefore simulated a
    second time with the first fit's constants, and the fit is repeated.
    """
    fixed_observations = []
    for benchmark in closed_loops:
        fixed_observations += benchmark.observations(START, CLOSED_LOOP_TTFT_WEIGHT)
    fixed_observations += [probe.observation for probe in probes]

    constants = START
    for _ in range(2):
        observations = list(fixed_observations)
        for server in servers:
            observations += server.observations(constants, SERVER_TTFT_WEIGHT)
        constants = fit(observations, first_guess=constants)
    return observations, constants


def held_out_fits(observations: Sequence[Observation], first_guess: Constants, *, only_the_pair: bool) -> HeldOut:
    """Return a function that gives, for any placement, constants that were fitted without its measurements.

    With `only_the_pair`, a fit does not see that model on that GPU. Otherwise it sees neither of them anywhere.
    """

    def is_left_out(observation: Observation, target: ModelAndGpu) -> bool:
        observed = ModelAndGpu.of(observation.placement)
        if only_the_pair:
            return observed == target
        return observed.model == target.model or observed.gpu == target.gpu

    @cache
    def fit_without(target: ModelAndGpu) -> Constants:
        return fit([observation for observation in observations if not is_left_out(observation, target)], first_guess)

    return lambda placement: fit_without(ModelAndGpu.of(placement))


def server_families(servers: Sequence[Benchmark]) -> dict[str, list[Benchmark]]:
    """Return all the servers, and those of each engine and layout, by the names that the summary has for them."""
    families = defaultdict(list)
    for server in servers:
        families["recent servers (the pair of model and GPU)"].append(server)
        for name in step_time_pages.server_row_names(server):
            if name.startswith("with "):
                families[f"those {name}"].append(server)
    return dict(sorted(families.items()))


def fit_and_check_formula(folder: Path, write: bool) -> None:
    """Fit the constants and print the page of their errors. With `write`, save the constants, errors and page."""
    closed_loops = measurements.closed_loops(folder)
    servers = measurements.servers(folder)
    long_decodes = measurements.long_decodes(folder)
    probes = measurements.prefills_and_decodes(folder) + measurements.attention_kernels(folder) + long_decodes
    cached_prompts = measurements.cached_prompts(folder)
    observations, constants = fit_all(closed_loops, servers, probes + cached_prompts.earlier)
    print(constants, end="\n\n", flush=True)
    if write:
        fit_outputs.write_constants("constants.toml", constants, script="fit_step_time.py")

    long_prompts = measurements.long_prompts(folder)
    request_logs = measurements.request_logs(folder)
    pair_left_out = held_out_fits(observations, constants, only_the_pair=True)
    both_left_out = held_out_fits(observations, constants, only_the_pair=False)
    if write:
        ratios = held_out_errors.family_ratios(closed_loops, probes, both_left_out)
        ratios |= held_out_errors.server_ratios(servers, pair_left_out)
        ratios |= held_out_errors.long_context_ratios(long_prompts, long_decodes, pair_left_out, constants)
        held_out_errors.write_errors(
            checked_gpus=sorted({measurement.placement.gpu.name for measurement in [*observations, *request_logs]}),
            formula={group: held_out_errors.group_errors(group_ratios) for group, group_ratios in ratios.items()},
            gpus_with_only_deepseek=held_out_errors.gpus_with_only_deepseek(closed_loops + servers, pair_left_out),
        )
        summary = step_time_pages.summary_ratios(
            {
                **{family: (members, pair_left_out) for family, members in server_families(servers).items()},
                "older closed loops (model and GPU)": (closed_loops, both_left_out),
                **{family: (members, lambda _: constants) for family, members in by_model(long_prompts).items()},
            },
            {
                "the pair": (probes, pair_left_out),
                "the later half": (cached_prompts.later, lambda _: constants),
            },
        )
        error_summary.update("step-time", summary)

    page = step_time_pages.formula_page(
        servers=step_time_pages.server_tables(servers, pair_left_out),
        both_left_out=step_time_pages.replica_tables(closed_loops, probes, request_logs, both_left_out),
        pair_left_out=step_time_pages.replica_tables(closed_loops, probes, request_logs, pair_left_out),
        cached_prompts=step_time_pages.cached_prompt_table(cached_prompts.later, constants, pair_left_out),
        long_decodes=step_time_pages.long_decode_table(long_decodes, constants),
        long_prompts=step_time_pages.long_prompt_table(long_prompts, constants),
    )
    fit_outputs.publish_page("step-time", page, make_target="fit-step-time", write=write)


def by_model(long_prompts: list[Benchmark]) -> dict[str, list[Benchmark]]:
    """Return the benchmarks of long prompts by the summary's name for them. Each model ran on a server of its own."""
    families = defaultdict(list)
    for benchmark in long_prompts:
        families[f"long prompts, {benchmark.measured.labels['model']} on H200s (all of them)"].append(benchmark)
    return families


def group_by_deployment(benchmarks: list[Benchmark]) -> list[list[Benchmark]]:
    """Return the benchmarks of each deployment that has enough of them to check a calibration."""
    groups = defaultdict(list)
    for benchmark in benchmarks:
        deployment = tuple(benchmark.measured.labels.get(label) for label in LABELS)
        groups[deployment].append(benchmark)
    return [group for group in groups.values() if len(group) >= MIN_BENCHMARKS_TO_CALIBRATE]


def check_calibration(folder: Path, write: bool) -> None:
    """Calibrate each deployment and print the page of held-out errors. With `write`, save the errors and the page."""
    deployments = group_by_deployment(measurements.closed_loops(folder))
    checks = list(parallel_map(check_benchmarks, deployments, None, "Calibrating"))
    if write:
        ratios: list[held_out_errors.Ratio] = []
        for benchmarks, deployment_checks in zip(deployments, checks, strict=True):
            for benchmark, check in zip(benchmarks, deployment_checks, strict=True):
                if check.held_out:
                    ratios += held_out_errors.benchmark_ratios(benchmark, check.held_out)
        held_out_errors.write_errors(calibrated=held_out_errors.group_errors(ratios))
        summary = {
            (f"{len(deployments)} deployments' benchmarks", figure): [
                1 / ratio.value for ratio in ratios if ratio.time == time
            ]
            for figure, time in (("TPOT", "decode"), ("TTFT", "ttft"))
        }
        error_summary.update("calibration", summary)

    table, tpot_errors = step_time_pages.calibration_errors(deployments, checks)
    page = step_time_pages.calibration_page(table, tpot_errors, MIN_BENCHMARKS_TO_CALIBRATE)
    fit_outputs.publish_page("calibration", page, make_target="fit-step-time", write=write)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace the files in kvsim/hardware/, and the page in results/hardware/.")
@click.option("--calibrate", is_flag=True, help="Instead of fitting, check `kvsim calibrate` on each deployment.")
def main(folder: Path, write: bool, calibrate: bool) -> None:
    if calibrate:
        check_calibration(folder, write)
    else:
        fit_and_check_formula(folder, write)


if __name__ == "__main__":
    main()
