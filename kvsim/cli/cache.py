"""`kvsim cache`."""

import shutil

import click

from kvsim.files import cache_folder


@click.command()
@click.option("--clear", is_flag=True, help="Delete everything in kvsim's own cache.")
def cache(clear: bool) -> None:
    """Show or clear kvsim's own cache of parsed traces, compiled policies and the replays that `evaluate` reuses.

    Set KVSIM_CACHE to keep it in another folder. To parse a trace afresh, give a command --no-cache, or set
    KVSIM_NO_CACHE=1.
    """
    from kvsim.report.terminal import say

    # The prefix keeps --clear away from a checkout's own traces/ and policies/, wherever KVSIM_CACHE points.
    for name in ("kvsim-traces", "kvsim-policies", "kvsim-replays"):
        folder = cache_folder() / name
        num_entries = len(list(folder.glob("[!.]*")))
        megabytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
        contents = f"{num_entries:,} entries, {megabytes:,.1f} MB, in {folder}"
        if clear and folder.exists():
            shutil.rmtree(folder)
        say(f"Cleared {contents}" if clear else contents)
