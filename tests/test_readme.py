"""The README's commands run, and its tables are what they print."""

import re
import shlex

import pytest
from helpers import ROOT, mirrored

pytestmark = pytest.mark.filterwarnings("ignore")
README = (ROOT / "README.md").read_text().replace("\\\n", "")
SMALL = "synthetic:sessions=12,requests=10,requests_spread=0.3"
WITH_TABLES = re.findall(r"^    kvsim (.*)\n\n```\n((?s:.*?))```", README, re.MULTILINE)


def test_the_commands_and_the_python_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = README.replace("claude-code", SMALL).replace("my-logs/", SMALL)
    small = small.replace("--developers 200", "--developers 8 --duration 600")
    commands = [shlex.split(line) for line in re.findall(r"^    kvsim (.*)", small, re.MULTILINE)]
    assert {"plan", "simulate", "diagnose", "fit", "run", "evaluate"} <= {command[0] for command in commands}
    for command in commands:
        assert cli.output(*command)
    names = {}
    exec(re.search(r"```python\n(.*?)```", small, re.DOTALL)[1], names)
    assert len(names["hits"]) == 6 and len(names["times"]) == 2


@pytest.mark.parametrize("number", range(2))
def test_a_table_is_what_its_command_prints(cli, tmp_path, monkeypatch, number):
    monkeypatch.setenv("KVSIM_MIRROR", str(mirrored("claude-code.tar.xz").parent))
    monkeypatch.chdir(tmp_path)
    command, table = WITH_TABLES[number]
    assert " ".join(table.split()) in " ".join(cli.output(*shlex.split(command)).split())


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                    page.name,
                    anchor,
                )
