from typing import Any

import click

from kvsim.cli import options


@click.command()
@options.as_json
@options.reading
def inspect(**given: Any) -> None:
    """Say what was read, and what was assumed."""
    from kvsim.report import terminal
    from kvsim.report.inspection import inspection, print_inspection

    found = inspection(options.load_trace(given))
    if given["as_json"]:
        terminal.print_json(found)
    else:
        print_inspection(found)
    terminal.warn(found["warnings"])
