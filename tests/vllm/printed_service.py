"""Runs launch lines as they are printed: in bash, with only their addresses filled in.

Each machine gets an address of its own on loopback, so that the printed ports do not clash.
"""

import os
import random
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests
import zmq
from launching import ADDRESS, Command
from real_server import ENVIRONMENT, running, wait_until
from zmq.devices import ThreadProxy

from kvsim.launch.service import ROUTER_PORT, WORKER_PORT


def environment_for(program):
    """Return the variables with which a program finds itself and the engine that it needs, and stays on loopback."""
    folders = [Path(sys.prefix, "programs")]
    if program.startswith("dynamo"):
        folders.insert(0, Path(sys.prefix, "dynamo"))
    environment = os.environ | ENVIRONMENT
    # It would open the endpoint for prompts' tokens, which a line must open itself.
    del environment["VLLM_SERVER_DEV_MODE"]
    return environment | {
        "PATH": os.pathsep.join([f"{sys.prefix}/bin", f"{sys.prefix}/programs/bin", os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *map(str, folders)]),
        "SGLANG_HOST_IP": "127.0.0.1",
    }


def _start_event_broker():
    """Start a broker for Dynamo's events, and return its address. With none, workers listen on every interface."""
    broker = ThreadProxy(zmq.XSUB, zmq.XPUB)
    publishers_port = broker.bind_in_to_random_port("tcp://127.0.0.1")
    subscribers_port = broker.bind_out_to_random_port("tcp://127.0.0.1")
    broker.start()
    return f"xsub=tcp://127.0.0.1:{publishers_port},xpub=tcp://127.0.0.1:{subscribers_port}"


class PrintedService(ExitStack):
    """Two workers, which run until others are asked for, and a router in front of them."""

    def __init__(self, folder, step_seconds):
        super().__init__()
        self.folder = folder
        self.step_seconds = step_seconds
        # Another run of the tests on this machine has other addresses.
        network = f"127.{random.SystemRandom().randint(1, 254)}.{random.SystemRandom().randint(1, 254)}"
        self.addresses = {"ETCD_HOST": f"{network}.1", "REPLICA_1": f"{network}.2", "REPLICA_2": f"{network}.3"}
        self.router_address = f"{network}.4"
        self.worker_line = None
        self.event_broker = _start_event_broker()

    def start_workers(self, lines):
        """Start two workers with the first command of these lines, unless they are running."""
        line = next(line for line in lines if not line.startswith("#"))
        if line == self.worker_line:
            return
        self.close()
        self.worker_line = None
        hosts = [self.addresses["REPLICA_1"], self.addresses["REPLICA_2"]]
        workers = [self.enter_context(self._running(line, host)) for host in hosts]
        for host, (process, log) in zip(hosts, workers, strict=True):
            if Command.of(line).program == "dynamo.vllm":
                wait_until(lambda log=log: "Registering model" in log.read_text(), process, log)
            else:
                wait_until(lambda host=host: requests.get(f"http://{host}:{WORKER_PORT}/health").ok, process, log)
        self.worker_line = line

    @contextmanager
    def router(self, lines, model):
        """Run the last command of these lines, and yield its URL once it serves."""
        line = [line for line in lines if not line.startswith("#")][-1]
        url = f"http://{self.router_address}:{ROUTER_PORT}"
        greeting = {"model": model, "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}

        def serves():
            return requests.post(f"{url}/v1/chat/completions", json=greeting, timeout=60).ok

        with self._running(line, self.router_address) as (process, log):
            wait_until(serves, process, log)
            # It may have found only one worker so far.
            time.sleep(2)
            yield url

    @contextmanager
    def _running(self, line, host):
        addresses = {**self.addresses, "THIS_HOST": host}
        filled_in = ADDRESS.sub(lambda word: addresses[word.group()], line)
        machine = self.folder / host
        machine.mkdir(exist_ok=True)
        log = machine / "output.log"
        environment = self._environment(Command.of(line).program, host)
        with running(["bash", "-c", filled_in], log, log, env=environment, cwd=machine) as process:
            yield process, log

    def _environment(self, program, host):
        return environment_for(program) | {
            "STEP_SECONDS": str(self.step_seconds),
            # A folder stands in for etcd, and Dynamo listens on loopback only.
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self.folder / "discovery"),
            "DYN_TCP_RPC_HOST": host,
            "DYN_TCP_RESPONSE_STREAM_HOST": host,
            "DYN_EVENT_PLANE_HOST": host,
            "DYN_SYSTEM_HOST": host,
            "DYN_ZMQ_BROKER_URL": self.event_broker,
        }
