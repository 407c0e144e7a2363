import click


@click.command()
@click.option("--clear", is_flag=True, help="Delete it all.")
def cache(clear: bool) -> None:
    """Show or clear kvsim's own cache.

    It holds parsed traces and compiled policies. KVSIM_CACHE moves it.
    --no-cache on a command, or KVSIM_NO_CACHE=1, turns off the part for traces.
    """
    import shutil

    from kvsim.files import cache_folder
    from kvsim.report.terminal import say

    # The prefix keeps --clear away from a checkout's own traces/ and policies/, wherever KVSIM_CACHE points.
    for name in ("traces", "policies"):
        folder = cache_folder() / f"kvsim-{name}"
        entries = len(list(folder.glob("[!.]*")))
        megabytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
        if clear and folder.exists():
            shutil.rmtree(folder)
        say(f"{'Cleared ' * clear}{entries:,} entries, {megabytes:,.1f} MB, in {folder}")
