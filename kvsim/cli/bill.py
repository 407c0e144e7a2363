"""`kvsim bill`."""

from kvsim.api.arguments import BillArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(BillArguments, TRACES, AS_JSON, main_options=("input_price", "prices"))
def bill(traces: tuple[str, ...], arguments: BillArguments, as_json: bool) -> None:
    """Say where the money for a log's API calls went, and what each change to caching would have saved."""
    from kvsim.api.bill import answer_bill
    from kvsim.cli.output import show
    from kvsim.report.bill import print_bill_findings

    answer = answer_bill(traces, arguments)
    show(answer, as_json, lambda: print_bill_findings(answer.result))
