"""What the formula's step times were checked against, as every output says it. results/hardware/ has the figures."""

from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.hardware.placement import Placement

_FITTED_GPUS = ("a100", "h100", "h200", "b200", "rtx-pro-6000", "rtx-4090")
_CHECKED_GPUS = {
    "b300": "off by 7%",
    "mi300x": "48% too short",
    "mi325x": "50% too short",
    "mi355x": "19% too short",
}
_KINDS_NOT_FITTED = {
    "latent": "Latent attention was not fitted: on B200s its TPOT was off by 5% to 10%, and 20% to 37% too short at "
    "agents' contexts.",
    "sparse": "Sparse attention was not fitted: GLM-5's TPOT on H200s was 20% too short.",
    "recurrent": "Recurrent layers were not fitted: Qwen3.5's TPOT was 14% too short on B200s, and 62% on H200s.",
    "compressed": "Compressed attention follows from its shape alone, with no measurement.",
}


def step_time_source(placement: Placement) -> str:
    shape = placement.shape
    family, typical, worst = ("mixtures of experts", 17, 45) if shape.expert_weights else ("dense models", 11, 35)
    sentences = [
        f"Step times come from the model's shape and the GPU's data sheet. On {family}, with both the model and the "
        f"GPU left out of the fit, TPOT was off by {typical}% at the median, and by over {worst}% in a tenth of the "
        "runs; TTFT by about 30%.",
        *(sentence for kind, sentence in _KINDS_NOT_FITTED.items() if kind in shape.layer_kinds),
        _about(placement.gpu),
        "The network between machines is assumed, and was not measured." * placement.spans_machines,
        "`kvsim calibrate` fits your own deployment.",
    ]
    return " ".join(filter(None, sentences))


def _about(gpu: Gpu) -> str:
    key = next((key for key, preset in gpu_presets().items() if preset == gpu), None)
    if key in _CHECKED_GPUS:
        return f"The {gpu.name} was not fitted: DeepSeek R1's TPOT on it was {_CHECKED_GPUS[key]}."
    return "" if key in _FITTED_GPUS else f"No run on {gpu.name} was fitted or checked."
