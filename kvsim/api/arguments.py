"""The options of each command. Its flags, its Python keywords and its help all come from the class here.

`groups.py` explains the two kinds of field. After a change here, in `settings.py` or in `Setup`, run `make stub`, which
updates the signatures that editors show.

`--help` imports this module, so it must import nothing heavy. That is why some annotations are in quotes.
"""

from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Annotated

from kvsim.analysis.criteria import MEASURE_NAMES
from kvsim.api.groups import Taking, command_option, output_option
from kvsim.serving.config import Setup
from kvsim.serving.tiers import CACHE_NAMES
from kvsim.settings import (
    DEFAULT_POLICIES,
    DEFAULT_POLICY,
    GivenOptions,
    IntervalOptions,
    LoadOptions,
    PlanOptions,
    PriceOptions,
    ReplayOptions,
    RowOptions,
    SelectionOptions,
    Shortlist,
    TargetOptions,
    WorkOptions,
)

if TYPE_CHECKING:
    from pathlib import Path

    from distributed import Client

    from kvsim.api.aliases import Output, Part, Parts, Scrapes
    from kvsim.planning.costs import GpuPrices
    from kvsim.settings import Sizes

_CACHE_PRICES_HELP = "A file of prices that overrides the built-in prices of the providers' prompt caches."
_HTML_HELP = "Also write the report as a self-contained web page."

# `simulate` and `evaluate` do not search for a latency. They count the requests that kept it.
_GOODPUT_TARGET = Taking(
    helps={
        "ttft": "Count a request as goodput only if its first token came within this many seconds.",
        "tpot": "Count a request as goodput only if its later tokens took at most this many seconds each.",
    }
)

# The settings that describe a measured deployment. The load is in the files of measurements.
_DEPLOYMENT_SETTINGS = (
    "model",
    "kv_dtype",
    "kv_bytes_per_token",
    "gpu",
    "tensor_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "weight_dtype",
    "gpu_memory_utilization",
    "capacity",
    "engine",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_model_len",
    "speculative_tokens",
    "acceptance_length",
    "replicas",
    "prefill_replicas",
    "prefill_tensor_parallel_size",
    "prefill_data_parallel_size",
    "api_server_count",
    "renderer_num_workers",
    "rust_frontend",
    # These change how a log's requests are served, and nothing about a benchmark's.
    "router",
    "host_memory",
    "host_bandwidth",
    "output_reuse",
    "prefix_cache_retention_interval",
)


@dataclass(frozen=True, kw_only=True)
class LoadArguments:
    """The options of `kvsim.load` and `kvsim inspect`."""

    loading: LoadOptions


@dataclass(frozen=True, kw_only=True)
class RunArguments:
    """The options of `run`."""

    policy: "Parts" = command_option(
        DEFAULT_POLICIES,
        "The eviction policies to compare, as names or files, like lru,ttl:seconds=3600,./mine.py.",
        "LIST",
        repeats=True,
    )
    capacity: "Sizes | None" = command_option(
        None,
        "The cache sizes to replay at, in blocks, tokens, bytes or shares of the trace's footprint, like "
        "8000,2M-tokens,80GiB,10%,inf.  [default: sizes that put this trace under pressure]",
        "LIST",
        repeats=True,
    )
    per_request: "Output" = output_option("Also write how many blocks each request hit, as .csv or .parquet.")
    rows: Annotated[
        RowOptions,
        Taking(
            only=["seeds"],
            helps={"seeds": "Average each row over this many orders of the sessions, and give 95% intervals."},
        ),
    ]
    rules: ReplayOptions
    loading: LoadOptions
    work: WorkOptions


@dataclass(frozen=True, kw_only=True)
class CurveArguments:
    """The options of `curve`."""

    target: "float | str | None" = command_option(
        None, "Find the smallest cache that reaches this block hit rate, like 90%.", "RATE"
    )
    capacity: "Sizes | None" = command_option(
        None, "The cache sizes to list, like 8000,2M-tokens,80GiB.  [default: a dozen across the range]", "LIST"
    )
    plot: "Output" = output_option("Also draw the curve, as .png, .svg or .pdf.")
    rules: Annotated[ReplayOptions, Taking(without=["hold"])]
    loading: LoadOptions


