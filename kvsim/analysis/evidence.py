"""The least that a log must hold before it is used to say what to buy."""

from kvsim.errors import KvsimError
from kvsim.trace.trace import Trace

# A p90 then rests on ten requests, and no one session is most of the work that agents draw.
FEWEST_REQUESTS, FEWEST_SESSIONS = 100, 3


def check_evidence(trace: Trace, command: str, plays_sessions: bool = True) -> None:
    if len(trace) < FEWEST_REQUESTS or (plays_sessions and trace.sessions < FEWEST_SESSIONS):
        sessions = f" in {FEWEST_SESSIONS} sessions" * plays_sessions
        raise KvsimError(
            f"{command} needs at least {FEWEST_REQUESTS} requests{sessions} to size a service, and {trace.label} has "
            f"{len(trace):,} in {trace.sessions:,}. Capture more of your traffic (several files or folders are read "
            "as one trace), or stand a public one in for it, such as claude-code. `kvsim simulate` takes any trace"
        )
