"""Checks that a candidate which says what it was trained on is judged on other sessions.

Sessions are recognised by their requests, since a split, a conversion or new start times change their numbers.
"""

import re
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvsim.errors import PolicyError
from kvsim.ingest.load import load_trace
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import PolicyFactory, describe
from kvsim.settings import LoadOptions
from kvsim.trace.trace import Trace

# Two unrelated requests can have the same input and output lengths by chance. This many in a row do not.
_REQUESTS_IN_A_ROW = 3
# Other names, such as "7" or "trace_0001", recur in unrelated logs.
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a candidate declares that it was trained on, and how far that overlaps the trace that it is judged on."""

    label: str
    num_sessions: int
    num_shared_sessions: int


def declared_training(candidate: PolicyFactory, test: Trace) -> Training | None:
    """Load the trace in the candidate's `trained_on` and compare it with `test`. Return None if it declares none."""
    # A file that the candidate read and kept in this process would be hidden from the check for side files.
    return run_isolated([candidate], lambda: _read_training(candidate, test))


def _read_training(candidate: PolicyFactory, test: Trace) -> Training | None:
    instance = candidate.make()
    try:
        declared = getattr(instance, "trained_on", None)
        if declared is None:
            return None
        if callable(declared):
            declared = declared()
        sources = declared if isinstance(declared, list | tuple) else [declared]
        if not sources:
            raise ValueError("it is empty")
        traces = [load_trace((source,), LoadOptions()) for source in sources]
    except Exception as error:
        subject = f"{candidate.contract.noun} {candidate.name}"
        raise PolicyError(f"{subject}: its trained_on cannot be read as a trace: {describe(error)}") from error
    return Training(
        label=" and ".join(dict.fromkeys(trace.label for trace in traces)),
        num_sessions=sum(trace.sessions for trace in traces),
        num_shared_sessions=len(set().union(*(shared_sessions(trace, test) for trace in traces))),
    )


def shared_sessions(training: Trace, test: Trace) -> set[int]:
    """Return the sessions of `test` that `training` also holds, whole or in part."""
    shared = _with_the_same_uuid(training, test)
    for grouping in (_consecutive_in_an_agent, _consecutive_in_the_files):
        test_groups = grouping(test)
        is_known = _is_among(_lengths(test, test_groups), _lengths(training, grouping(training)))
        shared.update(test.session[test_groups[is_known]].ravel().tolist())
    if training.origin.inputs.get("sources") == test.origin.inputs.get("sources"):
        # In two parts of the same files, even a lone request is known by its place.
        is_known = _is_among(_places_and_lengths(test), _places_and_lengths(training))
        shared.update(test.session[is_known].tolist())
    return shared


def _with_the_same_uuid(training: Trace, test: Trace) -> set[int]:
    """Return the sessions of `test` that have the UUID of a training session. A cut by date leaves such halves."""
    uuids = {match[0] for name in training.session_names if (match := _UUID.search(name))}
    matches = map(_UUID.search, test.session_names)
    return {session for session, match in enumerate(matches) if match and match[0] in uuids}


def _consecutive_in_an_agent(trace: Trace) -> np.ndarray:
    """Return a row of request numbers for every few requests that one agent made in a row."""
    groups = _windows(np.argsort(trace.agent, kind="stable"))
    return np.asarray(groups[trace.agent[groups[:, 0]] == trace.agent[groups[:, -1]]])


def _consecutive_in_the_files(trace: Trace) -> np.ndarray:
    """Return a row of request numbers for every few requests that follow each other in the files."""
    return _windows(np.argsort(trace.input_order, kind="stable"))


def _windows(requests: np.ndarray) -> np.ndarray:
    if len(requests) < _REQUESTS_IN_A_ROW:
        return np.empty((0, _REQUESTS_IN_A_ROW), np.int64)
    return sliding_window_view(requests, _REQUESTS_IN_A_ROW)


def _lengths(trace: Trace, groups: np.ndarray) -> np.ndarray:
    """Return a row for each group of requests, with their input and output lengths."""
    return np.hstack([trace.input_tokens[groups], trace.output_tokens[groups]])


def _places_and_lengths(trace: Trace) -> np.ndarray:
    return np.column_stack([trace.input_order, trace.input_tokens, trace.output_tokens])


def _is_among(rows: np.ndarray, known_rows: np.ndarray) -> np.ndarray:
    """Return, for each row of a table of whole numbers, whether another table has the same row."""

    def as_values(table: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(table, np.int64).view(f"V{8 * table.shape[1]}").ravel()

    return np.isin(as_values(rows), as_values(known_rows))
