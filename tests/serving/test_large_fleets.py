"""What keeps a large fleet cheap: answers about all replicas at once, and memory that is freed when a run ends."""

import gc
import math
import operator
import random
from dataclasses import replace

import pytest
from crowded import Case
from test_deployments import mixed

import kvsim
from kvsim.cache._cache import Cache
from kvsim.policy.caches import KeepingFactory
from kvsim.policy.loader import builtin, find_policy, named_policies
from kvsim.policy.rule_contracts import PARTS, ROUTING
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.workload._traffic import Traffic


class Comparing(kvsim.Router):
    """Checks in every hook that the answers for all replicas are those of each replica."""

    def route(self, request, replicas):
        self.replicas = replicas
        self.compare(request)
        return random.choice(replicas)

    def compare(self, request, replica=None):
        for name in ("available", "waiting", "running", "load", "blocks_to_compute"):
            assert list(getattr(self.replicas, name)) == [getattr(each, name) for each in self.replicas], name
        active = [each.active_blocks_with(request) for each in self.replicas]
        assert list(self.replicas.active_blocks_with(request)) == active

    on_first_token = on_finish = compare


def test_the_answers_for_all_replicas_are_never_stale():
    router = find_policy(Comparing, ROUTING)
    for seed in range(300):
        layout = mixed(seed)
        layout.case.replicas = 3
        served = layout.served(router=router)
        assert (served.jobs["finish"][served.taken] >= 0).all()


def per_replica(values):
    found = []

    def route(request, replicas):
        found.append(replicas.load)
        return 0

    replace(Case.drawn(0), replicas=len(values)).fast(router=route)
    for index, value in enumerate(values):
        found[0][index] = value
    return found[0]


@pytest.mark.parametrize("replicas", [1, 7, 8, 9, 16, 37])
def test_arithmetic_and_ranking_are_those_of_a_list(replicas):
    draw = random.Random(replicas)
    values = [draw.choice([-3, -0.5, 0.1, 2, 7]) for _ in range(replicas)]
    numbers = per_replica(values)
    for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
        assert list(operation(numbers, 3)) == [operation(value, 3) for value in values]
        assert list(operation(3, numbers)) == [operation(3, value) for value in values]
        assert list(operation(numbers, numbers + 1)) == [operation(value, value + 1) for value in values]
    assert (numbers.min(), numbers.argmin()) == (min(values), values.index(min(values)))
    assert (numbers.max(), numbers.argmax()) == (max(values), values.index(max(values)))
    with pytest.raises(ZeroDivisionError):
        1 / (numbers - values[-1])
    for index in range(replicas):
        changed = numbers + 0
        changed[index] = -math.inf
        assert changed.argmin() == index
        changed[index] = math.nan
        with pytest.raises(ValueError, match=f"replica {index} has NaN"):
            changed.max()


@pytest.fixture
def parts_alive():
    """Counts the large parts of simulations that are made during the test and still exist. Nothing is collected."""

    def count():
        return sum(isinstance(each, (Cache, Scheduler, Traffic)) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    # What exists already need not be looked through.
    gc.freeze()
    yield count
    gc.unfreeze()
    gc.enable()


@pytest.mark.parametrize("part", ["router", "admission"])
def test_a_finished_simulation_is_freed_without_a_garbage_collection(parts_alive, part):
    for name in named_policies(contract=PARTS[part]):
        for seed in range(8):
            mixed(seed).served(**{part: builtin(name, PARTS[part])})
            assert parts_alive() == 0, (name, seed)


@pytest.mark.parametrize("policy", ["lru", "lfu", "adaptive"])
def test_so_are_its_policies_and_checkpoints(parts_alive, policy):
    for seed in range(4):
        Case.drawn(seed, tiers=True, replicas=True).with_side_blocks(seed).fast(policy=policy, router="dynamo")
        assert parts_alive() == 0, seed


def test_a_rule_that_outlives_the_simulation_does_not_keep_it_alive(parts_alive):
    class Keeping(kvsim.Router):
        def route(self, request, replicas):
            self.request = request
            self.replica = replicas[0]
            return 0

    factory = KeepingFactory.of(find_policy(Keeping, ROUTING))
    Case.drawn(1, replicas=True).fast(router=factory)
    assert parts_alive() == 0
    with pytest.raises(TypeError, match="last as long as their simulation"):
        _ = factory.made[0].request.blocks
    with pytest.raises(TypeError, match="last as long as their simulation"):
        _ = factory.made[0].replica.load
