"""The layouts that are worth a simulation, by arithmetic alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvsim.analysis import targets
from kvsim.analysis.planning.designs import MEMORY_STEPS, Family, Space
from kvsim.errors import KvsimError
from kvsim.hardware.parallelism import even_sizes, splits_scales
from kvsim.hardware.step_time import PICOSECONDS
from kvsim.models.config import find_model
from kvsim.serving.config import MOST_REPLICAS, Setup
from kvsim.serving.scenario import Scenario

_RANKS = (1, 2, 4, 8, 16, 32)
# A replica has no more GPUs than this, and a rank no more than a machine, unless nothing smaller holds the model.
_USUAL_GPUS, _MOST_GPUS, _GPUS_IN_A_MACHINE = 16, 64, 8


@dataclass(frozen=True)
class Layouts:
    """Of one model. `unfit` says, for each GPU that has no layout, why not."""

    families: list[Family]
    unfit: list[str]

    @classmethod
    def of(cls, space: Space, setups: Sequence[Setup]) -> "Layouts":
        families, unfit = [], []
        for setup in setups:
            fitting, reason = _fitting(space, setup)
            families += [family for layout in fitting for family in _families(space, layout)]
            unfit += [] if fitting else [reason]
        floors = {each: _tpot_floor(space, each) for each in families}
        # If none is quick enough, the quickest stays, to be the nearest miss.
        bar = max(space.runs.target.tpot or math.inf, min(floors.values(), default=0))
        return cls([each for each in families if floors[each] <= bar], unfit)


def _candidates(space: Space, setup: Setup) -> Iterator[Setup]:
    model = find_model(setup.model, setup.kv_dtype, setup.kv_bytes_per_token)
    if setup.timing or not (model and model.shape):
        yield setup
        return
    shape = model.shape.with_weights_in(setup.weight_dtype) if setup.weight_dtype else model.shape
    # The ranks of a dense model are as many replicas.
    free = "data_parallel_size" not in space.pinned and shape.experts
    for ranks in _RANKS if free else [setup.data_parallel_size]:
        for gpus in [setup.tensor_parallel_size] if setup.tensor_parallel_size else even_sizes(shape):
            wanted = (bool(free) and ranks > 1) or splits_scales(shape, ranks * gpus)
            experts = setup.enable_expert_parallel or (wanted and space.is_free("expert_parallel"))
            if ranks * gpus <= _MOST_GPUS or ranks == setup.data_parallel_size:
                yield replace(
                    setup, tensor_parallel_size=gpus, data_parallel_size=ranks, enable_expert_parallel=experts
                )


def _gpus(layout: Setup) -> int:
    return (layout.tensor_parallel_size or 1) * layout.data_parallel_size


def _fitting(space: Space, setup: Setup) -> tuple[list[Setup], str]:
    """Those that hold a context and reject nothing, if need be with an fp8 cache; and why the last one failed."""
    found: list[Setup] = []
    reason = ""
    for layout in sorted(_candidates(space, setup), key=lambda each: (_gpus(each), each.tensor_parallel_size)):
        is_unusual = _gpus(layout) > _USUAL_GPUS or (layout.tensor_parallel_size or 1) > _GPUS_IN_A_MACHINE
        if is_unusual and any(each.kv_dtype == setup.kv_dtype and _gpus(each) < _gpus(layout) for each in found):
            continue
        for each in (layout, *([replace(layout, kv_dtype="fp8")] if space.is_free("fp8_kv") else [])):
            try:
                if not (why := targets.rejections(space.runs.scenario(each))):
                    found.append(each)
                    break
            except KvsimError as error:
                why = str(error)
            reason = why if each is layout and (not reason or layout.data_parallel_size == 1) else reason
    return found, reason


def _families(space: Space, layout: Setup) -> Iterator[Family]:
    ranks = max(layout.data_parallel_size, layout.prefill_data_parallel_size or 1)
    # With two ranks for each agent, more would stand idle.
    most = max(min(math.ceil(2 * (layout.agents or MOST_REPLICAS) / ranks), MOST_REPLICAS // ranks // 2), 2)
    if "replicas" in space.pinned:
        yield Family(layout, layout.replicas, layout.replicas)
    elif "prefill_replicas" in space.pinned:
        yield Family(layout, 1, most)
    else:
        if not layout.prefill_replicas:
            yield Family(layout, 1, most)
        if not layout.timing or layout.prefill_replicas:
            yield Family(layout, 2, most, prefill_share=1 / 2)


def _tpot_floor(space: Space, family: Family) -> float:
    """Of a request of the median length that runs alone, with every draft accepted."""
    built = space.build(space.usual(family))
    scenario = built.scenario if built else space.runs.scenario(family.layout)
    times, context = scenario.engine.step_time, float(np.median(scenario.workload.trace.input_tokens))
    step = times.decode_step_ps[1] + (0 if times.expert_step_ps is None else times.expert_step_ps[1])
    return float(step + times.kv_read_ps * context) / PICOSECONDS / (1 + scenario.engine.drafts)


def workers_for_the_contexts(space: Space, family: Family) -> int:
    """Enough for their memory to hold every agent's context: where a search may start."""
    if not space.build(design := space.with_memory(space.usual(family), MEMORY_STEPS)):
        return family.fewest
    scenario: Scenario = space.scenario(design)
    engine, workload = scenario.engine.entry, scenario.workload
    held = max([engine.capacity, *(tier.blocks for tier in engine.tiers)]) * workload.trace.block_size
    needed = (scenario.load.agents or 1) * workload.tokens.mean()
    return min(family.fewest * math.ceil(needed / held), family.most)
