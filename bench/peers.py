"""The peers, fed the same requests as kvsim."""

import subprocess
import time
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from kvsim.trace.trace import Trace


@cache
def _timer(folder: Path) -> Path:
    """Built with the flags that the peer uses for itself."""
    source = files("kvcache_sim.resources") / "kv-cache-lab-native-sim.cc"
    timer = Path(__file__).with_name("peer_timer.cc")
    subprocess.run(["c++", "-std=c++17", "-O3", f'-DPEER_SOURCE="{source}"', timer, "-o", folder / "timer"], check=True)
    return folder / "timer"


class Peers:
    """Each block weighs one token, so the peer's hit tokens are hit blocks."""

    def __init__(self, trace: Trace, folder: Path) -> None:
        self.trace, self.folder = trace, folder / f"{trace.origin.name}-{trace.sessions}"
        self.folder.mkdir()
        # kvcache-simulator gives up unless its cache fills during a warm-up. It still replays every request.
        self.warmup = len(trace) // 2
        ids = np.concatenate([ids.astype(np.uint32) for ids in trace.chains.block_ids()])
        ids.tofile(self.folder / "ids")
        np.ones(len(ids), np.uint16).tofile(self.folder / "tokens")
        np.cumsum(trace.chains.length).astype(np.uint32).tofile(self.folder / "ends")
        self.blocks = len(ids)
        self.measured: dict[tuple[str, int], tuple[int, float]] = {}

    def kvcache_simulator(self, policy: str, capacity: int, rounds: int = 3) -> tuple[int, float]:
        """Hit blocks after the warm-up, and the best time."""
        if (policy, capacity) not in self.measured:
            options = {
                "policy": policy,
                "capacity": capacity,
                "ids": self.folder / "ids",
                "tokens": self.folder / "tokens",
                "request-ends": self.folder / "ends",
                "request-count": len(self.trace),
                "total-blocks": self.blocks,
                "warmup-requests": self.warmup,
            }
            command = [str(_timer(self.folder.parent))]
            command += [part for name, value in options.items() for part in (f"--{name}", str(value))]
            answers = [subprocess.check_output(command).split() for _ in range(rounds)]
            self.measured[policy, capacity] = (int(answers[0][0]), min(float(seconds) for _, seconds in answers))
        return self.measured[policy, capacity]

    def libcachesim(self, capacity: int) -> float:
        """Seconds for its LRU over the same block references, which it reads from a memory-mapped file."""
        import libcachesim

        if ("libcachesim", capacity) not in self.measured:
            records = np.zeros(self.blocks, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
            records["id"], records["size"], records["next"] = np.fromfile(self.folder / "ids", np.uint32), 1, -1
            records.tofile(file := self.folder / "oracle.bin")
            seconds = []
            for _ in range(3):
                reader = libcachesim.TraceReader(str(file), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
                # Its default table of 2^24 slots would not fit the processor's caches.
                cache = libcachesim.LRU(capacity, hashpower=capacity.bit_length() + 1)
                started = time.perf_counter()
                miss_ratio, _ = cache.process_trace(reader)
                seconds.append(time.perf_counter() - started)
                assert 0 < miss_ratio < 1
            self.measured["libcachesim", capacity] = 0, min(seconds)
        return self.measured["libcachesim", capacity][1]

    def faster_lru(self, capacity: int) -> tuple[str, float]:
        seconds = {
            "kvcache-simulator": self.kvcache_simulator("lru", capacity)[1],
            "libcachesim": self.libcachesim(capacity),
        }
        return min(seconds.items(), key=lambda item: item[1])
