"""`kvsim.plan`, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.api.command import Output, command
from kvsim.api.frames import frame_of, keeping_the_result, warn
from kvsim.api.load import Sources, as_trace
from kvsim.groups import PinnedSetup
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.planning.costs import GpuPrices
from kvsim.planning.planner import make_plan
from kvsim.planning.result import PlanFindings
from kvsim.report.plan import answer
from kvsim.settings import LoadOptions, PlanOptions, Shortlist, TargetOptions, WorkOptions
from kvsim.sweeps.run import player_on

if TYPE_CHECKING:
    import pandas
    from distributed import Client


@dataclass(frozen=True, repr=False)
class PlanReport(PlanFindings):
    """Its attributes are the JSON's fields. In a notebook it shows the page."""

    def to_dict(self) -> dict[str, object]:
        """What `kvsim plan --json` prints."""
        return to_dict(self)

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each plan."""
        return frame_of(map(to_dict, self.plans), to_dict(self.meta))

    def to_html(self, path: str | Path) -> None:
        from kvsim.report.plan_page import write_page

        with inputs_protected(self.meta.inputs.get("sources", ())):
            write_page(self, path)

    def _repr_html_(self) -> str:
        from kvsim.report.plan_page import render

        return render(self, whole_page=False)

    def __repr__(self) -> str:
        return " ".join(answer(self))


@command
def plan(
    trace: Sources = None,
    *,
    gpu_price: GpuPrices = None,
    prices: str | Path | None = None,
    scheduler: "Client | str | None" = None,
    html: Output = None,
    shortlist: list[Shortlist],
    target: TargetOptions,
    wishes: PlanOptions,
    pinned: PinnedSetup,
    loading: LoadOptions,
    work: WorkOptions,
) -> PlanReport:
    """`kvsim plan`, as an object with `plans`, `to_frame()`, `to_dict()` and `to_html(path)`.

    Any setting of `kvsim.simulate` pins it. `gpu_price` may be a dict, and `scheduler` a Dask Client:

        kvsim.plan("claude-code", model="minimax-m2.5", gpu=["h200", "b200"], developers=200, ttft=5).plans[0].flags
    """
    with player_on(scheduler) as player:
        found = make_plan(as_trace(trace, loading), shortlist, pinned, target, wishes, gpu_price, prices, work, player)
    warn(found.meta.warnings)
    report = PlanReport(**vars(found))
    if html:
        with keeping_the_result():
            report.to_html(html)
    return report
