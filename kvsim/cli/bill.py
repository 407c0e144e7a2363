import click

from kvsim.cli import options
from kvsim.settings import LoadOptions, PriceOptions, ReplayOptions


@click.command()
@options.group("price", PriceOptions, without=["gpu_price"])
@options.prices
@options.as_json
@options.reading
def bill(price: PriceOptions, prices: str | None, as_json: bool, traces: tuple[str, ...], loading: LoadOptions) -> None:
    """Say what input cost, and what each change would have saved."""
    from kvsim.analysis.bill import bills
    from kvsim.analysis.prices import load_prices
    from kvsim.report import terminal
    from kvsim.report.bill import print_bills

    price_list, scenario = load_prices(prices), options.load_scenario(traces, loading, ReplayOptions())
    found, meta = bills(scenario, price_list, price.input_price), scenario.provenance(loading.seed)
    if as_json:
        terminal.print_json({"meta": meta, "bills": found})
    else:
        print_bills(meta, found, lead=True)
    terminal.warn(meta.warnings)
