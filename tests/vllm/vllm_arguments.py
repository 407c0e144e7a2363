"""Gives commands to the parsers of vLLM and of Dynamo, and builds the configuration that vLLM would start with.

For Dynamo it is run as a program, beside the older vLLM that Dynamo needs. It then takes a file as sglang_arguments.py
does.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser


def _engine_arguments_of_vllm(arguments):
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments)
    validate_parsed_serve_args(parsed)
    # The server looks these up only once its engine has started.
    assert parsed.headless or parsed.tool_call_parser in ToolParserManager.list_registered()
    assert not parsed.reasoning_parser or parsed.reasoning_parser in ReasoningParserManager.list_registered()
    parsed.model = parsed.model_tag
    return AsyncEngineArgs.from_cli_args(parsed)


def _check_connectors(config):
    """Raise unless vLLM has each connector that this value of `--kv-transfer-config` names."""
    assert config["kv_connector"] in KVConnectorFactory._registry
    for inner in config.get("kv_connector_extra_config", {}).get("connectors", []):
        _check_connectors(inner)


def settings_of(command):
    """Return the settings with which vLLM would start, for a command with "words" and an "environment"."""
    words = command["words"]
    with mock.patch.dict(os.environ, command["environment"]):
        if "dynamo.frontend" in words:
            from dynamo.frontend.main import parse_args

            with mock.patch("sys.argv", words[2:]):
                return {"router_mode": parse_args()[0].router_mode}
        if "dynamo.vllm" in words:
            from dynamo.vllm.args import parse_args

            arguments = parse_args(words[3:]).engine_args
        else:
            arguments = _engine_arguments_of_vllm(words[2:])
        if arguments.kv_transfer_config:
            _check_connectors(vars(arguments.kv_transfer_config))
        if not command["has_config"]:
            return {}
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless="--headless" in words)
    return {
        "gpus": config.parallel_config.world_size_across_dp,
        "ranks": config.parallel_config.data_parallel_size,
        "block_size": config.cache_config.block_size,
        "token_budget": config.scheduler_config.max_num_batched_tokens,
        "sequences": config.scheduler_config.max_num_seqs,
        "caches_prefixes": config.cache_config.enable_prefix_caching,
    }


def outcome_of(command):
    try:
        return {"settings": settings_of(command)}
    except (Exception, SystemExit):
        return {"refusal": traceback.format_exc(limit=-3)}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps([outcome_of(command) for command in json.loads(path.read_text())]))
