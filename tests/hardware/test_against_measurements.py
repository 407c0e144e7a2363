"""Samples of the checks in scripts/, which give the figures of results/hardware/."""

import math
from dataclasses import replace

import fit_acceptance
import fit_reserve
import fit_step_time
import measurements
import pytest
import real_agents
import real_chat
import real_clusters
import step_time_pages
from helpers import MIRROR, ROOT

from kvsim.calibration.benchmarks.reading import read_benchmarks
from kvsim.calibration.held_out import Errors, check_benchmarks
from kvsim.hardware.acceptance import default_acceptance_length
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.reserve import fitted_reserve
from kvsim.ingest.load import load_dataset

MEASURED = MIRROR.parent / "measured"
pytestmark = pytest.mark.skipif(not MEASURED.is_dir(), reason="needs measured/ beside the folder of KVSIM_MIRROR")


@pytest.fixture(scope="module")
def benchmarks():
    return measurements.closed_loops(MEASURED, every=15)


def assert_tpot_bounds(benchmarks, constants):
    for kind, bound in (("dense", 0.12), ("mixtures of experts", 0.2)):
        of_kind = [each for each in benchmarks if step_time_pages.model_kind(each) == kind]
        assert Errors.of([each.simulate(constants).tpot_ms / each.measured.tpot_ms for each in of_kind]).median < bound


def test_the_shipped_constants_still_fit_tpot(benchmarks):
    assert_tpot_bounds(benchmarks, fitted_constants())


def test_a_fit_carries_to_models_that_it_has_not_seen(benchmarks):
    seen, unseen = [], []
    for each in benchmarks:
        (unseen if each.measured.labels["model"] in ("qwen3-32b", "minimax-m2.5") else seen).append(each)
    assert_tpot_bounds(unseen, fit_step_time.fit([each.observations(fit_step_time.START)[0] for each in seen]))


def test_the_shipped_constants_still_fit_prefills_and_long_prefixes():
    probes = measurements.prefills_and_decodes(MEASURED) + measurements.attention_kernels(MEASURED)
    for kind in {probe.kind for probe in probes}:
        own = [probe for probe in probes if probe.kind == kind][::2]
        ratios = [probe.simulated_over_measured(fitted_constants()) for probe in own]
        assert Errors.of(ratios).median < 0.15, kind


def test_runs_that_no_fit_has_seen():
    for log in measurements.request_logs(MEASURED):
        simulated = measurements.summarize(log.simulated(fitted_constants()))
        measured = measurements.summarize(log.requests)
        assert simulated.mean_tpot_ms == pytest.approx(measured.mean_tpot_ms, rel=0.25), log.name


def test_the_shipped_constants_still_fit_servers_and_long_decodes():
    runs = [(each.simulate(fitted_constants()), each.measured) for each in measurements.servers(MEASURED, every=19)]
    assert Errors.of([ours.tpot_ms / run.tpot_ms for ours, run in runs]).median < 0.15
    assert Errors.of([ours.ttft_ms / run.ttft_ms for ours, run in runs]).median < 0.3
    probes = measurements.long_decodes(MEASURED)[::20]
    ratios = [probe.simulated_over_measured(fitted_constants()) for probe in probes]
    assert Errors.of(ratios).median < 0.1


def test_ttft_after_a_long_cached_prefix_on_requests_that_no_fit_has_seen():
    later = measurements.cached_prompts(MEASURED).later
    for gpu in ("B200", "MI355X"):
        errors = Errors.of([probe.simulated_over_measured(fitted_constants()) for probe in later if gpu in probe.kind])
        assert errors.median < 0.12 and abs(errors.bias) < 0.06, gpu


def test_a_queue_for_the_tokenizer_explains_a_burst_better_than_a_delay():
    queued = Errors.of(real_agents.burst_ttft_ratios(MEASURED, tokenizer_threads=1))
    delayed = Errors.of(real_agents.burst_ttft_ratios(MEASURED, real_agents.UNLIMITED_THREADS))
    assert queued.median < 0.12 < delayed.median


def test_default_acceptance_lengths_are_those_measured():
    for model, lengths in fit_acceptance.lengths_by_model(MEASURED).items():
        assert default_acceptance_length(model, 3) == pytest.approx(lengths[3], rel=0.02), model


def test_real_agents_before_and_past_the_cliff():
    experiment, _ = real_agents.agentx_experiments(MEASURED, load_dataset("claude-code"))
    theirs = experiment.measured.query("not host and gate == 'none' and agents in (12, 16, 20, 32)")
    ours = real_agents.simulate(replace(experiment, measured=theirs), seeds=2)
    # Near the cliff, throughput varies too much between seeds to check it with two.
    is_far_from_cliff = theirs.agents.isin((12, 32))
    assert ours.throughput[is_far_from_cliff].tolist() == pytest.approx(
        theirs.throughput[is_far_from_cliff].tolist(), rel=0.25
    )
    assert real_agents.cliffs(ours).equals(real_agents.cliffs(theirs))


def test_logs_from_before_the_cliff_predict_the_server_past_it(tmp_path):
    real_chat.calibrate(MEASURED, tmp_path / "timing.toml")
    calibrated = replace(real_chat.SERVER, timing=str(tmp_path / "timing.toml"))
    simulated = real_chat.simulate(MEASURED, calibrated, [256]).loc[256]
    measured = real_chat.measured_figures(MEASURED).loc[256]
    assert simulated.hit == pytest.approx(measured.hit, abs=0.06)
    assert simulated.output_tok_s == pytest.approx(measured.output_tok_s, rel=0.15)
    assert simulated.ttft_p50_ms == pytest.approx(measured.ttft_p50_ms, rel=0.35)


def test_calibrating_one_deployment():
    wanted = {"model": "llama-70b", "gpu": "h100_sxm", "tp": "4"}.items()
    runs = [run for run in read_benchmarks([MEASURED / "tpot.csv"]).benchmarks if wanted <= run.labels.items()]
    checked = check_benchmarks([measurements.closed_loop(run) for run in runs])
    assert Errors.of([each.held_out.tpot_ms / each.run.tpot_ms for each in checked]).median < 0.05


def test_weights_and_caches_are_those_that_engines_logged():
    logs = fit_reserve.start_up_logs(MEASURED)
    for log in logs:
        ours = log.deployment
        if not math.isnan(log.weight_bytes):
            assert ours.weight_bytes_per_gpu == pytest.approx(log.weight_bytes, rel=0.07), ours.model_name
        if not math.isnan(log.cache_bytes):
            assert ours.cache_bytes_per_gpu == pytest.approx(log.cache_bytes, rel=0.1, abs=5 << 30), ours.model_name
    page = (ROOT / "results/hardware/capacities.md").read_text()
    assert fit_reserve.comparison_table(logs, fitted_reserve()) in page


def test_clusters():
    routers = {name: real_clusters.ROUTERS[name] for name in ("random", "precise")}
    for rows in (real_clusters.routing(MEASURED, 1, routers, 5), real_clusters.offloading(MEASURED, 1, "vllm")):
        clear, wrong = real_clusters.wrong_orders(rows, "throughput")
        assert clear >= 3 and not wrong
        assert real_clusters.throughput_errors(rows).median() < 0.2
