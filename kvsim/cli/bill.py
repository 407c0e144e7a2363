"""`kvsim bill`."""

from kvsim.api.arguments import BillArguments
from kvsim.cli.options import AS_JSON, TRACES, command


@command(BillArguments, TRACES, AS_JSON, main_options=("input_price", "prices"))
def bill(traces: tuple[str, ...], arguments: BillArguments, as_json: bool) -> None:
    """Say what a log's input tokens cost on a provider's API, and what each change to caching would have saved."""
    from kvsim.api.bill import answer_bill
    from kvsim.cli.output import show
    from kvsim.report.bill import print_bills

    answer = answer_bill(traces, arguments)
    meta, bills = answer.result
    show(answer, as_json, lambda: print_bills(meta, bills, lead=True))
