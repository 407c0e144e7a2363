"""A table of finished text, for the terminal and for Markdown."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from kvsim.text import Numeral, one_line

Row = TypeVar("Row")
# A heading, and how to show a row under it.
Columns = Mapping[str, Callable[[Row], str]]


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[list[str]]
    # Whether a row that starts with a new value opens a section.
    grouped: bool = False

    @classmethod
    def of(cls, rows: Iterable[Row], columns: Columns[Row], grouped: bool = False) -> "TextTable":
        shown = ([show(row) for show in columns.values()] for row in rows)
        return cls(list(columns), [[type(cell)(one_line(cell)) for cell in row] for row in shown], grouped)

    @property
    def numeric(self) -> list[bool]:
        columns = ([row[index] for row in self.rows] for index in range(len(self.headings)))
        return [all(isinstance(cell, Numeral) for cell in column if cell) for column in columns]

    def markdown(self) -> str:
        rule = ["--:" if numeric else "---" for numeric in self.numeric]
        return "\n".join(f"| {' | '.join(row)} |" for row in (self.headings, rule, *self.rows))

    def print(self) -> None:
        """In a pipe nothing may wrap: a number on two lines is worse than a long line."""
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        whole, numeric = sum(widths) + 2 * (len(widths) - 1), self.numeric
        if sys.stdout.isatty() and whole > shutil.get_terminal_size().columns:
            return self._print_wrapped()

        def line(cells: list[str]) -> str:
            padded = zip(cells, widths, numeric, strict=True)
            return "  ".join(
                cell.rjust(width) if right else cell.ljust(width) for cell, width, right in padded
            ).rstrip()

        rule = "─" if (sys.stdout.encoding or "utf").lower().startswith("utf") else "-"
        print(line(self.headings), rule * whole, *map(line, self._sectioned()), sep="\n")

    def _sectioned(self) -> Iterator[list[str]]:
        for index, row in enumerate(self.rows):
            repeats = self.grouped and index and row[0] == self.rows[index - 1][0]
            if self.grouped and index and not repeats:
                yield [""] * len(row)
            yield ["" if repeats else row[0], *row[1:]]

    def _print_wrapped(self) -> None:
        # Importing rich takes a tenth of a whole `kvsim run`, so it is kept for this.
        from rich import box
        from rich.console import Console
        from rich.table import Table as RichTable
        from rich.text import Text

        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading, numeric in zip(self.headings, self.numeric, strict=True):
            table.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
        for row in self._sectioned():
            table.add_row(*map(Text, row))
        Console(width=shutil.get_terminal_size().columns).print(table)
