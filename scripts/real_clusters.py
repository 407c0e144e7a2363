"""Rebuilds llm-d's routing and offloading benchmarks, and sets simulated beside measured. Nothing is fitted here."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import measurements
import numpy as np
import pandas as pd

from kvsim import EngineRequest, ReplicaView, Router
from kvsim.parallel import parallel_map
from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import ROUTING
from kvsim.report.table import TextTable
from kvsim.serving.config import Setup
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

BLOCK_SIZE = 16
REPLICAS = 8
# Each stage drains before the next starts. This is longer than any takes.
STAGE_SECONDS = 3600
CLEAR_DIFFERENCE = 1.2
ROUTERS = {
    "random": "random",
    "load": "llm-d:prefix=0,room=1,queue=1",
    "estimated": "llm-d:prefix=1,room=1,queue=1,estimated=true",
    "precise": "llm-d",
}
GPU_TOKENS = {"vllm": 298_000, "sglang": 321_856}
HOST_TOKENS = 819_200


class StaleLoad(Router):
    """`load`, on figures that are read only every half second: about one full prefill step here."""

    def __init__(self) -> None:
        self.fresh, self.read_at, self.choice = builtin(ROUTERS["load"], ROUTING).make(), -math.inf, 0

    def route(self, request: EngineRequest, replicas: Sequence[ReplicaView]) -> int:
        if request.arrival - self.read_at > 0.5:
            self.read_at, self.choice = request.arrival, self.fresh.route(request, replicas).index
        return self.choice


@dataclass(frozen=True)
class SharedPrefixes:
    """As inference-perf makes them: fixed prompts in groups, shuffled once, and sent in turn."""

    groups: int
    prompts_per_group: int
    prefix_tokens: int
    question_tokens: int
    output_tokens: int

    def workload(self, stages: Sequence[tuple[float, float]], seed: int) -> Workload:
        """Each stage is a rate of Poisson arrivals and its seconds."""
        random, builder, chains = np.random.default_rng(seed), Builder(), ChainBuilder()
        shared, tokens = self.prefix_tokens // BLOCK_SIZE, self.prefix_tokens + self.question_tokens
        prefixes = [chains.extend(EMPTY_CHAIN, 0, shared) for _ in range(self.groups)]
        prompts = [chains.extend(prefix, shared, tokens // BLOCK_SIZE) for prefix in prefixes * self.prompts_per_group]
        order = random.permutation(len(prompts))
        for stage, (rate, seconds) in enumerate(stages):
            times = np.cumsum(random.exponential(1 / rate, round(rate * seconds)))
            for time, prompt in zip(times - times[0] + stage * STAGE_SECONDS, itertools.cycle(order)):
                builder.line += 1
                builder.add(round(time * SECOND), prompts[prompt], tokens, self.output_tokens, session=builder.line)
        return Workload(builder.finish(chains, BLOCK_SIZE, Origin("shared prefixes", "benchmark", synthetic=True)))


def simulated_stages(
    workload: SharedPrefixes, stages: Sequence[tuple[float, float]], setup: Setup, seeds: int
) -> pd.DataFrame:
    """Requests a second, with the time to drain, and the mean TTFT: a row for each stage, averaged over seeds."""
    rows = []
    for seed in range(seeds):
        jobs = serve_scenario(Scenario.of(workload.workload(stages, seed), setup, seed)).jobs
        for stage in range(len(stages)):
            own = jobs[jobs["arrival"] // (STAGE_SECONDS * SECOND) == stage]
            rate = len(own) * SECOND / (own["finish"].max() - own["arrival"].min())
            rows.append((stage, rate, (own["first_token"] - own["arrival"]).mean() / SECOND))
    return pd.DataFrame(rows, columns=["stage", "rate", "ttft"]).groupby("stage").mean()


def cluster(router: object, gpu_tokens: int, host_tokens: int = 0, engine: str = "vllm") -> Setup:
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


def beside(rows: pd.DataFrame, set_up: str, tokens: str, simulated: pd.DataFrame, each: int) -> pd.DataFrame:
    measured = {"qps": rows.qps, "throughput": rows[tokens], "ttft": rows.ttft_mean_s}
    ours = {"simulated_throughput": each * simulated.rate, "simulated_ttft": simulated.ttft}
    return pd.DataFrame({name: column.to_numpy() for name, column in (measured | ours).items()}).assign(set_up=set_up)


def routing(folder: Path, seeds: int, routers: Mapping[str, object], stages: int = 16) -> pd.DataFrame:
    table = pd.read_csv(folder / "routing.csv")

    def one(router: str) -> pd.DataFrame:
        rows = table[table.router == f"{router}-scheduling"].head(stages)
        first = rows.iloc[0]
        workload = SharedPrefixes(*(int(first[name]) for name in SharedPrefixes.__annotations__))
        with_warm_up = [(15, 50), *zip(rows.qps, rows.stage_s, strict=True)]
        found = simulated_stages(workload, with_warm_up, cluster(routers[router], first.kv_tokens_per_replica), seeds)
        return beside(rows, router, "output_tok_s", found[1:], workload.output_tokens)

    return pd.concat(parallel_map(one, list(routers), None, "Routing"))


def offloading(folder: Path, seeds: int, engine: str, router: str = ROUTERS["estimated"]) -> pd.DataFrame:
    """The source's router is not one of kvsim's. It weighs its scorers equally, on its own record of what it sent."""
    table, workload = pd.read_csv(folder / "offload.csv"), SharedPrefixes(250, 5, 16_000, 256, 256)
    tokens = workload.prefix_tokens + workload.question_tokens + workload.output_tokens
    found = []
    for host, rows in table[table.engine == engine].groupby("host_gib_per_replica"):
        set_up = cluster(router, GPU_TOKENS[engine], HOST_TOKENS if host else 0, engine)
        stages = simulated_stages(workload, [(rate, 60) for rate in rows.qps], set_up, seeds)
        found.append(beside(rows, "host memory" if host else "none", "total_tok_s", stages, tokens))
    return pd.concat(found)


def throughput_errors(rows: pd.DataFrame) -> pd.Series:
    return (rows.simulated_throughput / rows.throughput - 1).abs()


def wrong_orders(rows: pd.DataFrame, measure: str) -> tuple[int, list[str]]:
    """How many pairs of set-ups clearly differ at one rate, and those that the simulation has the other way round."""
    pairs = rows.merge(rows, on="qps", suffixes=("", "_other"))
    clear = pairs[pairs[measure] > CLEAR_DIFFERENCE * pairs[f"{measure}_other"]]
    wrong = clear[clear[f"simulated_{measure}"] <= clear[f"simulated_{measure}_other"]]
    return len(clear), [f"{pair.set_up} over {pair.set_up_other} at {pair.qps:g}" for pair in wrong.itertuples()]


def report(title: str, rows: pd.DataFrame) -> str:
    cells = [
        f"{row.simulated_throughput / 1000:.1f} ({row.simulated_throughput / row.throughput - 1:+z.0%}); "
        f"{row.simulated_ttft:.2f} ({row.simulated_ttft / row.ttft - 1:+z.0%})"
        for row in rows.itertuples()
    ]
    grid = rows.assign(cell=cells).pivot(index="qps", columns="set_up", values="cell")[rows.set_up.unique()]
    lines = [
        f"## {title}\n\nSimulated, with the error: thousands of tokens a second; mean TTFT in seconds.\n",
        TextTable(["requests a second", *grid], [[f"{qps:g}", *row] for qps, *row in grid.itertuples()]).markdown(),
        f"\nThroughput error: {throughput_errors(rows).median():.1%} at the median, "
        f"{throughput_errors(rows).max():.0%} at most.",
    ]
    for measure in ("throughput", "ttft"):
        clear, wrong = wrong_orders(rows, measure)
        lines.append(f"Order by {measure}: {clear - len(wrong)} of {clear} right. Wrong: {'; '.join(wrong) or 'none'}.")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--offload-router", default=ROUTERS["estimated"], show_default=True)
@click.option("--stale", is_flag=True, help="Let the router `load` see its figures late.")
@click.option("--write", is_flag=True, help="Replace results/hardware/clusters.md.")
def main(folder: Path, seeds: int, offload_router: str, stale: bool, write: bool) -> None:
    routers: dict[str, object] = {**ROUTERS, "load": StaleLoad if stale else ROUTERS["load"]}
    about = (
        "Qwen3-32B on 8 replicas of 2 H100s, with Poisson arrivals of prompts that share prefixes in groups. The "
        f"caches have their reported sizes, nothing is fitted, and figures are means of {seeds} seeds. The routers are "
        f"{', '.join(f'{name} (`{spec}`)' for name, spec in ROUTERS.items())}; with host memory, `{offload_router}`."
    )
    paragraphs = [about, report("Routers, counting output tokens", routing(folder, seeds, routers))]
    for engine in GPU_TOKENS:
        rows = offloading(folder, seeds, engine, offload_router)
        paragraphs.append(report(f"Host memory under {engine}, counting all tokens", rows))
    measurements.report("clusters", "Real clusters", "clusters", paragraphs, write)


if __name__ == "__main__":
    main()
