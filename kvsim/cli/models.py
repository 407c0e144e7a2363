import click

from kvsim.cli import options


@click.command()
@click.option("--gpu", default="h100", show_default=True, help="The GPU to size them on: a preset or a TOML file.")
@options.as_json
def models(gpu: str, as_json: bool) -> None:
    """List the models and GPUs that have a name.

    Each model comes with what a token and a checkpoint cost, and the least GPUs that hold one whole context.
    """
    from kvsim.hardware.catalog import catalog
    from kvsim.hardware.gpus import find_gpu
    from kvsim.report import terminal
    from kvsim.report.models import print_catalog

    found = catalog(find_gpu(gpu))
    if as_json:
        terminal.print_json(found)
    else:
        print_catalog(found)
