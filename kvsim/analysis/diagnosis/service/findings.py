"""The whole diagnosis of a service."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.diagnosis.service.changes import changes, with_capacity
from kvsim.analysis.diagnosis.service.levers import Candidate, ServingLever, choose, describe_lever
from kvsim.analysis.diagnosis.service.limit import AMPLE, AnswerSeconds, Limit, find_limit
from kvsim.analysis.diagnosis.service.load import LoadCurve, load_curve, with_load
from kvsim.analysis.diagnosis.service.trials import Trial, Trials, timed
from kvsim.analysis.simulation.run import SimulationRow, SimulationSummary, summarise
from kvsim.analysis.simulation.scenarios import MOST_REPLICAS, plan_scenarios
from kvsim.errors import KvsimError
from kvsim.plain import INLINE
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.workload.workload import Workload
from kvsim.settings import LoadOptions, ServingOptions, WorkOptions, check_seed
from kvsim.trace.trace import Trace

# In the units of `Trials.effort_a_second`, for all the levers' simulations together and for one point of the curve.
_LEVERS_EFFORT = 1_800_000
_POINT_EFFORT = 40_000
# A small log has told all that it knows once it has been played this often.
_MOST_PLAYS = 40


@dataclass(frozen=True)
class ServiceFindings:
    """`serving` in the JSON. `kvsim simulate TRACE` with `flags` gives `today`."""

    limit: Limit
    today: SimulationRow = field(metadata=INLINE)
    mean_compute_seconds: float | None
    answer_seconds: AnswerSeconds
    gpus: int | None
    gpu_price: float | None
    dollars_per_hour: float | None
    load: LoadCurve
    levers: list[ServingLever]
    flags: list[str]
    meta: SimulationSummary


def diagnose_service(
    trace: Trace, options: ServingOptions, loading: LoadOptions, work: WorkOptions, gpu_price: float | None = None
) -> ServiceFindings:
    """`loading` is how the trace was read, for the `flags`."""
    _check(options, work)
    options, assumed = with_load(trace, options)
    trials = Trials(Workload(trace), work)
    planned = plan_scenarios(trials.workload, options)
    if gpu_price and not planned.deployment:
        raise KvsimError("--gpu-price needs to know the GPUs: add --model, --gpu and --tensor-parallel-size")

    def with_unlimited_cache(options: ServingOptions) -> ServingOptions:
        return replace(with_capacity(options, planned, ("inf",)), policy=("lru",), host_memory=(0,), disk=(0,))

    plays = _MOST_PLAYS * max(len(trace), 250)
    effort = min(_LEVERS_EFFORT / (3 + sum(map(len, changes(options, planned).values()))), plays)
    if options.agents:
        rate = max(map(trials.effort_a_second, (options, with_unlimited_cache(options))))
        options = timed(options, effort / rate) if options.duration is None else options
        planned = plan_scenarios(trials.workload, options)
        effort = rate * (planned.each[0].load.duration + planned.each[0].load.warmup)
    else:
        effort = len(trace) + trace.input_tokens.sum() / options.max_num_batched_tokens

    levers, unlimited = changes(options, planned), with_unlimited_cache(options)
    replicas = (min(AMPLE * options.replicas[0], MOST_REPLICAS),)
    ample = Trial(replace(unlimited, replicas=replicas, router=("sticky",), admission=("fcfs",)), 1.5 * effort)
    wanted = [Trial(each.options) for candidates in levers.values() for each in candidates]
    distinct = list(dict.fromkeys([*wanted, Trial(options), Trial(unlimited), ample]))
    for trial in distinct:
        trials.prepare(trial.options, effort)
    results = dict(zip(distinct, trials.run(distinct, "simulating the levers"), strict=True))
    base = results[Trial(options)]
    if not base.requests_per_hour:
        raise KvsimError("no request finished in the measured time; give a longer --duration")

    def flags(options: ServingOptions) -> list[str]:
        # From Python, a policy or rule may be an object, which the command line knows by name at best.
        rules = {name: getattr(options, name) for name in ("policy", "admission", "router")}
        named = {name: (each.name if isinstance(each, PolicyFactory) else each,) for name, (each,) in rules.items()}
        return [*loading.flags(), *replace(options, **named).flags()]  # type: ignore[arg-type]

    meta = summarise(planned, options, work.seed, [base.row])
    meta = replace(meta, assumptions=assumed + meta.assumptions, flags=flags(options))
    ranked = []
    for lever, candidates in levers.items():
        own = [results[Trial(each.options)] for each in candidates]
        others = [
            Candidate(each.setting, result.requests_per_hour) for each, result in zip(candidates, own, strict=True)
        ]
        del others[index := choose(base, own)]
        change = candidates[index]
        ranked.append(describe_lever(lever, change, own[index], base, meta, gpu_price, others, flags(change.options)))
    # Where the log fixes the requests, set-ups that keep up differ in throughput only by when the last one ends.
    digits = 9 if options.agents else 2
    ranked.sort(key=lambda each: (-round(each.gain, digits), each.p90_ttft_seconds or math.inf))

    routed = [results[Trial(each.options)] for each in levers.get("router", [])]
    output_tokens = float(np.maximum(trace.output_tokens, 1).mean())
    limit, answer_seconds = find_limit(base, results[Trial(unlimited)], routed, results[ample], output_tokens)
    gpus = base.row.replicas * meta.tensor_parallel_size if meta.tensor_parallel_size else None
    waiting = base.row.measures.mean_wait_seconds
    return ServiceFindings(
        limit=limit,
        today=base.row,
        mean_compute_seconds=None if waiting is None else base.ttft_seconds - waiting,
        answer_seconds=answer_seconds,
        gpus=gpus,
        gpu_price=gpu_price,
        dollars_per_hour=gpus * gpu_price if gpus and gpu_price else None,
        load=load_curve(trials, options, base, min(_POINT_EFFORT, effort / 2)),
        levers=ranked,
        flags=meta.flags,
        meta=meta,
    )


def _check(options: ServingOptions, work: WorkOptions) -> None:
    for each in options.declared():
        if len(values := each.values(getattr(options, each.name))) > 1:
            raise KvsimError(
                f"diagnose takes one set-up, and {each.flag} lists {len(values)}; `kvsim simulate` compares several"
            )
    check_seed(work.seed)
