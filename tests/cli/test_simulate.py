"""`kvsim simulate` and `kvsim.simulate`: their rows, their files and their messages."""

import math

import pandas as pd
import pytest
from helpers import TIMING, mooncake_rows, write_lines

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore")
FIXED = "--timing", TIMING, "--capacity", 5000
FEW = "--sessions", 5


def test_the_measures_follow_from_each_request_s_times(cli, tmp_path):
    (row,) = cli.json("simulate", *FEW, *FIXED, "--replicas", 2, "--per-request", tmp_path / "r.csv")["results"]
    requests = pd.read_csv(tmp_path / "r.csv")
    trace = kvsim.load(sessions=5)
    assert (
        requests["request"].tolist() == list(range(len(trace)))
        and requests["simulated"].all()
        and requests["synthetic"].all()
    )
    assert requests["replica"].tolist() == [index % 2 for index in range(len(trace))]
    ttft = sorted((requests["first_token_us"] - requests["arrival_us"]) / 1e6)
    tpot = ((requests["finish_us"] - requests["first_token_us"]) / (trace.output_tokens - 1) / 1e6)[
        trace.output_tokens > 1
    ]
    seconds = (requests["finish_us"].max() - requests["arrival_us"].min()) / 1e6
    expected = {
        "requests": len(trace),
        "input_tokens": trace.input_tokens.sum(),
        "hit_tokens": requests["hit_tokens"].sum(),
        "mean_ttft_seconds": sum(ttft) / len(ttft),
        **{f"p{rank}_ttft_seconds": ttft[math.ceil(rank * len(ttft) / 100) - 1] for rank in (50, 90, 99)},
        "max_ttft_seconds": ttft[-1],
        "mean_tpot_seconds": tpot.mean(),
        "requests_per_hour": 3600 * len(trace) / seconds,
        "output_tokens_per_second": trace.output_tokens.sum() / seconds,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_lists_give_a_row_each_and_cores_change_nothing(cli):
    lists = "--policy", "lru,random", "--agents", "2,5", "--host-memory", "0,1M-tokens", "--duration", 3000
    serial, forked = (cli.json("simulate", *FEW, *FIXED, *lists, "--jobs", jobs)["results"] for jobs in (1, 2))
    assert len({(row["policy"], row["agents"], row["host_blocks"]) for row in serial}) == 8
    assert [row | {"simulate_seconds": 0} for row in serial] == [row | {"simulate_seconds": 0} for row in forked]


def test_the_flags_in_meta_repeat_the_run(cli):
    first = cli.json("simulate", *FEW, "--gpu", "h200", "--agents", 3, "--duration", 900, "--router", "sticky")
    again = cli.json("simulate", *FEW, *first["meta"]["flags"])
    assert again["results"][0]["steps"] == first["results"][0]["steps"] > 0


def test_the_report_says_what_is_simulated_synthetic_and_assumed(cli, tmp_path):
    result = cli("simulate", *FEW, "--agents", "2,4", "--duration", 2000, "--plot", tmp_path / "load.svg")
    printed = " ".join(result.output.split())
    for words in ("times are simulated", "Synthetic", "--model llama-3.1-70b", "--gpu h100", "warm-up of", "off by"):
        assert words in printed
    assert "simulated" in (tmp_path / "load.svg").read_text()


@pytest.mark.parametrize(
    ("pause", "arrivals", "warns"), [(0.01, "recorded", True), (0.01, "closed", False), (0.5, "recorded", False)]
)
def test_a_closed_loop_s_log_at_recorded_times_is_warned_of(cli, tmp_path, pause, arrivals, warns):
    rows = ["time_s,session_id,prompt_tokens,completion_tokens,latency_ms"]
    for turn in range(60):
        # One answer in the simulation outlasts several of the log's turns.
        output = 600 if turn % 20 == 0 else 10
        rows.append(f"{turn * (1 + pause):.2f},client,{1000 + 700 * turn},{output},1000")
    (tmp_path / "log.csv").write_text("\n".join(rows))
    flags = ["--model", "llama-3.1-8b", "--gpu", "h100", "--max-num-seqs", 1, "--arrivals", arrivals]
    assert ("as soon as their previous answer ended" in cli("simulate", tmp_path / "log.csv", *flags).stderr) == warns


def test_warnings(cli, tmp_path):
    burst = write_lines(tmp_path / "t.jsonl", mooncake_rows([list(range(300 * n, 300 * n + 300)) for n in range(20)]))
    printed = cli("simulate", burst, *FIXED, "--model", "llama-3.1-8b", "--host-policy", "lfu").stderr
    assert "outrun the engine" in printed
    assert "--host-policy has no effect without --host-memory" in printed
    assert not cli("simulate", burst, *FIXED, "--speedup", 0.01).stderr


def test_a_tier_s_speed_can_be_overridden(cli):
    crowd = *FEW, "--gpu", "h100", "--model", "qwen3-8b", "--capacity", 4000, "--agents", 8, "--duration", 3000
    usual, slow = (
        cli.json("simulate", *crowd, "--host-memory", "1TiB", *more)["results"][0]
        for more in ([], ["--host-bandwidth", 1])
    )
    assert usual["host_hit_tokens"] > 0 and slow["loading_share"] > 5 * usual["loading_share"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--max-num-batched-tokens", 0], "max-num-batched-tokens"),
        (["--max-num-seqs", 0], "max-num-seqs"),
        (["--capacity", 0], "above 0"),
        (["--policy", "belady"], "offline"),
        (["--max-model-len", 5], "every request"),
        (["--disk", 100], "disk_token_ps"),
        (["--host-memory", "1GiB"], "needs --model"),
        (["--speedup", 0], "above 0"),
        (["--speedup", "nan"], "above 0"),
        (["--speedup", 1e-30], "--speedup must be from"),
        (["--agents", 2, "--duration", "inf"], "--duration must be"),
        (["--agents", 2, "--arrivals", "recorded"], "closed loop"),
        (["--agents", 10**9], "--agents must be"),
        (["--duration", 5], "needs --agents"),
        (["--router", "stiky"], "Did you mean sticky"),
        (["--replicas", "1,2", "--per-request", "x.csv"], "single combination"),
        (["--plot", "x.txt"], ".png"),
        (["--per-request", TIMING], "would be lost"),
    ],
    ids=str,
)
def test_an_impossible_setting_gets_a_message(cli, arguments, says):
    assert says in cli.error("simulate", *FEW, *FIXED, *arguments)


def test_from_python(agents):
    def nearest(request, replicas):
        return max(replicas, key=lambda replica: (replica.matched(request), -replica.load))

    table = kvsim.simulate(agents, timing=TIMING, capacity="inf", replicas=[1, 3], router={"mine": nearest})
    assert table["router"].tolist() == ["mine"] * 2 and table["capacity_blocks"].tolist() == [math.inf] * 2
    assert table.attrs["simulated"] and table.per_request(1)["hit_tokens"].sum() == table["hit_tokens"][1]
    assert len(table.figure().axes) == 4
    with pytest.raises(kvsim.KvsimError, match="Did you mean agents"):
        kvsim.simulate(agents, agent=3)
