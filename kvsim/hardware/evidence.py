"""Says how far off a deployment's step times may be, both as a range and in the sentences that outputs print.

The figures come from step_time_errors.toml, which groups held-out measurements by layout, kind of layer and GPU.
"""

from collections.abc import Iterable

from kvsim.hardware.coverage import PHASES, Coverage, Phase
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time_errors import GroupErrors, TimeErrors, step_time_errors

# The groups of step_time_errors.toml that apply to each kind of layer. Compressed attention was never measured, so
# it takes the errors of the most similar kinds.
_GROUPS_OF_LAYERS = {
    "latent": ("latent", "latent_at_long_contexts"),
    "sparse": ("sparse", "latent", "latent_at_long_contexts"),
    "compressed": ("sparse", "latent", "latent_at_long_contexts"),
    "recurrent": ("recurrent", "recurrent_at_long_contexts"),
}
# How the sentence about each layout's errors begins.
_LAYOUTS_IN_WORDS = {
    "data_parallel_ranks": "With data-parallel ranks",
    "prefill_workers": "With prefill workers",
    "speculation": "With speculation on random prompts",
    "several_machines": "Across machines, which is fitted to one cluster of H100s",
}
# An error is described as "too short" if the bias in that direction makes up more than this share of it.
_MOSTLY_BIAS = 0.9
# The median of fewer measurements than this is mostly chance. They still count towards the range.
_MIN_MEASUREMENTS_FOR_A_BIAS = 10


def layout_groups(placement: Placement, prefill_workers: bool) -> list[str]:
    """Return the groups of step_time_errors.toml for each way in which this layout differs from a plain replica."""
    applies = {
        "data_parallel_ranks": placement.ranks_step_together,
        "prefill_workers": prefill_workers,
        "speculation": placement.drafts > 0,
        "several_machines": placement.spans_machines,
    }
    return [group for group in applies if applies[group]]


def formula_range(phase: Phase, placement: Placement | None, prefill_workers: bool) -> tuple[float, float]:
    """Return the least and the most that real steps take, as multiples of the formula's.

    The range holds nine in ten measurements of each group that the deployment belongs to. With no placement, nothing
    is known of the deployment, and every group counts.
    """
    errors = step_time_errors()
    if placement is None:
        return _widest_range(phase, errors.formula.values())
    # A mixture of experts has the attention and the dense layers of any other model too.
    names = ["dense", _dense_or_experts(placement), *layout_groups(placement, prefill_workers)]
    for kind in placement.shape.layer_kinds:
        names += _GROUPS_OF_LAYERS.get(kind, ())
    groups = [errors.formula[name] for name in names]
    if gpu_errors := errors.gpus_with_only_deepseek.get(placement.gpu.name):
        groups.append(gpu_errors)
    return _widest_range(phase, groups)


def formula_bias(phase: Phase, placement: Placement, prefill_workers: bool) -> float:
    """Return how many times longer than the formula's a real step typically takes, or 1 if it is no longer.

    This is the largest median among the groups with this layout, and the replays of real agents. Those count for both
    phases, since under load the time between an agent's tokens is spent on both.
    """
    errors = step_time_errors()
    names = [_dense_or_experts(placement), *layout_groups(placement, prefill_workers)]
    measured = [getattr(errors.formula[name], phase) for name in names]
    medians = [group.median for group in measured if group and group.measurements >= _MIN_MEASUREMENTS_FOR_A_BIAS]
    return max(1.0, errors.real_agents.decode.median, *medians)


def calibrated_range(phase: Phase) -> tuple[float, float]:
    """Return the least and the most that real steps take, as multiples of times that were fitted to that phase."""
    return _widest_range(phase, [step_time_errors().calibrated])


def _widest_range(phase: Phase, groups: Iterable[GroupErrors]) -> tuple[float, float]:
    """Return the smallest range that contains 1, and the range of every group that measured this phase."""
    measured: list[TimeErrors] = [errors for group in groups if (errors := getattr(group, phase))]
    least = min(1.0, *(errors.least for errors in measured))
    most = max(1.0, *(errors.most for errors in measured))
    return least, most


def _dense_or_experts(placement: Placement) -> str:
    """Return the name of the group that holds either all dense models or all mixtures of experts."""
    return "experts" if placement.shape.expert_weights > 0 else "dense"


