import json
import shlex
from dataclasses import replace

import msgspec
import pytest
from helpers import ROOT, write_lines

from kvsim.analysis.allowance import Allowance, allowance_for
from kvsim.calibration.benchmarks.measured import Lengths, MeasuredBenchmark
from kvsim.calibration.benchmarks.simulated import Benchmark, workload_of
from kvsim.errors import KvsimError
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.timing_file import read_timing
from kvsim.planning.step_time_range import benchmark_lines, step_time_range
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups, Scenario

DENSE = Setup(model="llama-3.1-8b", gpu="h100", tensor_parallel_size=1)
EXPERTS = Setup(model="minimax-m2.5", gpu="b200", tensor_parallel_size=2)
RANKS = replace(EXPERTS, data_parallel_size=2, enable_expert_parallel=True)
SLOWER = msgspec.structs.replace(fitted_constants(), layer_us=100, matmul_efficiency=0.5, kv_read_efficiency=0.7)
BOTH = ["prefill", "decode"]
BATCH = 8


def scenario_of(setup, prompt=12_000, **settings):
    traffic = MeasuredBenchmark(
        where="traffic",
        labels={},
        prompt=Lengths(mean=prompt, spread=prompt / 4),
        output=Lengths(mean=200),
        requests=30,
        concurrency=30,
        tpot_ms=0,
    )
    return Scenario.of(workload_of(traffic), replace(setup, **settings))


def flag(line, name):
    words = shlex.split(line)
    return words[words.index(name) + 1]


def synthetic_result(line, setup):
    """What this `vllm bench serve` line would save of an engine that is slower than the general fit."""
    names = "--random-input-len", "--random-output-len", "--num-prompts", "--max-concurrency"
    prompt, output, count, clients = (int(flag(line, name)) for name in names)
    run = MeasuredBenchmark(
        where="",
        labels={},
        prompt=Lengths(mean=prompt),
        output=Lengths(mean=output),
        requests=count,
        concurrency=clients,
        tpot_ms=0,
    )
    latency = Benchmark.of(run, setup).simulate(SLOWER)
    return {
        "max_concurrency": clients,
        "completed": count,
        "total_input_tokens": count * prompt,
        "total_output_tokens": count * output,
        "mean_ttft_ms": latency.ttft_ms,
        "mean_tpot_ms": latency.tpot_ms,
    }


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs the lines in an empty folder of results, and returns the timing file and what `calibrate` printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").mkdir()

    def run(lines, setup, **changes):
        for earlier in (tmp_path / "results").iterdir():
            earlier.unlink()
        for number, line in enumerate(lines[:-1]):
            (tmp_path / "results" / f"{number}.json").write_text(json.dumps(synthetic_result(line, setup) | changes))
        printed = cli.output(*shlex.split(lines[-1])[1:])
        return flag(lines[-1], "--out"), " ".join(printed.split())

    return run


def width(factors):
    return factors[1] / factors[0]


@pytest.mark.parametrize(
    ("setup", "prompt", "batch"),
    [
        (DENSE, 12_000, BATCH),
        (DENSE, 300, 40),
        (DENSE, 100_000, 0.3),
        (replace(DENSE, max_model_len=16_000, max_num_seqs=8), 12_000, 7.5),
        (replace(DENSE, prefill_replicas=2, replicas=3), 12_000, BATCH),
        (replace(EXPERTS, speculative_tokens=2), 12_000, BATCH),
        (replace(EXPERTS, engine="sglang"), 12_000, BATCH),
        (RANKS, 12_000, BATCH),
        (replace(RANKS, data_parallel_size=4), 12_000, 1),
    ],
)
def test_following_the_lines_narrows_both_phases(follow, setup, prompt, batch):
    planned = scenario_of(setup, prompt)
    before = step_time_range(planned, batch)
    assert before.unmeasured_phases == BOTH
    lines = benchmark_lines(planned, BOTH, batch)
    assert flag(lines[0], "--seed") != flag(lines[1], "--seed")
    timing, _ = follow(lines, replace(setup, replicas=1, prefill_replicas=min(setup.prefill_replicas, 1)))
    after = step_time_range(scenario_of(setup, prompt, timing=timing), batch)
    assert after.unmeasured_phases == []
    assert width(after.prefill) < width(before.prefill) and width(after.decode) < width(before.decode)


