"""Starts a real `vllm serve` on loopback, with a stand-in for the model's forward pass."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

MODEL = str(Path(sys.prefix) / "model")
BLOCK_SIZE = 16
# Without VLLM_HOST_IP, vLLM probes an outside address to learn its own.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    # This adds /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
}
PATIENCE_SECONDS = 600


@dataclass
class Server:
    """A running server. `log` has its standard output, and `errors` its standard error."""

    url: str
    log: Path
    errors: Path

    def get(self, path):
        response = requests.get(self.url + path, timeout=PATIENCE_SECONDS)
        response.raise_for_status()
        return response

    def post(self, path, body=None, headers=None):
        response = requests.post(self.url + path, json=body, headers=headers, timeout=PATIENCE_SECONDS)
        assert response.ok, response.text
        return response

    def complete(self, call):
        """Send a `workloads.Call`, and return the number of cached tokens that the server reports."""
        body = {"prompt": call.prompt, "max_tokens": len(call.answer), "ignore_eos": True, "vllm_xargs": call.xargs}
        headers = {"X-Session-ID": call.session} if call.session else None
        usage = self.post("/v1/completions", body, headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(folder, *flags, capacity, environment=None):
    """Run a server with a cache of `capacity` blocks and any further flags. Its output goes to files in `folder`."""
    port = free_port()
    server = Server(f"http://127.0.0.1:{port}", folder / f"vllm-{port}.log", folder / f"vllm-{port}.errors")
    command = [
        *(Path(sys.prefix) / "bin" / "vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", port),
        *("--enforce-eager", "--enable-prompt-tokens-details", "--block-size", BLOCK_SIZE),
        # vLLM keeps one block for itself.
        *("--num-gpu-blocks-override", capacity + 1),
        *flags,
    ]
    with running(command, server.log, server.errors, env=os.environ | ENVIRONMENT | (environment or {})) as process:
        wait_until(lambda: server.get("/health"), process, server.log, server.errors)
        yield server


@contextmanager
def running(command, log, errors, **options):
    """Run a command with these options of `Popen`, and end it and its children afterwards. Its output goes to files."""
    log.write_text("")
    errors.write_text("")
    with log.open("a") as stdout, errors.open("a") as stderr:
        process = subprocess.Popen(
            list(map(str, command)), stdout=stdout, stderr=stderr, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        # vLLM's engine is a second process in the same group.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(is_ready, process, *logs):
    """Return once `is_ready` gives a true value. If the process ends first, raise with the ends of its logs."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if is_ready():
                return
        time.sleep(0.5)
    raise RuntimeError("\n".join([f"{process.args} did not start:", *(log.read_text()[-4000:] for log in logs)]))
