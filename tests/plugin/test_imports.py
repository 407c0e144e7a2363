"""The plug-in brings no heavy library into a server."""

import subprocess
import sys

PROGRAM = """
import sys
import kvsim.vllm.config, kvsim.vllm.recording, kvsim.vllm.tracker
from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm.served_policy import ServedPolicy, load_policy

ServedPolicy(factory=load_policy("adaptive"), block_size=16).mirror(100)
find_policy("session-gate", ADMISSION)
print(sorted({"pandas", "matplotlib", "pyarrow", "scipy", "numba", "rich", "vllm"} & set(sys.modules)))
"""


def test_it_imports_only_light_libraries():
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stdout == "[]\n"
