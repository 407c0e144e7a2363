"""Works a `Setup` out for a workload: its model, GPUs, step times, sizes and load, and what had to be assumed."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from kvsim.errors import KvsimError
from kvsim.models.layout import CacheLayout, check_retention_interval
from kvsim.policy.loader import PolicyFactory, find_policy
from kvsim.policy.rule_contracts import PARTS
from kvsim.serving.config import DEFAULT_ROUTER, MOST_REPLICAS, Setup
from kvsim.serving.engine.serve import check_length
from kvsim.serving.engine.spec import Engine
from kvsim.serving.provision import Hardware
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.trace.limits import MAX_SECONDS

_FEW_REQUESTS = 20
_OF_EACH_SIDE = ("tensor_parallel_size", "data_parallel_size")


@dataclass(eq=False)
class Lookups:
    """What names and files stand for. Scenarios that share this read each file once, and share each policy."""

    _parts: dict[tuple[str, object], PolicyFactory] = field(default_factory=dict)
    _hardware: dict[Setup, Hardware] = field(default_factory=dict)

    def part(self, setting: str, given: str | PolicyFactory) -> PolicyFactory:
        if (setting, given) not in self._parts:
            self._parts[setting, given] = find_policy(given, PARTS[setting])
        return self._parts[setting, given]

    def hardware(self, setup: Setup) -> Hardware:
        setup = replace(
            setup,
            policy="",
            admission="",
            router="",
            replicas=1,
            prefill_replicas=min(setup.prefill_replicas, 1),
            agents=None,
            speedup=None,
            duration=None,
        )
        if setup not in self._hardware:
            self._hardware[setup] = Hardware.of(setup)
        return self._hardware[setup]


@dataclass(frozen=True, eq=False)
class Scenario:
    """All that one simulation needs. `setup` is as it was given, and `engine.setup` has every default filled in."""

    setup: Setup
    workload: Workload
    hardware: Hardware
    layout: CacheLayout | None
    engine: Engine
    load: Load
    seed: int

    @classmethod
    def of(cls, workload: Workload, setup: Setup, seed: int = 0, lookups: Lookups | None = None) -> Self:
        lookups = lookups or Lookups()
        policy, admission = lookups.part("policy", setup.policy), lookups.part("admission", setup.admission)
        router = lookups.part("router", setup.router or DEFAULT_ROUTER)
        _check_layout(setup)
        hardware = lookups.hardware(setup)
        model, deployment = hardware.model, hardware.deployment
        of_prefill_workers = _of_prefill_workers(setup, hardware)
        prefilling = lookups.hardware(of_prefill_workers) if setup.prefill_replicas else None
        own_limit = model.context_length if model else None
        limit = setup.max_model_len or (deployment.context_length if deployment else own_limit)
        overlong = setup.overlong or ("reject" if setup.max_model_len or limit != own_limit else "compact")
        usual = workload.usual_block_size
        layout = model.layout(usual) if model else None
        check_retention_interval(setup.prefix_cache_retention_interval, layout)
        workload = _with_outputs(workload, setup).in_blocks_of(layout.block_size if layout else usual)
        workload = workload.within(limit) if limit and overlong == "compact" else workload
        load = _load(workload, setup)
        check_length(workload, load)

        rules = {"policy": policy, "admission": admission, "router": router}
        filled = {
            "max_model_len": limit,
            "overlong": overlong,
            **{name: part.name for name, part in rules.items()},
            "arrivals": "closed" if load.closed else "recorded",
            "speedup": load.speedup,
            # JSON has no infinity, and no pause is longer than this.
            "max_gap": load.max_gap and min(load.max_gap, MAX_SECONDS),
        }
        side = hardware.side(setup.changed(filled), usual)
        prefill = prefilling.side(of_prefill_workers.changed(filled), usual) if prefilling else None
        if prefill and prefilling:
            _check_sides(hardware, prefilling, usual)
        tiers = (prefilling or hardware).tiers(setup, usual)
        sizes = {kind.setting: 0 for kind in TIERS} | {tier.kind.setting: tier.blocks for tier in tiers}
        if prefill:
            sizes |= {f"prefill_{name}": getattr(prefill.setup, name) for name in _OF_EACH_SIDE}
        engine = Engine(
            side.setup.changed(sizes),
            side.step_time,
            side.capacity,
            tiers,
            policy,
            router,
            admission,
            (model and model.attention_length) or DEFAULT_ATTENTION_LENGTH,
            side.hybrid,
            side.ranks_step_together,
            prefill,
        )
        return cls(setup, workload, hardware, layout, engine, load, seed)

    @property
    def gpus(self) -> int | None:
        """Of all replicas and prefill workers. None where only step times were given."""
        sides = [side.setup for side in (self.engine, self.engine.prefill) if side]
        return sum(each.replicas * each.data_parallel_size * (each.tensor_parallel_size or 0) for each in sides) or None

    @property
    def expected_requests(self) -> int:
        return self.workload.expected_requests(self.load)

    @property
    def rejected(self) -> int:
        """How many of the trace's requests, also of sessions that no agent would draw."""
        return int(self.engine.rejects(self.workload).sum())

    def with_part(self, setting: str, factory: PolicyFactory) -> Self:
        """With another form of its policy, router or admission rule, such as the compiled one."""
        return replace(self, engine=replace(self.engine, **{setting: factory}))  # type: ignore[arg-type]


