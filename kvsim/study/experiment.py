"""What an experiment is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from kvsim.trace.arrange import arrange
from kvsim.trace.trace import Trace

Row = TypeVar("Row")
# The published study replayed this many sessions, in blocks of this many tokens.
STUDY_SESSIONS = 40
STUDY_BLOCK_SIZE = 64


@dataclass(frozen=True)
class StudyTrace:
    """A data set's name and its trace, and how many processes an experiment may use."""

    name: str
    trace: Trace
    jobs: int | None = None

    @cached_property
    def scopes(self) -> dict[str, Trace]:
        """Return the parts of the trace to replay, by name.

        If each session has a clock of its own, they are the first 40 sessions, as in the published study, and all
        sessions. A trace whose sessions share one clock is only replayed whole.
        """
        if not self.trace.origin.own_clock:
            return {"whole trace": self.trace}
        return {f"{STUDY_SESSIONS} sessions": arrange(self.trace, STUDY_SESSIONS), "all sessions": self.trace}


@dataclass(frozen=True, kw_only=True)
class ExperimentResult(Generic[Row]):
    """The text and the tables of an experiment's page. Every row of a table is a dataclass.

    Attributes:
        question: What the experiment asks. It opens the page.
        findings: The answer, in short paragraphs.
        method: How the answer was found, in paragraphs.
        rows: The main table, which becomes the experiment's CSV file and its plot.
        more_tables: Further tables, each by the name of its CSV file.
        uses_start_times: Whether the result depends on when sessions start. If so, the page says when they do.
    """

    question: str
    findings: list[str]
    method: list[str]
    rows: list[Row]
    more_tables: Mapping[str, Sequence[object]] = field(default_factory=dict)
    uses_start_times: bool = True