@dataclass(frozen=True, kw_only=True)
class ExplainArguments:
    """The options of `explain`."""

    request: "int" = command_option(
        MISSING, "The request to explain, by its position in the replay, counting from 0.", "N", parsed_as=int
    )
    policy: "Part" = command_option(DEFAULT_POLICY, "The eviction policy to replay with: a name or a file.", "POLICY")
    capacity: "float | str | None" = command_option(
        None, "The size of the cache.  [default: a size that puts this trace under medium pressure]", "SIZE"
    )
    rules: ReplayOptions
    loading: LoadOptions
    work: Annotated[WorkOptions, Taking(without=["jobs"])]


@dataclass(frozen=True, kw_only=True)
class SimulateArguments:
    """The options of `simulate`."""

    per_request: "Output" = output_option("Also write each request's simulated times, as .csv or .parquet.")
    plot: "Output" = output_option("Also draw throughput, latency and hit rate, as .png, .svg or .pdf.")
    setups: list[Setup]
    latency: Annotated[TargetOptions, _GOODPUT_TARGET]
    rows: RowOptions
    loading: LoadOptions
    work: WorkOptions


@dataclass(frozen=True, kw_only=True)
class EvaluateArguments:
    """The options of `evaluate`."""

    baseline: "Part | None" = command_option(
        None,
        "What the candidates are compared with.  "
        "[default: lru for policies, round-robin for routers, fcfs for admission rules]",
        "POLICY",
    )
    measure: "str | None" = command_option(
        None,
        f"The measure that decides the verdict: {', '.join(MEASURE_NAMES)}.  "
        "[default: recompute-cost in a replay; ttft in a simulated engine, or throughput with --agents]",
        "NAME",
        choices=MEASURE_NAMES,
    )
    tier: "str | None" = command_option(
        None,
        f"The one cache in which eviction policies are judged: {', '.join(CACHE_NAMES)}.  [default: all of them]",
        "NAME",
        choices=CACHE_NAMES,
    )
    plot: "Output" = output_option(
        "Where to draw the curves, as .png, .svg or .pdf.  "
        "[default: POLICY-evaluation.png; none with --json or from Python]"
    )
    no_plot: "bool" = command_option(False, "Do not draw the curves.", parsed_as=bool)
    no_rivals: "bool" = command_option(
        False, "Do not rank the candidates among the built-in policies, which saves replaying those.", parsed_as=bool
    )
    fail_on_worse: "bool" = command_option(
        False, "Fail if any candidate is worse than the baseline at any cache size.", parsed_as=bool
    )
    setups: Annotated[
        list[Setup],
        Taking(
            helps={
                "capacity": "The cache sizes to judge at.  "
                "[default: heavy, medium and light pressure in a replay, or what the GPU has room for]",
                "policy": "The engine's eviction policy while a router, an admission rule or a --tier is judged.",
            }
        ),
    ]
    latency: Annotated[TargetOptions, _GOODPUT_TARGET]
    rules: ReplayOptions
    loading: Annotated[
        LoadOptions,
        Taking(
            helps={"cache": "Reuse earlier parses of files, and earlier replays of built-in policies.  [default: on]"}
        ),
    ]
    work: IntervalOptions


@dataclass(frozen=True, kw_only=True)
class DiagnoseArguments:
    """The options of `diagnose`."""

    ttl: "float | None" = command_option(
        None,
        "How long the cache keeps a block that is not used.  [default: what the log shows, or for ever]",
        "SECONDS",
        parsed_as=float,
    )
    metrics: "Scrapes" = command_option(
        None,
        "A saved copy of vLLM's or SGLang's /metrics to check the simulation against, or an earlier and a later one.",
        "FILE[,FILE]",
        repeats=True,
    )
    html: "Output" = output_option(_HTML_HELP)
    prices: "str | Path | None" = command_option(None, _CACHE_PRICES_HELP, "FILE.toml")
    costs: PriceOptions
    latency: TargetOptions
    setup: Annotated[
        Setup,
        Taking(
            helps={
                "capacity": "The size of a replica's cache, like 50000, 2M-tokens or 80GiB.  "
                "[default: what the GPU has room for; without a GPU, every size is examined]"
            }
        ),
    ]
    rules: ReplayOptions
    loading: LoadOptions
    work: WorkOptions


