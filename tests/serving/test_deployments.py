"""Speculation, SGLang, ranks, prefill workers and the shared pool, against the step-by-step engine on every request."""

import random
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import slow_engine
import slow_layouts
import slow_traffic
from crowded import ROUND, Case, trace_of
from slow_cache import SlowCache

from kvsim.policy.loader import builtin, find_policy
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Side
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload

FEATURES = ("drafts", "sglang", "ranks", "prefill", "pool", "front")
LOADS = ("recorded", "closed loop", "agents")
DEFAULTS = {
    "policy": builtin("lru"),
    "router": builtin("round-robin", ROUTING),
    "admission": builtin("fcfs", ADMISSION),
}
SECOND = 1_000_000
# How long agents are simulated, and their longest pause.
AGENT_SECONDS = 120
AGENT_MAX_GAP = 4


class Outcome(NamedTuple):
    """What became of a request that was not rejected. Whatever has not happened yet is -1."""

    row: int
    replica: int
    arrival: int
    scheduled: int
    first_token: int
    finish: int
    preemptions: int
    transferred: int
    hit_tokens: int
    host_hit_tokens: int
    disk_hit_tokens: int
    pool_hit_tokens: int


class Result(NamedTuple):
    steps: int
    requests: list[Outcome]


@dataclass
class Layout:
    """A case, with a deployment to serve it on. `prefill` is the prefill workers' replicas, ranks and capacity."""

    case: Case
    engine: str = "vllm"
    drafts: int = 0
    accepted: str = "1"
    output_limit: int = 0
    ranks: int = 1
    together: bool = True
    prefill: tuple | None = None
    links: dict | None = None
    api_servers: int = 1
    threads: int = 1
    agents: int | None = None
    seed: int = 0

    @classmethod
    def drawn(cls, seed, features):
        draw = random.Random(seed + 10**6)
        case = replace(Case.drawn(seed, tiers=seed % 2, replicas=seed % 3 == 0), closed=False)
        case.trace = case.trace.take(slice(None), output_tokens=case.trace.output_tokens.clip(1))
        layout = cls(case, links={name: draw.choice([0, 10**9 + 11, 3 * 10**11]) for name in ("transfer_token_ps",)})
        layout.links["pool_token_ps"] = draw.choice([0, 10**9 + 13, 9 * 10**9, 10**11])
        if "drafts" in features:
            layout.drafts = draw.choice([1, 2, 3])
            layout.accepted = str(draw.choice([1, 1.5, 1.85, layout.drafts + 0.6, layout.drafts + 1]))
            case.capacity += 2 * layout.drafts
            case.timing = case.with_span(seed).timing if not (case.disk or "pool" in features) else case.timing
        if "sglang" in features:
            layout.engine, layout.output_limit = "sglang", draw.choice([0, 0, 0, 6])
            if draw.random() < 0.5:
                # Only long answers outgrow what is kept free for them.
                outputs = 4 * case.trace.output_tokens + 40 * (np.arange(len(case.trace)) % 3 == 0)
                case.trace, case.max_model_len = case.trace.take(slice(None), output_tokens=outputs), None
                case.capacity += draw.randint(60, 200) // case.trace.block_size
        if "ranks" in features:
            layout.ranks, layout.together = draw.choice([2, 3]), draw.random() < 0.8
            case.capacity, case.host, case.disk = (
                layout.ranks * size for size in (case.capacity, case.host, case.disk)
            )
            if layout.together:
                layout.links |= {"expert_token_ps": 10**10 + 17, "graph_tokens": draw.choice([0, 2, 100])}
        if "prefill" in features:
            ranks = draw.choice([1, layout.ranks])
            layout.prefill = draw.choice([1, 1, 2]), ranks, ranks * draw.randint(4, 18)
            case.capacity *= draw.choice([1, 60, 120]) if "sglang" in features else 1
        if "pool" in features:
            case.pool = draw.choice([5, 60, 60])
        if "front" in features:
            layout.links |= {"front_ps": 10**11, "front_token_ps": draw.choice([0, 10**11])}
            layout.links |= {"handover_ps": 3 * 10**10, "schedules_ahead": draw.random() < 0.7}
            layout.api_servers = draw.choice([1, 1, 2])
            layout.threads = draw.choice([1, 1, 3])
        return layout

    def built(self, **rules):
        links = dict(self.links or {})
        if expert_ps := links.pop("expert_token_ps", 0):
            links["expert_step_ps"] = np.array([0, expert_ps])
        engine = replace(self.case, timing=self.case.timing | links).engine(**DEFAULTS | rules)
        setup = replace(
            engine.setup,
            engine=self.engine,
            speculative_tokens=self.drafts,
            acceptance_length=float(self.accepted),
            max_output_tokens=self.output_limit,
            data_parallel_size=self.ranks,
            api_server_count=self.api_servers,
            renderer_num_workers=self.threads,
        )
        prefill = None
        if self.prefill:
            theirs = replace(setup, replicas=self.prefill[0], data_parallel_size=self.prefill[1])
            prefill = Side(theirs, engine.step_time, self.prefill[2], engine.hybrid, self.together)
        return replace(engine, setup=setup, prefill=prefill, ranks_step_together=self.together)

    def under(self, load, seed):
        """Return this layout with its requests sent by one of `LOADS`."""
        if load == "agents":
            return replace(self, agents=2 + seed % 5, seed=seed)
        return replace(self, case=replace(self.case, closed=load == "closed loop"))

    def served(self, **rules):
        load = Load(closed=self.case.closed, max_gap=self.case.max_gap)
        if self.agents:
            load = Load(closed=True, max_gap=AGENT_MAX_GAP, agents=self.agents, duration=AGENT_SECONDS)
        return serve(Workload(self.case.trace), self.built(**rules), load, self.seed)

    def fast(self, **rules):
        """Return the engine's result."""
        served = self.served(**rules)
        jobs = served.jobs[served.jobs["replica"] >= 0]
        columns = [jobs[name].tolist() for name in Outcome._fields[:-3]] + jobs["tier_hit_tokens"].T[:3].tolist()
        return Result(served.steps, [Outcome(*values) for values in zip(*columns, strict=True)])

    def slow(self, make_cache=slow_engine.PlainLru, route=None, choose=None):
        """Return the step-by-step engine's result."""
        case = self.case
        cluster = slow_layouts.Cluster(
            make_cache=make_cache,
            size=case.trace.block_size,
            timing=case.timing | (self.links or {}),
            decode=slow_layouts.Workers(case.replicas, self.ranks, case.capacity),
            prefill=self.prefill and slow_layouts.Workers(*self.prefill),
            tier_sizes={"host": case.host, "disk": case.disk, "pool": case.pool},
            budget=case.budget,
            seqs=case.seqs,
            engine=self.engine,
            drafts=self.drafts,
            accepted=Fraction(self.accepted),
            output_limit=self.output_limit,
            together=self.together,
            api_servers=self.api_servers,
            threads=self.threads,
            route=route,
            choose=choose,
            write_back=case.write_back,
            max_model_len=case.max_model_len or np.inf,
        )
        jobs = slow_engine.jobs_of(case.trace)
        if self.agents:
            arrivals = slow_traffic.Seats(jobs, self.agents, AGENT_MAX_GAP * SECOND, self.seed, cluster.is_served)
            steps = cluster.simulate(arrivals, until=AGENT_SECONDS * SECOND)
        else:
            if case.closed:
                slow_engine.close_the_loop(jobs, np.inf if case.max_gap is None else case.max_gap * SECOND)
            arrivals = slow_traffic.Arrivals(jobs)
            steps = cluster.simulate(arrivals)
        return Result(steps, [outcome_of(job) for job in arrivals.arrived if job.replica is not None])


