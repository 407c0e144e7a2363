"""One declaration gives an option its flag, its checks and its place in a file."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from click.testing import CliRunner

import kvsim
from kvsim.cli import options
from kvsim.settings import LoadOptions, WorkOptions, option


@dataclass(frozen=True, kw_only=True)
class Example(LoadOptions):
    policy: str = option("lru", "Policies.", lists=True)
    replicas: int = option(1, "Engines.", least=1, lists=True)
    arrivals: Literal["recorded", "closed"] = option("recorded", "When requests come.")


@dataclass(frozen=True, kw_only=True)
class ExampleArguments:
    examples: list[Example]
    work: WorkOptions


@options.command(ExampleArguments)
def command(arguments):
    return arguments.examples, arguments.work


def parsed(*words):
    return command.main(words, standalone_mode=False)


def test_flags_become_options_and_options_become_flags():
    words = "--policy ttl:a=1,b=2,lfu --replicas 2,4 --replicas 8 --arrivals closed --no-cache --skip-bad-lines"
    examples, work = parsed(*words.split(), "--column", "time=when, session=who", "--seed", "3", "--stagger", "0.1")
    example = examples[0]
    pairs = [(combination.policy, combination.replicas) for combination in examples]
    assert pairs == [(policy, replicas) for policy in ("ttl:a=1,b=2", "lfu") for replicas in (2, 4, 8)]
    assert (example.columns, example.cache) == ({"time": "when", "session": "who"}, False)
    assert work == WorkOptions(seed=example.seed) == WorkOptions(seed=3)
    assert parsed(*Example.flags(*examples))[0] == examples
    assert parsed() == ([Example()], WorkOptions())
    assert Example().flags() == []


@pytest.mark.parametrize("words", ["--replicas 2,x", "--replicas ,", "--column time", "--arrivals x"])
def test_a_bad_value_is_named_with_its_flag(words):
    assert f"Invalid value for '{words.split()[0]}'" in CliRunner().invoke(command, words.split()).stderr


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"sessions": 2.5}, "sessions must be a whole number"),
        ({"stagger": True}, "stagger must be a number"),
        ({"cache": "no"}, "cache must be true or false"),
        ({"columns": "time=when"}, "columns must be a table"),
        ({"replicas": [2, "four"]}, "replicas must be a whole number"),
        ({"replicas": [0]}, "at least 1"),
        ({"arrivals": "open"}, "one of recorded, closed"),
    ],
)
def test_a_file_s_values_are_checked(table, message):
    with pytest.raises(kvsim.KvsimError, match=message):
        Example.combinations(table)


def test_any_whole_number_becomes_an_int():
    (example,) = Example.combinations({"sessions": np.int64(4), "replicas": [2.0], "columns": {"time": "when"}})
    assert example.flags() == ["--column", "time=when", "--sessions", "4", "--replicas", "2"]
