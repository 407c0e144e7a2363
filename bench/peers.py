"""The peers, fed the same requests as kvsim."""

import subprocess
import time
from collections.abc import Callable
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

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
        self._loaded: dict[tuple[str, int], Any] = {}

    def kvcache_simulator(self, policy: str, capacity: int) -> tuple[int, float]:
        """Hit blocks after the warm-up, and the seconds of one replay."""
        # Its loading takes ten times as long as a replay, so one process serves all the rounds of a measurement.
        if (policy, capacity) not in self._loaded:
            self.close()
            self._loaded[policy, capacity] = self._start(policy, capacity)
        process = self._loaded[policy, capacity]
        process.stdin.write(b"\n")
        hits, seconds = process.stdout.readline().split()
        return int(hits), float(seconds)

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].communicate()

    def _start(self, policy: str, capacity: int) -> subprocess.Popen[bytes]:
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
        return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @cached_property
    def _references(self) -> Path:
        records = np.zeros(self.blocks, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
        records["id"], records["size"], records["next"] = np.fromfile(self.folder / "ids", np.uint32), 1, -1
        records.tofile(file := self.folder / "oracle.bin")
        return file

    def libcachesim(self, capacity: int) -> float:
        """Seconds for its LRU over the same block references, which it reads from a memory-mapped file."""
        import libcachesim

        reader = libcachesim.TraceReader(str(self._references), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
        # Its default table of 2^24 slots would not fit the processor's caches.
        cache = libcachesim.LRU(capacity, hashpower=capacity.bit_length() + 1)
        started = time.perf_counter()
        miss_ratio, _ = cache.process_trace(reader)
        seconds = time.perf_counter() - started
        assert 0 < miss_ratio < 1
        return seconds

    def timers(self, policy: str, capacity: int, both: bool = False) -> dict[str, Callable[[], float]]:
        """For kvcache-simulator, or for `both` peers, what replays once and returns the seconds."""
        timers = {"kvcache-simulator": lambda: self.kvcache_simulator(policy, capacity)[1]}
        return timers | {"libcachesim": lambda: self.libcachesim(capacity)} if both else timers
