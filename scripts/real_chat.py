"""Calibrates on two logs of a real chat server, and predicts the same server under other numbers of clients.

FOLDER holds the measurements that docs/hardware.md lists.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
import error_summary
import fit_outputs
import pandas as pd

from kvsim.calibration.calibrate import calibrate_files
from kvsim.calibration.result import Calibration
from kvsim.hardware.timing_file import write_timing
from kvsim.ingest.load import load_trace
from kvsim.report.calibration_plots import plot_calibration
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.measures import measure
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.settings import LoadOptions
from kvsim.text import Numeral

SERVER = Setup(
    model="llama-3.1-70b",
    weight_dtype="fp4",
    kv_dtype="fp8",
    gpu="b200",
    tensor_parallel_size=1,
    max_num_batched_tokens=8192,
    capacity=48_885,
)
FITTED_CLIENTS = (16, 128)
PREDICTED_CLIENTS = (32, 64, 256)
# The logs count prompts without the chat template. With it, the server's are about this much longer.
TEMPLATE_SHARE = 0.03
# The columns of runs.csv that are compared as ratios, with their headings.
FIGURES = {"output_tok_s": "throughput", "ttft_p50_ms": "median TTFT", "tpot_p50_ms": "median TPOT"}


def log_path(folder: Path, clients: int) -> Path:
    """Return the file that has each request of the benchmark with this many clients."""
    return folder / "chat-sweep" / f"clients-{clients}.csv"


def measured_figures(folder: Path) -> pd.DataFrame:
    """Return the server's own figures, by the number of clients."""
    return pd.read_csv(folder / "chat-sweep" / "runs.csv", index_col="clients")


def calibrate(folder: Path, timing_path: Path) -> Calibration:
    """Fit the step times to the logs of `FITTED_CLIENTS`, and write them to a timing file."""
    paths = [log_path(folder, clients) for clients in FITTED_CLIENTS]
    calibration, timing = calibrate_files(paths, SERVER, only={}, loading=LoadOptions(), out=timing_path)
    write_timing(timing_path, timing)
    return calibration


def simulate(folder: Path, setup: Setup, client_counts: Sequence[int]) -> pd.DataFrame:
    """Return figures like `measured_figures`, from simulations that use no measured time."""
    rows = {}
    for clients in client_counts:
        workload = Workload(load_trace((log_path(folder, clients),), LoadOptions()))
        closed_loop = replace(setup, arrivals="closed", max_gap=0, max_num_seqs=clients)
        measures = measure(serve_scenario(Scenario.of(workload, closed_loop)))
        assert measures.p50_ttft_seconds and measures.p50_tpot_seconds
        rows[clients] = {
            "hit": measures.token_hit_rate,
            "output_tok_s": measures.output_tokens_per_second,
            "ttft_p50_ms": 1000 * measures.p50_ttft_seconds,
            "tpot_p50_ms": 1000 * measures.p50_tpot_seconds,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def error_table(measured: pd.DataFrame, simulations: dict[str, pd.DataFrame]) -> str:
    """Return a Markdown table of each simulation's signed errors."""
    rows = []
    for name, simulated in simulations.items():
        for clients, figures in simulated.iterrows():
            real = measured.loc[clients]
            cells = [str(clients), f"{100 * (figures.hit - real.hit):+z.1f} points"]
            cells += [f"{figures[column] / real[column] - 1:+z.0%}" for column in FIGURES]
            rows.append([name, *map(Numeral, cells)])
    return TextTable(["step times", "clients", "hits", *FIGURES.values()], rows).markdown()


def page(measured: pd.DataFrame, simulations: dict[str, pd.DataFrame]) -> list[str]:
    """Return the paragraphs of results/hardware/chat.md."""
    return [
        "# Does a calibration from ordinary traffic predict other loads?",
        "InferenceX logged every request of a chat server, Llama 3.3 70B in FP4 on one B200, under several numbers of "
        f"clients. `kvsim calibrate` is given the logs with {FITTED_CLIENTS[0]} and {FITTED_CLIENTS[1]} clients, which "
        "are both before the cliff. The figure shows the third of their requests that the fit did not use.",
        "![Measured beside simulated](chat.png)",
        "The timing file then predicts the other benchmarks, from their requests' lengths alone. With 256 clients the "
        "server is past the cliff. The table has the signed errors.",
        error_table(measured, simulations),
        "Just past the cliff, the median TTFT depends steeply on how full the cache is. The logs count prompts without "
        f"the chat template, which makes them about {TEMPLATE_SHARE:.0%} too short. The last row shows how much that "
        "matters, by taking as much off the cache. It is an explanation after the fact, and no prediction: the logs "
        "have none of the server's own counts, so a calibration cannot see the template.",
        "The real server's TPOT rises far more from 16 to 64 clients than from 64 to 128. kvsim's formula is nearly "
        "linear in the batch, so between the two logs it is too fast.",
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace results/hardware/chat.md and its figure.")
def main(folder: Path, write: bool) -> None:
    measured = measured_figures(folder)
    with tempfile.TemporaryDirectory() as scratch:
        timing_path = Path(scratch) / "timing.toml"
        calibration = calibrate(folder, timing_path)
        calibrated = replace(SERVER, timing=str(timing_path))
        smaller_cache = replace(calibrated, capacity=round(float(SERVER.capacity or 0) / (1 + TEMPLATE_SHARE)))
        simulations = {
            "uncalibrated": simulate(folder, SERVER, PREDICTED_CLIENTS),
            "calibrated": simulate(folder, calibrated, PREDICTED_CLIENTS),
            "calibrated, with a smaller cache": simulate(folder, smaller_cache, PREDICTED_CLIENTS[-1:]),
        }
    fit_outputs.publish_page("chat", page(measured, simulations), make_target="chat", write=write)
    if write:
        plot_calibration(calibration, fit_outputs.PAGES_FOLDER / "chat.png")
        summary = {
            (name, heading): (simulations[name][column] / measured[column]).dropna().tolist()
            for name in ("uncalibrated", "calibrated")
            for column, heading in FIGURES.items()
        }
        error_summary.update("chat", summary)


if __name__ == "__main__":
    main()
