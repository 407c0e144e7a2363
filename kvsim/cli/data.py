"""`kvsim data`."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import click

from kvsim.errors import KvsimError
from kvsim.specs import unknown_name_message

if TYPE_CHECKING:
    from kvsim.ingest.datasets import DataSet


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--study", is_flag=True, help="Download every data set that the study uses, and go on if some cannot be reached."
)
def data(names: tuple[str, ...], study: bool) -> None:
    """List the public data sets, or download the named ones.

    If KVSIM_MIRROR names a folder or an address, it is tried first. KVSIM_OFFLINE=1 forbids any use of the network.
    """
    from kvsim.ingest.datasets import manifest

    datasets = manifest()
    for name in names:
        if name not in datasets:
            raise KvsimError(unknown_name_message("data set", name, datasets))
    wanted = [dataset for dataset in datasets.values() if dataset.name in names or (study and dataset.study)]
    if wanted:
        _download(wanted, required_names=names)
    else:
        _print_list(datasets.values())


def _print_list(datasets: Iterable["DataSet"]) -> None:
    from kvsim.ingest.datasets import data_folder
    from kvsim.report.table import TextTable

    rows = [[dataset.name, _availability(dataset), dataset.about, dataset.credit] for dataset in datasets]
    TextTable(headings=["name", "at hand", "what it is", "credit"], rows=rows).print()
    click.echo(f"\n`kvsim data NAME` downloads one into {data_folder()}")


def _availability(dataset: "DataSet") -> str:
    if dataset.path.is_file():
        return "here"
    return "in the mirror" if dataset.at_hand else "no"


def _download(datasets: Iterable["DataSet"], required_names: Collection[str]) -> None:
    """Try every data set. Then raise KvsimError if a required one is missing, or if any had a wrong checksum."""
    from kvsim.ingest.download import Downloader, Unavailable, WrongChecksum

    downloader = Downloader()
    failed_names = []
    for dataset in datasets:
        try:
            click.echo(f"{dataset.name}: {downloader.get(dataset)}, checksum verified")
        except (Unavailable, WrongChecksum) as error:
            click.echo(f"{dataset.name}: could not get it: {error}", err=True)
            if isinstance(error, WrongChecksum) or dataset.name in required_names:
                failed_names.append(dataset.name)
    if failed_names:
        raise KvsimError(f"failed to get {', '.join(failed_names)}")