@pytest.mark.parametrize("batch", [1, BATCH])
def test_the_prefill_benchmark_narrows_only_prefill_and_the_next_lines_cover_both(follow, batch):
    before = step_time_range(scenario_of(DENSE), batch)
    first_lines = benchmark_lines(scenario_of(DENSE), ["prefill"], batch)
    timing, printed = follow(first_lines, DENSE)
    calibrated = scenario_of(DENSE, timing=timing)
    after = step_time_range(calibrated, batch)
    assert after.unmeasured_phases == ["decode"] and after.decode == before.decode
    assert width(after.prefill) < width(before.prefill)
    assert "No benchmark measured decode" in printed and "To measure decode" in printed
    assert "No benchmark measured decode" in calibrated.engine.step_time.source

    next_lines = benchmark_lines(calibrated, after.unmeasured_phases, batch)
    assert flag(next_lines[0], "--seed") != flag(first_lines[0], "--seed")
    second_timing, _ = follow(next_lines, DENSE)
    assert second_timing != timing
    assert step_time_range(scenario_of(DENSE, timing=second_timing), batch).unmeasured_phases == []


def test_benchmarks_far_from_the_plan_narrow_nothing(follow):
    timing, _ = follow(benchmark_lines(scenario_of(DENSE), BOTH, BATCH), DENSE)
    for prompt in (2000, 60_000):
        far = step_time_range(scenario_of(DENSE, prompt, timing=timing), BATCH)
        assert far == step_time_range(scenario_of(DENSE, prompt), BATCH)
    for batch in (1, 4 * BATCH):
        assert step_time_range(scenario_of(DENSE, timing=timing), batch).unmeasured_phases == ["decode"]


def test_a_run_that_is_mostly_queues_and_prefills_measures_neither_phase(follow):
    crowded = "--random-input-len 12000 --random-output-len 64 --max-concurrency 24 --num-prompts 24"
    timing, _ = follow([crowded, benchmark_lines(scenario_of(DENSE), BOTH, 24)[-1]], DENSE)
    assert step_time_range(scenario_of(DENSE, timing=timing), 24).unmeasured_phases == BOTH


