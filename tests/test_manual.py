"""The README and the manual show what their commands really print. `make docs` brings them up to date."""

import re
import shlex

import manual
import pytest
from helpers import ROOT, mirrored

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = "synthetic:sessions=12,requests=10,requests_spread=0.3"
# The one figure that depends on the machine: how long a policy's own code took.
REAL_TIME = re.compile(r"^.*\d µs$", re.MULTILINE)
# One defines words and the other describes the source, so neither is about a command.
WITHOUT_A_COMMAND = {"glossary.md", "design.md"}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_a_page_shows_what_its_commands_print(page, tmp_path, monkeypatch):
    text = page.read_text()
    if re.search(r"^\$ .*claude-code|\"claude-code\"", text, re.MULTILINE):
        monkeypatch.setenv("KVSIM_MIRROR", str(mirrored("claude-code.tar.xz").parent))
    shown, printed = (REAL_TIME.sub("", version) for version in (text, manual.with_current_output(text, tmp_path)))
    assert printed == shown, "run `make docs`, and reread the text around each change"
    assert ("```console" in text) != (page.name in WITHOUT_A_COMMAND)


def test_stale_output_is_replaced_and_a_failing_example_is_an_error(tmp_path):
    page = '```text title="a.txt"\nnew\n```\n\n```console\n$ cat \\\n  a.txt\nold\n```\n'
    assert manual.with_current_output(page, tmp_path) == page.replace("old", "new")
    with pytest.raises(RuntimeError, match="this example failed"):
        manual.with_current_output("```console\n$ kvsim run --no-such-flag | head -3\n```\n", tmp_path)


def test_the_readme_commands_that_show_no_output_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    small = readme.replace("claude-code", SMALL).replace("my-logs/", SMALL)
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^    kvsim (.*)", small, re.MULTILINE)]
    assert {"simulate", "fit", "evaluate"} <= {command[0] for command in commands}
    for command in commands:
        assert cli.output(*command)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere():
    broken = []
    for page in [*manual.PAGES, ROOT / "CHANGELOG.md", *(ROOT / "results").rglob("*.md")]:
        for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
            target, _, anchor = link.partition("#")
            file = page.parent / target if target else page
            if not file.exists() or (anchor and anchor not in anchors_of(file)):
                broken.append((page.name, link))
    assert broken == []
