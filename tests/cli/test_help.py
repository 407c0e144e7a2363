"""`--help` shows every command and every option, under a heading."""

import re

import click
import pytest

from kvsim.cli import main
from kvsim.cli.help import MAIN_OPTIONS, OPTION_SECTIONS, OTHER_OPTIONS, CommandWithSections, option_sections

GROUPED = [name for name, command in main.commands.items() if isinstance(command, CommandWithSections)]


def options_of(name):
    return [param for param in main.commands[name].params if isinstance(param, click.Option)]


def test_the_commands_are_listed_by_purpose_with_one_whole_line_each(cli):
    shown = cli.output("--help")
    listed = re.findall(r"^  ([a-z][\w-]*)  +[A-Z].*\.$", shown, re.MULTILINE)
    assert sorted(listed) == sorted(main.commands)
    assert listed[:3] == ["run", "simulate", "evaluate"]
    assert "Plan a deployment:" in shown


@pytest.mark.parametrize("name", GROUPED)
def test_every_option_is_shown_once_under_a_heading(cli, name):
    _, after_description = re.split(r"^[A-Z].*:$", cli.output(name, "--help"), maxsplit=1, flags=re.MULTILINE)
    under_headings, _, rest = after_description.partition(f"{OTHER_OPTIONS}:")
    shown = re.findall(r"^  (?:-\w, )?(--[\w-]+)", under_headings, re.MULTILINE)
    assert sorted(shown) == sorted(option.opts[0] for option in options_of(name))
    assert rest.split()[:2] == ["-h,", "--help"]


def test_the_headings_list_no_option_that_is_gone():
    listed = {name for names in OPTION_SECTIONS.values() for name in names.split()}
    assert listed <= {option.name for name in GROUPED for option in options_of(name)}


def test_a_new_setting_is_shown_beside_the_one_declared_before_it():
    sections = option_sections([["gpu", "timing", "new_setting", "engine"], ["stray"]], main_options=["gpu"])
    assert {heading: names for heading, names in sections.items() if names} == {
        MAIN_OPTIONS: ["gpu"],
        "GPUs": ["timing", "new_setting"],
        "Engine": ["engine"],
        OTHER_OPTIONS: ["stray"],
    }