def _with_outputs(workload: Workload, setup: Setup) -> Workload:
    trace = workload.trace
    if setup.output_tokens:
        return workload.with_outputs(setup.output_tokens)
    # A few lines against stated step times are an exercise of the rules, in which a recorded 0 counts as 1.
    if trace.lacks_output_lengths and not (setup.timing and len(trace) < _FEW_REQUESTS):
        raise KvsimError(
            f"{trace.label} lacks the output lengths of most requests, and an engine's time and memory depend on "
            "them. Give a typical length with --output-tokens N, or name their column with --column output_tokens=NAME"
        )
    return workload


def _check_layout(setup: Setup) -> None:
    of_prefill = ("prefill_tensor_parallel_size", "prefill_data_parallel_size", "transfer_bandwidth")
    if not setup.prefill_replicas and (given := [name for name in of_prefill if getattr(setup, name)]):
        raise KvsimError(f"--{given[0].replace('_', '-')} needs --prefill-replicas")
    ranks = setup.replicas * setup.data_parallel_size
    ranks += setup.prefill_replicas * (setup.prefill_data_parallel_size or setup.data_parallel_size)
    if ranks > MOST_REPLICAS:
        raise KvsimError(
            f"that is {ranks:,} replicas and data-parallel ranks in all, and the limit is {MOST_REPLICAS:,}"
        )


def _of_prefill_workers(setup: Setup, decoding: Hardware) -> Setup:
    gpus = decoding.deployment.placement.tensor_parallel_size if decoding.deployment else None
    return replace(
        setup,
        replicas=max(setup.prefill_replicas, 1),
        tensor_parallel_size=setup.prefill_tensor_parallel_size or gpus,
        data_parallel_size=setup.prefill_data_parallel_size or setup.data_parallel_size,
    )


def _check_sides(decoding: Hardware, prefilling: Hardware, usual_block_size: int) -> None:
    sizes = {each.model.layout(usual_block_size).block_size for each in (decoding, prefilling) if each.model}
    if len(sizes) > 1:
        raise KvsimError(
            f"these layouts give the two sides blocks of {min(sizes)} and {max(sizes)} tokens, and a recurrent state "
            "cannot pass between them: give both the same tensor-parallel size"
        )


def _load(workload: Workload, setup: Setup) -> Load:
    closed, speedup = setup.arrivals == "closed" or bool(setup.agents), setup.speedup
    for wrong, problem in (
        (setup.agents and setup.arrivals == "recorded", "--agents is a closed loop, so it has no recorded arrivals"),
        (speedup is not None and not 0 < speedup < math.inf, f"--speedup must be above 0, not {speedup}"),
        (closed and speedup not in (None, 1), "--speedup is for recorded arrivals; in a closed loop, add --agents"),
        (setup.max_gap is not None and not closed, "--max-gap needs --agents or --arrivals closed"),
        (setup.duration is not None and not setup.agents, "--duration needs --agents"),
        (setup.warmup_seconds is not None and not setup.agents, "--warmup-seconds needs --agents"),
        (
            setup.duration is not None and not 1e-3 <= setup.duration <= MAX_SECONDS,
            f"--duration must be from 0.001 to {MAX_SECONDS:,} seconds, not {setup.duration}",
        ),
        ((setup.warmup_seconds or 0) > MAX_SECONDS, f"--warmup-seconds must be at most {MAX_SECONDS:,}"),
    ):
        if wrong:
            raise KvsimError(problem)
    if setup.agents:
        return workload.steady(setup.agents, setup.max_gap, setup.duration, setup.warmup_seconds)
    return Load(closed, speedup or 1.0, setup.max_gap)
