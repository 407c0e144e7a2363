"""Reads the files that hold no benchmarks as logs of requests, and checks that they have what a fit needs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.calibration.benchmarks.reading import OtherFile
from kvsim.errors import KvsimError
from kvsim.ingest.detect import NotATrace
from kvsim.ingest.load import load_trace
from kvsim.settings import LoadOptions
from kvsim.trace.trace import Trace

# With fewer timed requests, the third that is held out would say nothing.
_MIN_TIMED_REQUESTS = 12


@dataclass(frozen=True, kw_only=True)
class LogFiles:
    """The logs among some files."""

    traces: dict[str, Trace]
    """By the name of the file."""
    passed_over: list[str]
    """For each file of a folder that is no usable log, its name and the reason."""


def read_logs(files: Sequence[OtherFile], loading: LoadOptions) -> LogFiles:
    """Read each file as a log of its own. Raise if one that the user named is no usable log."""
    traces = {}
    passed_over = []
    for file in files:
        try:
            traces[file.name] = _read_log(file, loading)
        except KvsimError as error:
            if file.named_by_user:
                raise
            passed_over.append(str(error))
    return LogFiles(traces=traces, passed_over=passed_over)


def _read_log(file: OtherFile, loading: LoadOptions) -> Trace:
    """Return a file's requests. Raise if it is no log, or if its times cannot show how long the server's steps took."""
    if not os.path.isfile(file.name):
        raise KvsimError(f"{file.reason}. A log of requests must be a file of its own, outside any archive or pipe")
    try:
        trace = load_trace((file.name,), loading)
    except NotATrace as error:
        raise KvsimError(f"{file.reason}. Nor can it be read as a log of requests: {error}") from None

    num_timed = np.count_nonzero((trace.ttft > 0) | (trace.duration > 0))
    if num_timed < _MIN_TIMED_REQUESTS:
        raise KvsimError(
            f"{file.name} has a TTFT or a latency for {num_timed:,} of its requests, and a calibration needs "
            f"{_MIN_TIMED_REQUESTS}. In a table, name their columns with --column ttft=NAME,duration=NAME"
        )
    if trace.origin.own_clock:
        raise KvsimError(f"{file.name}: its sessions share no clock, so it does not show what the server did at once")
    if trace.lacks_output_lengths:
        raise KvsimError(f"{file.name} lacks the output lengths of most requests, so their steps cannot be counted")
    models = sorted({trace.model_names[number] for number in np.unique(trace.model)} - {""})
    if len(models) > 1:
        raise KvsimError(
            f"{file.name} has requests to {len(models)} models ({', '.join(models[:3])}), and step times are for one "
            "server: keep only that server's requests in the file"
        )
    return trace
