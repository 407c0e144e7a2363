"""Matches kvsim's weight matrices against the module names that a checkpoint's quantization config lists."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

# Checkpoints differ in what they call the same module. These substitutions turn their names into kvsim's.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(language_model\\?\.model|model\\?\.language_model|backbone)(?=\\?\.)": "model",
        r"\b(block_sparse_moe|feed_forward|ffn)\b": "mlp",
        r"\b(shared_expert|shared_mlp)\b(?!s)": "shared_experts",
        r"(?<=\.)attn\b": "self_attn",
        r"\bw1\b": "gate_proj",
        r"\bw2\b": "down_proj",
        r"\bw3\b": "up_proj",
        r"\.weight$": "",
    }.items()
]
# A checkpoint may store several of kvsim's matrices as one.
_FUSED_MATRICES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LAYER_PREFIX = re.compile(r"model\.layers\.(\d+)\.")

# A function that takes a matrix's full path, and returns something true if it matches.
_Matcher = Callable[[str], object]


class ModuleNames:
    """A list of module names. Each is a part of a path, a glob, or a regular expression that follows "re:"."""

    def __init__(self, names: Iterable[object]) -> None:
        # A list can have hundreds of names, most of them for a single layer, so they are kept by layer. The key None
        # holds the names that may match in any layer.
        self._matchers: defaultdict[int | None, list[_Matcher]] = defaultdict(list)
        for name in map(str, names):
            for pattern, replacement in _RESPELLINGS:
                name = pattern.sub(replacement, name)
            prefix = _LAYER_PREFIX.match(name)
            layer_index = int(prefix[1]) if prefix else None
            parent, dot, last_part = name.rpartition(".")
            for matrix_name in _FUSED_MATRICES.get(last_part, [last_part]):
                self._matchers[layer_index].append(_matcher_for(parent + dot + matrix_name))

    def include(self, layer_index: int, matrix_name: str) -> bool:
        """Return True if any of the names matches this matrix of this layer."""
        path = f"model.layers.{layer_index}.{matrix_name}"
        matchers = self._matchers.get(None, []) + self._matchers.get(layer_index, [])
        return any(matches(path) for matches in matchers)


def _matcher_for(name: str) -> _Matcher:
    """Return the function that tests paths against one name."""
    if name.startswith("re:"):
        try:
            return re.compile(name.removeprefix("re:")).match
        except re.error as error:
            raise ValueError(f"its quantization names {name!r}, which is not a regular expression: {error}") from None
    if "*" in name or "?" in name:
        glob = re.escape(name).replace(r"\*", ".*").replace(r"\?", ".")
        return re.compile(rf"(^|\.){glob}(\.|$)").search
    if re.search(r"(gate|\d)$", name):
        # Such a name must end at a dot: the router "gate" is not "gate_proj", and "layers.1" is not "layers.10".
        return lambda path: f"{name}." in f"{path}."
    return lambda path: bool(name) and name in path
