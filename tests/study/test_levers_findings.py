"""The sentences that open the page of the `levers` experiment."""

from dataclasses import fields

from kvsim.study.levers import TREATMENTS, LeverRow, finding_at_load


def finding(throughput=(), ttft=()):
    """Each argument maps a change to the low end, middle and high end of its ratio. Other changes have no effect."""
    rows = []
    for treatment in TREATMENTS:
        values = {field.name: 1 for field in fields(LeverRow)} | {"change": treatment.name, "agents": 16}
        for measure, ratios in {"throughput": dict(throughput), "ttft": dict(ttft)}.items():
            names = [f"{measure}_ratio_low", f"{measure}_ratio", f"{measure}_ratio_high"]
            values.update(zip(names, ratios.get(treatment.name, (1, 1, 1)), strict=True))
        rows.append(LeverRow(**values))
    return finding_at_load("at the cliff", rows)


def test_a_finding_names_the_largest_gain_and_what_eviction_does():
    throughput = {"host memory": (4.3, 4.4, 4.5), "session-cap": (1.4, 1.5, 1.6)}
    assert finding(throughput, ttft={"adaptive": (0.39, 0.41, 0.43)}) == (
        "At the cliff, with 16 agents a replica, the largest gain comes from 1 TiB of host memory: it multiplies "
        "throughput by 4.4. Replacing LRU with `adaptive` cuts p90 TTFT by 59% and makes no clear difference to "
        "throughput. A constant cap on live sessions raises throughput by 50%."
    )


def test_a_gain_that_may_be_chance_is_not_claimed():
    assert "no change clearly raises throughput" in finding({"routing": (0.9, 1.5, 2.5)})
