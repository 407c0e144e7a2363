"""Makes multi-turn workloads, as token ids for vLLM and as a trace for kvsim."""

import random
from dataclasses import dataclass, replace

from helpers import write_lines
from real_server import BLOCK_SIZE

import kvsim

# The time of every engine step, on the virtual clock and in the simulations that are compared with it.
STEP_US = 10_000
_ORDINARY_TOKENS = range(1000, 40_000)


@dataclass(kw_only=True)
class Call:
    """One request, with the answer that the stand-in for the model will give."""

    prompt: list[int]
    answer: list[int]
    arrival_us: int = 0
    session: str | None = None
    hint: float | None = None
    agent: str | None = None
    # It arrives no sooner than `wait_us` after the call with this index has finished.
    after: int | None = None
    wait_us: int = 0

    @property
    def xargs(self):
        """Return the request's `vllm_xargs`."""
        claims = {"kvsim_hint": self.hint, "kvsim_agent": self.agent}
        return {"answer": self.answer} | {name: value for name, value in claims.items() if value is not None}


def conversations(*, sessions, turns, longest_answer, mean_gap_seconds, seed=0):
    """Return the calls of conversations that share a system prompt, in the order of their arrival.

    Each turn's prompt is the one before, its answer, and some new tokens.
    """
    generator = random.Random(seed)

    def tokens(least, most):
        return generator.choices(_ORDINARY_TOKENS, k=generator.randint(least, most))

    system_prompt = tokens(70, 70)
    calls = []
    for session in range(sessions):
        history = system_prompt
        arrival_ms = 0
        for _ in range(generator.randint(turns // 2, turns)):
            arrival_ms += 1 + round(1000 * generator.expovariate(1 / mean_gap_seconds))
            prompt = history + tokens(20, 120)
            answer = tokens(1, longest_answer)
            calls.append(Call(prompt=prompt, answer=answer, arrival_us=1000 * arrival_ms, session=f"s{session}"))
            history = prompt + answer
    calls.sort(key=lambda call: call.arrival_us)
    start_us = calls[0].arrival_us
    for call in calls:
        call.arrival_us -= start_us
    return calls


def in_closed_loop(calls, simulated_requests):
    """Return the calls, each sent when it was in a simulation, but not before its session's previous answer."""
    arrival_us = simulated_requests.sort_values("request").arrival_us.tolist()
    latest = {}
    looped = []
    for index, call in enumerate(calls):
        looped.append(replace(call, arrival_us=arrival_us[index], after=latest.get(call.session)))
        latest[call.session] = index
    return looped


def trace_of_calls(calls, folder):
    """Write the calls as a log in Mooncake's format, and return its trace."""
    block_ids = {}
    rows = []
    for call in calls:
        chain = [-1]
        for start in range(0, len(call.prompt), BLOCK_SIZE):
            block = (chain[-1], *call.prompt[start : start + BLOCK_SIZE])
            chain.append(block_ids.setdefault(block, len(block_ids)))
        rows.append(
            {
                "timestamp": call.arrival_us // 1000,
                "input_length": len(call.prompt),
                "output_length": len(call.answer),
                "hash_ids": chain[1:],
                "session_id": call.session,
            }
        )
    return kvsim.load(write_lines(folder / "calls.jsonl", rows), time_unit="ms")


def simulated(trace, folder, **settings):
    """Return `simulate`'s table of requests, for an engine whose every step takes STEP_US."""
    timing = folder / "timing.toml"
    timing.write_text(
        f"step_ps = {STEP_US * 10**6}\ntoken_ps = 0\nattention_pair_ps = 0\nkv_read_ps = 0\nhost_token_ps = 0\n"
    )
    return kvsim.simulate(trace, timing=str(timing), jobs=1, **settings).per_request()
