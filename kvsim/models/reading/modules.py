"""The names by which a checkpoint's quantization picks out matrices."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

# Checkpoints differ in what they call the same module. Each is put as kvsim's matrices are named.
_SPELLINGS = [
    (re.compile(other), ours)
    for other, ours in {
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
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OF_ONE_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class ModuleNames:
    """Each is a substring, a glob, or a regular expression after `re:`."""

    def __init__(self, names: Iterable[object]) -> None:
        # Lists run to hundreds of names, most of which are of one layer.
        self._tests: defaultdict[int | None, list[Callable[[str], object]]] = defaultdict(list)
        for name in map(str, names):
            for other, ours in _SPELLINGS:
                name = other.sub(ours, name)
            fused = name.rpartition(".")[2]
            layer = _OF_ONE_LAYER.match(name)
            for part in _FUSED.get(fused, [fused]):
                self._tests[int(layer[1]) if layer else None].append(_test(name.removesuffix(fused) + part))

    def cover(self, layer: int, matrix: str) -> bool:
        path = f"model.layers.{layer}.{matrix}"
        return any(test(path) for key in (None, layer) for test in self._tests.get(key, ()))


def _test(name: str) -> Callable[[str], object]:
    if name.startswith("re:"):
        try:
            return re.compile(name.removeprefix("re:")).match
        except re.error as error:
            raise ValueError(f"its quantization names {name!r}, which is no regular expression: {error}") from None
    if "*" in name or "?" in name:
        glob = re.escape(name).replace(r"\*", ".*").replace(r"\?", ".")
        return re.compile(rf"(^|\.){glob}(\.|$)").search
    if re.search(r"(gate|\d)$", name):
        # The router is not gate_proj, nor is layer 1 layer 10.
        return lambda path: f"{name}." in f"{path}."
    return lambda path: bool(name) and name in path
