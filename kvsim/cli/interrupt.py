"""Makes Ctrl-C end the program even while a library is busy in C, where Python cannot raise KeyboardInterrupt."""

import os
import signal
import threading
import time

# What a shell reports for a program that Ctrl-C ended.
EXIT_STATUS = 130

# How long the ordinary KeyboardInterrupt has to clean up and exit.
_GRACE_SECONDS = 0.7
# A progress bar hides the cursor, and a forced exit would leave it hidden.
_SHOW_CURSOR = b"\x1b[?25h"
_STDERR = 2

_watching = threading.Event()


def watch_for_ctrl_c() -> None:
    """Start a thread that ends the process if it is still there shortly after Ctrl-C."""
    if os.name != "posix":
        return
    # Python writes the number of each signal to this pipe at once, even if its handler has to wait.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    threading.Thread(target=_exit_after_ctrl_c, args=(read_end,), daemon=True).start()
    _watching.set()


def _exit_after_ctrl_c(signal_pipe: int) -> None:
    while signal.SIGINT not in os.read(signal_pipe, 64):
        pass
    time.sleep(_GRACE_SECONDS)
    # With another handler in place, a debugger or `finish_after_ctrl_c` has taken charge of Ctrl-C.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    if os.isatty(_STDERR):
        os.write(_STDERR, _SHOW_CURSOR)
    os.write(_STDERR, b"\nStopped.\n")
    os._exit(EXIT_STATUS)


def finish_after_ctrl_c() -> None:
    """Give the command time to report what it has found after Ctrl-C. A second Ctrl-C still ends it at once."""

    def on_first_ctrl_c(*_: object) -> None:
        # A wrapper such as `timeout` passes one Ctrl-C on twice, so a repeat that comes at once is ignored.
        ignore_until = time.monotonic() + _GRACE_SECONDS

        def on_second_ctrl_c(*_: object) -> None:
            if time.monotonic() >= ignore_until:
                os._exit(EXIT_STATUS)

        signal.signal(signal.SIGINT, on_second_ctrl_c)
        raise KeyboardInterrupt

    if _watching.is_set():
        signal.signal(signal.SIGINT, on_first_ctrl_c)
