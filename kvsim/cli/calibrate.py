"""`kvsim calibrate`."""

import os
from dataclasses import replace

import click

from kvsim.api.arguments import CalibrateArguments
from kvsim.api.groups import declare_output
from kvsim.cli.options import AS_JSON, command
from kvsim.text import one_line


@command(
    CalibrateArguments,
    click.Argument(["files"], nargs=-1, required=True, metavar="FILE..."),
    AS_JSON,
    main_options=("model", "gpu", "tensor_parallel_size", "only", "out"),
)
def calibrate(files: tuple[str, ...], arguments: CalibrateArguments, as_json: bool) -> None:
    """Fit the simulated step times to your own server's logs or benchmarks.

    A FILE is a log with each request's TTFT or latency, in any format that kvsim reads, such as AIPerf's
    profile_export.jsonl. Each log is one period of one server's traffic, cache hits and all. A FILE may also be a
    result of `vllm bench serve --save-result`, SGLang's benchmark, GuideLLM or AIPerf, a table with the columns isl,
    osl, concurrency and tpot_ms, or a folder of such files. All must measure the same deployment. A --capacity without
    a unit counts the log's blocks, or for benchmarks blocks of 16 tokens.

    \b
    kvsim calibrate monday.csv friday.csv --model qwen3-32b --gpu h100 \\
        --tensor-parallel-size 2 --out timing.toml
    """
    from kvsim.api.calibrate import answer_calibrate
    from kvsim.cli.output import show
    from kvsim.report.calibration import print_calibration

    if arguments.out and not (arguments.plot or as_json):
        plot_path = f"{os.path.splitext(arguments.out)[0]}-calibration.png"
        declare_output("plot", plot_path)
        arguments = replace(arguments, plot=plot_path)

    answer = answer_calibrate(files, arguments)
    show(answer, as_json, lambda: print_calibration(answer.result))
    if arguments.plot:
        click.echo(f"Measured beside simulated: {one_line(str(arguments.plot))}", err=True)
