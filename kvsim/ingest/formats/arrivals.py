"""Works out when calls were sent, for logs that say only when they ended."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping

from kvsim.ingest.formats.calls import Call
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN

# A session, and an agent in it.
Owner = tuple[Hashable, Hashable]


def start_at_last_input(calls: Iterable[Call], input_times: Mapping[Owner, Iterable[int]]) -> None:
    """Move each call's `arrival` from its end to its agent's last input, and set its duration.

    An input is a user's message or a tool's result. A call that already has a duration is left as it is.
    """
    sorted_inputs = {owner: sorted(times) for owner, times in input_times.items()}
    previous_end: dict[Owner, int] = {}
    for call in sorted(calls, key=_end_of):
        owner = call.session, call.agent
        end = _end_of(call)
        if call.duration == UNKNOWN:
            inputs = sorted_inputs.get(owner, [])
            # No call starts before its agent's previous one has ended.
            if num_earlier_inputs := bisect_left(inputs, end):
                call.arrival = max(inputs[num_earlier_inputs - 1], previous_end.get(owner, 0))
            else:
                call.arrival = previous_end.get(owner, end)
            call.duration = end - call.arrival
        previous_end[owner] = end


def _end_of(call: Call) -> int:
    return call.arrival + max(call.duration, 0)


def estimated_start(end: int, output_tokens: int, not_before: int) -> int:
    """Return when a call that no input led to was sent, going by the time that its output takes to generate."""
    return min(max(end - output_tokens * TIME_PER_OUTPUT_TOKEN, not_before), end)
