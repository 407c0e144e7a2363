"""Tables in a narrow terminal, and ratios in words."""

import sys

import pytest

from kvsim.report.plan import describe_ratio
from kvsim.report.table import TextTable
from kvsim.text import Numeral

LABEL = "a much longer description of the change"
TABLE = TextTable(["what to change", "95% interval"], [[LABEL, Numeral("+10% to +25%")]])


def test_a_narrow_terminal_wraps_text_but_not_numbers(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "32")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    TABLE.print()
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) == 32
    assert lines[2].endswith("+10% to +25%")
    assert " ".join(lines[2:]).replace("+10% to +25%", "").split() == LABEL.split()


def test_a_pipe_gets_each_row_on_one_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "32")
    TABLE.print()
    assert capsys.readouterr().out.splitlines()[2:] == [f"{LABEL}  +10% to +25%"]


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        (0.8, "20% shorter"),
        (1.002, "about the same"),
        (1.5, "50% longer"),
        (2.34, "2.3 times as long"),
        (55.76, "56 times as long"),
        (1234, "1,200 times as long"),
    ],
)
def test_a_latency_ratio_reads_as_words(ratio, words):
    assert describe_ratio(ratio) == words
