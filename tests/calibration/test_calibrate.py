import gzip
import json
from dataclasses import replace

import msgspec
import pytest
from helpers import ROOT, write_lines

from kvsim.calibration.benchmarks.measured import Lengths, MeasuredBenchmark
from kvsim.calibration.benchmarks.reading import read_benchmarks
from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.errors import KvsimError
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.timing_file import read_timing
from kvsim.serving.config import Setup

SETUP = Setup(model="llama-3.1-8b", gpu="h100")
HARDWARE = ("--model", "llama-3.1-8b", "--gpu", "h100")
SLOWER = msgspec.structs.replace(fitted_constants(), layer_us=130, matmul_efficiency=0.4, request_us=25)
TABLE = "isl,osl,concurrency,tpot_ms\n1024,128,4,9.5\n1024,128,16,12.25\n"


def result_of(prompt, clients=None, rate=None, setup=SETUP):
    """What `vllm bench serve` would save of an engine that is slower than the general fit."""
    count = 4 * clients if clients else 60
    run = MeasuredBenchmark(
        where="",
        labels={},
        prompt=Lengths(mean=prompt),
        output=Lengths(mean=100),
        requests=count,
        concurrency=clients or count,
        tpot_ms=0,
        request_rate=rate,
    )
    found = Benchmark.of(run, setup).simulate(SLOWER)
    return {
        "model_id": "meta-llama/Llama-3.1-8B-Instruct",
        "request_rate": rate or "inf",
        "burstiness": 1.0,
        "max_concurrency": clients,
        "completed": count,
        "failed": 0,
        "total_input_tokens": count * prompt,
        "total_output_tokens": count * 100,
        "mean_ttft_ms": found.ttft_ms,
        "mean_tpot_ms": found.tpot_ms,
    }


@pytest.mark.parametrize("loads", [[{"clients": n} for n in (1, 8, 48)], [{"rate": n} for n in (1, 4, 7)]])
def test_it_recovers_a_slower_engine(cli, tmp_path, loads):
    write_lines(tmp_path / "runs" / "all.json", [result_of(prompt, **load) for prompt in (500, 2000) for load in loads])
    found = cli.json("calibrate", tmp_path / "runs", "--gpu", "h100", "--out", tmp_path / "timing.toml")
    assert found["held_out_tpot_error"]["median"] < 0.04 < 0.2 < found["tpot_error_before"]["median"]
    assert "6 measured runs" in read_timing(tmp_path / "timing.toml").step_time.source

    request = {"timestamp": 0, "input_length": 500, "output_length": 100, "hash_ids": [1]}
    trace = write_lines(tmp_path / "one.jsonl", [request])
    simulated = cli.json("simulate", trace, "--timing", tmp_path / "timing.toml", "--capacity", 100)["results"][0]
    assert 1000 * simulated["mean_tpot_seconds"] == pytest.approx(result_of(500, 1)["mean_tpot_ms"], rel=0.03)


def test_a_run_is_checked_by_a_fit_that_saw_no_repeat_of_it(cli, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE + "1024,128,8,11\n" + "1024,128,12,30\n" * 5)
    runs = cli.json("calibrate", tmp_path / "t.csv", *HARDWARE)["runs"]
    assert runs[-1]["held_out"]["tpot_ms"] < 15


def test_one_run_has_no_held_out_error(cli, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(result_of(500, 4), indent=2))
    assert "error is unknown" in cli.output("calibrate", tmp_path / "one.json", tmp_path / "one.json", *HARDWARE)


def test_deployments_are_never_blended(cli, tmp_path):
    rows = [f"llama-8b,h100_sxm,{tp},{version},1024,128,{4 * version},9\n" for tp in (1, 2) for version in (1, 2)]
    (path := tmp_path / "t.csv").write_text("".join(["model,gpu,tp,version,isl,osl,concurrency,tpot_ms\n", *rows]))
    assert "--tensor-parallel-size: 1 (2 runs), 2 (2 runs)" in cli.error("calibrate", path)
    assert "no run has tp 4" in cli.error("calibrate", path, "--tensor-parallel-size", 4)
    found = cli.json("calibrate", path, "--tensor-parallel-size", 2, *HARDWARE)
    assert [each["run"]["labels"]["tp"] for each in found["runs"]] == ["2", "2"]
    assert any("more than one version" in each for each in found["meta"]["warnings"])
    assert len(cli.json("calibrate", path, "--only", "tp=1,version=2")["runs"]) == 1


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t").replace("\n", "\r\n\r\n"),
        f"```csv\n{TABLE}```\n",
        TABLE + "Total,256,20,21.75\n",
        "\ufeffOur runs\n\n" + TABLE.replace("isl", "ISL").replace("tpot_ms", "TPOT (ms)"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    def read(text):
        (tmp_path / "t.csv").write_text(text)
        return [replace(run, where="") for run in read_benchmarks([tmp_path / "t.csv"]).benchmarks]

    assert read(text) == read(TABLE)
    assert read(text)[1].tpot_ms == 12.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("9.5", "0.0095"), "line 2: tpot_ms is 0.0095"),
        (TABLE.replace("9.5", "fast"), "line 2: tpot_ms is 'fast'"),
        (TABLE.replace("osl", "out"), "column named osl"),
        (TABLE + "1024,128\n", "line 4: it has 2 fields"),
        (TABLE + "2000000,128,1,9\n", "line 4: its requests reach 2,000,128 tokens"),
        ('{"completed": 3}', "no result of `vllm bench serve"),
        ('{"total_input_tokens": 9, "failed": 2}', "requests failed"),
        ('{"total_input_tokens": ', "broken JSON"),
        ("", "neither"),
    ],
)
def test_runs_that_cannot_be_used(cli, tmp_path, text, message):
    (tmp_path / "runs").write_text(text)
    assert message in cli.error("calibrate", tmp_path / "runs", *HARDWARE)


