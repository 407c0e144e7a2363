"""Small crowded cases for an engine, drawn from a seed."""

import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import slow_engine
import slow_hybrid

from kvsim.hardware.step_time import StepTime
from kvsim.ingest._ids import Interner
from kvsim.models.layout import CacheLayout
from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.tiers import TIERS, Tier
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import Builder
from kvsim.trace.trace import Origin, Trace

# Steps of about a second, so that policies that go by time have something to go by.
ROUND = {"step_ps": 10**12, "token_ps": 0, "kv_read_ps": 0, "attention_pair_ps": 0}
UNEVEN = {
    "step_ps": 7 * 10**11 + 1,
    "token_ps": 10**10 + 333_333,
    "kv_read_ps": 777_777,
    "attention_pair_ps": 10**9 - 1,
}


def trace_of(requests, block_size):
    """From (arrival and duration in seconds, session, agent, chain, tokens past the chain, output tokens)."""
    builder, interner = Builder(), Interner()
    for builder.line, (arrival, duration, session, agent, chain, rest, output) in enumerate(requests):
        lane = interner.insert(0, np.array([ord(letter) for letter in chain], np.uint64))
        details = {"duration": round(duration * 1e6), "session": session, "agent": agent}
        builder.add(round(arrival * 1e6), (lane, len(chain)), len(chain) * block_size + rest, output, **details)
    return builder.finish(interner, block_size, Origin("test", "test"))


def next_turn(request, earlier_requests, block_size, draw):
    """Return the request, often with a prompt that holds its agent's previous prompt and answer, or nearly so."""
    turns = [earlier for earlier in earlier_requests if earlier[2:4] == request[2:4]]
    if not turns or draw.random() < 0.3:
        return request
    chain, rest, output = turns[-1][4:]
    num_blocks, rest = divmod(max(rest + output + draw.choice([-1, 0, 0, 1, 4]), 0), block_size)
    # Few letters, so that different agents often write the same answer.
    chain += "".join(draw.choices("aab", k=num_blocks))
    return (*request[:4], chain, rest, request[6]) if len(chain) < 16 else request


