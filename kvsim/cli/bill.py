import click

from kvsim.cli import options
from kvsim.groups import InputPrice
from kvsim.settings import LoadOptions, flags_for


@click.command()
@options.prices
@options.as_json
@options.traces
@options.groups
def bill(price: InputPrice, prices: str | None, as_json: bool, traces: tuple[str, ...], loading: LoadOptions) -> None:
    """Say what input cost, and what each change would have saved."""
    from kvsim.billing.bill import bills
    from kvsim.billing.prices import load_prices
    from kvsim.ingest.load import load_trace
    from kvsim.replay.measures import ReplayScenario
    from kvsim.report import terminal
    from kvsim.report.bill import print_bills

    price_list, scenario = load_prices(prices), ReplayScenario.of(load_trace(traces, loading))
    found, meta = (
        bills(scenario, price_list, price.input_price),
        scenario.provenance(loading.seed, flags=price.given() | flags_for(prices=prices)),
    )
    if as_json:
        terminal.print_json({"meta": meta, "bills": found})
    else:
        print_bills(meta, found, lead=True)
    terminal.warn(meta.warnings)
