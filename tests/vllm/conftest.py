"""Fixtures for the tests that need the real vLLM. Run these tests with `make test-vllm`.

Starting a server costs about 20 seconds of processor time, and an engine in this process almost nothing. So use
`virtual_clock.Engine` unless a test is about HTTP, and let tests share a server.
"""

import os
from contextlib import ExitStack

import pytest
from real_server import ENVIRONMENT, serving

# vLLM reads some of these as it is imported.
os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """A function that takes the arguments of `serving`, and returns a server that runs until the module's end."""
    with ExitStack() as servers:

        def start(*flags, **options):
            return servers.enter_context(serving(tmp_path_factory.mktemp("vllm"), *flags, **options))

        yield start
