"""Refuses to size a service from a trace that is too small to represent its traffic."""

from kvsim.errors import KvsimError
from kvsim.trace.trace import Trace

# With this many, a p90 rests on ten requests.
FEWEST_REQUESTS = 100
# With fewer, one session could be most of the work that the simulated agents draw.
FEWEST_SESSIONS = 3


def check_evidence(trace: Trace, command: str, plays_sessions: bool = True) -> None:
    """Raise KvsimError if the trace has too few requests or, where agents will play its sessions, too few sessions."""
    has_enough_sessions = trace.sessions >= FEWEST_SESSIONS or not plays_sessions
    if len(trace) >= FEWEST_REQUESTS and has_enough_sessions:
        return
    needed = f"{FEWEST_REQUESTS} requests"
    if plays_sessions:
        needed += f" in {FEWEST_SESSIONS} sessions"
    raise KvsimError(
        f"{command} needs at least {needed} to size a service, and {trace.label} has {len(trace):,} in "
        f"{trace.sessions:,}. Capture more of your traffic (several files or folders are read as one trace), or use "
        "a public trace such as claude-code instead. `kvsim simulate` accepts a trace of any size"
    )
