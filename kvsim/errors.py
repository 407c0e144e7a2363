"""The errors that a user can cause. The command line prints them without a traceback."""


class KvsimError(Exception):
    """A mistake in a trace, an option or a policy, described so that the user can mend it."""


class TraceError(KvsimError):
    """A trace cannot be read, or could be misread."""


class PolicyError(KvsimError):
    """A policy cannot be loaded, or broke its contract."""


class BeladyViolation(KvsimError):
    """A policy hit more blocks than Belady, so the replay cannot be trusted."""


def without_causes(error: BaseException) -> BaseException:
    """Return the error, cut off from those that led to it, so that it can be sent to another process.

    Once Dask is imported, an exception is pickled with its causes, and those may hold objects that cannot be pickled.
    """
    error.__cause__ = error.__context__ = None
    return error