def outcome_of(job):
    times = [-1 if time is None else time for time in (job.arrival, job.scheduled, job.first_token, job.finish)]
    hits = job.hits or (0, 0, 0, 0)
    return Outcome(job.index, job.replica, *times, job.preemptions, job.transferred, *hits)


def some_features(seed):
    return [feature for feature in FEATURES if random.Random(f"{seed} {feature}").random() < 0.55]


def layouts_with(features, load):
    # SGLang keeps room for output, so it takes more cases for it to retract often enough.
    count = 360 if features == ["sglang"] else 120
    return [Layout.drawn(seed, features).under(load, seed) for seed in range(count)]


def mixed(seed):
    return Layout.drawn(seed, some_features(seed))


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("features", [*([feature] for feature in FEATURES), ["sglang", "prefill"]], ids=" ".join)
def test_each_alone(features, load):
    for seed, layout in enumerate(layouts_with(features, load)):
        assert layout.fast() == layout.slow(), seed


@pytest.mark.parametrize("load", LOADS)
def test_all_together(load):
    for seed in range(400 if load == "recorded" else 200):
        layout = mixed(seed).under(load, seed)
        assert layout.fast() == layout.slow(), (seed, some_features(seed))


@pytest.mark.parametrize("load", LOADS)
def test_all_together_with_write_back(load):
    for seed in range(100):
        layout = mixed(seed).under(load, seed)
        layout.case = replace(layout.case, host=layout.ranks * (2 + seed % 11), write_back=True)
        assert layout.fast() == layout.slow(), (seed, some_features(seed))


def imitates_lru(leaf):
    return leaf.recency


