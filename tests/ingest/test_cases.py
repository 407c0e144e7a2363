"""Each input under cases/ must give the result that cases.toml states for it."""

import json
import re
import tomllib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "cases"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", CASES)
def test_case(cli, monkeypatch, name):
    case = CASES[name]
    monkeypatch.chdir(FOLDER / name)
    words = case["command"].split()
    result = cli(*words, *["--no-cache"] * (words[0] != "calibrate"), "--json")
    said = " ".join(result.stderr.split())
    assert (result.exit_code == 0) == ("expect" in case), said
    if "expect" in case:
        answer = json.loads(result.stdout)
        fields = answer | answer.get("meta", {}) | answer.get("results", answer.get("bills", [{}]))[0]
        if runs := sorted((each["run"] for each in answer.get("runs", [])), key=lambda run: run["tpot_ms"]):
            fields |= {key: [run[key] for run in runs] for key in runs[0]}
        assert {key: fields[key] for key in case["expect"]} == case["expect"], case["why"]
        said = " ".join(fields["warnings"])
    assert re.search(case.get("says", ""), said)
    assert case.get("never_says", "Traceback") not in result.output