def step_time_source(placement: Placement, prefill_workers: bool = False) -> str:
    """Return the statement of where the formula's step times come from, and how far off they have been."""
    family = _dense_or_experts(placement)
    errors = step_time_errors().formula[family]
    assert errors.ttft
    models = "mixtures of experts" if family == "experts" else "dense models"
    sentences = [
        f"Step times come from the model's shape and the GPU's data sheet. On {models}, with both the model and the "
        f"GPU left out of the fit, TPOT was off by {errors.decode.median_error:.0%} at the median, and by over "
        f"{errors.decode.p90_error:.0%} in a tenth of the benchmarks; TTFT by {errors.ttft.median_error:.0%}. "
        f"Under real agents, TPOT was {_error_in_words(step_time_errors().real_agents.decode)}.",
        *_about_layers(placement),
        *_about_gpu(placement.gpu.name),
        *map(_about_layout, layout_groups(placement, prefill_workers)),
    ]
    if placement.engine == "sglang":
        sentences.append(
            "SGLang's TTFT includes 0.2 s outside the engine, typical of the servers measured; the quickest had under "
            "a third of that."
        )
    return " ".join([*sentences, "`kvsim calibrate` fits your own deployment."])


def _about_layout(group: str) -> str:
    """Return a sentence on the formula's errors with one of `layout_groups`."""
    errors = step_time_errors().formula[group]
    assert errors.ttft
    tpot_error = _error_in_words(errors.decode)
    ttft_error = _error_in_words(errors.ttft)
    return f"{_LAYOUTS_IN_WORDS[group]}, TPOT was {tpot_error} and TTFT {ttft_error}."


def _error_in_words(errors: TimeErrors) -> str:
    """Return the median error in words, with its direction if nearly all the error is in one."""
    too_short = 1 - 1 / errors.median
    if too_short > _MOSTLY_BIAS * errors.median_error:
        return f"{too_short:.0%} too short"
    return f"off by {errors.median_error:.0%}"


def _about_layers(placement: Placement) -> list[str]:
    """Return a sentence on the formula's errors for each unusual kind of layer that the model has."""
    decode = {group: _error_in_words(errors.decode) for group, errors in step_time_errors().formula.items()}
    sentences = {
        "latent": "Latent attention at agents' contexts is fitted to one engine on B200s, and was "
        f"{decode['latent_at_long_contexts']} without it.",
        "sparse": f"Sparse attention was not fitted: GLM-5's TPOT on H200s was {decode['sparse']}.",
        "recurrent": f"With recurrent layers, Qwen3.5's TPOT was {decode['recurrent']} on B200s, and "
        f"{decode['recurrent_at_long_contexts']} on H200s.",
        "compressed": "Compressed attention follows from its shape alone, with no measurement.",
    }
    return [sentence for kind, sentence in sentences.items() if kind in placement.shape.layer_kinds]


def _about_gpu(name: str) -> list[str]:
    """Return a sentence of warning if few measurements or none were made on this GPU, and otherwise no sentence."""
    errors = step_time_errors()
    if gpu_errors := errors.gpus_with_only_deepseek.get(name):
        error = gpu_errors.decode.median_error
        return [f"On the {name} only DeepSeek R1 was measured: left out of the fit, its TPOT was off by {error:.0%}."]
    if name not in errors.checked_gpus:
        return [f"No benchmark on {name} was fitted or checked."]
    return []


def describe_coverage(coverage: Coverage, placement: Placement) -> list[str]:
    """Return a sentence for each phase: at what sizes it was measured, or how far off it may be if it was not."""
    sentences = []
    for phase in PHASES:
        benchmarks = coverage.of_phase(phase)
        if not benchmarks:
            least, most = formula_range(phase, placement, coverage.layout.prefill_workers)
            sentences.append(
                f"No benchmark measured {phase}, so real {phase} steps may take {least:.2f} to {most:.2f} times as "
                "long."
            )
            continue
        contexts = _range_in_words(benchmark.context_tokens for benchmark in benchmarks)
        if phase == "prefill":
            sentences.append(f"Prefill was measured at prompts of {contexts} tokens.")
        else:
            batches = _range_in_words(benchmark.batch for benchmark in benchmarks)
            sentences.append(f"Decode was measured at contexts of {contexts} tokens, in batches of {batches}.")
    return sentences


def _range_in_words(sizes: Iterable[float]) -> str:
    """Return the smallest and the largest size as "1,000 to 8,000", or one number if they are the same."""
    ordered = sorted({round(size) for size in sizes})
    if len(ordered) == 1:
        return f"{ordered[0]:,}"
    return f"{ordered[0]:,} to {ordered[-1]:,}"
