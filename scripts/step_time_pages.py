"""Builds the two pages that fit_step_time.py writes: step-time.md and calibration.md in results/hardware/."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import measurements
import numpy as np
from error_summary import RatiosByFamily
from held_out_errors import HeldOut

from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.calibration.held_out import CheckedBenchmark, Errors
from kvsim.hardware.constants import Constants
from kvsim.launch.engines import ENGINES
from kvsim.report.table import TextTable
from kvsim.text import Numeral

# Simulated times divided by measured ones, by the name of the table row that they count towards.
Ratios = dict[str, list[float]]

ERROR_HEADINGS = ["measurements", "median error", "90th percentile", "bias"]
REQUEST_LOG_HEADINGS = ["benchmark", "mean TPOT, ms", "mean TTFT, s", "output tokens a second"]
# A calibration counts as good if its median TPOT error is at most this.
GOOD_TPOT_ERROR = 0.05
HOW_TO_READ_ERRORS = (
    "An error is the difference between the simulated and the measured time, as a share of the measured time. Each row "
    "gives the median and the 90th percentile of the errors' sizes. *Bias* is the median with signs kept: it is "
    "negative where kvsim is too fast."
)


class ServerTables(NamedTuple):
    """The errors on servers.csv."""

    tpot: TextTable
    ttft: TextTable


class ReplicaTables(NamedTuple):
    """The errors on the measurements of single replicas, under one way of holding data out."""

    by_measure: TextTable
    by_model_and_gpu: TextTable
    request_logs: TextTable


def error_table(heading: str, ratios: Ratios) -> TextTable:
    """Return a table that summarizes each list of ratios in a row. `heading` goes above the rows' names."""
    rows = []
    for name, row_ratios in ratios.items():
        errors = Errors.of(row_ratios)
        figures = [f"{len(row_ratios):,}", f"{errors.median:.1%}", f"{errors.p90:.0%}", f"{errors.bias:+z.0%}"]
        rows.append([name, *map(Numeral, figures)])
    return TextTable([heading, *ERROR_HEADINGS], rows)


def median_error(table: TextTable, row_name: str) -> str:
    """Return the median error in one row of an error table, as the table prints it, or "unknown" if it has none."""
    column = table.headings.index("median error")
    return next((row[column] for row in table.rows if row[0] == row_name), "unknown")


def model_kind(benchmark: Benchmark) -> str:
    """Return "dense" or "mixtures of experts", as the tables name the benchmark's kind of model."""
    return "mixtures of experts" if benchmark.placement.shape.expert_weights else "dense"


def server_row_names(benchmark: Benchmark) -> list[str]:
    """Return the names of all rows that a server counts towards."""
    setup = benchmark.server.engine.setup
    model = benchmark.measured.labels["model"]
    names = ["all", model, f"{model}, {setup.gpu}", f"with {ENGINES[setup.engine].NAME}"]
    if setup.prefill_replicas:
        names.append("with prefill workers")
    if setup.data_parallel_size > 1:
        names.append("with data-parallel ranks")
    if setup.speculative_tokens:
        names.append("with speculation")
    return names


def server_tables(servers: Sequence[Benchmark], held_out: HeldOut) -> ServerTables:
    """Return the errors of the servers' TPOT and TTFT: overall, and by model, layout, engine and GPU."""
    tpot_ratios = defaultdict(list)
    ttft_ratios = defaultdict(list)
    ratios_without_polling = []
    for server in servers:
        measured = server.measured
        constants = held_out(server.placement)
        simulated = server.simulate(constants)
        for name in server_row_names(server):
            tpot_ratios[name].append(simulated.tpot_ms / measured.tpot_ms)
            ttft_ratios[name].append(simulated.ttft_ms / measured.ttft_ms)
        if isinstance(server, measurements.PollingBenchmark):
            simulated = Benchmark(measured=measured, server=server.server).simulate(constants)
        ratios_without_polling.append(simulated.ttft_ms / measured.ttft_ms)

    # The rows for one model on one GPU, whose names have a comma, come last.
    names = sorted(tpot_ratios, key=lambda name: (", " in name, name))
    tpot_rows = {name: tpot_ratios[name] for name in names}
    ttft_rows = {name: ttft_ratios[name] for name in names}
    ttft_rows["all, without the wait for a poll"] = ratios_without_polling
    return ServerTables(tpot=error_table("TPOT", tpot_rows), ttft=error_table("TTFT", ttft_rows))


