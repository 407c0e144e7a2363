"""What the docs show of kvsim is there, and each function is its command."""

import inspect

import pytest
from helpers import TIMING, write_lines

import kvsim
from kvsim.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "synthetic:sessions=12,requests=12,requests_spread=0.3"
ENGINE = {"timing": TIMING, "capacity": 6000, "agents": 4, "duration": 600, "jobs": 1}
NAMES = (
    "Admission CacheTier EngineRequest KvsimError Leaf PerReplica Policy PrefixRecord Replicas ReplicaView Request "
    "Router Stop Trace load"
)
FUNCTIONS = "bill calibrate curve diagnose evaluate explain fit plan run simulate sweep"
WITHOUT_FUNCTION = {
    "inspect": "`load` returns the trace itself, with `to_frame()`",
    "convert": "it only writes a file for others, and has no result",
    "repro": "it rewrites the checkout's results",
    "models": "it prints a table of presets, whose names the functions take",
    **dict.fromkeys(["data", "cache"], "it looks after kvsim's own folders"),
    **dict.fromkeys(["new-policy", "new-router", "new-admission"], "it writes a file to edit"),
}
# A call, and the attributes, columns or JSON fields that the docs show on its result.
SHOWN = {
    "load": (lambda: kvsim.load(SMALL), "to_frame with_columns split"),
    "run": (
        lambda: kvsim.run(SMALL, policies="lru", capacities=3000),
        "per_request learned policy capacity_blocks block_hit_rate recomputed_tokens recompute_cost_vs_lru gap_closed",
    ),
    "simulate": (
        lambda: kvsim.simulate(SMALL, **ENGINE),
        """per_request learned figure policy admission router replicas agents capacity_blocks host_blocks disk_blocks
        gpus requests rejected compacted unfinished input_tokens hit_tokens host_hit_tokens disk_hit_tokens
        preemptions steps
        mean_ttft_seconds p50_ttft_seconds p90_ttft_seconds p99_ttft_seconds max_ttft_seconds mean_tpot_seconds
        requests_per_hour output_tokens_per_second simulate_seconds""",
    ),
    "evaluate": (
        lambda: kvsim.evaluate(policy="fifo", trace=SMALL, capacities=3000, compile=False),
        "verdict verdicts results rivals checks meta to_dict plot",
    ),
    "explain": (lambda: kvsim.explain(SMALL, "lru", 3000, request=100), "start stop cause"),
    "curve": (
        lambda: kvsim.curve(SMALL, target=0.5),
        "figure capacity_blocks lru_block_hit_rate belady_block_hit_rate",
    ),
    "diagnose": (
        lambda: kvsim.diagnose(SMALL, **ENGINE),
        """regime computed_tokens findings to_html plot causes levers ranges gaps sessions ages occupancy curve
        limit serving_levers loads steps""",
    ),
    "fit": (
        lambda: kvsim.fit(SMALL, ttft=5, **ENGINE | {"agents": None}),
        "agents replicas gpus dollars_per_hour dollars_per_agent_hour flags result limit tried is_lower_bound",
    ),
    "plan": (
        lambda: kvsim.plan(SMALL, model="llama-3.1-8b", gpu="h100", agents=2, duration=300, jobs=1),
        "plans nearest limit load curve api kvsim_only to_frame to_dict to_html",
    ),
    "bill": (lambda: kvsim.bill(SMALL, input_price=3), "misses provider plan"),
}


def test_the_public_names_and_the_commands():
    assert sorted(kvsim.__all__) == sorted(f"{NAMES} {FUNCTIONS}".split())
    assert sorted(main.commands) == sorted([*FUNCTIONS.split(), *WITHOUT_FUNCTION])


