"""`kvsim models`."""

import click

from kvsim.cli.options import AS_JSON


@click.command(params=[AS_JSON])
@click.option(
    "--gpu",
    default="h100",
    show_default=True,
    metavar="NAME|FILE.toml",
    help="The GPU to size the models on: a built-in name or a TOML file.",
)
def models(gpu: str, as_json: bool) -> None:
    """List the built-in models and GPUs.

    Each model is shown with the memory that a token and a checkpoint take, and the fewest GPUs that hold one request of
    the longest context.
    """
    from kvsim.hardware.catalog import catalog
    from kvsim.hardware.gpus import find_gpu
    from kvsim.report import terminal
    from kvsim.report.models import print_catalog

    listing = catalog(find_gpu(gpu))
    if as_json:
        terminal.print_json(listing)
    else:
        print_catalog(listing)
