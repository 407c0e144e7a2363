import click

from kvsim.cli import options
from kvsim.cli.answer import then_writing
from kvsim.groups import CalibratedSetup
from kvsim.settings import SelectionOptions


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.output("--out", metavar="FILE.toml", help="Write the step times, for `simulate --timing`.")
@options.as_json
@options.groups
def calibrate(
    files: tuple[str, ...], out: str | None, as_json: bool, choice: SelectionOptions, setup: CalibratedSetup
) -> None:
    """Fit step times to your own benchmarks.

    A FILE is a result of `vllm bench serve --save-result`, SGLang's benchmark, GuideLLM or AIPerf, a folder of them,
    or a table with the columns isl, osl, concurrency and tpot_ms. All must be of one deployment. A bare --capacity is
    in blocks of 16 tokens.

    \b
    kvsim calibrate results/ --model qwen3-32b --gpu h100 \\
        --tensor-parallel-size 2 --out timing.toml
    """

    from kvsim.calibration.result import calibrate_files
    from kvsim.report import terminal
    from kvsim.report.calibration import print_calibration

    found, write_step_times = calibrate_files(files, setup, choice.only, out)
    with then_writing(write_step_times):
        if as_json:
            terminal.print_json(found)
        else:
            print_calibration(found)
        terminal.warn(found.meta.warnings)
