"""`meta.flags` repeats any command, and what is past a limit is refused before any work."""

import pytest
from helpers import TIMING

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "synthetic:sessions=16,requests=12,requests_spread=0.3"
ARRANGED = "--sessions 12 --window 300 --hints oracle:sigma=2 --seed 5 --block-size 128"
ENGINE = f"--timing {TIMING} --capacity 2000 --policy trust-hint --duration 200 --max-gap 20 --no-compile -j 1"
COMMANDS = [
    ("run", "--policy random,trust-hint --capacity 100k-tokens,inf --warmup 10% --hold none --model llama-3.1-8b"),
    ("curve", "--capacity 500,inf --target 50% --partial-block keep"),
    ("explain", "--request 100 --policy random --capacity 900"),
    ("bill", "--input-price 3"),
    ("simulate", f"{ENGINE} --agents 3,4 --replicas 2 --router random"),
    ("evaluate random", "--capacity 900 --baseline fifo --measure hit-rate --draws 21 --no-compile -j 1"),
    ("evaluate random", f"{ENGINE} --agents 3 --replicas 2 --baseline sticky --measure ttft"),
    ("diagnose", "--capacity 900 --ttl 30 --hold none --input-price 3"),
    ("diagnose", f"{ENGINE} --agents 3"),
    ("fit", "--capacity 2000 --target 80% --max-gap 20 -j 1"),
    ("fit", f"{ENGINE} --ttft 2"),
    ("plan", "--model llama-3.1-8b --gpu h100 --gpu-price 2 --developers 3 --duration 200 --host-memory 0 -j 1"),
]
TIMING_FIELDS = ("replay_seconds", "prepare_seconds", "simulate_seconds", "policy_microseconds_per_request", "compiled")


def figures(value):
    """Return a JSON document without the fields that depend on how fast this machine is."""
    if isinstance(value, dict):
        return {key: figures(inner) for key, inner in value.items() if key not in TIMING_FIELDS}
    return list(map(figures, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(("command", "flags"), COMMANDS, ids=[command for command, _ in COMMANDS])
def test_the_flags_in_meta_give_the_same_output(cli, command, flags):
    first = cli.json(*command.split(), SMALL, *ARRANGED.split(), *flags.split())
    assert figures(cli.json(*command.split(), SMALL, *first["meta"]["flags"])) == figures(first)


@pytest.mark.parametrize(("loading", "seed"), [({"window": 90}, None), ({"hints": "oracle"}, 7)])
def test_from_python_the_flags_say_how_the_trace_was_loaded(cli, loading, seed):
    trace = kvsim.load(kvsim.load(SMALL, sessions=9, stagger=5), seed=2, **loading)
    table = kvsim.simulate(trace, timing=TIMING, capacity=1500, policy="trust-hint", seed=seed)
    (again,) = cli.json("simulate", SMALL, *table.attrs["flags"])["results"]
    assert (again["steps"], again["hit_tokens"]) == (table["steps"][0], table["hit_tokens"][0])


@pytest.mark.parametrize(("gpu", "limits"), [("a100", (2048, 256)), ("h100", (8192, 1024)), ("b200", (16_384, 1024))])
def test_the_engine_s_defaults_go_by_the_gpu_and_are_named(cli, gpu, limits):
    printed = cli.json("simulate", SMALL, "--model", "llama-3.1-8b", "--gpu", gpu, "--replicas", 3)
    meta = printed["meta"]
    assert (meta["max_num_batched_tokens"], meta["max_num_seqs"], printed["results"][0]["gpus"]) == (*limits, 3)
    assert f"--max-num-seqs {limits[1]}" in " ".join(meta["assumptions"])
    assert meta["weight_bytes_per_gpu"] == pytest.approx(16e9, rel=0.01) and meta["cache_bytes_per_gpu"] > 40e9


MANY = ",".join(map(str, range(1, 201)))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("simulate --agents 100001", "--agents must be at most"),
        ("diagnose --replicas 4097", "--replicas must be at most"),
        ("evaluate lfu --draws 1001", "--draws must be at most"),
        ("run --jobs 9999", "--jobs must be at most"),
        (f"simulate --agents {MANY} --replicas {MANY}", "40,000 combinations"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_past_a_limit_is_refused_before_the_trace_is_read(cli, arguments, says):
    assert says in cli.error(*arguments.split(), "no-such-trace")


def test_too_large_a_grid_is_refused_before_the_trace_is_read(tmp_path):
    many = list(range(1, 400))
    grid = {"traces": "no-such-trace", "policies": [{"policy": "ttl", "seconds": many}], "capacities": many}
    with pytest.raises(kvsim.KvsimError, match="159,201 rows"):
        kvsim.sweep(grid, tmp_path / "out.parquet")
