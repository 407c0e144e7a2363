"""Serves Claude Code sessions with the real vLLM and with `simulate`, and writes results/real-vllm.md.

`make real-vllm` runs it, in the environment of tests/vllm and with its virtual clock.
"""

import itertools
import os
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from real_server import ENVIRONMENT
from workloads import Call

import kvsim
from kvsim import Trace
from kvsim.files import write_text
from kvsim.report.table import TextTable
from kvsim.text import Numeral
from kvsim.trace.answers import repeated_answer_ends

ROOT = Path(__file__).parents[1]
TIMING = ROOT / "tests" / "golden_timing.toml"
SESSIONS = 12
TURNS = 20
STAGGER_SECONDS = 20
MAX_GAP_SECONDS = 60
CAPACITIES = {"At the cliff": 10_000, "Past the cliff": 6000}
SETTINGS = [{"policy": "lru"}, {"policy": "adaptive"}, {"policy": "lru", "admission": "session-gate"}]
LIMITS = {"max_num_batched_tokens": 8192, "max_num_seqs": 256}
# Two tokens in this range spell the number of a block.
FIRST_TOKEN = 1000
NUM_TOKENS = 30_000

PAGE = """# The real vLLM beside the simulation

Does a policy do in vLLM what `simulate` said that it would? Here vLLM {version} serves Claude Code sessions with
[kvsim's plug-in](../docs/vllm.md), and `simulate` serves the same ones.

**The model's forward pass was a stand-in, and no GPU was used.** vLLM's engine core, scheduler, block pool and prefix
cache are the real ones. Time is a virtual clock, on which each step takes what the simulation's formula says. So this
page tests the decisions, and the hits and queues that follow from them. It does not test the times of steps.

{tables}

*Same hits* is the share of requests that hit exactly as many tokens as in the simulation. vLLM's default scheduler is
the asynchronous one, which plans each step before the last has ended. The simulation does not model that, so requests
start a step apart from it. Near the cliff that changes whose context is evicted, and the differences grow. They are as
large under `lru`, where the plug-in decides nothing.

## Method

The workload is the first {turns} turns of the main agent in each of the first {sessions} sessions of `claude-code`:
{requests:,} requests, with {mean_prompt:,.0f} prompt tokens on average. Sessions start {stagger} s apart. Each agent
waits for its answer and then pauses as it did on record, for at most {max_gap} s. Prompts are made-up tokens that share
what the recorded prompts shared, in blocks of {block_size}. The simulation has `--withhold vllm`, and both take their
step times from `tests/golden_timing.toml`. So short a workload gives `adaptive` little to learn from.

`make real-vllm` writes this page.
"""