@dataclass(frozen=True, kw_only=True)
class BillArguments:
    """The options of `bill`."""

    prices: "str | Path | None" = command_option(None, _CACHE_PRICES_HELP, "FILE.toml")
    costs: Annotated[PriceOptions, Taking(only=["input_price"])]
    loading: LoadOptions


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    """The options of `fit`."""

    target: "float | str | None" = command_option(
        None, "The block hit rate to keep, when no GPU is simulated.  [default: 90%]", "RATE"
    )
    latency: TargetOptions
    costs: Annotated[PriceOptions, Taking(only=["gpu_price"])]
    setup: Annotated[
        Setup,
        Taking(
            without=("arrivals", "speedup"),
            helps={
                "agents": "Find how many replicas this many agents need, in place of how many agents fit.",
                "router": "The router that picks a replica for each request: a name or a file.  "
                "[default: the best of those that real services offer]",
                "max_gap": "Shorten each pause of an agent to at most this many seconds.  [default: 300]",
            },
        ),
    ]
    rules: ReplayOptions
    loading: LoadOptions
    work: IntervalOptions


@dataclass(frozen=True, kw_only=True)
class PlanArguments:
    """The options of `plan`."""

    gpu_price: "GpuPrices" = command_option(
        None,
        "What one GPU costs for an hour, like 2.5, or h100=2.5,h200=3.2.  [default: from a dated list of prices]",
        "DOLLARS|GPU=DOLLARS,...",
    )
    prices: "str | Path | None" = command_option(
        None, "A file of prices that overrides the built-in prices of GPUs, host memory and APIs.", "FILE.toml"
    )
    scheduler: "Client | str | None" = command_option(None, "Simulate on the Dask cluster at this address.", "ADDRESS")
    html: "Output" = output_option(_HTML_HELP)
    shortlist: list[Shortlist]
    latency: Annotated[
        TargetOptions,
        Taking(
            helps={
                "ttft": "The most seconds allowed for the mean and the p90 time to the first token.  [default: 5]",
                "tpot": "The most seconds allowed for the p90 time of each token after the first.  [default: 0.05]",
            }
        ),
    ]
    planning: PlanOptions
    pinned: Annotated[
        GivenOptions[Setup],
        Taking(
            without=("model", "gpu"),
            helps={
                "agents": "How many agents are at work in the busiest hour.  "
                "[default: worked out from --developers, or the log's own load]",
                "tensor_parallel_size": "How many GPUs each copy of the model is split across.  [default: searched]",
                "router": "The router that picks a replica for each request: a name or a file.  [default: searched]",
            },
        ),
    ]
    loading: LoadOptions
    work: WorkOptions


@dataclass(frozen=True, kw_only=True)
class CalibrateArguments:
    """The options of `calibrate`."""

    out: "Output" = output_option("Write the fitted step times to this file, for use as --timing.", "FILE.toml")
    plot: "Output" = output_option(
        "Draw measured beside simulated, as .png, .svg or .pdf.  "
        "[default: beside --out, as NAME-calibration.png; none with --json or from Python]"
    )
    selection: SelectionOptions
    setup: Annotated[Setup, Taking(only=_DEPLOYMENT_SETTINGS)]
    # A log's times hold only for its own sessions at their own times.
    loading: Annotated[LoadOptions, Taking(without=("seed", "sessions", "stagger", "window", "concurrency", "hints"))]


@dataclass(frozen=True, kw_only=True)
class SweepArguments:
    """The options of `sweep`. The seeds are in the grid."""

    out: "Output" = output_option(
        "The Parquet file to write the rows to.  [default: the grid's name, ending in .parquet]", "FILE.parquet"
    )
    scheduler: "Client | str | None" = command_option(
        None, "Run the cells on the Dask cluster at this address.", "ADDRESS"
    )
    work: Annotated[WorkOptions, Taking(without=["seed"])]
