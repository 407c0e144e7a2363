"""Adds the plug-in's counters to vLLM's `/metrics`.

vLLM finds this module through an entry point, and loads it in the API server of every server beside which kvsim is
installed. So it relies on as little of vLLM as it can, and does nothing unless the plug-in is set up.
"""

from functools import cache
from typing import Any

from prometheus_client import Counter
from vllm.v1.metrics.loggers import StatLoggerBase

from kvsim.vllm import CONFIG_KEY
from kvsim.vllm.counters import HELP, Metric


@cache
def _prometheus_counter(metric: Metric) -> Counter:
    """Return the process's one counter of this name, which all engines share."""
    return Counter(metric.value, HELP[metric], ["model_name", "engine"])


class StatLogger(StatLoggerBase):
    """Takes one engine's counts out of the statistics that its scheduler sends, and gives them to Prometheus."""

    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self._counters = {}
        if isinstance(vllm_config.additional_config, dict) and CONFIG_KEY in vllm_config.additional_config:
            labels = (vllm_config.model_config.served_model_name, engine_index)
            self._counters = {metric.value: _prometheus_counter(metric).labels(*labels) for metric in Metric}

    def record(self, scheduler_stats: Any, *other_stats: object, **keywords: object) -> None:
        if scheduler_stats is None:
            return
        # `PluginScheduler.make_stats` says why they are in this field. vLLM's loggers run later, and never see them.
        for name, counter in self._counters.items():
            if increase := scheduler_stats.num_kv_fetch_reqs_by_stage.pop(name, 0):
                counter.inc(increase)

    def log_engine_initialized(self) -> None:
        pass