@dataclass(frozen=True)
class LinearStepTime:
    """The linear form of a timing file. docs/hardware.md explains its terms."""

    step_ps: int
    token_ps: int
    attention_pair_ps: int
    kv_read_ps: int
    host_token_ps: int

    def __call__(self, batch: list[tuple[int, int]]) -> int:
        """Return a step's microseconds. `batch` has each request's computed tokens and new tokens."""
        picoseconds = self.step_ps
        for num_computed, num_new in batch:
            picoseconds += self.token_ps * num_new
            if num_new == 1:
                picoseconds += self.kv_read_ps * (num_computed + 1)
            else:
                picoseconds += self.attention_pair_ps * (num_new * num_computed + num_new * (num_new + 1) // 2)
        return picoseconds // 10**6


def workload() -> Trace:
    """Return the first turns of each session's first agent."""
    trace = kvsim.load("claude-code", sessions=SESSIONS, stagger=STAGGER_SECONDS)
    first_rows = np.unique(trace.session, return_index=True)[1]
    is_main_agent = np.isin(trace.agent, trace.agent[first_rows])
    return trace.take(np.flatnonzero(is_main_agent & (trace.turns[1] < TURNS) & (trace.input_tokens > 0)))


def calls_of(trace: Trace) -> list[Call]:
    """Return each request as tokens. An answer that comes back has the tokens of the prompt that it comes back in."""
    prompts = list(trace.whole_chains.block_ids())
    previous, _ = trace.turns
    known_blocks = list(prompts)
    for request, answer_end in enumerate(repeated_answer_ends(trace, trace.whole_chains)):
        if answer_end:
            known_blocks[previous[request]] = prompts[request][:answer_end]

    new_ids = itertools.count(1 + max(ids.max(initial=0) for ids in prompts))
    calls = []
    for request, ids in enumerate(known_blocks):
        prompt_end = trace.input_tokens[request]
        answer_end = prompt_end + max(trace.output_tokens[request], 1)
        ids = np.array([*ids, *itertools.islice(new_ids, answer_end // trace.block_size + 1 - len(ids))])
        tokens = np.full((len(ids), trace.block_size), FIRST_TOKEN, np.int32)
        tokens[:, :2] += np.column_stack(np.divmod(ids, NUM_TOKENS))
        tokens = tokens.ravel()
        calls.append(
            Call(
                prompt=tokens[:prompt_end],
                answer=tokens[prompt_end:answer_end].tolist(),
                session=str(trace.session[request]),
                after=int(previous[request]) if previous[request] >= 0 else None,
            )
        )
    return calls


def with_pauses(calls: list[Call], simulated: pd.DataFrame) -> list[Call]:
    """Return the calls with the simulation's start times, and its pauses between an answer and the next request."""
    arrival_us = simulated.arrival_us.tolist()
    finish_us = simulated.finish_us.tolist()
    return [
        replace(call, arrival_us=arrival)
        if call.after is None
        else replace(call, wait_us=arrival - finish_us[call.after])
        for call, arrival in zip(calls, arrival_us, strict=True)
    ]


def figures(requests: pd.DataFrame, simulated: pd.DataFrame) -> list[Numeral]:
    """Return the cells of one row, for the requests as one engine served them."""
    ttft_seconds = (requests.first_token_us - requests.arrival_us) / 1e6
    hours = (requests.finish_us.max() - requests.arrival_us.min()) / 3.6e9
    cells = [
        f"{requests.hit_tokens.sum() / simulated.input_tokens.sum():.2%}",
        "" if requests is simulated else f"{(requests.hit_tokens == simulated.hit_tokens).mean():.1%}",
        f"{ttft_seconds.quantile(0.5, interpolation='higher'):.2f} s",
        f"{ttft_seconds.quantile(0.9, interpolation='higher'):.1f} s",
        f"{len(requests) / hours:,.0f}",
    ]
    return [Numeral(cell) for cell in cells]


def rows_for(trace: Trace, calls: list[Call], capacity: int, settings: dict[str, str]) -> list[list[str]]:
    """Return a row for the simulation, and one for each of vLLM's schedulers."""
    from virtual_clock import Engine

    load = {"arrivals": "closed", "max_gap": MAX_GAP_SECONDS}
    result = kvsim.simulate(trace, timing=str(TIMING), capacity=capacity, withhold="vllm", **load, **LIMITS, **settings)
    simulated = result.per_request().sort_values("request", ignore_index=True)
    assert len(simulated) == len(calls)
    name = settings.get("admission", settings["policy"])
    rows = [[f"`{name}`", "simulated", *figures(simulated, simulated)]]
    for label, is_asynchronous in (("vLLM", False), ("vLLM, asynchronous", True)):
        engine = Engine(
            capacity,
            plugin=settings,
            step_us=LinearStepTime(**tomllib.loads(TIMING.read_text())),
            async_scheduling=is_asynchronous,
            block_size=trace.block_size,
            **LIMITS,
        )
        rows.append(["", label, *figures(pd.DataFrame(engine.play(with_pauses(calls, simulated))), simulated)])
    return rows


def main() -> None:
    # vLLM reads some of these as it is imported.
    os.environ.update(ENVIRONMENT)
    import vllm

    trace = workload()
    calls = calls_of(trace)
    headings = ["policy or rule", "engine", "token hits", "same hits", "TTFT p50", "p90", "requests/h"]
    tables = []
    for title, capacity in CAPACITIES.items():
        rows = [row for settings in SETTINGS for row in rows_for(trace, calls, capacity, settings)]
        tables.append(f"## {title}: {capacity:,} blocks\n\n{TextTable(headings, rows).markdown().strip()}")
    page = PAGE.format(
        version=vllm.__version__,
        tables="\n\n".join(tables),
        turns=TURNS,
        sessions=SESSIONS,
        requests=len(trace),
        mean_prompt=trace.input_tokens.mean(),
        stagger=STAGGER_SECONDS,
        max_gap=MAX_GAP_SECONDS,
        block_size=trace.block_size,
    )
    write_text(ROOT / "results" / "real-vllm.md", page)


if __name__ == "__main__":
    main()
