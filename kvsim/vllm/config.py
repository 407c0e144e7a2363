"""The plug-in's settings, which travel under the key "kvsim" of vLLM's `--additional-config`."""

from typing import Annotated, Self

import msgspec

from kvsim.errors import KvsimError
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.specs import unknown_name_message
from kvsim.vllm import CONFIG_KEY, SCHEDULER_CLASS


class PluginConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What the operator has chosen. Nothing that a client sends can change it."""

    policy: str = "lru"
    """The eviction policy of the GPU's cache, named as `--policy` names it."""
    admission: str = "fcfs"
    """The admission rule, named as `--admission` names it."""
    host_policy: str | None = None
    """The eviction policy of the host tier. By default it is the GPU's, as in a simulation."""
    trace: str | None = None
    """The file to which a line is added for each request."""
    attention_length: Annotated[float, msgspec.Meta(gt=0)] = DEFAULT_ATTENTION_LENGTH
    """The position at which a token costs twice as much as the first, for `leaf.cost`."""
    compile: bool | None = None
    """Whether to compile the policies at start-up. By default their `compile_above` decides."""

    @classmethod
    def parse(cls, additional_config: object) -> Self:
        """Return the settings in vLLM's `additional_config`. Raise KvsimError if they are missing or wrong."""
        given = additional_config.get(CONFIG_KEY) if isinstance(additional_config, dict) else None
        if not isinstance(given, dict):
            raise KvsimError(
                f"{SCHEDULER_CLASS} needs its settings, as in "
                """--additional-config '{"kvsim": {"policy": "adaptive"}}'"""
            )
        subject = f'--additional-config, under "{CONFIG_KEY}"'
        for name in given:
            if name not in cls.__struct_fields__:
                raise KvsimError(f"{subject}: {unknown_name_message('setting', name, cls.__struct_fields__)}")
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise KvsimError(f"{subject}: {error}") from None