def test_a_time_that_the_fit_cannot_follow_stays_inside_the_range(follow, cli, tmp_path):
    lines = benchmark_lines(scenario_of(DENSE), ["prefill"], BATCH)
    measured_ms = 20 * synthetic_result(lines[0], DENSE)["mean_ttft_ms"]
    timing, _ = follow(lines, DENSE, mean_ttft_ms=measured_ms)
    prompt = int(flag(lines[0], "--random-input-len"))
    request = {"timestamp": 0, "input_length": prompt, "output_length": 16, "hash_ids": list(range(-(-prompt // 512)))}
    trace = write_lines(tmp_path / "one.jsonl", [request])
    simulated = cli.json("simulate", trace, "--timing", timing, "--capacity", 1000)["results"][0]
    simulated_ms = 1000 * simulated["mean_ttft_seconds"]
    most = step_time_range(scenario_of(DENSE, timing=timing), BATCH).prefill[1]
    assert 2 * simulated_ms < measured_ms < most * simulated_ms


def test_a_timing_file_serves_only_the_layout_that_it_measured(follow):
    timing, _ = follow(benchmark_lines(scenario_of(EXPERTS), BOTH, BATCH), EXPERTS)
    others = {"data_parallel_size": 2, "speculative_tokens": 2, "tensor_parallel_size": 4, "gpu": "b300"}
    for name, value in (others | {"model": "qwen3-32b", "enable_expert_parallel": True}).items():
        with pytest.raises(KvsimError, match=f"was measured .*--{name.replace('_', '-')}"):
            scenario_of(EXPERTS, timing=timing, **{name: value})
    for name, value in {"prefill_replicas": 1, "kv_dtype": "fp8", "engine": "sglang"}.items():
        other = scenario_of(EXPERTS, timing=timing, **{name: value})
        assert step_time_range(other, BATCH) == step_time_range(scenario_of(EXPERTS, **{name: value}), BATCH)
        assert "errors may be larger here" in other.engine.step_time.source
    assert "may be larger" not in scenario_of(EXPERTS, timing=timing, replicas=4).engine.step_time.source


def test_only_the_phases_that_were_measured_on_this_layout_lose_the_allowance_for_bias(follow):
    uncalibrated = allowance_for(scenario_of(DENSE))
    assert min(uncalibrated.prefill_bias, uncalibrated.decode_bias) > 1
    timing, _ = follow(benchmark_lines(scenario_of(DENSE), ["prefill"], BATCH), DENSE)
    assert allowance_for(scenario_of(DENSE, timing=timing)) == replace(uncalibrated, prefill_bias=1)
    timing, _ = follow(benchmark_lines(scenario_of(DENSE), BOTH, BATCH), DENSE)
    assert allowance_for(scenario_of(DENSE, timing=timing)) == Allowance(prefill_bias=1, decode_bias=1)
    assert allowance_for(scenario_of(DENSE, timing=timing, kv_dtype="fp8")) == uncalibrated


def test_a_timing_file_supplies_the_hardware_that_is_left_out(follow):
    measured = replace(DENSE, tensor_parallel_size=2, kv_dtype="fp8")
    timing, _ = follow(benchmark_lines(scenario_of(measured), ["prefill"], BATCH), measured)
    assert scenario_of(Setup(), timing=timing).engine.setup == scenario_of(measured, timing=timing).engine.setup
    sizes = {"timing": timing, "capacity": 10**5, "host_memory": "100GiB"}
    assert scenario_of(Setup(), **sizes).engine.setup == scenario_of(measured, **sizes).engine.setup
    assert Lookups().hardware(Setup(gpu="h100", timing=timing)).deployment.placement.tensor_parallel_size == 2


@pytest.mark.parametrize("older", [False, True])
def test_prefill_workers_of_another_size_never_get_the_decode_workers_times(follow, older):
    measured = replace(DENSE, prefill_replicas=1)
    timing = str(ROOT / "tests" / "stored" / "timing-v2.toml")
    if not older:
        timing, _ = follow(benchmark_lines(scenario_of(measured), BOTH, BATCH), measured)
    other = scenario_of(measured, timing=timing, prefill_tensor_parallel_size=2)
    by_formula = scenario_of(measured, prefill_tensor_parallel_size=2)
    assert (other.engine.entry.step_time.prefill_step_ps == by_formula.engine.entry.step_time.prefill_step_ps).all()
    assert "their step times are the formula's" in other.engine.step_time.source
    assert step_time_range(other, BATCH).unmeasured_phases == (BOTH if older else ["prefill"])
    without_a_model = Setup(prefill_replicas=1, capacity=10**5, timing=timing, prefill_tensor_parallel_size=2)
    if older:
        with pytest.raises(KvsimError, match="prefill workers have another"):
            scenario_of(without_a_model)
    else:
        assert "their step times are the formula's" in scenario_of(without_a_model).engine.step_time.source


def test_prefill_workers_that_were_measured_get_their_own_times(follow):
    measured = replace(DENSE, prefill_replicas=1, prefill_tensor_parallel_size=2)
    timing, _ = follow(benchmark_lines(scenario_of(measured), BOTH, BATCH), measured)
    calibrated = scenario_of(measured, timing=timing)
    assert step_time_range(calibrated, BATCH).unmeasured_phases == []
    by_formula = scenario_of(measured).engine.entry.step_time.prefill_step_ps[8192]
    assert by_formula < calibrated.engine.entry.step_time.prefill_step_ps[8192]
    assert (
        calibrated.engine.entry.step_time.prefill_step_ps[8192]
        < 0.8 * calibrated.engine.step_time.prefill_step_ps[8192]
    )


@pytest.mark.parametrize("layout", [{"prefill_replicas": 1}, {"data_parallel_size": 2}, {"speculative_tokens": 2}])
def test_ranks_prefill_workers_and_speculation_widen_the_range(layout):
    plain = step_time_range(scenario_of(EXPERTS), BATCH)
    wider = step_time_range(scenario_of(EXPERTS, **layout), BATCH)
    assert wider.prefill[1] > plain.prefill[1] and wider.decode[1] > plain.decode[1]


@pytest.mark.parametrize("name", ["timing-0.1.0.toml", "timing-v2.toml"])
def test_an_older_timing_file_cannot_show_what_it_measured(name):
    older = scenario_of(DENSE, 1024, timing=str(ROOT / "tests" / "stored" / name))
    assert step_time_range(older, BATCH) == step_time_range(scenario_of(DENSE, 1024), BATCH)


def test_a_damaged_record_of_what_was_measured_is_refused(follow, tmp_path):
    timing, _ = follow(benchmark_lines(scenario_of(DENSE), ["prefill"], BATCH), DENSE)
    text = (tmp_path / timing).read_text()
    for old, new, message in (("version = 3", "version = 2", "needs version = 3"), ("batch = 1", "batch = 0", "batch")):
        (tmp_path / timing).write_text(text.replace(old, new))
        with pytest.raises(KvsimError, match=message):
            read_timing(timing)
