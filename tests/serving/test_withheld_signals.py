"""`--withhold` hides signals from policies and rules, and changes nothing else."""

from pathlib import Path

import numpy as np
import pytest

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore:Oracle hints", "ignore:Agents made few requests")
SETTINGS = {"timing": str(Path(__file__).parents[1] / "golden_timing.toml"), "capacity": 20_000, "jobs": 1}
LOADS = [{"arrivals": "recorded"}, {"arrivals": "closed"}, {"agents": 4, "duration": 600}]


@pytest.fixture(scope="module")
def trace():
    loaded = kvsim.load("synthetic:sessions=12", hints="oracle")
    return loaded.with_columns(priority=np.ones(len(loaded)), tool=["search"] * len(loaded))


class SeesNothing(kvsim.Policy):
    def on_release(self, request):
        assert (request.stop, request.tool, request.kind, request.hint) == (0, 0, 0, None)
        assert request.agent == request.session


class SeesOneAgentInEachSession(kvsim.Admission):
    def __init__(self):
        self.turns = {}

    def on_arrival(self, request, replica):
        assert (request.agent, request.turn) == (request.session, self.turns.get(request.session, 0))
        self.turns[request.session] = request.turn + 1

    def on_finish(self, request, replica):
        assert (request.stop, request.tool, request.kind, request.hint) == (0, 0, 0, None)


@pytest.mark.parametrize("load", LOADS, ids=str)
def test_nothing_that_vllm_lacks_is_seen_and_the_requests_stay_the_same(trace, load):
    watchers = {"policy": SeesNothing, "admission": SeesOneAgentInEachSession}
    withheld = kvsim.simulate(trace, withhold="vllm", **watchers, **load, **SETTINGS).per_request()
    assert withheld.equals(kvsim.simulate(trace, **load, **SETTINGS).per_request())


@pytest.mark.parametrize("shown", ["stop", "tool", "kind", "agent", "hint"])
def test_a_signal_that_is_not_named_is_seen(trace, shown):
    others = "+".join({"stop", "tool", "kind", "agent", "hint"} - {shown})
    with pytest.raises(kvsim.KvsimError, match="AssertionError"):
        kvsim.simulate(trace, withhold=others, policy=SeesNothing, **SETTINGS)


def test_columns_can_be_withheld_and_a_wrong_name_is_refused(trace):
    def priority(leaf):
        return leaf.last.column("priority")

    kvsim.simulate(trace, withhold="stop", policy=priority, **SETTINGS)
    with pytest.raises(kvsim.KvsimError, match="no column 'priority'"):
        kvsim.simulate(trace, withhold="columns", policy=priority, **SETTINGS)
    with pytest.raises(kvsim.KvsimError, match="Did you mean agent"):
        kvsim.simulate(trace, withhold="agents", **SETTINGS)
