"""The whole loop of checking kvsim against a server: convert a trace, replay it with AIPerf, calibrate, and compare."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from real_server import BLOCK_SIZE, MODEL, serving

import kvsim
from kvsim.ingest.scrapes import read_scrapes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AIPERF = Path(sys.prefix) / "aiperf"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 4000
STEP_SECONDS = 0.02
SESSIONS = 20
TURNS = 6
PAUSE_SECONDS = 0.3


def write_log(path):
    """Write sessions whose prompts grow by 200 tokens a turn. Each answer took a second, and is followed by a pause."""
    rows = [
        {
            "time_s": 0.4 * session + (1 + PAUSE_SECONDS) * turn,
            "session_id": session,
            "prompt_tokens": 400 + 32 * session + 200 * turn,
            "completion_tokens": 8 + (session + turn) % 12,
            "latency_s": 1,
        }
        for session in range(SESSIONS)
        for turn in range(TURNS)
    ]
    pd.DataFrame(rows).to_csv(path, index=False)


def replay_with_aiperf(printed, server, folder):
    """Run the command that `convert` printed, and return the path of AIPerf's records."""
    words = shlex.split(printed[printed.index("aiperf profile") :].replace("\\\n", " "))
    filled_in = {"aiperf": str(AIPERF / "bin" / "aiperf"), "http://127.0.0.1:8000": server.url, "MODEL": MODEL}
    command = [filled_in.get(word, word) for word in words]
    command += ["--tokenizer", TOKENIZER, "--artifact-dir", folder, "--ui", "none"]
    command += ["--workers-max", "1", "--record-processors", "1"]
    # PYTHONPATH would bring in the libraries of kvsim's environment.
    environment = os.environ | {"PYTHONPATH": "", "HF_HUB_CACHE": str(AIPERF / "hub")}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return folder / "profile_export.jsonl"


def test_convert_replay_calibrate_and_compare(cli, tmp_path):
    write_log(tmp_path / "log.csv")
    printed = cli.output("convert", tmp_path / "log.csv", "--aiperf", "--out", tmp_path / "replay.jsonl")
    scrapes = [tmp_path / "before.txt", tmp_path / "after.txt"]
    stand_in = {"STEP_SECONDS": str(STEP_SECONDS)}
    with serving(tmp_path, "--max-model-len", 4096, capacity=CAPACITY, environment=stand_in) as server:
        server.post("/v1/completions", {"prompt": "This request is before the first scrape.", "max_tokens": 1})
        scrapes[0].write_text(server.get("/metrics").text)
        records = replay_with_aiperf(printed, server, tmp_path)
        scrapes[1].write_text(server.get("/metrics").text)

    # AIPerf kept the sessions, their pauses and their lengths. The chat template makes the prompts a little longer.
    original = kvsim.load(tmp_path / "log.csv")
    replayed = kvsim.load(records)
    assert np.bincount(replayed.session).tolist() == [TURNS] * SESSIONS
    assert np.nanmin(replayed.idle_gaps) > 0.9 * PAUSE_SECONDS
    assert sorted(replayed.output_tokens) == sorted(original.output_tokens)
    assert replayed.input_tokens.sum() == pytest.approx(original.input_tokens.sum(), rel=0.1)

    # The server's own counters say what AIPerf's records say, and give the size of its cache.
    metrics = read_scrapes(scrapes)
    assert (metrics.requests, metrics.input_tokens) == (SESSIONS * TURNS, replayed.input_tokens.sum())
    assert metrics.token_hit_rate == replayed.reported_hit_tokens.sum() / replayed.input_tokens.sum()
    assert (metrics.cache_tokens, metrics.preemptions) == (CAPACITY * BLOCK_SIZE, 0)

    # The stand-in's steps are far slower than this GPU's. The comparison shows that, and a calibration mends it.
    deployment = {"model": "llama-3.1-8b", "gpu": "h100", "tensor_parallel_size": 1, "max_model_len": 4096}
    kvsim.calibrate(records, **deployment, capacity=CAPACITY, out=tmp_path / "timing.toml")

    def compared(**timing):
        figures = kvsim.diagnose(records, **deployment, **timing, metrics=scrapes, duration=20, jobs=1).measured
        return figures[figures.source == "log"].set_index("name")

    uncalibrated = compared()
    calibrated = compared(timing=tmp_path / "timing.toml")
    assert uncalibrated.gap["p50_latency_seconds"] == "higher"
    assert calibrated.gap["p50_latency_seconds"] == "none"
    hits = calibrated.loc["token_hit_rate"]
    assert hits.simulated == pytest.approx(hits.measured, abs=0.01)
