"""Puts together the diagnosis of a simulated service: its limit, its load curve, and what each lever would gain."""

import math
from dataclasses import dataclass, field, replace
from itertools import chain

from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.changes import Change, with_capacity
from kvsim.analysis.load import with_load
from kvsim.analysis.runner import Runner
from kvsim.analysis.targets import rejections, too_long_for_the_cache
from kvsim.diagnosis.service.gains import LeverGain, describe_lever
from kvsim.diagnosis.service.limit import AMPLE, AnswerSeconds, Limit, find_limit
from kvsim.diagnosis.service.load import LoadCurve, load_curve
from kvsim.diagnosis.service.recommendation import recommend
from kvsim.diagnosis.service.remedy import Remedy, find_remedy
from kvsim.diagnosis.service.trials import Variations, timed
from kvsim.errors import KvsimError
from kvsim.plain import IF_SET, INLINE
from kvsim.serving.config import MAX_REPLICAS, Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import MIN_REQUESTS_PER_AGENT, SimulationSummary, summarise
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.trace.trace import Trace

# The effort (see trials.py) that is spent on all the levers together, and on one point of the load curve.
_LEVERS_EFFORT = 1_800_000
_POINT_EFFORT = 40_000
# Today's set-up, one with an unlimited cache, and one with ample GPUs are simulated besides the levers.
_NUM_REFERENCE_SETUPS = 3
# The set-up with ample GPUs may take this many times the effort of any other.
_AMPLE_EFFORT_FACTOR = 1.5
# Playing a small log more often than this shows nothing new. A tiny log counts as having the second figure's requests.
_MAX_PLAYS_OF_A_LOG = 40
_MIN_REQUESTS_IN_A_PLAY = 250
# A simulation is lengthened by at most this factor so that every agent finishes enough requests, with this margin.
_MAX_LENGTHENING = 4
_FINISHES_MARGIN = 1.25


@dataclass(frozen=True, kw_only=True)
class ServiceFindings:
    """The diagnosis of a simulated service, which is `serving` in the JSON."""

    limit: Limit
    today: SimulationRow = field(metadata=INLINE)
    """The simulation of the service as it is."""
    mean_compute_seconds: float | None
    """The part of the mean TTFT that is not spent waiting."""
    answer_seconds: AnswerSeconds
    rejections: str
    """A message about the rejected requests, or empty if there are none."""
    gpu_price: float | None
    dollars_per_hour: float | None
    load: LoadCurve
    levers: list[LeverGain]
    """The best first."""
    recommended_lever: str | None
    """The name of the lever to try first, or None if nothing limits the service or no lever clearly helps."""
    flags: list[str]
    """With these flags, `kvsim simulate TRACE` gives `today`."""
    meta: SimulationSummary
    remedy: Remedy | None = field(default=None, metadata=IF_SET)
    """How to reach the latency target, if the user gave one."""

    @property
    def recommended(self) -> LeverGain | None:
        """The entry of `levers` that `recommended_lever` names."""
        return next((lever for lever in self.levers if lever.lever == self.recommended_lever), None)


def diagnose_service(
    trace: Trace, setup: Setup, work: WorkOptions, gpu_price: float | None, target: TargetOptions
) -> ServiceFindings:
    """Simulate a service as it is and with each lever, and return what limits it and what would help."""
    full_length_setup, load_assumptions = with_load(trace, setup)
    check_evidence(trace, "diagnose", plays_sessions=bool(full_length_setup.agents))
    runner = Runner(Workload(trace), Simulator(work), target)
    variations = Variations(runner)
    today = runner.scenario(full_length_setup)
    if gpu_price and not today.hardware.deployment:
        raise KvsimError("--gpu-price needs to know the GPUs: add --model, --gpu and --tensor-parallel-size")

    changes_by_lever = _changes_to_try(runner, today)
    num_simulations = _NUM_REFERENCE_SETUPS + sum(len(changes) for changes in changes_by_lever.values())
    setup, effort = _within_effort(variations, full_length_setup, num_simulations)
    today = runner.scenario(setup)

    unlimited = _with_unlimited_cache(setup, today)
    ample = _with_ample_gpus(unlimited, today)
    if setup.agents:
        (ample,) = variations.shortened([ample], _AMPLE_EFFORT_FACTOR * effort)
    setups_by_lever = {
        name: [setup.changed(change.settings) for change in changes] for name, changes in changes_by_lever.items()
    }
    all_setups = [*chain(*setups_by_lever.values()), setup, unlimited, ample]
    results = dict(zip(all_setups, variations.results(all_setups, "simulating the levers"), strict=True))
    baseline = results[setup]
    if not baseline.requests_per_hour:
        raise KvsimError("no request finished in the measured time; give a longer --duration")

    results_by_lever = {name: [results[changed] for changed in setups] for name, setups in setups_by_lever.items()}
    gains = [
        describe_lever(LEVERS[name], changes, results_by_lever[name], baseline, runner, setup, gpu_price)
        for name, changes in changes_by_lever.items()
    ]
    limit, answer_seconds = find_limit(baseline, results[unlimited], results_by_lever.get("router", []), results[ample])
    if too_long_for_the_cache(today):
        limit = "cache"
    levers = _best_first(gains, has_agents=bool(setup.agents))
    recommended = None if limit == "nothing" else recommend(levers, baseline.row.measures.p90_ttft_seconds)
    mean_wait_seconds = baseline.row.measures.mean_wait_seconds
    meta = summarise([today], [baseline.row])
    return ServiceFindings(
        limit=limit,
        today=baseline.row,
        mean_compute_seconds=None if mean_wait_seconds is None else baseline.ttft_seconds - mean_wait_seconds,
        answer_seconds=answer_seconds,
        rejections=rejections(today),
        gpu_price=gpu_price,
        dollars_per_hour=today.gpus * gpu_price if today.gpus and gpu_price else None,
        load=load_curve(variations, setup, baseline, min(_POINT_EFFORT, effort / 2)),
        levers=levers,
        recommended_lever=recommended.lever if recommended else None,
        flags=meta.provenance.flags,
        meta=replace(meta, assumptions=load_assumptions + meta.assumptions),
        # A target is tested at full length, as `fit` and `plan` test it, and not in the levers' shorter simulations.
        remedy=find_remedy(runner, full_length_setup) if target.given() else None,
    )


