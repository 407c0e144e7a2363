from dataclasses import dataclass

import click

from kvsim.cli import options
from kvsim.serving.config import Setup, only_setup
from kvsim.settings import Options, option

_OF_A_REPLICA = (
    *("model", "kv_dtype", "kv_bytes_per_token", "gpu", "tensor_parallel_size", "weight_dtype"),
    *("gpu_memory_utilization", "capacity", "max_num_batched_tokens", "max_num_seqs"),
)


@dataclass(frozen=True, kw_only=True)
class _Choice(Options):
    only: dict[str, str] = option({}, "Take only the runs with these labels: engine=vllm.", "COLUMN=VALUE")


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.output("--out", metavar="FILE.toml", help="Write the step times, for `simulate --timing`.")
@options.as_json
@options.group("choice", _Choice)
@options.group("setups", Setup, {each.name for each in Setup.declared()} - set(_OF_A_REPLICA))
def calibrate(files: tuple[str, ...], out: str | None, as_json: bool, choice: _Choice, setups: list[Setup]) -> None:
    """Fit step times to your own benchmarks.

    A FILE is a result of `vllm bench serve --save-result`, SGLang's benchmark, GuideLLM or AIPerf, a folder of them,
    or a table with the columns isl, osl, concurrency and tpot_ms. All must be of one replica. A bare --capacity is in
    blocks of 16 tokens.

    \b
    kvsim calibrate results/ --model qwen3-32b --gpu h100 \\
        --tensor-parallel-size 2 --out timing.toml
    """
    from msgspec.structs import asdict

    from kvsim.analysis.calibration.result import calibrate_files
    from kvsim.hardware.step_time import write_timing
    from kvsim.report import terminal
    from kvsim.report.calibration import print_calibration

    found = calibrate_files(files, only_setup(setups, "calibrate"), choice.only)
    if out:
        write_timing(out, found.step_time)
    if as_json:
        meta = {"deployment": found.deployment, "simulated": True, "source": found.step_time.source, "out": out}
        terminal.print_json(
            {
                "meta": meta | {"assumptions": found.assumptions, "warnings": found.warnings},
                "held_out_tpot_error": found.held_out_tpot_error,
                "held_out_ttft_error": found.held_out_ttft_error,
                "tpot_error_before": found.tpot_error_before,
                "constants": asdict(found.constants),
                "runs": found.runs,
            }
        )
    else:
        print_calibration(found, out)
    terminal.warn(found.warnings)
