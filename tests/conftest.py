"""Fixtures for all tests: a private cache, no network, a small workload, and a way to call the command."""

import json
import os

import pytest
from hypothesis import settings

import kvsim

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_and_offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Parallel workers share one cache, so that each policy is compiled once.
        temporary_folder = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            temporary_folder = temporary_folder.parent
        patch.setenv("KVSIM_CACHE", str(temporary_folder / "cache"))
        patch.setenv("KVSIM_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("KVSIM_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def agents():
    """A generated workload that is under pressure at a few thousand blocks."""
    return kvsim.load("synthetic:sessions=24,requests=30,requests_spread=0.6", stagger=20)


class Command:
    """Calls the `kvsim` command with some arguments, and returns click's result."""

    def __call__(self, *arguments, input=None):
        from click.testing import CliRunner

        from kvsim.cli import main

        return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)

    def output(self, *arguments):
        """Return the standard output of a command that must succeed."""
        result = self(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *arguments):
        """Return what a command prints with --json, parsed."""
        return json.loads(self.output(*arguments, "--json"))

    def error(self, *arguments):
        """Return the standard error of a command that must fail."""
        result = self(*arguments)
        assert result.exit_code != 0, result.output
        return result.stderr


@pytest.fixture
def cli():
    """Runs kvsim in this process. An exception that would show a traceback fails the test."""
    return Command()


@pytest.fixture
def slow_caches_see_the_queue(monkeypatch):
    """Lets the policies of the step-by-step engine ask what its waiting requests need."""
    import slow_engine
    import slow_rules

    make_replica = slow_engine.SlowReplica

    def with_queue_shown(*arguments):
        replica = make_replica(*arguments)
        for cache in (replica.cache, *(tier.cache for tier in (replica.host, replica.disk) if tier)):
            slow_rules.show_queue(cache, replica)
        return replica

    monkeypatch.setattr(slow_engine, "SlowReplica", with_queue_shown)
