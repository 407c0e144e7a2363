"""Calibrating from logs. Each log here is synthetic: a simulation of an engine that is slower than the general fit."""

import csv
import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest

import kvsim
from kvsim.calibration.traffic.log import TrafficLog
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.timing_file import read_timing
from kvsim.serving.config import Setup

SETUP = Setup(model="llama-3.1-8b", gpu="h100", tensor_parallel_size=1)
SLOWER = msgspec.structs.replace(
    fitted_constants(), layer_us=130, matmul_efficiency=0.4, kv_read_efficiency=0.45, front_us=30_000
)
COUNTS = ["time_s", "session_id", "prompt_tokens", "completion_tokens"]
MEASURED = ["ttft_ms", "latency_ms", "cached_tokens"]


def write_table(path, rows, columns):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def served_rows(tmp_path, setup=SETUP, sessions=24, loses_prefixes=False):
    """Return a row for each request of some conversations, with the times that the slower engine gave it."""
    random = np.random.default_rng(0)
    rows = []
    for session in range(sessions):
        prompt = 0
        for turn in range(15):
            prompt += 30 + int(random.lognormal(6, 1))
            output = int(random.integers(20, 300))
            time = 2 * session + turn * 4 + random.random()
            name = f"s{session}-{turn}" if loses_prefixes else f"s{session}"
            rows.append(dict(zip(COUNTS, (time, name, prompt, output), strict=True), latency_ms=2000, name=session))
            prompt += output
    rows.sort(key=lambda row: row["time_s"])
    trace = kvsim.load(write_table(tmp_path / "sent.csv", rows, [*COUNTS, "latency_ms"]), cache=False)
    served = TrafficLog.of("", trace, setup).simulate(SLOWER)
    for index, row in enumerate(rows):
        row["session_id"] = f"s{row['name']}"
        row["time_s"] = served.arrival[index]
        row["ttft_ms"] = 1000 * served.ttft[index]
        row["latency_ms"] = 1000 * (served.finish - served.arrival)[index]
        row["cached_tokens"] = int(served.cached_tokens[index])
    return sorted(rows, key=lambda row: row["time_s"])


def calibrated(cli, tmp_path, rows, columns=MEASURED, setup=SETUP):
    path = write_table(tmp_path / "log.csv", rows, COUNTS + columns)
    return cli.json("calibrate", path, *setup.flags(), "--no-cache", "--out", tmp_path / "timing.toml")


def assert_prefill_is_recovered(tmp_path, tolerance):
    placement = TrafficLog.of("", kvsim.load(tmp_path / "log.csv", cache=False), SETUP).server.placement
    true_ps = Roofline(placement, SLOWER).step_time("").prefill_step_ps[2000]
    assert read_timing(tmp_path / "timing.toml").step_time.prefill_step_ps[2000] == pytest.approx(
        true_ps, rel=tolerance
    )


@pytest.mark.parametrize(
    "layout", [{}, {"replicas": 2, "router": "sticky"}, {"prefill_replicas": 1}, {"engine": "sglang"}]
)
def test_it_recovers_a_slower_engine_from_conversations(cli, tmp_path, layout):
    setup = replace(SETUP, **layout)
    result = calibrated(cli, tmp_path, served_rows(tmp_path, setup), setup=setup)
    assert abs(result["held_out_tpot_error"]["bias"]) < 0.03 and result["tpot_error_before"]["bias"] < -0.2
    assert abs(result["held_out_ttft_error"]["bias"]) < 0.06
    assert (result["logs"][0]["requests"], result["logs"][0]["held_out_requests"]) == (360, 120)
    assert result["unmeasured_phases"] == []
    assert_prefill_is_recovered(tmp_path, 0.12)


def test_prefixes_that_the_server_lost_do_not_make_its_steps_seem_slower(cli, tmp_path):
    result = calibrated(cli, tmp_path, served_rows(tmp_path, sessions=6, loses_prefixes=True))
    assert_prefill_is_recovered(tmp_path, 0.12)
    assert any("the server hit 0% of prompt tokens" in warning for warning in result["meta"]["warnings"])


def test_the_held_out_requests_do_not_reach_the_fit(cli, tmp_path):
    rows = served_rows(tmp_path, sessions=6)
    honest = calibrated(cli, tmp_path, rows)
    # The last sixth is held out. Its last requests overlap no request that the fit uses.
    for row in rows[-8:]:
        row["ttft_ms"] *= 3
        row["latency_ms"] *= 3
    spoiled = calibrated(cli, tmp_path, rows)
    assert spoiled["constants"] == pytest.approx(honest["constants"], rel=1e-3)
    assert spoiled["held_out_tpot_error"]["largest"] > 0.6 > honest["held_out_tpot_error"]["largest"]


@pytest.mark.parametrize(
    ("column", "measured", "missing"), [("latency_ms", "tpot", "ttft"), ("ttft_ms", "ttft", "tpot")]
)
def test_a_log_with_only_one_time(cli, tmp_path, column, measured, missing):
    result = calibrated(cli, tmp_path, served_rows(tmp_path, sessions=8), [column])
    assert abs(result[f"held_out_{measured}_error"]["bias"]) < 0.08 < -result[f"{measured}_error_before"]["bias"]
    assert result[f"held_out_{missing}_error"] is None
    assert result["unmeasured_phases"] == ["prefill" if missing == "ttft" else "decode"]


def test_a_folder_of_logs_is_reported_and_drawn(cli, tmp_path):
    rows = served_rows(tmp_path, sessions=4)
    (tmp_path / "logs").mkdir()
    for name in ("monday", "friday"):
        write_table(tmp_path / "logs" / f"{name}.csv", rows[name == "friday" :], COUNTS + MEASURED)
    (tmp_path / "logs" / "notes.json").write_text(json.dumps({"about": "two days"}))
    printed = cli.output("calibrate", tmp_path / "logs", *SETUP.flags(), "--out", tmp_path / "t.toml")
    assert "logs/monday.csv" in printed and "logs/friday.csv" in printed and "uncalibrated" in printed
    assert (tmp_path / "t-calibration.png").read_bytes().startswith(b"\x89PNG")


def test_logs_that_cannot_show_the_servers_steps(cli, tmp_path):
    rows = served_rows(tmp_path, sessions=2)

    def error(rows, columns, *flags):
        return cli.error("calibrate", write_table(tmp_path / "log.csv", rows, columns), *SETUP.flags(), *flags)

    assert "has a TTFT or a latency for 0 of its requests" in error(rows, COUNTS)
    assert "Give the engine's own --max-model-len" in error(rows, COUNTS + MEASURED, "--max-model-len", 1000)
    bad_cell = error([*rows[:5], rows[5] | {"prompt_tokens": -1}], COUNTS + MEASURED)
    assert "line 7" in bad_cell and "vllm bench" not in bad_cell
    two_models = [row | {"model": f"model-{index % 2}"} for index, row in enumerate(rows)]
    assert "requests to 2 models" in error(two_models, [*COUNTS, *MEASURED, "model"])
