"""Speculation, SGLang, ranks, prefill workers and the shared pool, against the step-by-step engine on every request."""

import random
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pytest
import slow_engine
import slow_layouts
from crowded import ROUND, Case, trace_of
from slow_cache import SlowCache

from kvsim.policy.loader import builtin
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Side
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload

FEATURES = ("drafts", "sglang", "ranks", "prefill", "pool", "front")
DEFAULTS = {
    "policy": builtin("lru"),
    "router": builtin("round-robin", ROUTING),
    "admission": builtin("fcfs", ADMISSION),
}
SECOND = 1_000_000


@dataclass
class Layout:
    """`prefill` is the prefill workers' replicas, ranks and capacity."""

    case: Case
    engine: str = "vllm"
    drafts: int = 0
    accepted: str = "1"
    output_limit: int = 0
    ranks: int = 1
    together: bool = True
    prefill: tuple | None = None
    links: dict | None = None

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
        )
        prefill = None
        if self.prefill:
            theirs = replace(setup, replicas=self.prefill[0], data_parallel_size=self.prefill[1])
            prefill = Side(theirs, engine.step_time, self.prefill[2], engine.hybrid, self.together)
        return replace(engine, setup=setup, prefill=prefill, ranks_step_together=self.together)

    def served(self, **rules):
        return serve(Workload(self.case.trace), self.built(**rules), Load(self.case.closed))

    def fast(self, **rules):
        served = self.served(**rules)
        names = "replica", "scheduled", "first_token", "finish", "preemptions", "transferred", "hit_tokens"
        jobs = served.jobs[served.taken]
        return served.steps, {
            int(job["row"]): (*(int(job[name]) for name in names), *job["tier_hit_tokens"][:3].tolist()) for job in jobs
        }

    def slow(self, make_cache=slow_engine.PlainLru, route=None, choose=None):
        case, jobs = self.case, slow_engine.jobs_of(self.case.trace)
        cluster = slow_layouts.Cluster(
            make_cache,
            case.trace.block_size,
            case.timing | (self.links or {}),
            slow_layouts.Workers(case.replicas, self.ranks, case.capacity),
            self.prefill and slow_layouts.Workers(*self.prefill),
            {"host": case.host, "disk": case.disk, "pool": case.pool},
            *(case.budget, case.seqs, self.engine, self.drafts, Fraction(self.accepted), self.output_limit),
            *(self.together, route, choose),
        )
        steps = cluster.simulate(jobs, case.max_model_len or np.inf)
        return steps, {
            job.index: (
                job.replica,
                job.scheduled,
                job.first_token,
                job.finish,
                job.preemptions,
                job.transferred,
                *job.hits,
            )
            for job in jobs
            if job.replica is not None
        }


def some_features(seed):
    return [each for each in FEATURES if random.Random(f"{seed} {each}").random() < 0.55]


def mixed(seed):
    return Layout.drawn(seed, some_features(seed))


@pytest.mark.parametrize("features", [*([each] for each in FEATURES), ["sglang", "prefill"]], ids=" ".join)
def test_each_alone(features):
    for seed in range(120):
        layout = Layout.drawn(seed, features)
        assert layout.fast() == layout.slow(), seed


def test_all_together():
    for seed in range(400):
        assert mixed(seed).fast() == mixed(seed).slow(), (seed, some_features(seed))


def test_the_cases_are_crowded():
    for features, place in ((["sglang"], 4), (["drafts"], 4), (["prefill"], 4), (["prefill"], 5), (["pool"], 9)):
        served = [Layout.drawn(seed, features).fast()[1] for seed in range(100)]
        assert sum(any(job[place] for job in jobs.values()) for jobs in served) > 5, (features, place)


def test_with_a_router_an_admission_rule_and_a_policy():
    policy = builtin("lfu")
    rules = {"router": builtin("sticky", ROUTING), "admission": builtin("longest-prefix", ADMISSION), "policy": policy}
    for seed in range(100):
        layout = mixed(seed)
        make = lambda capacity, layout=layout: SlowCache(capacity, policy.make(), layout.case.trace.block_size)  # noqa: E731
        assert layout.fast(**rules) == layout.slow(make, slow_engine.sticky, slow_engine.longest_prefix), seed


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
def test_every_request_is_answered_in_a_closed_loop_and_with_side_blocks(rules):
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
    assert [job[5] for job in layout.fast()[1].values()] == [9, 5]
    assert [job[5] for job in replace(layout, engine="sglang").fast()[1].values()] == [9, 13]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_full_decode_side_holds_up_the_prefill_side(engine):
    case = Case(requests_of("aaaa", "bbbb", "cccc", gap=0, output=50), ROUND, 30)
    tight = Layout(case, engine, prefill=(1, 1, 5), links={"transfer_token_ps": 1})
    tight.case.seqs = 1
    roomy = replace(tight, case=replace(case, capacity=10_000, seqs=9))
    assert tight.fast()[1][2][1] > 45 * SECOND > 10 * SECOND > roomy.fast()[1][2][1]


def test_one_ranks_prefill_slows_the_others_decodes_unless_they_are_independent():
    trace = trace_of([(0, 0, 0, 0, "a", 0, 9), (3, 0, 1, 0, "b" * 50, 0, 1)], 2)
    layout = Layout(Case(trace, ROUND | {"token_ps": 10**11}, 400), ranks=2)
    finishes = [replace(layout, together=together).fast()[1][0][3] for together in (True, False)]
    assert finishes[0] - finishes[1] == 9.9 * SECOND
