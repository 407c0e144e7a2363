"""Simulates llm-d's published benchmarks of routing and of host memory, and compares the results with the real ones.

Nothing is fitted to these benchmarks. FOLDER holds the measurements that docs/hardware.md lists.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import click
import error_summary
import fit_outputs
import numpy as np
import pandas as pd

from kvsim import EngineRequest, ReplicaView, Router
from kvsim.launch.engines import ENGINES
from kvsim.parallel import parallel_map
from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import ROUTING
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.text import Numeral
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

BLOCK_SIZE = 16
REPLICAS = 8
# A benchmark is a series of stages, each of which drains before the next. Stages start this far apart to ensure that.
STAGE_SPACING_SECONDS = 3600
# Two setups clearly differ if one's figure is more than this many times the other's.
CLEAR_DIFFERENCE = 1.2
# The source's name for each of its routers, and kvsim's equivalent.
ROUTERS = {
    "random": "random",
    "load": "llm-d:prefix=0,room=1,queue=1",
    "estimated": "llm-d:prefix=1,room=1,queue=1,estimated=true",
    "precise": "llm-d",
}
# The tokens that one replica's GPUs and its host memory held in the benchmark of host memory.
GPU_TOKENS = {"vllm": 298_000, "sglang": 321_856}
HOST_TOKENS = 819_200
# `StaleLoad` reads the replicas' load this often, which is about the time of one full prefill step here.
STALE_SECONDS = 0.5


@dataclass(frozen=True)
class Stage:
    """A period of Poisson arrivals at a constant rate."""

    requests_per_second: float
    seconds: float


ROUTING_WARM_UP = Stage(requests_per_second=15, seconds=50)
OFFLOAD_STAGE_SECONDS = 60


class StaleLoad(Router):
    """The router `load`, but with figures that are out of date, as a real router's polled metrics are."""

    def __init__(self) -> None:
        self.router = builtin(ROUTERS["load"], ROUTING).make()
        self.last_read_time = -math.inf
        self.replica_index = 0

    def route(self, request: EngineRequest, replicas: Sequence[ReplicaView]) -> int:
        """Return the replica that was least loaded when the figures were last read."""
        if request.arrival - self.last_read_time > STALE_SECONDS:
            self.last_read_time = request.arrival
            self.replica_index = self.router.route(request, replicas).index
        return self.replica_index


