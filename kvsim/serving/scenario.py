"""Resolves a `Setup` for one workload into a `Scenario`, by filling in every default and checking what is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Phase
from kvsim.hardware.step_time import PICOSECONDS
from kvsim.hardware.timing_file import Timing, read_timing
from kvsim.launch.lines import refusal
from kvsim.launch.service import Service
from kvsim.models.layout import CacheLayout, check_retention_interval
from kvsim.policy.loader import Contract, PolicyFactory, find_policy
from kvsim.policy.rule_contracts import PART_SETTINGS, TIER_POLICY_SETTINGS
from kvsim.serving.as_service import describe_service
from kvsim.serving.config import DEFAULT_ROUTER, MAX_REPLICAS, Setup
from kvsim.serving.engine.serve import check_length
from kvsim.serving.engine.spec import Engine
from kvsim.serving.provision import Hardware, needs_deployment
from kvsim.serving.tiers import TIERS
from kvsim.serving.timing import measured_prefill_workers, prefill_workers_differ, with_measured_hardware, with_remark
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.trace.limits import MAX_SECONDS

# With `--timing`, a trace that is shorter than this is taken for a hand-written example.
_FEW_REQUESTS = 20


@dataclass(eq=False)
class Lookups:
    """Remembers resolved policies, rules and hardware, so that scenarios which share it read each file only once."""

    _parts: dict[tuple[Contract, object], PolicyFactory] = field(default_factory=dict)
    _hardware: dict[Setup, Hardware] = field(default_factory=dict)
    _timings: dict[str, Timing] = field(default_factory=dict)

    def part(self, setting: str, given: str | PolicyFactory) -> PolicyFactory:
        """Return the policy, router or admission rule that was given as that setting."""
        contract = PART_SETTINGS[setting]
        if (contract, given) not in self._parts:
            self._parts[contract, given] = find_policy(given, contract)
        return self._parts[contract, given]

    def with_timing_defaults(self, setup: Setup) -> Setup:
        """Return the set-up with the hardware that its `--timing` file measured, wherever the user named none."""
        if not setup.timing:
            return setup
        if setup.timing not in self._timings:
            self._timings[setup.timing] = read_timing(setup.timing)
        coverage = self._timings[setup.timing].coverage
        if coverage and (needs_deployment(setup) or (coverage.model and coverage.gpu)):
            return with_measured_hardware(setup, coverage)
        return setup

    def hardware(self, setup: Setup) -> Hardware:
        """Return the set-up's hardware."""
        # Blank out the settings that do not affect the hardware, so that more set-ups share an entry.
        setup = replace(
            self.with_timing_defaults(setup),
            policy="",
            host_policy=None,
            disk_policy=None,
            pool_policy=None,
            write_policy=Setup.write_policy,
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Scenario:
    """All that one simulation needs. `setup` is as the user gave it, and `engine.setup` has every default filled in."""

    setup: Setup
    workload: Workload
    hardware: Hardware
    """That of the replicas, which with prefill workers are the decode workers."""
    entry_hardware: Hardware
    """That of the workers which compute prompts and have the tiers: the prefill workers, or else the replicas."""
    layout: CacheLayout | None
    """How the model's KV data is divided into blocks, or None if no model is known."""
    engine: Engine
    load: Load
    seed: int

    @classmethod
    def of(cls, workload: Workload, setup: Setup, seed: int = 0, lookups: Lookups | None = None) -> Self:
        """Resolve a set-up.

        Raise `KvsimError` if its settings contradict each other, do not suit the workload, or would be refused by the
        real engine.
        """
        lookups = lookups or Lookups()
        parts = {
            "policy": lookups.part("policy", setup.policy),
            "admission": lookups.part("admission", setup.admission),
            "router": lookups.part("router", setup.router or DEFAULT_ROUTER),
        }
        for setting in TIER_POLICY_SETTINGS.values():
            if (given := getattr(setup, setting)) is not None:
                parts[setting] = lookups.part(setting, given)
        _check_workers(setup)
        setup = lookups.with_timing_defaults(setup)
        hardware = lookups.hardware(setup)
        prefill_setup = _prefill_worker_setup(setup, hardware)
        prefill_hardware = None
        if setup.prefill_replicas:
            hardware, prefill_hardware = _hardware_of_both_roles(setup, prefill_setup, hardware, lookups)
        model = hardware.model

        # Fit the workload to the model's blocks and context limit.
        context_limit, overlong = _context_limit(setup, hardware)
        usual_block_size = workload.usual_block_size
        layout = model.layout(usual_block_size) if model else None
        check_retention_interval(setup.prefix_cache_retention_interval, layout)
        workload = _with_output_lengths(workload, setup).in_blocks_of(layout.block_size if layout else usual_block_size)
        if context_limit and overlong == "compact":
            workload = workload.within(context_limit)
        load = _load(workload, setup)
        check_length(workload, load)

        # Fill in the defaults of the replicas, and of any prefill workers.
        resolved = {
            "max_model_len": context_limit,
            "overlong": overlong,
            **{setting: part.name for setting, part in parts.items()},
            "arrivals": "closed" if load.closed else "recorded",
            "speedup": load.speedup,
            # JSON has no infinity, and no pause is longer than MAX_SECONDS.
            "max_gap": load.max_gap and min(load.max_gap, MAX_SECONDS),
        }
        hardware = hardware.with_sequences_that_start(setup, usual_block_size)
        workers = hardware.workers(setup.changed(resolved), usual_block_size)
        prefill_workers = None
        if prefill_hardware:
            prefill_hardware = prefill_hardware.with_sequences_that_start(prefill_setup, usual_block_size)
            prefill_workers = prefill_hardware.workers(prefill_setup.changed(resolved), usual_block_size)
            _check_same_block_size(hardware, prefill_hardware, usual_block_size)

        # The tiers belong to whichever workers compute the prompts.
        entry_hardware = prefill_hardware or hardware
        tiers = entry_hardware.tiers(setup, usual_block_size)
        sizes: dict[str, int | None] = {kind.setting: 0 for kind in TIERS}
        sizes |= {tier.kind.setting: tier.blocks for tier in tiers}
        if prefill_workers:
            sizes["prefill_tensor_parallel_size"] = prefill_workers.setup.tensor_parallel_size
            sizes["prefill_data_parallel_size"] = prefill_workers.setup.data_parallel_size

        engine = Engine(
            setup=workers.setup.changed(sizes),
            step_time=workers.step_time,
            capacity=workers.capacity,
            tiers=tiers,
            policy=parts["policy"],
            host_policy=parts.get("host_policy"),
            disk_policy=parts.get("disk_policy"),
            pool_policy=parts.get("pool_policy"),
            router=parts["router"],
            admission=parts["admission"],
            attention_length=(model and model.attention_length) or DEFAULT_ATTENTION_LENGTH,
            hybrid=workers.hybrid,
            ranks_step_together=workers.ranks_step_together,
            prefill=prefill_workers,
        )
        scenario = cls(
            setup=setup,
            workload=workload,
            hardware=hardware,
            entry_hardware=entry_hardware,
            layout=layout,
            engine=engine,
            load=load,
            seed=seed,
        )
        # Step times and a capacity alone describe a server that has been measured, of any version and on any GPU.
        if hardware.deployment and (reason := refusal(scenario.service)):
            raise KvsimError(reason)
        return scenario

    @cached_property
    def service(self) -> Service:
        """The real service that this scenario stands for, from which `kvsim/launch/` writes commands."""
        return describe_service(self.setup, self.engine, self.hardware, self.entry_hardware, self.workload)

    @property
    def gpus(self) -> int | None:
        """The number of GPUs in all the replicas and prefill workers, or None if only step times were given."""
        setups = [self.engine.setup]
        if self.engine.prefill:
            setups.append(self.engine.prefill.setup)
        num_gpus = sum(
            setup.replicas * setup.data_parallel_size * (setup.tensor_parallel_size or 0) for setup in setups
        )
        return num_gpus or None

    @property
    def expected_requests(self) -> int:
        """A rough estimate of how many requests the simulation will serve."""
        return self.workload.expected_requests(self.load)

    @property
    def tokenizer_load(self) -> float:
        """A rough estimate of the share of their time that the API servers' threads spend tokenizing."""
        load = self.load
        trace = self.workload.trace
        seconds = load.warmup + load.duration if load.agents else max(trace.span_seconds / load.speedup, 1)
        tokens_per_second = self.expected_requests * float(trace.input_tokens.mean()) / seconds
        entry = self.engine.entry
        return tokens_per_second * entry.tokenizing_ps / PICOSECONDS / entry.tokenizer_threads

    @property
    def rejected(self) -> int:
        """How many of the trace's requests the engine would reject, even in sessions that no agent would play."""
        return int(self.engine.rejects(self.workload).sum())

    def hardware_of(self, phase: Phase) -> Hardware:
        """Return the hardware of the workers that run prefills, or of those that decode."""
        return self.entry_hardware if phase == "prefill" else self.hardware

    def with_part(self, setting: str, factory: PolicyFactory) -> Self:
        """Return a copy with another form of the policy, router or admission rule, such as the compiled one."""
        return replace(self, engine=replace(self.engine, **{setting: factory}))  # type: ignore[arg-type]


def _context_limit(setup: Setup, hardware: Hardware) -> tuple[int | None, str]:
    """Return the longest context in tokens, and whether a longer request is compacted or rejected."""
    model_limit = hardware.model.context_length if hardware.model else None
    limit = setup.max_model_len or (hardware.deployment.context_length if hardware.deployment else model_limit)
    if setup.overlong:
        return limit, setup.overlong
    # Agents compact at the model's own limit. They know nothing of a lower one that the server has set.
    is_set_by_server = setup.max_model_len or limit != model_limit
    return limit, "reject" if is_set_by_server else "compact"


def _with_output_lengths(workload: Workload, setup: Setup) -> Workload:
    """Return the workload with `--output-tokens` applied. Raise if it lacks output lengths and none was given."""
    trace = workload.trace
    if setup.output_tokens:
        return workload.with_outputs(setup.output_tokens)
    # In a hand-written example, a recorded length of 0 simply counts as 1.
    is_example = setup.timing and len(trace) < _FEW_REQUESTS
    if trace.lacks_output_lengths and not is_example:
        raise KvsimError(
            f"{trace.label} lacks the output lengths of most requests, and an engine's time and memory depend on "
            "them. Give a typical length with --output-tokens N, or name their column with --column output_tokens=NAME"
        )
    return workload


def _check_workers(setup: Setup) -> None:
    """Raise if prefill workers are described but there are none, or if there are too many ranks in all."""
    if not setup.prefill_replicas:
        for name in ("prefill_tensor_parallel_size", "prefill_data_parallel_size", "transfer_bandwidth"):
            if getattr(setup, name):
                raise KvsimError(f"--{name.replace('_', '-')} needs --prefill-replicas")
    num_ranks = setup.replicas * setup.data_parallel_size
    num_ranks += setup.prefill_replicas * (setup.prefill_data_parallel_size or setup.data_parallel_size)
    if num_ranks > MAX_REPLICAS:
        raise KvsimError(
            f"these settings give {num_ranks:,} replicas and data-parallel ranks in all, "
            f"and the limit is {MAX_REPLICAS:,}"
        )


def _prefill_worker_setup(setup: Setup, decode_hardware: Hardware) -> Setup:
    """Return a set-up that describes the prefill workers as if they were the replicas."""
    deployment = decode_hardware.deployment
    decode_tensor_parallel_size = deployment.placement.tensor_parallel_size if deployment else None
    return replace(
        setup,
        replicas=max(setup.prefill_replicas, 1),
        tensor_parallel_size=setup.prefill_tensor_parallel_size or decode_tensor_parallel_size,
        data_parallel_size=setup.prefill_data_parallel_size or setup.data_parallel_size,
    )


def _hardware_of_both_roles(
    setup: Setup, prefill_setup: Setup, hardware: Hardware, lookups: Lookups
) -> tuple[Hardware, Hardware]:
    """Return the decode workers' `hardware`, with any remark on its step times, and that of the prefill workers.

    A timing file's main step times are the decode workers'. Prefill workers of another layout get times of their own:
    from the file if it measured them, and otherwise from the formula.
    """
    timing = hardware.timing
    if not (timing and prefill_workers_differ(setup, hardware.deployment)):
        return hardware, lookups.hardware(prefill_setup)
    if not hardware.deployment:
        # Step times of no known layout say nothing against using them for any number of ranks.
        if not timing.coverage and not setup.prefill_tensor_parallel_size:
            return hardware, lookups.hardware(prefill_setup)
        raise KvsimError(
            f"the step times of {setup.timing} are for one layout, and the prefill workers have another: give --model "
            "and --gpu, so that they can get their own"
        )

    by_formula = lookups.hardware(replace(prefill_setup, timing=None))
    assert by_formula.deployment
    if measured := measured_prefill_workers(timing, by_formula.deployment):
        return hardware, replace(by_formula, step_time=measured.step_time, coverage=measured.coverage)
    remark = "The prefill workers here have a layout that was not measured, so their step times are the formula's."
    return replace(hardware, step_time=with_remark(hardware.step_time, remark)), by_formula


def _check_same_block_size(decode_hardware: Hardware, prefill_hardware: Hardware, usual_block_size: int) -> None:
    """Raise if the prefill and decode workers would have blocks of different sizes."""
    models = (decode_hardware.model, prefill_hardware.model)
    block_sizes = {model.layout(usual_block_size).block_size for model in models if model}
    if len(block_sizes) > 1:
        raise KvsimError(
            f"the prefill and decode workers would have blocks of {min(block_sizes)} and {max(block_sizes)} tokens, "
            "and a recurrent state cannot pass between them: give both the same tensor-parallel size"
        )


def _load(workload: Workload, setup: Setup) -> Load:
    """Return how the requests arrive. Raise if the settings for that contradict each other."""
    closed = setup.arrivals == "closed" or bool(setup.agents)
    if setup.agents and setup.arrivals == "recorded":
        raise KvsimError("--agents is a closed loop, so it has no recorded arrivals")
    if closed and setup.speedup not in (None, 1):
        raise KvsimError("--speedup is for recorded arrivals; in a closed loop, add --agents")
    if setup.max_gap is not None and not closed:
        raise KvsimError("--max-gap needs --agents or --arrivals closed")
    if setup.duration is not None and not setup.agents:
        raise KvsimError("--duration needs --agents")
    if setup.warmup_seconds is not None and not setup.agents:
        raise KvsimError("--warmup-seconds needs --agents")
    if (setup.duration or 0) > MAX_SECONDS:
        raise KvsimError(f"--duration must be from 0.001 to {MAX_SECONDS:,} seconds, not {setup.duration}")
    if (setup.warmup_seconds or 0) > MAX_SECONDS:
        raise KvsimError(f"--warmup-seconds must be at most {MAX_SECONDS:,}")

    if setup.agents:
        return workload.agents_load(setup.agents, setup.max_gap, setup.duration, setup.warmup_seconds)
    return Load(closed=closed, speedup=setup.speedup or 1.0, max_gap=setup.max_gap)
