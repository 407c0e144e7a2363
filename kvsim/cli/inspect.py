"""`kvsim inspect`."""

from kvsim.api.arguments import LoadArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(LoadArguments, TRACES, AS_JSON)
def inspect(traces: tuple[str, ...], arguments: LoadArguments, as_json: bool) -> None:
    """Say what was read from a trace, and what had to be assumed about it."""
    from kvsim.analysis.inspection import inspect_trace
    from kvsim.api.answer import Answer
    from kvsim.api.load import as_trace
    from kvsim.cli.output import show
    from kvsim.report.inspection import print_inspection

    inspection = inspect_trace(as_trace(traces, arguments.loading))
    answer = Answer(result=inspection, document=inspection, warnings=inspection.warnings)
    show(answer, as_json, lambda: print_inspection(inspection))