@dataclass(frozen=True, kw_only=True)
class SharedPrefixes:
    """inference-perf's workload: a fixed set of prompts, each made of its group's prefix and its own question."""

    groups: int
    prompts_per_group: int
    prefix_tokens: int
    question_tokens: int
    output_tokens: int

    def workload(self, stages: Sequence[Stage], seed: int) -> Workload:
        """Return the requests of all stages. The prompts are shuffled once, and each stage cycles through them."""
        random = np.random.default_rng(seed)
        builder = Builder()
        chains = ChainBuilder()
        prefix_blocks = self.prefix_tokens // BLOCK_SIZE
        prompt_tokens = self.prefix_tokens + self.question_tokens
        prefixes = [chains.extend(EMPTY_CHAIN, 0, prefix_blocks) for _ in range(self.groups)]
        prompts = [
            chains.extend(prefix, prefix_blocks, prompt_tokens // BLOCK_SIZE)
            for prefix in prefixes * self.prompts_per_group
        ]
        shuffled_prompts = [prompts[index] for index in random.permutation(len(prompts))]
        for stage_index, stage in enumerate(stages):
            num_requests = round(stage.requests_per_second * stage.seconds)
            times = np.cumsum(random.exponential(1 / stage.requests_per_second, num_requests))
            arrivals = times - times[0] + stage_index * STAGE_SPACING_SECONDS
            for arrival, prompt in zip(arrivals, itertools.cycle(shuffled_prompts)):
                builder.line += 1
                builder.add(round(arrival * SECOND), prompt, prompt_tokens, self.output_tokens, session=builder.line)
        return Workload(builder.finish(chains, BLOCK_SIZE, Origin("shared prefixes", "benchmark", synthetic=True)))


OFFLOAD_PROMPTS = SharedPrefixes(
    groups=250, prompts_per_group=5, prefix_tokens=16_000, question_tokens=256, output_tokens=256
)


def simulate_stages(prompts: SharedPrefixes, stages: Sequence[Stage], setup: Setup, seeds: int) -> pd.DataFrame:
    """Return each stage's `requests_per_second` and mean `ttft` in seconds, averaged over seeds.

    As in the source, the rate counts the time that the stage takes to drain.
    """
    rows = []
    for seed in range(seeds):
        jobs = serve_scenario(Scenario.of(prompts.workload(stages, seed), setup, seed)).jobs
        stage_of_job = jobs["arrival"] // (STAGE_SPACING_SECONDS * SECOND)
        for stage_index in range(len(stages)):
            stage_jobs = jobs[stage_of_job == stage_index]
            rate = len(stage_jobs) * SECOND / (stage_jobs["finish"].max() - stage_jobs["arrival"].min())
            ttft = (stage_jobs["first_token"] - stage_jobs["arrival"]).mean() / SECOND
            rows.append({"stage": stage_index, "requests_per_second": rate, "ttft": ttft})
    return pd.DataFrame(rows).groupby("stage").mean()


def cluster(router: object, gpu_tokens: int, host_tokens: int = 0, engine: str = "vllm") -> Setup:
    """Return the benchmarks' cluster, with this router and these cache sizes on each replica."""
    return Setup(
        model="qwen3-32b",
        gpu="h100",
        tensor_parallel_size=2,
        engine=engine,
        replicas=REPLICAS,
        router=router,
        capacity=gpu_tokens // BLOCK_SIZE,
        host_memory=host_tokens // BLOCK_SIZE,
        max_output_tokens=0,
    )


def comparison(
    setup_name: str, measured: pd.DataFrame, simulated: pd.DataFrame, *, throughput_column: str, tokens_per_request: int
) -> pd.DataFrame:
    """Return one setup's measured and simulated figures together, with a row for each stage.

    `tokens_per_request` is the number of a request's tokens that the measured `throughput_column` counts.
    """
    return pd.DataFrame(
        {
            "setup": setup_name,
            "qps": measured.qps.to_numpy(),
            "throughput": measured[throughput_column].to_numpy(),
            "ttft": measured.ttft_mean_s.to_numpy(),
            "simulated_throughput": tokens_per_request * simulated.requests_per_second.to_numpy(),
            "simulated_ttft": simulated.ttft.to_numpy(),
        }
    )


def routing(folder: Path, seeds: int, routers: Mapping[str, object], max_stages: int = 16) -> pd.DataFrame:
    """Return the comparison for routing.csv, in which each router is one setup."""
    table = pd.read_csv(folder / "routing.csv")

    def compare_router(name: str) -> pd.DataFrame:
        measured = table[table.router == f"{name}-scheduling"].head(max_stages)
        settings = measured.iloc[0]
        prompts = SharedPrefixes(**{field.name: int(settings[field.name]) for field in fields(SharedPrefixes)})
        stages = [Stage(row.qps, row.stage_s) for row in measured.itertuples()]
        setup = cluster(routers[name], settings.kv_tokens_per_replica)
        simulated = simulate_stages(prompts, [ROUTING_WARM_UP, *stages], setup, seeds)[1:]
        return comparison(
            name, measured, simulated, throughput_column="output_tok_s", tokens_per_request=prompts.output_tokens
        )

    return pd.concat(parallel_map(compare_router, list(routers), None, "Routing"))


def offloading(folder: Path, seeds: int, engine: str, router: str = ROUTERS["estimated"]) -> pd.DataFrame:
    """Return the comparison for one engine's rows of offload.csv, whose two setups are with and without host memory.

    kvsim does not have the source's router. The default is the nearest: like that one, it weighs its scorers equally
    and goes by its own record of what it sent where.
    """
    table = pd.read_csv(folder / "offload.csv")
    total_tokens = OFFLOAD_PROMPTS.prefix_tokens + OFFLOAD_PROMPTS.question_tokens + OFFLOAD_PROMPTS.output_tokens
    comparisons = []
    for host_gib, measured in table[table.engine == engine].groupby("host_gib_per_replica"):
        setup = cluster(router, GPU_TOKENS[engine], HOST_TOKENS if host_gib else 0, engine)
        stages = [Stage(rate, OFFLOAD_STAGE_SECONDS) for rate in measured.qps]
        simulated = simulate_stages(OFFLOAD_PROMPTS, stages, setup, seeds)
        name = "host memory" if host_gib else "GPU only"
        comparisons.append(
            comparison(name, measured, simulated, throughput_column="total_tok_s", tokens_per_request=total_tokens)
        )
    return pd.concat(comparisons)


def throughput_errors(rows: pd.DataFrame) -> pd.Series:
    """Return the size of the relative error of each row's simulated throughput."""
    return (rows.simulated_throughput / rows.throughput - 1).abs()


def wrong_orders(rows: pd.DataFrame, measure: str) -> tuple[int, list[str]]:
    """Return how many pairs of setups clearly differ in a measure at the same rate, and those that kvsim reverses.

    Each reversed pair is described as it was measured.
    """
    pairs = rows.merge(rows, on="qps", suffixes=("", "_other"))
    clear = pairs[pairs[measure] > CLEAR_DIFFERENCE * pairs[f"{measure}_other"]]
    wrong = clear[clear[f"simulated_{measure}"] <= clear[f"simulated_{measure}_other"]]
    return len(clear), [f"{pair.setup} above {pair.setup_other} at {pair.qps:g}" for pair in wrong.itertuples()]


def figures_table(rows: pd.DataFrame, measure: str) -> str:
    """Return a Markdown table of one simulated measure with its error, by request rate and setup."""
    simulated = rows[f"simulated_{measure}"].to_numpy()
    errors = simulated / rows[measure].to_numpy() - 1
    cells = []
    for value, error in zip(simulated, errors, strict=True):
        figure = f"{value / 1000:.1f}" if measure == "throughput" else f"{value:.2f}"
        cells.append(f"{figure} ({error:+z.0%})")
    grid = rows.assign(cell=cells).pivot(index="qps", columns="setup", values="cell")[rows.setup.unique()]
    table_rows = [[Numeral(f"{qps:g}"), *map(Numeral, row)] for qps, *row in grid.itertuples()]
    return TextTable(["requests a second", *grid], table_rows).markdown()


def order_verdict(rows: pd.DataFrame, measure: str) -> str:
    """Return the sentences that say how often kvsim ranks two setups by a measure as the real cluster did."""
    num_clear, wrong = wrong_orders(rows, measure)
    verdict = f"kvsim gets the order right in {num_clear - len(wrong)} of the {num_clear} pairs that clearly differ."
    if wrong:
        verdict += f" It misses that the real cluster had {'; '.join(wrong)} requests a second."
    return verdict


def section(title: str, rows: pd.DataFrame, tokens_counted: str) -> list[str]:
    """Return the paragraphs about one benchmark: a table and a verdict for throughput, and the same for TTFT."""
    errors = throughput_errors(rows)
    return [
        f"## {title}",
        f"This table has the simulated throughput, in thousands of {tokens_counted} a second, with its error in "
        f"brackets. The median error is {errors.median():.1%}, and the largest is {errors.max():.0%}.",
        figures_table(rows, "throughput"),
        order_verdict(rows, "throughput"),
        "This table has the simulated mean TTFT, in seconds, with its error in brackets.",
        figures_table(rows, "ttft"),
        order_verdict(rows, "ttft"),
    ]


def page(routed: pd.DataFrame, offloaded: dict[str, pd.DataFrame], seeds: int, offload_router: str) -> list[str]:
    """Return the paragraphs of results/hardware/clusters.md. `offloaded` has each engine's comparison."""
    num_clear, wrong = wrong_orders(routed, "throughput")
    offload_errors = " and ".join(
        f"{throughput_errors(rows).median():.0%} under {ENGINES[engine].NAME}" for engine, rows in offloaded.items()
    )
    paragraphs = [
        "# Does kvsim predict a real cluster?",
        "llm-d has published benchmarks of four routers, and of caching in host memory. This page simulates them, with "
        "nothing fitted to them, and asks whether kvsim would have led to the same choices. Across the routers, its "
        f"throughput is off by {throughput_errors(routed).median():.0%} at the median, and it ranks two routers "
        f"correctly in {num_clear - len(wrong)} of {num_clear} cases. In the benchmark of host memory, the median "
        f"error is {offload_errors}. TTFT is predicted much less well than throughput.",
        f"The cluster serves Qwen3-32B on {REPLICAS} replicas of 2 H100s, with the cache sizes that the source "
        "reports. Requests arrive as a Poisson process, and their prompts share prefixes in groups. Simulated figures "
        f"are means of {seeds} seeds. Two setups *clearly differ* if, at the same request rate, one's measured figure "
        f"is over {CLEAR_DIFFERENCE} times the other's.",
        "The source's routers are simulated with these values of `--router`:",
        "\n".join(
            [
                *(f"- {name}: `{spec}`" for name, spec in ROUTERS.items()),
                f"- in the benchmark of host memory: `{offload_router}`",
            ]
        ),
        *section("Routers", routed, "output tokens"),
    ]
    for engine, rows in offloaded.items():
        paragraphs += section(f"Host memory under {ENGINES[engine].NAME}", rows, "input and output tokens")
    return paragraphs


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="Seeds to average over.")
@click.option(
    "--offload-router", default=ROUTERS["estimated"], show_default=True, help="Router in the benchmark of host memory."
)
@click.option("--stale", is_flag=True, help="Give the router `load` figures that are up to half a second old.")
@click.option("--write", is_flag=True, help="Replace results/hardware/clusters.md.")
def main(folder: Path, seeds: int, offload_router: str, stale: bool, write: bool) -> None:
    routers: dict[str, object] = dict(ROUTERS)
    if stale:
        routers["load"] = StaleLoad
    routed = routing(folder, seeds, routers)
    offloaded = {engine: offloading(folder, seeds, engine, offload_router) for engine in GPU_TOKENS}
    paragraphs = page(routed, offloaded, seeds, offload_router)
    fit_outputs.publish_page("clusters", paragraphs, make_target="clusters", write=write)
    if write:
        families = {"four routers": routed}
        families |= {f"host memory under {ENGINES[engine].NAME}": rows for engine, rows in offloaded.items()}
        summary = {}
        for family, rows in families.items():
            summary[family, "throughput"] = (rows.simulated_throughput / rows.throughput).tolist()
            summary[family, "mean TTFT"] = (rows.simulated_ttft / rows.ttft).tolist()
        error_summary.update("clusters", summary)


if __name__ == "__main__":
    main()
