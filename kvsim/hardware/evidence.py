"""What the formula's step times were checked against, as every output says it. results/hardware/ has the figures."""

from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.hardware.placement import Placement

_OTHER_FITTED_GPUS = ("a100", "h100", "h200", "b200", "gb200", "rtx-pro-6000", "rtx-4090")
# The error of its TPOT, with that pair left out of the fit.
_GPUS_WITH_ONLY_DEEPSEEK = {"b300": 12, "gb300": 20, "mi300x": 21, "mi325x": 13, "mi355x": 7}
_KINDS = {
    "latent": "Latent attention at agents' contexts is fitted to one engine on B200s, and was up to 39% too fast "
    "without it.",
    "sparse": "Sparse attention was not fitted: GLM-5's TPOT on H200s was off by 21%.",
    "recurrent": "With recurrent layers, Qwen3.5's TPOT was off by 12% on B200s, and 36% too short on H200s.",
    "compressed": "Compressed attention follows from its shape alone, with no measurement.",
}
# By whether it has experts: the percent by which TPOT was off at the median, and in the worst tenth of the runs.
_ERRORS = {True: ("mixtures of experts", 16, 39), False: ("dense models", 10, 27)}
# The most percent by which it was too short, for the kinds of layer above and with speculation.
_TOO_SHORT = {"latent": 39, "sparse": 21, "recurrent": 36, "drafts": 26}
# As `step_time_factors`, after `kvsim calibrate`.
CALIBRATED_ERROR = (1 / 1.07, 1.07)


def step_time_factors(placement: Placement) -> tuple[float, float]:
    """The least and the most that real steps take, as multiples of the formula's, by nine in ten measured runs."""
    worst = 1 + _ERRORS[placement.shape.expert_weights > 0][2] / 100
    checked = [*placement.shape.layer_kinds, *["drafts"] * (placement.drafts > 0)]
    return 1 / worst, max([worst, *(100 / (100 - _TOO_SHORT[each]) for each in checked if each in _TOO_SHORT)])


def step_time_source(placement: Placement) -> str:
    shape = placement.shape
    family, typical, worst = _ERRORS[shape.expert_weights > 0]
    layout = {
        "With data-parallel ranks, TPOT was off by 26% and TTFT by 54%.": placement.ranks_step_together,
        "With speculation on random prompts, TPOT was 26% too short.": placement.drafts > 0,
        "SGLang's TTFT includes 0.2 s outside the engine, typical of the servers measured; the quickest had under a "
        "third of that.": placement.engine == "sglang",
        "The network between machines is fitted to one cluster of H100s.": placement.spans_machines,
    }
    sentences = [
        f"Step times come from the model's shape and the GPU's data sheet. On {family}, with both the model and the "
        f"GPU left out of the fit, TPOT was off by {typical}% at the median, and by over {worst}% in a tenth of the "
        "runs; TTFT by 36%.",
        *(sentence for kind, sentence in _KINDS.items() if kind in shape.layer_kinds),
        _about(placement.gpu),
        *(sentence for sentence, applies in layout.items() if applies),
        "`kvsim calibrate` fits your own deployment.",
    ]
    return " ".join(filter(None, sentences))


def _about(gpu: Gpu) -> str:
    key = next((key for key, preset in gpu_presets().items() if preset == gpu), None)
    if key in _GPUS_WITH_ONLY_DEEPSEEK:
        error = _GPUS_WITH_ONLY_DEEPSEEK[key]
        return f"On the {gpu.name} only DeepSeek R1 was measured: left out of the fit, its TPOT was off by {error}%."
    return "" if key in _OTHER_FITTED_GPUS else f"No run on {gpu.name} was fitted or checked."
