"""`plan`: the cheapest deployment that keeps a latency target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import PlanArguments
from kvsim.api.frames import frame_of
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.planning.planner import make_plan
from kvsim.planning.result import PlanFindings
from kvsim.report.plan import answer
from kvsim.sweeps.run import cluster_simulator

if TYPE_CHECKING:
    from pandas import DataFrame

    from kvsim.api.aliases import Sources


@dataclass(frozen=True, repr=False, kw_only=True)
class PlanReport(PlanFindings):
    """The result of `kvsim.plan`, with the fields of `kvsim plan --json`. A notebook shows it as the report's page."""

    def to_dict(self) -> dict[str, object]:
        """Return what `kvsim plan --json` prints."""
        return to_dict(self)

    def to_frame(self) -> DataFrame:
        """Return a DataFrame with a row for each plan."""
        return frame_of(map(to_dict, self.plans), to_dict(self.meta))

    def to_html(self, path: str | Path) -> None:
        """Write the report as a self-contained web page."""
        from kvsim.report.plan_page import write_page

        with inputs_protected(self.meta.inputs.get("sources", ())):
            write_page(self, path)

    def _repr_html_(self) -> str:
        from kvsim.report.plan_page import render

        return render(self, whole_page=False)

    def __repr__(self) -> str:
        return " ".join(answer(self))


def answer_plan(
    source: Sources, arguments: PlanArguments, *, before_search: Callable[[], None] | None = None
) -> Answer[PlanReport]:
    """Search for the cheapest deployments.

    `before_search` is called once the trace is read and any cluster is connected. From then on, a KeyboardInterrupt
    gives the best plans so far.
    """
    trace = as_trace(source, arguments.loading)
    with cluster_simulator(arguments.scheduler) as player:
        if before_search:
            before_search()
        findings = make_plan(
            trace,
            arguments.shortlist,
            arguments.pinned,
            arguments.latency,
            arguments.planning,
            arguments.gpu_price,
            arguments.prices,
            arguments.work,
            player,
        )
    report = PlanReport(**vars(findings))

    def write_html() -> None:
        if arguments.html:
            report.to_html(arguments.html)

    return Answer(result=report, document=report, warnings=report.meta.warnings, writers=[write_html])


@public_function(PlanArguments)
def plan(trace: Sources = None, *, arguments: PlanArguments) -> PlanReport:
    """Find the cheapest deployments that keep a latency target.

    The result has `plans`, `to_frame()`, `to_dict()` and `to_html(path)`. Any setting of `kvsim.simulate` that is given
    here is fixed, and not searched. `gpu_price` may be a dict by GPU, and `scheduler` a Dask Client.

        kvsim.plan("claude-code", model="minimax-m2.5", gpu=["h200", "b200"], developers=200, ttft=5).plans[0].flags
    """
    return deliver(answer_plan(trace, arguments))
