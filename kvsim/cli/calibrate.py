"""`kvsim calibrate`."""

import click

from kvsim.api.arguments import CalibrateArguments
from kvsim.cli.options import AS_JSON, command


@command(
    CalibrateArguments,
    click.Argument(["files"], nargs=-1, required=True, metavar="FILE..."),
    AS_JSON,
    main_options=("model", "gpu", "tensor_parallel_size", "only", "out"),
)
def calibrate(files: tuple[str, ...], arguments: CalibrateArguments, as_json: bool) -> None:
    """Fit the simulated step times to your own benchmarks.

    A FILE is a result of `vllm bench serve --save-result`, SGLang's benchmark, GuideLLM or AIPerf, or a folder of them.
    It may also be a table with the columns isl, osl, concurrency and tpot_ms. All must measure the same deployment.
    A --capacity without a unit counts blocks of 16 tokens.

    \b
    kvsim calibrate results/ --model qwen3-32b --gpu h100 \\
        --tensor-parallel-size 2 --out timing.toml
    """
    from kvsim.api.calibrate import answer_calibrate
    from kvsim.cli.output import show
    from kvsim.report.calibration import print_calibration

    answer = answer_calibrate(files, arguments)
    show(answer, as_json, lambda: print_calibration(answer.result))
