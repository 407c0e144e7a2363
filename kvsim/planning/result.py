"""What `kvsim plan --json` prints. All times are simulated."""

from dataclasses import dataclass, field

from kvsim.analysis.allowance import Allowance
from kvsim.plain import INLINE, UNLISTED
from kvsim.planning.api_costs import ApiCost
from kvsim.planning.break_even import TeamCost
from kvsim.planning.costs import Rent
from kvsim.planning.demand import Demand
from kvsim.provenance import Provenance
from kvsim.serving.config import Setup


@dataclass(frozen=True, kw_only=True)
class Speed:
    """A deployment's simulated latency and throughput."""

    mean_ttft_seconds: float
    p90_ttft_seconds: float
    mean_tpot_seconds: float | None
    p90_tpot_seconds: float | None
    tokens_per_second_per_user: float | None
    """One over the mean TPOT."""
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
    """One deployment that `kvsim plan` recommends, with its cost and speed."""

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
    """The fresh seeds on which the target was confirmed. If there are any, `speed` is their mean."""
    allowance: Allowance = field(metadata=INLINE)
    """The target was tested with steps that much slower."""
    may_change_quality: list[str]
    """The settings that may change the model's answers."""
    flags: list[str]
    """With these flags, `kvsim simulate TRACE` simulates the deployment."""
    launch: list[str]
    """Shell lines that start it on a real engine."""
    timing: str
    """Where its step times come from."""
    assumptions: list[str]
    setup: Setup = field(metadata=UNLISTED)
    most_load: float | None = None
    """The highest load that keeps the target, as a multiple of the planned load."""
    cliff_load: float | None = None
    """The load beyond which throughput stops rising, also as a multiple of the planned load."""
    gpu_range: GpuRange | None = None


@dataclass(frozen=True, kw_only=True)
class CostPoint:
    """The cost and speed of one plan at one of several sizes."""

    plan: int
    """Its index in `PlanFindings.plans`."""
    gpus: int
    dollars_per_month: float
    speed: Speed = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class KvsimOnlyRule:
    """What the best plan would gain from a policy or admission rule that only kvsim has."""

    words: str
    flags: list[str]
    latency_ratio: float
    """The latency with the rule as a multiple of the latency without it, at the plan's size."""
    gpus: int
    """The GPUs that would keep the target with the rule."""
    dollars_per_month: float
    plugin_flags: str | None
    """What to add to the plan's `vllm serve` line to run the rule in kvsim's plug-in, which no GPU has run yet."""
    plugin_obstacle: str | None
    """Why the plug-in could not run the rule in this plan."""


@dataclass(frozen=True, kw_only=True)
class PlanFindings:
    """The whole result of `kvsim plan`."""

    meta: Provenance = field(repr=False)
    simulated: bool
    ttft_seconds: float | None
    tpot_seconds: float | None
    load: Demand
    plans: list[Plan]
    nearest: Plan | None
    """If there are no `plans`, the deployment that came closest to the target."""
    limit: list[str]
    """The targets that `nearest` broke."""
    limited_by: str | None
    """What held `nearest` back: "decode", "prefill" or "queue"."""
    left_out: list[str]
    """Notes on the models and layouts that gave no plan, and why."""
    interrupted: bool
    """True if Ctrl-C ended the search, so that these are only the best plans found until then."""
    curve: list[CostPoint] = field(repr=False)
    kvsim_only: list[KvsimOnlyRule] = field(repr=False)
    api: list[ApiCost] = field(repr=False)
    models_without_api_price: list[str] = field(repr=False)
    own_by_team: list[TeamCost] = field(repr=False)
    rent: Rent = field(repr=False)
    api_prices_as_of: str = field(repr=False)
    assumptions: list[str] = field(repr=False)
    simulations: int = field(repr=False)
