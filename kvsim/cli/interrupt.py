"""Makes Ctrl-C end the program even while a library is deep in C, where Python cannot raise."""

import os
import signal
import threading
import time

STATUS = 130
_GRACE_SECONDS = 0.7
_SHOW_CURSOR = b"\x1b[?25h"
_watching = threading.Event()


def finish_after_ctrl_c() -> None:
    """For a command that reports what it has found so far. A second Ctrl-C ends it at once."""

    def interrupt(*_: object) -> None:
        # A wrapper such as `timeout` passes one Ctrl-C on twice.
        until = time.monotonic() + _GRACE_SECONDS
        signal.signal(signal.SIGINT, lambda *_: time.monotonic() < until or os._exit(STATUS))
        raise KeyboardInterrupt

    if _watching.is_set():
        signal.signal(signal.SIGINT, interrupt)


def watch_for_ctrl_c() -> None:
    """The ordinary KeyboardInterrupt gets a moment to clean up first."""
    if os.name != "posix":
        return
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def watch() -> None:
        while signal.SIGINT not in os.read(signals, 64):
            pass
        time.sleep(_GRACE_SECONDS)
        # A debugger takes Ctrl-C for its own purposes.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            os.write(2, _SHOW_CURSOR * os.isatty(2) + b"\nStopped.\n")
            os._exit(STATUS)

    threading.Thread(target=watch, daemon=True).start()
    _watching.set()