@pytest.mark.parametrize("name", SHOWN)
def test_a_result_has_what_the_docs_show(name):
    call, shown = SHOWN[name]
    result = call()
    assert [member for member in shown.split() if not hasattr(result, member)] == []


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_a_function_takes_every_flag_of_its_command(name):
    """The exception is --json, since a function returns its result."""
    flags = [param.opts[0] for param in main.commands[name].params if param.opts[0].startswith("--")]
    keywords = {flag[2:].replace("-", "_") for flag in flags} - {"json"}
    assert keywords - set(inspect.signature(getattr(kvsim, name)).parameters) <= {"column"}


def test_keywords_do_what_flags_do(cli, tmp_path):
    rows = (
        {"when": step, "session": f"s{step % 9}", "prompt_tokens": 999 + step, "output_tokens": 5} for step in range(90)
    )
    log = write_lines(tmp_path / "log.jsonl", rows)
    flags = "--column", "time=when", "--sessions", 4, "--window", 50, "--seed", 3, "--timing", TIMING, "--capacity", 200
    cli.output("simulate", log, *flags, "--per-request", tmp_path / "flags.csv")
    keywords = {"column": {"time": "when"}, "sessions": 4, "window": 50, "seed": 3, "timing": TIMING, "capacity": 200}
    kvsim.simulate(log, **keywords, per_request=tmp_path / "keywords.csv", plot=tmp_path / "plot.svg")
    assert (tmp_path / "keywords.csv").read_text() == (tmp_path / "flags.csv").read_text()
    assert "simulated" in (tmp_path / "plot.svg").read_text()
    assert kvsim.run(kvsim.load(SMALL), "lru", 900, sessions=3).attrs["sessions"] == 3
    kvsim.diagnose(SMALL, 900, html=tmp_path / "page.html")
    assert "Verdict" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("loaded", [False, True])
def test_an_output_keyword_never_replaces_an_input(tmp_path, loaded):
    log = write_lines(tmp_path / "log.jsonl", [{"time_s": 1, "session": "s", "prompt_tokens": 999, "output_tokens": 5}])
    with pytest.raises(kvsim.KvsimError, match="would be lost"):
        kvsim.run(kvsim.load(log) if loaded else log, per_request=log)


@pytest.mark.parametrize("name", ["load", "run", "simulate", "curve", "diagnose", "fit", "plan", "bill"])
def test_a_list_of_seeds_is_refused_with_the_reason(name):
    with pytest.raises(kvsim.KvsimError, match="seed takes one value"):
        getattr(kvsim, name)(SMALL, seed=[1, 2])


def test_one_rule_says_whether_a_command_simulates(cli, tmp_path):
    (grid := tmp_path / "grid.toml").write_text('hold = "none"\nmax_num_seqs = 4')
    for command in (["evaluate", "lfu"], ["fit"]):
        assert "--hold is for a replay, and --max-num-seqs for a" in cli.error(
            *command, "--hold", "none", "--max-num-seqs", 4
        )
    assert "--hold is for a replay, and --max-num-seqs for a" in cli.error("sweep", grid)
    assert "only things of one kind" in cli.error("evaluate", "sticky", "--baseline", "lru", "--replicas", 2)


def test_fail_on_worse_raises():
    with pytest.raises(kvsim.KvsimError, match="lru is worse"):
        kvsim.evaluate(
            "lru", "synthetic:sessions=48,requests=12,requests_spread=0.3", 1500, baseline="belady", fail_on_worse=True
        )


def test_the_json_names_the_change_that_the_report_recommends(cli):
    crowded = ["diagnose", SMALL, "--model", "llama-3.1-8b", "--gpu", "h100", "--capacity", 2500, "--agents", 32]
    crowded += ["--duration", 200, "--max-gap", 2, "--no-compile", "-j", 1]
    serving = cli.json(*crowded)["serving"]
    (lever,) = (lever for lever in serving["levers"] if lever["lever"] == serving["recommended_lever"])
    assert lever["extra_replicas"] == 0 and lever["worsens"] == []
    assert "With no more GPUs" in " ".join(cli.output(*crowded).split())
