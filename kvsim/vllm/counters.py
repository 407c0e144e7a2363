"""What the plug-in counts. `metrics.py` adds the counts to vLLM's `/metrics`."""

import logging
from enum import StrEnum

# vLLM sets up handlers only for loggers under its own name.
logger = logging.getLogger("vllm.kvsim")


class Metric(StrEnum):
    """The name of a Prometheus counter."""

    REQUESTS = "kvsim:requests"
    EVICTED_BLOCKS = "kvsim:evicted_blocks"
    HOST_EVICTED_CHUNKS = "kvsim:host_evicted_chunks"
    MISMATCHED_HITS = "kvsim:mismatched_hits"
    POLICY_FAILURES = "kvsim:policy_failures"
    ADMISSION_FAILURES = "kvsim:admission_failures"
    INTERNAL_FAILURES = "kvsim:internal_failures"
    RECORDED_REQUESTS = "kvsim:recorded_requests"
    UNRECORDED_REQUESTS = "kvsim:unrecorded_requests"


HELP = {
    Metric.REQUESTS: "Requests that kvsim's plug-in has seen.",
    Metric.EVICTED_BLOCKS: "GPU blocks that the eviction policy chose to evict.",
    Metric.HOST_EVICTED_CHUNKS: "Chunks of the host tier that its eviction policy chose to evict.",
    Metric.MISMATCHED_HITS: "Admissions at which vLLM hit more or fewer blocks than the policy believed were cached.",
    Metric.POLICY_FAILURES: "Eviction policies that failed, and were replaced by LRU.",
    Metric.ADMISSION_FAILURES: "Admission rules that failed, and were replaced by the order of arrival.",
    Metric.INTERNAL_FAILURES: "Errors in the plug-in itself, after which vLLM carried on without it.",
    Metric.RECORDED_REQUESTS: "Requests that were written to the trace.",
    Metric.UNRECORDED_REQUESTS: "Requests that the trace lacks, because its disk was full or too slow.",
}


class Counters:
    """The counts of one engine since it started."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(Metric, 0)
        self.reported = self.totals.copy()

    def take_increases(self) -> dict[str, int]:
        """Return by how much each counter has grown since the last call, leaving out those that have not."""
        earlier = self.reported
        self.reported = self.totals.copy()
        return {
            metric.value: total - earlier[metric] for metric, total in self.reported.items() if total > earlier[metric]
        }
