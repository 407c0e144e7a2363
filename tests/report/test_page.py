"""The HTML report in headless Chromium, and hostile names in every output."""

import csv
import shutil

import pytest
from helpers import TIMING, write_lines

HOSTILE = '<img src=x onerror="window.pwned=1"></td><script>window.pwned=1</script>$\\frac$[bold]\x1b[31m' + "w" * 200


@pytest.fixture
def hostile_log(tmp_path):
    rows = [
        {"time_s": step, "session": f"{HOSTILE}{step % 4}", "prompt_tokens": 900 + step, "latency": 0.5}
        | {"output_tokens": 2}
        for step in range(200)
    ]
    return write_lines(tmp_path / "<b>$x^$\x1b[2J.jsonl", rows)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


SERVICE = "--timing", TIMING, "--model", "llama-3.1-8b", "--gpu", "h100", "--agents", 2, "--duration", 100


PLAN = "plan", "--model", "llama-3.1-8b", "--gpu", "h100", "--agents", 2, "--duration", 100, "--api-model", "glm-5"
CACHE = "diagnose", "--capacity", 150


@pytest.mark.parametrize("width", [360, 1280], ids=["phone", "laptop"])
@pytest.mark.parametrize(
    ("command", "heading", "plots"),
    [
        ((*CACHE, "--ttl", 60), "Verdict: capacity-bound", 3),
        ((*CACHE, *SERVICE), "Nothing limits this service at this load", 5),
        ((*PLAN, "--gpu-price", 2, "-j", 1), "llama-3.1-8b on 1 × H100, for $1,460 a month", 3),
    ],
    ids=["cache", "service", "plan"],
)
def test_the_page(cli, browser, hostile_log, tmp_path, width, command, heading, plots):
    cli.output(*command, hostile_log, "--html", tmp_path / "report.html")
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert errors == []
    assert page.inner_text("h1") == heading
    assert ("<b>$x^$" if command[0] == "plan" else "<script>window.pwned=1</script>") in page.inner_text("main")
    assert page.evaluate("[window.pwned ?? 0, document.scripts.length, document.querySelectorAll('b').length]") == [
        0,
        0,
        0,
    ]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * plots
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_in_the_terminal(cli, hostile_log, tmp_path):
    for command in (
        ["diagnose", "--capacity", 150],
        ["diagnose", "--capacity", 150, *SERVICE],
        ["explain", "--request", 99, "--capacity", 150],
        ["inspect"],
        [*PLAN, "-j", 1],
        ["curve", "--plot", tmp_path / "c.png"],
    ):
        result = cli(*command, hostile_log)
        assert result.exit_code == 0
        assert "\\x1b" in result.stdout
        assert "\x1b" not in result.output


def test_a_policy_s_name_is_no_formula_in_csv(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "@SUM(1).py").write_text("def priority(leaf):\n    return 0\n")
    cli.output("run", "--sessions", 1, "--policy", "@SUM(1).py", "--per-request", "hits.csv")
    with (tmp_path / "hits.csv").open() as file:
        assert next(csv.DictReader(file))["policy"] == "'@SUM(1).py"
