"""The first stage of `plan`: the layouts that are worth a simulation, by arithmetic alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvsim.analysis import targets
from kvsim.analysis.design_search.design import MEMORY_STEPS, Design, Layout
from kvsim.analysis.design_search.space import DesignSpace
from kvsim.analysis.levers.changes import SEQUENCE_LIMITS
from kvsim.errors import KvsimError
from kvsim.hardware.parallelism import cuts_fp8_scale_blocks, valid_tensor_parallel_sizes
from kvsim.launch.routers import find_real_router
from kvsim.models.config import find_model
from kvsim.serving.config import DEFAULT_ROUTER, MAX_REPLICAS, Setup

_DATA_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32)
# Unless nothing smaller holds the model, a replica has at most this many GPUs, and a rank at most a machine's.
_USUAL_GPUS_IN_A_REPLICA = 16
_GPUS_IN_A_MACHINE = 8
_MAX_GPUS_IN_A_REPLICA = 64


@dataclass(frozen=True, kw_only=True)
class LayoutList:
    """One model's layouts, each as the design that a search starts from."""

    starts: list[Design]
    left_out: list[str]
    """For each GPU that has no layout, why not."""


def list_layouts(space: DesignSpace, setups: Sequence[Setup]) -> LayoutList:
    """List the layouts of one model. `setups` has the user's settings once for each kind of GPU."""
    starts = []
    left_out = []
    for setup in setups:
        replicas, reason = _replicas_that_start(space, setup)
        starts += [space.first_guess(layout) for replica in replicas for layout in _layouts_of(space, replica)]
        if not replicas:
            left_out.append(reason)
    starts = [start for start in starts if space.build(start) and _can_be_routed(space, start)]
    return LayoutList(starts=[_sized_for_the_contexts(space, start) for start in starts], left_out=left_out)


def _can_be_routed(space: DesignSpace, design: Design) -> bool:
    """Return False if the design has prefill workers that the user did not ask for, and no router could serve them."""
    if not design.prefill_share:
        return True
    # Only the workers and the clients are in question, and not a rule that the user chose.
    return find_real_router(replace(space.scenario(design).service, router=DEFAULT_ROUTER)) is not None


def _replicas_that_start(space: DesignSpace, setup: Setup) -> tuple[list[Setup], str]:
    """Return the shapes of replica that hold a whole context and reject nothing, and why others were left out."""
    replicas: list[Setup] = []
    reason = ""
    for replica in sorted(_parallel_shapes(space, setup), key=lambda shape: (_gpus(shape), shape.tensor_parallel_size)):
        gpus = _gpus(replica)
        is_unusual = gpus > _USUAL_GPUS_IN_A_REPLICA or (replica.tensor_parallel_size or 1) > _GPUS_IN_A_MACHINE
        if is_unusual and any(other.kv_dtype == setup.kv_dtype and _gpus(other) < gpus for other in replicas):
            continue
        problem = _why_it_cannot_serve(space, replica)
        fitting = _with_room_made(space, replica) if problem else replica
        if fitting:
            replicas.append(fitting)
        elif not reason or replica.data_parallel_size == 1:
            reason = problem
    return replicas, reason


def _parallel_shapes(space: DesignSpace, setup: Setup) -> Iterator[Setup]:
    """Yield the set-up with each tensor-, data- and expert-parallel size that the user left open."""
    model = find_model(setup.model, setup.kv_dtype, setup.kv_bytes_per_token)
    if setup.timing or not (model and model.shape):
        yield setup
        return
    shape = model.shape.with_weights_in(setup.weight_dtype) if setup.weight_dtype else model.shape
    # The ranks of a dense model would just be as many replicas.
    varies_ranks = "data_parallel_size" not in space.pinned and bool(shape.experts)
    for ranks in _DATA_PARALLEL_SIZES if varies_ranks else [setup.data_parallel_size]:
        for gpus_in_a_rank in (
            [setup.tensor_parallel_size] if setup.tensor_parallel_size else valid_tensor_parallel_sizes(shape)
        ):
            gpus = ranks * gpus_in_a_rank
            if gpus > _MAX_GPUS_IN_A_REPLICA and ranks != setup.data_parallel_size:
                continue
            needs_whole_experts = (varies_ranks and ranks > 1) or cuts_fp8_scale_blocks(shape, gpus)
            yield replace(
                setup,
                tensor_parallel_size=gpus_in_a_rank,
                data_parallel_size=ranks,
                enable_expert_parallel=setup.enable_expert_parallel
                or (needs_whole_experts and space.is_free("expert_parallel")),
            )


def _with_room_made(space: DesignSpace, replica: Setup) -> Setup | None:
    """Return a replica that does not fit with the least change that makes it fit, or None.

    vLLM keeps memory back to sample for `--max-num-seqs` requests, so a lower limit leaves more for the cache. That
    changes no answer, and so comes before an fp8 cache.
    """
    cache_types = [replica.kv_dtype, "fp8"] if space.is_free("fp8_kv") else [replica.kv_dtype]
    limits = [replica.max_num_seqs]
    if space.is_free("max_num_seqs"):
        limits += sorted(SEQUENCE_LIMITS, reverse=True)
    for kv_dtype in cache_types:
        candidates = [replace(replica, kv_dtype=kv_dtype, max_num_seqs=limit) for limit in limits]
        if not _why_it_cannot_serve(space, candidates[-1]):
            return next(candidate for candidate in candidates if not _why_it_cannot_serve(space, candidate))
    return None


def _why_it_cannot_serve(space: DesignSpace, setup: Setup) -> str:
    try:
        return targets.rejections(space.runner.scenario(setup))
    except KvsimError as error:
        return str(error)


def _gpus(replica: Setup) -> int:
    return (replica.tensor_parallel_size or 1) * replica.data_parallel_size


def _layouts_of(space: DesignSpace, replica: Setup) -> Iterator[Layout]:
    """Yield a shape of replica as plain replicas, and as separate prefill and decode workers."""
    if "replicas" in space.pinned:
        yield Layout(setup=replica, fewest_workers=replica.replicas, most_workers=replica.replicas)
        return
    ranks = max(replica.data_parallel_size, replica.prefill_data_parallel_size or 1)
    # With two ranks for each agent, more would stand idle.
    useful = math.ceil(2 * (replica.agents or MAX_REPLICAS) / ranks)
    most_workers = max(min(useful, MAX_REPLICAS // ranks // 2), 2)
    if "prefill_replicas" in space.pinned or not replica.prefill_replicas:
        yield Layout(setup=replica, fewest_workers=1, most_workers=most_workers)
    if "prefill_replicas" not in space.pinned and (not replica.timing or replica.prefill_replicas):
        yield Layout(setup=replica, fewest_workers=2, most_workers=most_workers, prefill_share=1 / 2)


def _sized_for_the_contexts(space: DesignSpace, design: Design) -> Design:
    """Return the design with enough workers to hold every agent's context, counting all the host memory they take."""
    roomiest = space.build(replace(design, memory_steps=MEMORY_STEPS))
    scenario = roomiest.scenario if roomiest else space.scenario(design)
    engine = scenario.engine.entry
    tokens_held = max([engine.capacity, *(tier.blocks for tier in engine.tiers)]) * scenario.workload.trace.block_size
    tokens_needed = (scenario.load.agents or 1) * scenario.workload.tokens.mean()
    workers = min(design.workers * math.ceil(tokens_needed / tokens_held), design.layout.most_workers)
    sized = replace(design, workers=workers)
    return sized if space.build(sized) else design