def replica_tables(
    closed_loops: Sequence[Benchmark],
    probes: Sequence[measurements.Probe],
    request_logs: Sequence[measurements.RequestLog],
    held_out: HeldOut,
) -> ReplicaTables:
    """Return the errors on the closed loops, the probes and the request logs."""
    closed_loop_ratios = defaultdict(list)
    by_model_and_gpu = defaultdict(list)
    for benchmark in closed_loops:
        measured = benchmark.measured
        constants = held_out(benchmark.placement)
        simulated = benchmark.simulate(constants)
        tpot_ratio = simulated.tpot_ms / measured.tpot_ms
        closed_loop_ratios[f"TPOT, {model_kind(benchmark)}"].append(tpot_ratio)
        by_model_and_gpu[f"{measured.labels['model']}, {benchmark.placement.gpu.name}"].append(tpot_ratio)
        if measured.ttft_ms:
            delayed = measurements.with_waves_delayed(benchmark).simulate(constants)
            closed_loop_ratios["TTFT of the same benchmarks"].append(simulated.ttft_ms / measured.ttft_ms)
            closed_loop_ratios["TTFT, with waves delayed"].append(delayed.ttft_ms / measured.ttft_ms)

    probe_ratios = defaultdict(list)
    for probe in sorted(probes, key=lambda probe: probe.kind, reverse=True):
        probe_ratios[probe.kind].append(probe.simulated_over_measured(held_out(probe.observation.placement)))
    return ReplicaTables(
        by_measure=error_table("time", dict(sorted(closed_loop_ratios.items())) | probe_ratios),
        by_model_and_gpu=error_table("TPOT", by_model_and_gpu),
        request_logs=request_log_table(request_logs, held_out),
    )


def request_log_table(logs: Sequence[measurements.RequestLog], held_out: HeldOut) -> TextTable:
    """Return a table of each request log's simulated figures, with their errors in brackets."""
    rows = []
    for log in logs:
        simulated = measurements.summarize(log.simulated(held_out(log.placement)))
        measured = measurements.summarize(log.requests)
        errors = measurements.LogSummary(*(np.divide(simulated, measured) - 1))
        rows.append(
            [
                log.name,
                f"{simulated.mean_tpot_ms:,.1f} ({errors.mean_tpot_ms:+.0%})",
                f"{simulated.mean_ttft_seconds:,.1f} ({errors.mean_ttft_seconds:+.0%})",
                f"{simulated.output_tokens_per_second:,.0f} ({errors.output_tokens_per_second:+.0%})",
            ]
        )
    return TextTable(REQUEST_LOG_HEADINGS, rows)


def long_decode_table(probes: Sequence[measurements.Probe], constants: Constants) -> TextTable:
    """Return the errors on the long decodes, under constants that were fitted to them too."""
    ratios = defaultdict(list)
    for probe in probes:
        ratios[probe.kind].append(probe.simulated_over_measured(constants))
    return error_table("time", ratios)


def cached_prompt_table(
    probes: Sequence[measurements.Probe], constants: Constants, pair_left_out: HeldOut
) -> TextTable:
    """Return the errors on the cached prompts that no fit saw: under the shipped constants, and without the server."""
    ratios = defaultdict(list)
    for probe in probes:
        ratios[probe.kind].append(probe.simulated_over_measured(constants))
        without_server = pair_left_out(probe.observation.placement)
        ratios[f"{probe.kind}, server left out"].append(probe.simulated_over_measured(without_server))
    return error_table("time", ratios)


