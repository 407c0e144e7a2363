"""Gets the launch lines of a set-up, and reads them as a shell would."""

import re
import shlex
from dataclasses import dataclass, replace
from functools import cache

import kvsim
from kvsim.launch.lines import launch_lines
from kvsim.launch.service import Api
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload

# The words that a reader replaces with addresses. One that is followed by "=" is the name of a variable.
ADDRESS = re.compile(r"\b(?:(?:THIS|FIRST|POOL|ETCD)_HOST|(?:REPLICA|PREFILL|DECODE)_\d+)\b(?!=)")


@dataclass
class Command:
    """A line's variables, and its other words."""

    environment: dict[str, str]
    words: list[str]

    @classmethod
    def of(cls, line):
        words = shlex.split(line)
        environment = {}
        while re.match(r"[A-Z_]+=", words[0]):
            name, value = words.pop(0).split("=", 1)
            environment[name] = value
        return cls(environment, words)

    @property
    def program(self):
        """The name of the program, or of the module that Python runs."""
        return self.words[2] if self.words[0] == "python" else self.words[0]

    @property
    def arguments(self):
        return self.words[3:] if self.words[0] == "python" else self.words[1:]

    def value(self, flag):
        """Return the word after a flag, or None if the command lacks that flag."""
        return self.words[self.words.index(flag) + 1] if flag in self.words else None


@cache
def _workload():
    return Workload(kvsim.load("synthetic:sessions=2,requests=2"))


def scenario_of(**settings):
    return Scenario.of(_workload(), Setup(**settings))


def service_of(api=Api.CHAT, **settings):
    """Return the service of a set-up whose clients speak this API."""
    return replace(scenario_of(**settings).service, client_apis=frozenset({api}))


def commands_of(service):
    """Return the service's commands, with loopback for every address."""
    lines = [ADDRESS.sub("127.0.0.1", line) for line in launch_lines(service)]
    return [Command.of(line) for line in lines if not line.startswith("#")]