def test_it_guesses_no_hardware_and_replaces_no_input(cli, tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE)
    assert "give --model and --gpu" in cli.error("calibrate", path)
    assert "would be lost" in cli.error("calibrate", path, *HARDWARE, "--out", path)


@pytest.mark.parametrize(
    ("rows", "prompt"),
    [
        ("1.000;128;4;9,5", 1000),
        ("1,000;128;4;9.5", 1000),
        ("1.024;128;4;9", 1024),
        ("1\u00a0000;128;4;9", 1000),
        ("512.000;128.000;4.000;9.500", 512),
        ("1.000;128;4;9", None),
        ("1.000;128;4;9.5", None),
    ],
)
def test_a_count_with_a_mark_is_read_rightly_or_doubted(tmp_path, rows, prompt):
    (path := tmp_path / "t.csv").write_text(f"isl;osl;concurrency;tpot_ms\n{rows}\n")
    if prompt:
        assert read_benchmarks([path]).benchmarks[0].prompt == Lengths(mean=prompt)
    else:
        with pytest.raises(KvsimError, match=r"line 2: isl is 1\.000, which is ambiguous.*1000 or 1"):
            read_benchmarks([path])


def case(name):
    return json.loads((ROOT / "tests" / "ingest" / "cases" / name).read_text())


@pytest.mark.parametrize(
    ("strategy", "load"),
    [
        ({"type_": "synchronous"}, (1, None, False)),
        ({"type_": "throughput", "max_concurrency": None}, (2, None, False)),
        ({"type_": "poisson", "rate": 1.5, "max_concurrency": 512}, (20, 1.5, False)),
        ({"type_": "constant", "rate": 1.5}, (20, 1.5, True)),
    ],
)
def test_guidellms_strategies_in_its_older_layout(tmp_path, strategy, load):
    metrics = case("bench-guidellm/benchmarks.json")["benchmarks"][0]["metrics"]
    benchmark = {"args": {"strategy": strategy}, "request_totals": metrics.pop("request_totals"), "metrics": metrics}
    (run,) = read_benchmarks([write_lines(tmp_path / "b.json", [{"benchmarks": [benchmark]}])]).benchmarks
    assert (run.concurrency, run.request_rate, run.evenly_spaced) == load


def test_aiperfs_folder_of_artifacts(tmp_path):
    summary = case("bench-aiperf/new/profile_export_aiperf.json")
    summary["input_config"]["phases"].insert(0, {"name": "warmup", "type": "concurrency", "concurrency": 1})
    write_lines(tmp_path / "a" / "inputs.json", [{"data": []}])
    (tmp_path / "a" / "profile_export_aiperf.csv").write_text("Metric,avg\nInter Token Latency (ms),18\n")
    (tmp_path / "a" / "profile_export_aiperf.json.gz").write_bytes(gzip.compress(json.dumps(summary).encode()))
    write_lines(tmp_path / "b" / "profile_export_aiperf.json", [summary | {"error_summary": [{"count": 3}]}])
    files = read_benchmarks([tmp_path])
    (run,) = files.benchmarks
    assert (run.concurrency, run.tpot_ms) == (8, 18)
    assert "requests failed" in files.warnings[0] and len(files.other_files) == 2


def test_sglangs_errors_and_settings_keep_runs_apart(cli, tmp_path):
    plain = result_of(500, 4) | {"server_info": {"tp_size": 1, "quantization": None}}
    others = [{"errors": ["", "timeout"]}, {"server_info": {"pp_size": 2}}, {"server_info": {"quantization": "fp8"}}]
    path = write_lines(tmp_path / "r.jsonl", [plain | {"errors": [""]}, *(plain | each for each in others)])
    assert "--weight-dtype: auto (1 run), fp8 (1 run)" in cli.error("calibrate", path, *HARDWARE)
    (only,) = cli.json("calibrate", path, *HARDWARE, "--weight-dtype", "bf16")["runs"]
    assert only["run"]["where"].endswith("result 1")


