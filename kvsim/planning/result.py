"""What `kvsim plan --json` prints. All times are simulated."""

from dataclasses import dataclass, field

from kvsim.plain import INLINE, UNLISTED
from kvsim.planning.api_costs import ApiCost
from kvsim.planning.break_even import TeamCost
from kvsim.planning.costs import Rent
from kvsim.planning.demand import Demand
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup


@dataclass(frozen=True, kw_only=True)
class Speed:
    """A user's tokens a second are those of the mean TPOT."""

    mean_ttft_seconds: float
    p90_ttft_seconds: float
    mean_tpot_seconds: float | None
    p90_tpot_seconds: float | None
    tokens_per_second_per_user: float | None
    requests_per_hour: float
    token_hit_rate: float | None
    mean_summary_seconds: float | None
    """How long an agent waits for its summary when it compacts. TTFT leaves that out."""


@dataclass(frozen=True, kw_only=True)
class GpuRange:
    """The GPUs that a plan needs if the step times and the number of agents are both at one end of their ranges."""

    gpus_low: int
    gpus_high: int | None
    """None if eight times as many workers for each agent still miss the target."""
    agents_low: int | None
    agents_high: int | None
    prefill_time_factors: list[float]
    """The least and the most that real steps take, as multiples of the simulated ones."""
    decode_time_factors: list[float]
    unmeasured_phases: list[str]
    """The phases that no benchmark of this deployment has measured."""
    benchmark_phase: str
    """The phase whose error matters more to this plan."""
    benchmark: list[str]
    """Shell lines that measure the unmeasured phases."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`kvsim simulate TRACE` with `flags` runs it. Its speed is the mean of `confirmed_seeds`, if it has any.

    `most_load` keeps the target and `cliff_load` has the most throughput, as multiples of the planned load.
    """

    title: str
    model: str
    gpu: str
    gpus: int
    replicas: int
    prefill_replicas: int
    host_gib: int
    dollars_per_month: float
    dollars_per_developer: float | None
    speed: Speed = field(metadata=INLINE)
    confirmed_seeds: list[int]
    may_change_quality: list[str]
    flags: list[str]
    launch: list[str]
    timing: str
    assumptions: list[str]
    setup: Setup = field(metadata=UNLISTED)
    most_load: float | None = None
    cliff_load: float | None = None
    gpu_range: GpuRange | None = None


@dataclass(frozen=True, kw_only=True)
class CostPoint:
    """The set-up of the plan at that place in `plans`, at one size."""

    plan: int
    gpus: int
    dollars_per_month: float
    speed: Speed = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class OwnRule:
    """The first plan with a rule that no engine has. `latency_ratio` is at the plan's size; `gpus` would then do."""

    words: str
    flags: list[str]
    latency_ratio: float
    gpus: int
    dollars_per_month: float


@dataclass(frozen=True, kw_only=True)
class PlanFindings:
    """With no `plans`, `nearest` came closest, and `limit` names the targets that it broke."""

    meta: Provenance = field(repr=False)
    simulated: bool
    ttft_seconds: float | None
    tpot_seconds: float | None
    load: Demand
    plans: list[Plan]
    nearest: Plan | None
    limit: list[str]
    limited_by: str | None
    left_out: list[str]
    interrupted: bool
    curve: list[CostPoint] = field(repr=False)
    kvsim_only: list[OwnRule] = field(repr=False)
    api: list[ApiCost] = field(repr=False)
    models_without_api_price: list[str] = field(repr=False)
    own_by_team: list[TeamCost] = field(repr=False)
    rent: Rent = field(repr=False)
    api_prices_as_of: str = field(repr=False)
    assumptions: list[str] = field(repr=False)
    simulations: int = field(repr=False)
