"""Compares `adaptive` with the better of the two policies that it combines, on sessions that it was not designed on.

Its use of the queue was designed on the first two thirds that `Trace.split` gives of claude-code. This simulates the
other third, and prints the figures that docs/study.md quotes.
"""

import argparse
from dataclasses import replace
from statistics import mean

import kvsim
from kvsim.policy.loader import builtin
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import WorkOptions

RIVALS = ("queue-aware", "adaptive:without=queue")
POLICIES = {name: builtin(name) for name in (*RIVALS, "adaptive")}
# Lower seeds were used while the policy was designed.
FIRST_SEED = 10

NO_HOST = Setup(model="minimax-m2.5", gpu="h200")
HOST = replace(NO_HOST, host_memory="1TiB")
SETUPS = {
    **{f"host, {agents} agents": replace(HOST, agents=agents) for agents in (16, 32, 48, 64, 96, 192)},
    "host, 64 agents, write-back": replace(HOST, agents=64, write_policy="write-back"),
    **{f"no host, {agents} agents": replace(NO_HOST, agents=agents) for agents in (8, 12, 16, 32)},
    "no host, 20 agents, 2 sequences": replace(NO_HOST, agents=20, max_num_seqs=2),
}


def requests_per_hour(simulator: Simulator, workload: Workload, setup: Setup, policy: str, seeds: range) -> float:
    """Return the mean throughput with this policy in host memory, or on the GPUs if there is no host memory."""
    setup = setup.changed({"host_policy" if setup.host_memory else "policy": POLICIES[policy]})
    results = simulator.run([simulator.scenario(workload, setup, seed) for seed in seeds])
    return mean(result.row.measures.requests_per_hour for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=6, help="measured, after a warm-up half as long (default: 6)")
    parser.add_argument("--seeds", type=int, default=5, help="how many to average over (default: 5)")
    arguments = parser.parse_args()
    if arguments.hours <= 0 or arguments.seeds < 1:
        parser.error("--hours and --seeds must be above 0")
    duration = 3600 * arguments.hours
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)

    _, held_out = kvsim.load("claude-code").split()
    workload = Workload(held_out)
    simulator = Simulator(WorkOptions(compile=True))
    ratios = []
    print(f"{'simulated requests an hour':32}", *(f"{name:>24}" for name in POLICIES), f"{'ratio':>8}")
    for label, setup in SETUPS.items():
        timed = replace(setup, duration=duration, warmup_seconds=duration / 2)
        served = {name: requests_per_hour(simulator, workload, timed, name, seeds) for name in POLICIES}
        ratios.append(served["adaptive"] / max(served[name] for name in RIVALS))
        print(f"{label:32}", *(f"{rate:24,.0f}" for rate in served.values()), f"{ratios[-1]:8.3f}", flush=True)
    print(f"adaptive served {min(ratios):.3f} to {max(ratios):.3f} times as many requests as the better of the others.")


if __name__ == "__main__":
    main()
