"""Gives commands to SGLang's own parser and start-up checks, as if this machine had a GPU of the given kind.

It is run as a program, since SGLang and vLLM both change `transformers` as they are imported. It reads a JSON list of
commands from a file, and replaces it with a list of SGLang's settings for each, or of its reason for refusing.
"""

import asyncio
import json
import os
import sys
import traceback
from contextlib import ExitStack
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

# SGLang imports these before it reads its arguments, and uses none of them until later.
_ABSENT_LIBRARIES = ("triton", "gguf", "IPython")
_CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "blackwell-rtx": (12, 0)}


class AbsentLibraries(MetaPathFinder, Loader):
    """Imports a mock in place of each absent library."""

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in _ABSENT_LIBRARIES else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[], __version__="3.9.0")

    def exec_module(self, module):
        pass


def pretend_gpu(architecture, memory_gib):
    """Return a context in which SGLang finds a GPU of this kind."""
    from sglang.srt.runtime_context import override_platform

    major, minor = _CAPABILITIES[architecture]
    stack = ExitStack()
    facts = {
        "is_cuda": True,
        "has_amx": False,
        "has_flashinfer": True,
        "is_sm90": major == 9,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100": major == 10,
        "is_sm100_or_sm110": major == 10,
        "is_sm120": major == 12,
        "is_blackwell": major >= 10,
        "device_sm": 10 * major + minor,
        "device_capability": (major, minor),
    }
    stack.enter_context(override_platform(**facts))
    answers = {
        "sglang.srt.arg_groups.serving_hook.get_device": "cuda",
        "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity": 1024 * memory_gib,
        "torch.cuda.get_device_capability": (major, minor),
        "torch.cuda.get_device_name": "NVIDIA",
    }
    for function, answer in answers.items():
        stack.enter_context(mock.patch(function, return_value=answer))
    return stack


def settings_of(command):
    """Return the settings with which SGLang would start."""
    from sglang.srt.server_args import prepare_server_args

    _, _, module, *arguments = command["words"]
    with mock.patch.dict(os.environ, command["environment"]), pretend_gpu(**command["gpu"]):
        if module == "dynamo.sglang":
            from dynamo.sglang.args import parse_args

            server_args = asyncio.run(parse_args(arguments)).server_args
        else:
            server_args = prepare_server_args(arguments)
        server_args.resolve_once()
        server_args.check_server_args()
        return server_args.resolved_dict()


def import_without_kernels():
    # These look for Triton as they are imported, and must not find the mock.
    import torch._dynamo
    import torch._inductor.runtime.triton_heuristics
    import torch.utils.flop_counter
    import torchvision  # noqa: F401

    torch.compile = lambda function=None, **options: function or (lambda later: later)
    sys.meta_path.append(AbsentLibraries())
    import triton

    triton.runtime.driver.active.get_current_target.return_value.backend = "cuda"
    from sglang.srt.layers import quantization

    # SGLang lists this format only if it finds CUDA as it is imported.
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config


def main(path):
    import_without_kernels()
    results = []
    for command in json.loads(path.read_text()):
        try:
            results.append({"settings": settings_of(command)})
        except (Exception, SystemExit):
            results.append({"refusal": traceback.format_exc(limit=-3)})
    path.write_text(json.dumps(results, default=str))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
