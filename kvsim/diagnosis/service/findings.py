"""The whole diagnosis of a service."""

import math
from dataclasses import dataclass, field, replace
from itertools import chain

from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.changes import with_capacity
from kvsim.analysis.load import with_load
from kvsim.analysis.runner import Runner
from kvsim.analysis.targets import rejections, too_long_for_the_cache
from kvsim.diagnosis.service.gains import LeverGain, describe_lever
from kvsim.diagnosis.service.limit import AMPLE, AnswerSeconds, Limit, find_limit
from kvsim.diagnosis.service.load import LoadCurve, load_curve
from kvsim.diagnosis.service.remedy import Remedy, find_remedy
from kvsim.diagnosis.service.trials import Variations, timed
from kvsim.errors import KvsimError
from kvsim.plain import IF_SET, INLINE
from kvsim.serving.config import MOST_REPLICAS, Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.summary import FEWEST_FINISHES_AN_AGENT, SimulationSummary, summarise
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.trace.trace import Trace

# The effort, as `Variations.efforts_per_second` counts it, for all the levers together and for one point of the curve.
_LEVERS_EFFORT = 1_800_000
_POINT_EFFORT = 40_000
# A small log has told all that it knows once it has been played this often.
_MOST_PLAYS = 40
_MOST_LENGTHENING = 4


@dataclass(frozen=True)
class ServiceFindings:
    """`serving` in the JSON. `kvsim simulate TRACE` with `flags` gives `today`."""

    limit: Limit
    today: SimulationRow = field(metadata=INLINE)
    mean_compute_seconds: float | None
    answer_seconds: AnswerSeconds
    rejections: str
    gpu_price: float | None
    dollars_per_hour: float | None
    load: LoadCurve
    levers: list[LeverGain]
    flags: list[str]
    meta: SimulationSummary
    remedy: Remedy | None = field(default=None, metadata=IF_SET)


def diagnose_service(
    trace: Trace, setup: Setup, work: WorkOptions, gpu_price: float | None, target: TargetOptions
) -> ServiceFindings:
    setup, assumed = with_load(trace, setup)
    check_evidence(trace, "diagnose", plays_sessions=bool(setup.agents))
    asked = setup
    runner = Runner(Workload(trace), Simulator(work), target)
    variations = Variations(runner)
    today = runner.scenario(setup)
    if gpu_price and not today.hardware.deployment:
        raise KvsimError("--gpu-price needs to know the GPUs: add --model, --gpu and --tensor-parallel-size")

    def with_unlimited_cache(setup: Setup) -> Setup:
        return setup.changed({**with_capacity(today, "inf"), "policy": "lru", **{kind.setting: 0 for kind in TIERS}})

    changes = {name: own for name, lever in LEVERS.items() if not lever.for_a_target and (own := lever.changes(today))}
    plays = _MOST_PLAYS * max(len(trace), 250)
    effort = min(_LEVERS_EFFORT / (3 + sum(map(len, changes.values()))), plays)
    if setup.agents:
        rate = max(variations.efforts_per_second([setup, with_unlimited_cache(setup)]))
        setup = _long_enough(variations, setup, effort / rate) if setup.duration is None else setup
        today = runner.scenario(setup)
        effort = rate * (today.load.duration + today.load.warmup)
    else:
        effort = len(trace) + trace.input_tokens.sum() / today.engine.step_limits[0]

    unlimited = with_unlimited_cache(setup)
    ranks = setup.replicas * today.engine.ranks + setup.prefill_replicas * today.engine.entry.ranks
    workers = {
        name: min(AMPLE, MOST_REPLICAS // ranks) * getattr(setup, name) for name in ("replicas", "prefill_replicas")
    }
    ample = replace(unlimited.changed(workers), router="sticky", admission="fcfs")
    if setup.agents:
        (ample,) = variations.shortened([ample], 1.5 * effort)
    wanted = {name: [setup.changed(each.settings) for each in own] for name, own in changes.items()}
    everything = [*chain(*wanted.values()), setup, unlimited, ample]
    results = dict(zip(everything, variations.results(everything, "simulating the levers"), strict=True))
    base = results[setup]
    if not base.requests_per_hour:
        raise KvsimError("no request finished in the measured time; give a longer --duration")

    meta = summarise([today], [base.row])
    meta = replace(meta, assumptions=assumed + meta.assumptions)
    by_lever = {name: [results[trial] for trial in own] for name, own in wanted.items()}
    ranked = [
        describe_lever(LEVERS[name], own, by_lever[name], base, runner, setup, gpu_price)
        for name, own in changes.items()
    ]
    # Where the log fixes the requests, set-ups that keep up differ in throughput only by when the last one ends.
    # Throughput that is paid for in latency does not count.
    digits = 9 if setup.agents else 2
    ranked.sort(
        key=lambda each: (
            -round(min(each.gain, 0) if each.harms else each.gain, digits),
            each.harms,
            each.p90_ttft_seconds or math.inf,
        )
    )

    routed = by_lever.get("router", [])
    limit, answer_seconds = find_limit(base, results[unlimited], routed, results[ample])
    waiting = base.row.measures.mean_wait_seconds
    return ServiceFindings(
        limit="cache" if too_long_for_the_cache(today) else limit,
        today=base.row,
        mean_compute_seconds=None if waiting is None else base.ttft_seconds - waiting,
        answer_seconds=answer_seconds,
        rejections=rejections(today),
        gpu_price=gpu_price,
        dollars_per_hour=today.gpus * gpu_price if today.gpus and gpu_price else None,
        load=load_curve(variations, setup, base, min(_POINT_EFFORT, effort / 2)),
        levers=ranked,
        flags=meta.provenance.flags,
        meta=meta,
        # A target is tested at full length, as `fit` and `plan` test it, and not in the levers' shorter simulations.
        remedy=find_remedy(runner, asked) if target.given() else None,
    )


def _long_enough(variations: Variations, setup: Setup, seconds: float) -> Setup:
    """About that long, or longer if each agent would make too few requests for the service to settle."""
    (result,) = variations.results([timed(setup, seconds)], "timing the runs")
    wanted = 1.25 * FEWEST_FINISHES_AN_AGENT * (setup.agents or 0)
    return timed(setup, seconds * min(max(wanted / max(result.row.measures.requests, 1), 1), _MOST_LENGTHENING))