def _changes_to_try(runner: Runner, today: Scenario) -> dict[str, list[Change]]:
    """Return the candidates of each lever that has any, by the lever's name."""
    changes_by_lever = {name: lever.changes(today) for name, lever in LEVERS.items() if not lever.for_a_target}
    return {name: _that_start(runner, today, changes) for name, changes in changes_by_lever.items() if changes}


def _that_start(runner: Runner, today: Scenario, changes: list[Change]) -> list[Change]:
    """Return the changes with which the engine would start. If there are none, return a placeholder that says why."""
    starting = []
    for change in changes:
        try:
            runner.scenario(today.setup.changed(change.settings))
            starting.append(change)
        except KvsimError as error:
            refused = replace(change, settings={}, note=f"Not simulated: {error}.")
    return starting or [refused]


def _with_unlimited_cache(setup: Setup, today: Scenario) -> Setup:
    """Return the set-up with a GPU cache that never evicts, and so needs neither a policy nor host memory."""
    no_tiers = {kind.setting: 0 for kind in TIERS}
    return setup.changed({**with_capacity(today, "inf"), "policy": "lru", **no_tiers})


def _with_ample_gpus(setup: Setup, today: Scenario) -> Setup:
    """Return the set-up with `AMPLE` times the workers, or as many as can be simulated. Sessions stay on one worker."""
    ranks = setup.replicas * today.engine.ranks + setup.prefill_replicas * today.engine.entry.ranks
    factor = min(AMPLE, MAX_REPLICAS // ranks)
    larger = setup.changed({"replicas": factor * setup.replicas, "prefill_replicas": factor * setup.prefill_replicas})
    return replace(larger, router="sticky", admission="fcfs")


def _within_effort(variations: Variations, setup: Setup, num_simulations: int) -> tuple[Setup, float]:
    """Choose a duration at which that many simulations are quick. Return the set-up, and the effort of one of them.

    A duration that the user gave is kept. Without agents there is none to choose, since the whole trace is played.
    """
    today = variations.runner.scenario(setup)
    trace = today.workload.trace
    if not setup.agents:
        tokens_per_chunk = today.engine.step_limits[0]
        return setup, len(trace) + trace.input_tokens.sum() / tokens_per_chunk

    effort_per_second = max(variations.efforts_per_second([setup, _with_unlimited_cache(setup, today)]))
    if setup.duration is None:
        max_useful_effort = _MAX_PLAYS_OF_A_LOG * max(len(trace), _MIN_REQUESTS_IN_A_PLAY)
        effort = min(_LEVERS_EFFORT / num_simulations, max_useful_effort)
        setup = _long_enough(variations, setup, effort / effort_per_second)
    load = variations.runner.scenario(setup).load
    return setup, effort_per_second * (load.duration + load.warmup)


def _long_enough(variations: Variations, setup: Setup, seconds: float) -> Setup:
    """Return the set-up timed to about `seconds`, or longer if its agents would finish too few requests to settle."""
    (result,) = variations.results([timed(setup, seconds)], "choosing a duration")
    wanted_requests = _FINISHES_MARGIN * MIN_REQUESTS_PER_AGENT * (setup.agents or 0)
    lengthening = wanted_requests / max(result.row.measures.requests, 1)
    return timed(setup, seconds * min(max(lengthening, 1), _MAX_LENGTHENING))


def _best_first(gains: list[LeverGain], has_agents: bool) -> list[LeverGain]:
    """Sort levers by their gain in throughput, and then by TTFT. A gain that harms latency counts as none."""
    # Where the log fixes the requests, set-ups that keep up differ in throughput only by when the last request ends.
    # Rounding makes those tie, so that latency decides between them.
    digits = 9 if has_agents else 2

    def rank(lever: LeverGain) -> tuple[float, bool, float]:
        gain = min(lever.gain, 0) if lever.harms else lever.gain
        return -round(gain, digits), lever.harms, lever.p90_ttft_seconds or math.inf

    return sorted(gains, key=rank)