def long_prompt_table(benchmarks: Sequence[Benchmark], constants: Constants) -> TextTable:
    """Return the errors on the long prompts for each model: of TPOT, of TTFT, and of a whole request's time."""
    ratios = defaultdict(list)
    for benchmark in benchmarks:
        measured = benchmark.measured
        simulated = benchmark.simulate(constants)
        name = measured.labels["model"]
        if benchmark.placement.ranks > 1:
            name += ", data-parallel"
        num_decodes = measured.output.mean - 1
        simulated_request_ms = simulated.ttft_ms + num_decodes * simulated.tpot_ms
        measured_request_ms = measured.ttft_ms + num_decodes * measured.tpot_ms
        ratios[f"{name}, TPOT"].append(simulated.tpot_ms / measured.tpot_ms)
        ratios[f"{name}, TTFT"].append(simulated.ttft_ms / measured.ttft_ms)
        ratios[f"{name}, whole request"].append(simulated_request_ms / measured_request_ms)
    return error_table("time", ratios)


def summary_ratios(
    benchmarks_by_family: dict[str, tuple[Sequence[Benchmark], HeldOut]],
    probes_by_note: dict[str, tuple[Sequence[measurements.Probe], HeldOut]],
) -> RatiosByFamily:
    """Return the rows of the summary. Each set of measurements comes with the fits that did not see it."""
    ratios = defaultdict(list)
    for family, (benchmarks, held_out) in benchmarks_by_family.items():
        for benchmark in benchmarks:
            simulated = benchmark.simulate(held_out(benchmark.placement))
            ratios[family, "TPOT"].append(simulated.tpot_ms / benchmark.measured.tpot_ms)
            if benchmark.measured.ttft_ms:
                ratios[family, "TTFT"].append(simulated.ttft_ms / benchmark.measured.ttft_ms)
    for note, (probes, held_out) in probes_by_note.items():
        for probe in probes:
            ratio = probe.simulated_over_measured(held_out(probe.observation.placement))
            ratios[f"{probe.kind} ({note})", "time"].append(ratio)
    return ratios


def formula_page(
    *,
    servers: ServerTables,
    both_left_out: ReplicaTables,
    pair_left_out: ReplicaTables,
    cached_prompts: TextTable,
    long_decodes: TextTable,
    long_prompts: TextTable,
) -> list[str]:
    """Return the paragraphs of results/hardware/step-time.md."""
    return [
        "# How far off are the step times?",
        "kvsim computes the time of a step from a model's shape and a GPU's data sheet, with constants that are fitted "
        "to published benchmarks. This page asks how well that predicts a model or a GPU that the fit has not seen. To "
        "find out, we fit the constants again without some benchmarks, and then simulate those in full.",
        f"On recent servers, the median error is {median_error(servers.tpot, 'all')} in TPOT and "
        f"{median_error(servers.ttft, 'all')} in TTFT. With both the model and the GPU unseen, the error in TPOT is "
        f"{median_error(both_left_out.by_measure, 'TPOT, dense')} for dense models and "
        f"{median_error(both_left_out.by_measure, 'TPOT, mixtures of experts')} for mixtures of experts. Prefill "
        "workers, data-parallel ranks and speculation are predicted less well, and long prompts worst of all.",
        HOW_TO_READ_ERRORS,
        "## Recent servers",
        "These are all the rows of `servers.csv`, simulated with their engines' defaults. Each is predicted by a fit "
        "that did not see its model on its GPU. A server with speculation is taken to draft two tokens, at the default "
        "acceptance length. The first table is for TPOT. A server counts in every row that describes it.",
        servers.tpot.markdown(),
        "The second table is for TTFT. On B200s and B300s without prefill workers, SGLang was started so that it polls "
        "for new requests only every 10 or 30 steps. `kvsim simulate` has no such setting, so here half of that time "
        "is added to each arrival. The last row shows the error without it.",
        servers.ttft.markdown(),
        "## Single replicas, with both the model and the GPU left out",
        "This is the harder test: the fit has seen neither the model on any GPU, nor any model on the GPU.",
        "In the first table, the rows for TPOT and TTFT are whole benchmarks from `tpot.csv`, and the rest are single "
        "prefills, decode steps and kernels. TTFT has two rows, because requests of equal length finish and arrive in "
        "waves. The first row adds the time outside the engine to TTFT afterwards. The row *with waves delayed* "
        "delays each arrival instead, as `kvsim simulate` does, which merges waves more than real servers do.",
        both_left_out.by_measure.markdown(),
        "The next table splits the same TPOT errors by model and GPU.",
        both_left_out.by_model_and_gpu.markdown(),
        "Four benchmarks of vLLM logged every request, and no fit uses them. Each cell has the simulated figure, with "
        "its error in brackets.",
        both_left_out.request_logs.markdown(),
        "## Single replicas, with only the pair left out",
        "Here the fit has not seen the model on this GPU, but may have seen each of them elsewhere. The three tables "
        "read like those above. The first is by what was timed.",
        pair_left_out.by_measure.markdown(),
        "The second splits the TPOT errors by model and GPU.",
        pair_left_out.by_model_and_gpu.markdown(),
        "The third has the simulated figures of the logged benchmarks, with their errors in brackets.",
        pair_left_out.request_logs.markdown(),
        "## After a long cached prefix",
        "These are agents' requests that ran alone: DeepSeek R1 on four B200s, and Kimi on four MI355Xs. The fit uses "
        "the earlier half of each server's requests, and this table has the later half. Only these two servers show "
        "what it costs to expand a long latent prefix, and only one shows AMD's kernel for it. So with the whole "
        "server left out of the fit, nothing is left that could predict the MI355X.",
        cached_prompts.markdown(),
        "## Long decodes",
        "These are the only measurements of a latent cache at the context lengths of agents. A fit that leaves them "
        "out has little else to go on, which explains their large errors above. The constants that kvsim ships were "
        "fitted to them, so the errors in this table are *not* held out.",
        long_decodes.markdown(),
        "## Long prompts",
        "No fit uses these benchmarks, which ran on eight H200s and report medians over their requests. Two of the "
        "servers were held up by something that kvsim does not model. MiniMax's TTFT grows with clients × tokens while "
        "its TPOT stays flat, as if prompts queued outside the engine. Qwen3.5's TTFT is over 4 s for four prompts of "
        "1,024 tokens. In the table, *whole request* is the time from a request's arrival to its last token.",
        long_prompts.markdown(),
    ]


