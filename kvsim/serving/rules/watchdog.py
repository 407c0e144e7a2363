"""Stops a router or an admission rule that is stuck in an endless loop, so that the user is shown the line."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from kvsim.policy._gateway import ContractError
from kvsim.policy._rule_caller import RuleCaller

MAX_SECONDS_PER_CALL = 10.0
_CHECKS_PER_LIMIT = 20


@contextmanager
def stopping_endless_calls(callers: Sequence[RuleCaller]) -> Iterator[None]:
    """Raise a `ContractError` inside any call of a rule that takes more than `MAX_SECONDS_PER_CALL`.

    The limit is on processor time, so a rule may pause in a debugger for longer. The check is driven by a timer's
    signal. Python handles signals only in the main thread, so in any other thread there is no limit.
    """
    if not callers or threading.current_thread() is not threading.main_thread():
        yield
        return

    last_num_calls = -1
    last_progress_time = time.process_time()

    def check_progress(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last_num_calls, last_progress_time
        num_calls = sum(caller.num_calls for caller in callers)
        in_same_call = num_calls == last_num_calls and any(caller.running for caller in callers)
        if not in_same_call:
            last_num_calls = num_calls
            last_progress_time = time.process_time()
        elif time.process_time() - last_progress_time > MAX_SECONDS_PER_CALL:
            raise ContractError(f"one call has run for {MAX_SECONDS_PER_CALL:g} s without an answer")

    interval = MAX_SECONDS_PER_CALL / _CHECKS_PER_LIMIT
    previous_handler = signal.signal(signal.SIGVTALRM, check_progress)
    previous_timer = signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *previous_timer)
        signal.signal(signal.SIGVTALRM, previous_handler)