@dataclass
class Case:
    trace: Trace
    timing: dict
    capacity: int
    budget: int = 8192
    seqs: int = 256
    host: int = 0
    disk: int = 0
    replicas: int = 1
    max_model_len: int | None = None
    closed: bool = False
    max_gap: int | None = None
    hybrid: CacheLayout | None = None
    interval: int = 0
    pool: int = 0
    write_back: bool = False
    output_reuse: bool = True

    @classmethod
    def drawn(cls, seed, tiers=False, replicas=False):
        draw, requests, now = random.Random(seed), [(0, 0, 0, 0, "", 1, 1)], 0
        size = draw.choice([1, 2, 2, 2, 4, 5])
        for _ in range(draw.randint(5, 30)):
            now += draw.choice([0, 0, 0, 1, 1, 2, 7, 30])
            base = draw.choice(requests)[4]
            chain = base[: max(len(base) - draw.choice([0, 0, 0, 1, 3]), 0)]
            chain += "".join(draw.choices("abc", k=draw.choice([0, 0, 1, 2, 4])))
            rest, output = draw.choice([0, draw.randrange(size)]), draw.choice([0, 1, 2, 3, 5, 9, 14])
            request = (now, draw.choice([0, 1, 5]), draw.randrange(5), draw.randrange(2), chain, rest, output)
            requests.append(next_turn(request, requests, size, draw) if seed % 5 < 3 else request)
        speeds = {"host_token_ps": 10**9 + 7, "disk_token_ps": draw.choice([0, 10**9 + 3, 15 * 10**9, 10**11])}
        return cls(
            trace_of(requests, size),
            draw.choice([ROUND, UNEVEN, UNEVEN]) | speeds,
            capacity=draw.randint(4, 18),
            budget=draw.choice([1, 2, 3, 5, 8, 100, 100]),
            seqs=draw.choice([1, 2, 4, 100, 100]),
            host=draw.choice([0, 0, 3, 10, 40]) * tiers,
            disk=draw.choice([0, 8, 60, 60]) * tiers,
            replicas=draw.choice([2, 3]) if replicas else 1,
            max_model_len=draw.choice([None, None, 20]),
            closed=draw.random() < 0.4,
            max_gap=draw.choice([None, 0, 3]),
        )

    def with_span(self, seed):
        span = {"span": random.Random(seed).randint(1, 20), "span_read_ps": 10**8 + 1, "span_pair_ps": 10**8 + 3}
        return replace(self, timing=self.timing | span)

    def with_side_blocks(self, seed):
        draw, size = random.Random(seed), self.trace.block_size
        layout = CacheLayout(size, 1, 1, draw.choice([1, 1, 2, 3]), draw.choice([0, 0, 0, 2, 3, 4, 8]))
        room = draw.choice([2, 3, 6])
        sizes = {name: room * getattr(self, name) for name in ("capacity", "host", "disk")}
        return replace(self, hybrid=layout, interval=size * draw.choice([0, 0, 1, 2, 3]), **sizes)

    def engine(self, policy="lru", router="round-robin", admission="fcfs", **tier_policies):
        timing = dict(self.timing)
        table = timing.pop("step_ps") + np.array([0, timing.pop("token_ps")])
        rules = find_policy(policy), find_policy(router, ROUTING), find_policy(admission, ADMISSION)
        limits = {"max_num_batched_tokens": self.budget, "max_num_seqs": self.seqs, "max_model_len": self.max_model_len}
        sizes = zip(TIERS, (self.host, self.disk, self.pool), strict=True)
        tiers = tuple(
            Tier(kind, blocks, timing[f"{kind.name}_token_ps"], writes_back=self.write_back and kind.name == "host")
            for kind, blocks in sizes
            if blocks
        )
        setup = Setup(
            replicas=self.replicas,
            prefix_cache_retention_interval=self.interval,
            output_reuse=self.output_reuse,
            **limits,
        )
        step_time = StepTime(table, table, **timing)
        return Engine(setup, step_time, self.capacity, tiers, *rules, hybrid=self.hybrid, **tier_policies)

    def fast(self, seed=0, **rules):
        """The steps, and what became of each served request."""
        served = serve(Workload(self.trace), self.engine(**rules), Load(self.closed, max_gap=self.max_gap), seed)
        names = "replica", "arrival", "scheduled", "first_token", "finish", "preemptions", "hit_tokens"
        jobs = served.jobs[served.jobs["replica"] >= 0]
        return served.steps, {
            int(job["row"]): (*(int(job[name]) for name in names), *job["tier_hit_tokens"][:2].tolist()) for job in jobs
        }

    def slow(self, make_cache=slow_engine.PlainLru, route=None, choose=None, release=None):
        jobs = slow_engine.jobs_of(self.trace)
        if self.closed:
            slow_engine.close_the_loop(jobs, np.inf if self.max_gap is None else self.max_gap * 10**6)
        sizes = self.capacity, self.host, self.disk, self.budget, self.seqs
        make = partial(slow_engine.SlowReplica, make_cache)
        if self.hybrid:
            make = partial(
                slow_hybrid.SlowHybrid, self.hybrid.slots_per_hybrid_block, self.hybrid.window, self.interval
            )
        settings = self.trace.block_size, self.timing, *sizes, choose, self.write_back
        replicas = [make(*settings) for _ in range(self.replicas)]
        steps = slow_engine.simulate(jobs, replicas, route, self.max_model_len or np.inf, release, self.output_reuse)
        return steps, {
            job.index: (
                job.replica,
                job.arrival,
                job.scheduled,
                job.first_token,
                job.finish,
                job.preemptions,
                *job.hits,
            )
            for job in jobs
            if job.replica is not None
        }
