"""kvsim's own plug-in for vLLM, which is in `kvsim/vllm/`: where it can run a policy or a rule, and its flags."""

from collections.abc import Mapping

from kvsim.launch.service import Service
from kvsim.launch.shell import FlagValues
from kvsim.models.shape import Shape

# The settings of kvsim that it can carry, under the same names.
SETTINGS = ("policy", "host_policy", "admission")
CAUTION = "In vLLM this needs kvsim's plug-in, which has not yet been run on a GPU. Install kvsim beside vLLM."

# The layers whose cache is one kind of block that keeps every token, which is all that the plug-in can follow.
_ORDINARY_LAYER_KINDS = {"full", "latent"}


def is_used(service: Service) -> bool:
    """Return whether the service has a policy or an admission rule that the plug-in will run."""
    return bool(service.rules) and not obstacle(service)


def obstacle(service: Service) -> str:
    """Return a sentence on why the plug-in could not run the service's rules, or "" if it could."""
    entry = service.groups[0]
    untested = {
        "SGLang": service.engine != "vllm",
        "Dynamo, which needs an older vLLM": service.router == "dynamo",
        "speculative decoding": service.speculative_tokens > 0,
        "prefill workers": service.has_prefill_workers,
        "a shared pool": entry.uses_pool,
    }
    for feature, is_in_use in untested.items():
        if is_in_use:
            return f"kvsim's plug-in does not run with {feature}."
    return obstacle_in_rules(service.rules, service.shape)


def obstacle_in_rules(rules: Mapping[str, str | None], shape: Shape | None) -> str:
    """Return a sentence on why the plug-in could not run these rules for this model on any server, or ""."""
    if shape and not set(shape.layer_kinds) <= _ORDINARY_LAYER_KINDS:
        return "kvsim's plug-in does not run a model with windows, recurrent states or sparse attention."
    if None in rules.values():
        return "kvsim's plug-in loads a policy or a rule from a file, so save it in one."
    return ""


def flags(rules: Mapping[str, str | None], shape: Shape | None) -> FlagValues:
    """Return the flags of `vllm serve` that run these rules."""
    settings: dict[str, object] = dict(rules)
    # A policy that weighs what a block costs to recompute must be given the same figure as in the simulation.
    if shape and rules.keys() - {"admission"}:
        settings["attention_length"] = shape.attention_length
    return {"--scheduler-cls": "kvsim.vllm.Scheduler", "--additional-config": {"kvsim": settings}}