def calibration_errors(
    deployments: list[list[Benchmark]], checks: list[list[CheckedBenchmark]]
) -> tuple[TextTable, list[tuple[float, str]]]:
    """Return the table of held-out errors after calibrating, and each deployment's median TPOT error with its name."""
    ratios = defaultdict(list)
    tpot_errors = []
    for benchmarks, deployment_checks in zip(deployments, checks, strict=True):
        held_out = [check for check in deployment_checks if check.held_out]
        tpot_ratios = [check.held_out.tpot_ms / check.run.tpot_ms for check in held_out]
        ratios[f"TPOT, {model_kind(benchmarks[0])}"] += tpot_ratios
        ratios["TTFT"] += [check.held_out.ttft_ms / check.run.ttft_ms for check in held_out if check.run.ttft_ms]
        name = ", ".join(f"{label} {value}" for label, value in benchmarks[0].measured.labels.items())
        tpot_errors.append((Errors.of(tpot_ratios).median, name))
    return error_table("time", dict(sorted(ratios.items()))), tpot_errors


def calibration_page(table: TextTable, tpot_errors: list[tuple[float, str]], min_benchmarks: int) -> list[str]:
    """Return the paragraphs of results/hardware/calibration.md, from what `calibration_errors` returns."""
    misses = [f"- {error:.1%}: {name}" for error, name in sorted(tpot_errors) if error > GOOD_TPOT_ERROR]
    paragraphs = [
        "# How far off are the step times after calibrating?",
        "`kvsim calibrate` fits step times to benchmarks of one deployment. This page asks how well those times "
        "predict other benchmarks of the same deployment, which the calibration did not see. It covers the "
        f"{len(tpot_errors)} deployments in `tpot.csv` that have {min_benchmarks} or more benchmarks.",
        f"The median error in TPOT is {median_error(table, 'TPOT, dense')} for dense models and "
        f"{median_error(table, 'TPOT, mixtures of experts')} for mixtures of experts, and in TTFT it is "
        f"{median_error(table, 'TTFT')}. For {len(tpot_errors) - len(misses)} of the deployments, the median error in "
        f"TPOT is at most {GOOD_TPOT_ERROR:.0%}.",
        HOW_TO_READ_ERRORS,
        table.markdown(),
    ]
    if misses:
        paragraphs += ["These are the other deployments, each with its median error in TPOT:", "\n".join(misses)]
    return paragraphs