def test_it_recovers_ranks_that_speculate(cli, tmp_path):
    layout = {"data_parallel_size": 8, "enable_expert_parallel": True, "speculative_tokens": 2, "engine": "sglang"}
    setup = Setup(model="deepseek-r1", gpu="b200", acceptance_length=2.2, **layout)
    server = {"tp_size": 8, "dp_size": 8, "ep_size": 8, "enable_dp_attention": True, "speculative_algorithm": "EAGLE"}
    labels = {"model_id": "deepseek-r1", "server_info": server, "accept_length": 2.2}
    runs = [result_of(prompt, clients, setup=setup) | labels for prompt in (500, 2000) for clients in (8, 64)]
    write_lines(tmp_path / "runs.json", runs)
    assert "needs --speculative-tokens" in cli.error("calibrate", tmp_path / "runs.json", "--gpu", "b200")

    flags = "--gpu", "b200", "--speculative-tokens", 2, "--out", tmp_path / "timing.toml"
    found = cli.json("calibrate", tmp_path / "runs.json", *flags)
    assert found["held_out_tpot_error"]["median"] < 0.04 < 0.1 < found["tpot_error_before"]["median"]
    assert "8 × B200 SXM, with 8 data-parallel ranks, expert parallelism" in found["meta"]["deployment"]
    assert "--acceptance-length 2.2" in found["meta"]["assumptions"][0]
    assert read_timing(tmp_path / "timing.toml").step_time.expert_step_ps is not None


def test_a_table_says_where_prompts_are_computed(cli, tmp_path):
    rows = [
        f"{prefill},{prefill},2,1024,128,{clients},{tpot}" for prefill in (1, 2) for clients, tpot in ((4, 7), (16, 8))
    ]
    (tmp_path / "t.csv").write_text(
        "\n".join(["prefill_replicas,prefill_tp,replicas,isl,osl,concurrency,tpot_ms", *rows])
    )
    for workers, have_own_times in ((1, False), (2, True)):
        flags = "--prefill-replicas", workers, "--out", tmp_path / "timing.toml"
        meta = cli.json("calibrate", tmp_path / "t.csv", *HARDWARE, *flags)["meta"]
        assert "prefill workers" in meta["deployment"] and "2 measured runs" in meta["source"]
        assert bool(read_timing(tmp_path / "timing.toml").prefill_workers) == have_own_times


def test_many_runs_left_out_for_one_reason_are_counted(tmp_path):
    (tmp_path / "t.csv").write_text("isl,osl,concurrency,tpot_ms,mtp\n" + "1024,128,4,9,0\n" * 10 + "1024,128,4,5,1\n")
    files = read_benchmarks([tmp_path / "t.csv"], speculates=True)
    (run,) = files.benchmarks
    warnings = files.warnings
    assert run.tpot_ms == 5 and len(warnings) == 4 and warnings[-1].startswith("7 more")


@pytest.mark.parametrize(
    ("server", "layout"),
    [
        ({"tp_size": 4, "dp_size": 1, "attn_dp_size": 4, "enable_dp_attention": True}, ("1", "4", "1")),
        ({"tp_size": 8, "dp_size": 1, "attn_dp_size": 2}, ("4", "2", "1")),
        ({"tp_size": 2, "dp_size": 3, "attn_dp_size": 1, "enable_dp_attention": False}, ("2", "1", "3")),
        ({"tp_size": 4, "dp_size": 4, "enable_dp_attention": True}, ("1", "4", "1")),
    ],
)
def test_sglangs_ranks_before_and_from_version_1(tmp_path, server, layout):
    path = write_lines(tmp_path / "r.jsonl", [result_of(500, 4) | {"server_info": server}])
    (run,) = read_benchmarks([path]).benchmarks
    assert (run.labels["tp"], run.labels["dp"], run.labels["replicas"]) == layout


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"cache_report": {"total_cached_tokens": 7200, "cache_hit_rate_pct": 90.0}}, "hit the prefix cache"),
        ({"dataset_name": "generated-shared-prefix"}, "hit the prefix cache"),
        ({"request_rate": "trace"}, "neither steady nor Poisson"),
        ({"server_info": {"tp_size": 2, "attn_cp_size": 2}}, "context parallelism"),
        ({"server_info": {"tp_size": 2, "dcp_size": 2}}, "context parallelism"),
    ],
)
def test_sglangs_results_that_are_no_plain_benchmarks(tmp_path, fields, reason):
    plain = result_of(500, 4) | {"cache_report": {"total_cached_tokens": 0, "cache_hit_rate_pct": 0.0}}
    files = read_benchmarks([write_lines(tmp_path / "r.jsonl", [plain, result_of(500, 4) | fields])])
    assert [run.where[-8:] for run in files.benchmarks] == ["result 1"]
    assert reason in files.warnings[0]
