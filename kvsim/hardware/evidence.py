"""How far off step times may be, in figures and in the words that every output prints."""

from collections.abc import Iterable

from kvsim.hardware.coverage import PHASES, Coverage, Phase
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time_errors import GroupErrors, TimeErrors, step_time_errors

# The groups of step_time_errors.toml that speak for each kind of layer. Compressed attention was never measured, so
# it takes the errors of its nearest kin.
_GROUPS_OF_LAYERS = {
    "latent": ("latent", "latent_at_long_contexts"),
    "sparse": ("sparse", "latent", "latent_at_long_contexts"),
    "compressed": ("sparse", "latent", "latent_at_long_contexts"),
    "recurrent": ("recurrent", "recurrent_at_long_contexts"),
}
_LAYOUTS_IN_WORDS = {
    "data_parallel_ranks": "With data-parallel ranks",
    "prefill_workers": "With prefill workers",
    "speculation": "With speculation on random prompts",
    "several_machines": "Across machines, which is fitted to one cluster of H100s",
}


def layout_groups(placement: Placement, prefill_workers: bool) -> list[str]:
    """Return the groups of step_time_errors.toml for the ways in which a layout is more than a plain replica."""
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
        return _widest(phase, errors.formula.values())
    # A mixture of experts has the attention and the dense layers of any other model too.
    names = ["dense", _family(placement), *layout_groups(placement, prefill_workers)]
    names += [name for kind in placement.shape.layer_kinds for name in _GROUPS_OF_LAYERS.get(kind, ())]
    groups = [errors.formula[name] for name in names]
    if of_gpu := errors.gpus_with_only_deepseek.get(placement.gpu.name):
        groups.append(of_gpu)
    return _widest(phase, groups)


def calibrated_range(phase: Phase) -> tuple[float, float]:
    """Return the least and the most that real steps take, as multiples of times that were fitted to that phase."""
    return _widest(phase, [step_time_errors().calibrated])


def _widest(phase: Phase, groups: Iterable[GroupErrors]) -> tuple[float, float]:
    measured: list[TimeErrors] = [errors for group in groups if (errors := getattr(group, phase))]
    return min(1.0, *(errors.least for errors in measured)), max(1.0, *(errors.most for errors in measured))


def _family(placement: Placement) -> str:
    return "experts" if placement.shape.expert_weights > 0 else "dense"


def step_time_source(placement: Placement, prefill_workers: bool = False) -> str:
    """Return the statement of where the formula's step times come from, and how far off they have been."""
    family = _family(placement)
    errors = step_time_errors().formula[family]
    assert errors.ttft
    models = "mixtures of experts" if family == "experts" else "dense models"
    sentences = [
        f"Step times come from the model's shape and the GPU's data sheet. On {models}, with both the model and the "
        f"GPU left out of the fit, TPOT was off by {errors.decode.median_error:.0%} at the median, and by over "
        f"{errors.decode.p90_error:.0%} in a tenth of the runs; TTFT by {errors.ttft.median_error:.0%}.",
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
    return f"{_LAYOUTS_IN_WORDS[group]}, TPOT was {_off(errors.decode)} and TTFT {_off(errors.ttft)}."


def _off(errors: TimeErrors) -> str:
    """Return the median error in words, with its direction if nearly all the error is in one."""
    too_short = 1 - 1 / errors.median
    if too_short > 0.9 * errors.median_error:
        return f"{too_short:.0%} too short"
    return f"off by {errors.median_error:.0%}"


def _about_layers(placement: Placement) -> list[str]:
    decode = {group: _off(errors.decode) for group, errors in step_time_errors().formula.items()}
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
    errors = step_time_errors()
    if of_gpu := errors.gpus_with_only_deepseek.get(name):
        error = of_gpu.decode.median_error
        return [f"On the {name} only DeepSeek R1 was measured: left out of the fit, its TPOT was off by {error:.0%}."]
    return [] if name in errors.checked_gpus else [f"No run on {name} was fitted or checked."]


def about_coverage(coverage: Coverage, placement: Placement) -> list[str]:
    """Return a sentence for each phase: at what sizes it was measured, or how far off it may be if it was not."""
    sentences = []
    for phase in PHASES:
        benchmarks = coverage.of_phase(phase)
        contexts = _from_to(benchmark.context_tokens for benchmark in benchmarks)
        if not benchmarks:
            least, most = formula_range(phase, placement, coverage.layout.prefill_workers)
            sentences.append(
                f"No run measured {phase}, so real {phase} steps may take {least:.2f} to {most:.2f} times as long."
            )
        elif phase == "prefill":
            sentences.append(f"Prefill was measured at prompts of {contexts} tokens.")
        else:
            batches = _from_to(benchmark.batch for benchmark in benchmarks)
            sentences.append(f"Decode was measured at contexts of {contexts} tokens, in batches of {batches}.")
    return sentences


def _from_to(sizes: Iterable[float]) -> str:
    ordered = sorted({round(size) for size in sizes})
    return " to ".join(f"{size:,}" for size in dict.fromkeys(ordered[:1] + ordered[-1:]))