@pytest.mark.parametrize("write_back", [False, True])
def test_a_policy_that_imitates_lru_in_every_cache_changes_nothing(write_back):
    """The step-by-step engine has no hybrid model in these deployments, and only LRU in a host that writes back."""
    policy = find_policy(imitates_lru)
    for seed in range(200):
        layout = mixed(seed).under(LOADS[seed % 3], seed)
        layout.case = replace(layout.case, host=layout.ranks * (2 + seed % 11), write_back=write_back)
        if seed % 4:
            layout.case = layout.case.with_side_blocks(seed)
            layout.prefill = layout.prefill and (*layout.prefill[:2], 4 * layout.prefill[2])
        assert layout.fast(policy=policy) == layout.fast(), (seed, some_features(seed))


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    ("feature", "event"),
    [
        ("sglang", "preemptions"),
        ("drafts", "preemptions"),
        ("prefill", "preemptions"),
        ("prefill", "transferred"),
        ("pool", "pool_hit_tokens"),
    ],
)
def test_the_cases_are_crowded(feature, event, load):
    results = [layout.fast() for layout in layouts_with([feature], load)]
    assert sum(any(getattr(request, event) for request in result.requests) for result in results) > 5


@pytest.mark.parametrize("load", LOADS)
def test_with_a_router_an_admission_rule_and_a_policy(load):
    policy = builtin("lfu")
    rules = {"router": builtin("sticky", ROUTING), "admission": builtin("longest-prefix", ADMISSION), "policy": policy}
    for seed in range(100 if load == "recorded" else 40):
        layout = mixed(seed).under(load, seed)

        def make_cache(capacity, block_size=layout.case.trace.block_size):
            return SlowCache(capacity, policy.make(), block_size)

        assert layout.fast(**rules) == layout.slow(make_cache, slow_engine.sticky, slow_engine.longest_prefix), seed


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"router": "dynamo", "admission": "working-set", "policy": "arc"},
        {"router": "llm-d-affinity", "admission": "thunderagent", "policy": "ttl:seconds=5"},
        {"router": "session-gate", "admission": "session-cap:sessions=2", "policy": "queue-aware"},
    ],
    ids=str,
)
def test_every_request_is_answered_in_a_closed_loop_and_with_hybrid_blocks(rules):
    contracts = {"router": ROUTING, "admission": ADMISSION, "policy": DEFAULTS["policy"].contract}
    rules = {part: builtin(name, contracts[part]) for part, name in rules.items()}
    for seed in range(25 if rules else 600):
        layout = mixed(seed)
        layout.case = replace(layout.case.with_side_blocks(seed) if seed % 4 else layout.case, closed=True)
        if layout.prefill and seed % 4:
            layout.prefill = (*layout.prefill[:2], 4 * layout.prefill[2])
        served = layout.served(**rules)
        jobs = served.jobs[served.taken]
        assert len(served.jobs) == len(layout.case.trace), seed
        assert ((jobs["arrival"] <= jobs["scheduled"]) & (jobs["scheduled"] < jobs["first_token"])).all(), seed
        assert (jobs["first_token"] <= jobs["finish"]).all(), seed


def requests_of(*chains, gap=100, output=3):
    return trace_of([(gap * at, 0, at, 0, chain, 1, output) for at, chain in enumerate(chains)], 2)


def test_vllm_sends_only_what_the_decode_worker_lacks_and_sglang_all():
    layout = Layout(
        Case(requests_of("aaaa", "aaaabb"), ROUND, 1000), prefill=(1, 1, 100), links={"transfer_token_ps": 1}
    )
    assert [request.transferred for request in layout.fast().requests] == [9, 5]
    assert [request.transferred for request in replace(layout, engine="sglang").fast().requests] == [9, 13]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_full_decode_worker_holds_up_the_prefill_worker(engine):
    case = Case(requests_of("aaaa", "bbbb", "cccc", gap=0, output=50), ROUND, 30)
    tight = Layout(case, engine, prefill=(1, 1, 5), links={"transfer_token_ps": 1})
    tight.case.seqs = 1
    roomy = replace(tight, case=replace(case, capacity=10_000, seqs=9))
    assert tight.fast().requests[2].scheduled > 45 * SECOND > 10 * SECOND > roomy.fast().requests[2].scheduled


def test_one_ranks_prefill_slows_the_others_decodes_unless_they_are_independent():
    trace = trace_of([(0, 0, 0, 0, "a", 0, 9), (3, 0, 1, 0, "b" * 50, 0, 1)], 2)
    layout = Layout(Case(trace, ROUND | {"token_ps": 10**11}, 400), ranks=2)
    finishes = [replace(layout, together=together).fast().requests[0].finish for together in (True, False)]
    assert finishes[0] - finishes[1] == 9.9 * SECOND
