"""Each router that `plan` can name, started as it is printed, gets the hit rate that `simulate` gave.

Every line runs in bash with only its addresses filled in, before two real vLLM servers. Agents with tools then play
through it, in each API for which kvsim would recommend it.
"""

import random

import pytest
from agents import Fleet, model_with_tools
from launching import service_of
from printed_service import PrintedService
from workloads import STEP_US, simulated, trace_of_calls

from kvsim.launch.lines import launch_lines
from kvsim.launch.routers import cache_aware_routers, find_real_router
from kvsim.launch.service import Api
from kvsim.trace.block_size import coarsen

# One replica has too little room for all agents, and two have enough. So a router must both spread and stick.
CAPACITY = 150
TOLERANCE = 0.03


def service(router, api=Api.CHAT, engine="vllm", model="llama-3.1-8b"):
    settings = {"gpu": "h100", "replicas": 2, "capacity": CAPACITY, "max_model_len": 4096}
    return service_of(api, model=model, engine=engine, router=router, **settings)


def routings():
    """Return each router with the API and the engine for which it is printed, the same program's together."""
    cases = {}
    for engine in ("vllm", "sglang"):
        for api in Api:
            names = cache_aware_routers(service(None, api, engine), with_a_command=True)
            # Round-robin never looks into a request, so one API will do. `random` is left out: `plan` never chooses it,
            # and it would take thousands of requests for chance to move its hit rate by less than the tolerance.
            if api == Api.CHAT:
                names.append("round-robin")
            for name in names:
                program = find_real_router(service(name, api, engine)).NAME
                cases.setdefault((program, name, api), engine)
    return [
        pytest.param(name, api, engine, id=f"{program}-{name}-{api.name.lower()}")
        for (program, name, api), engine in sorted(cases.items())
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with_tools(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    with PrintedService(tmp_path_factory.mktemp("service"), step_seconds=STEP_US / 10**6) as running:
        yield running


def hit_rate(trace, folder, **settings):
    table = simulated(trace, folder, capacity=CAPACITY, **settings)
    return table.hit_tokens.sum() / table.input_tokens.sum()


@pytest.mark.parametrize(("router", "api", "engine"), routings())
def test_a_printed_router_gets_the_simulated_hit_rate(printed, model, tmp_path, router, api, engine):
    routed = service(router, api, engine, model)
    lines = launch_lines(routed)
    # SGLang cannot serve here, so its router stands before vLLM too. Starting workers takes most of this test's time,
    # so each rule gets the workers of its program's cache-aware rule, which have all the flags that the others have.
    cache_aware_rule = "dynamo" if find_real_router(routed).NAME == "Dynamo" else "sglang"
    printed.start_workers(launch_lines(service(cache_aware_rule, model=model)))

    comments = [line for line in lines if line.startswith("#")]
    with printed.router(lines, model) as url:
        fleet = Fleet(url, api, model, random.Random(f"{router} {api} {engine}"), comments)
        fleet.play()
    trace = coarsen(trace_of_calls(fleet.calls, tmp_path), routed.block_size)
    real = fleet.hit_rate
    expected = hit_rate(trace, tmp_path, replicas=2, router=router)
    print(f"real {real:.1%}, simulated {expected:.1%}")
    assert real == pytest.approx(expected, abs=TOLERANCE)

    if routed.router in cache_aware_routers(routed):
        # A router that scattered sessions, or that used one replica only, would have failed.
        assert hit_rate(trace, tmp_path, replicas=2, router="round-robin") < expected - 2 * TOLERANCE
        assert hit_rate(trace, tmp_path, replicas=1) < expected - 2 * TOLERANCE
