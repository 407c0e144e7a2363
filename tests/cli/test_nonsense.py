"""A number that makes no sense is refused by its flag's name, before the trace is read."""

import math

import pytest

import kvsim
from kvsim.api.groups import shared_options
from kvsim.cli import main
from kvsim.serving.config import SIZES

LOG = "synthetic:sessions=30,requests=6,first_prompt=2000,output=20"
REQUIRED = {"explain": ["--request", 0], "convert": ["--out", "unwritten.parquet"], "evaluate": ["lru"]}


def options_of_command(name):
    """Return the shared options of a command. The simplest commands declare no arguments class, and have none."""
    arguments_class = main.commands[name].callback.__annotations__.get("arguments")
    return shared_options(arguments_class).values() if arguments_class else []


def nonsense_for(option):
    if option.name in SIZES:
        return ["-1", "nan", "1e308", *(["0"] if option.name == "capacity" else [])]
    if not set(option.types) <= {int, float}:
        return []
    values = ["-1", "nan", "-inf"]
    if option.least != 0:
        values += ["0", "1e-308"]
    # Where infinity has a meaning, such as no cap on pauses, so has any large number.
    if option.most != math.inf:
        values += ["inf", "1e308", "9" * 400]
    return values


@pytest.mark.parametrize("command", [name for name in main.commands if options_of_command(name)])
def test_every_numeric_flag_refuses_nonsense(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    cases = [(option.flag, value) for option in options_of_command(command) for value in nonsense_for(option)]
    assert cases
    for flag, value in cases:
        message = cli.error(command, *REQUIRED.get(command, ()), "absent.jsonl", f"{flag}={value}")
        assert flag in message.splitlines()[-1], (flag, value)


@pytest.mark.parametrize("price", ["1e308", "1e-308", "0", "-1", "nan", "inf", "h100=1e308"])
def test_plan_refuses_a_price_that_is_nonsense(cli, price):
    assert "--gpu-price" in cli.error("plan", LOG, "--model", "llama-3.1-8b", "--gpu", "h100", f"--gpu-price={price}")


@pytest.mark.parametrize("value", ["1e308", "1e12", "-1", "nan", "inf"])
@pytest.mark.parametrize(
    ("table", "key"), [("", "host_gib"), ("[gpus]", "h100"), ('[models."claude-sonnet-4-6"]', "output")]
)
def test_a_file_of_prices_with_nonsense_is_refused(cli, tmp_path, table, key, value):
    (tmp_path / "prices.toml").write_text(f"{table}\n{key} = {value}")
    message = cli.error("bill", LOG, "--prices", tmp_path / "prices.toml")
    assert "prices.toml" in message and key in message


@pytest.mark.parametrize("keyword", ["tensor_parallel_size", "gpu_memory_utilization", "duration", "capacity", "tpot"])
def test_python_names_the_flag_too(keyword):
    with pytest.raises(kvsim.KvsimError, match=f"^--{keyword.replace('_', '-')}"):
        kvsim.plan("absent.jsonl", model="llama-3.1-8b", **{keyword: 0})
