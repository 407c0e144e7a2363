"""`kvsim.diagnose`, and its result."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.analysis.curve import HitCurve, hit_curve
from kvsim.api.command import Output, command
from kvsim.api.frames import frame_of, keeping_the_result, warn
from kvsim.api.load import Sources, as_trace
from kvsim.diagnosis.findings import DiagnosisFindings, diagnose_all, diagnosed_scenario
from kvsim.errors import KvsimError
from kvsim.groups import DiagnosedSetup
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import LoadOptions, PriceOptions, ReplayOptions, TargetOptions, WorkOptions
from kvsim.specs import unknown

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


def _table(key: str, about: str) -> property:
    return property(lambda self: frame_of(self.findings[key], self.findings["meta"]), doc=about)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """`findings` is what `kvsim diagnose --json` prints. The DataFrames are views of it."""

    findings: dict[str, Any]
    _scenario: ReplayScenario
    _found: DiagnosisFindings

    levers = _table("levers", "What each change would save, largest first.")
    gaps = _table("gaps", "Recomputed tokens by the idle gap before them.")
    sessions = _table("sessions", "The sessions that cost most.")
    ranges = _table("ranges", "Which regime holds at which sizes; empty if a capacity was given.")
    ages = _table("ages", "The share of evicted blocks, and of idle gaps, no older than each age.")
    occupancy = _table("occupancy", "Peak cached and pinned blocks over time.")

    @property
    def regime(self) -> str:
        return self._found.regime

    @property
    def computed_tokens(self) -> int:
        return self._found.measures.computed_tokens

    @property
    def causes(self) -> "pandas.DataFrame":
        whole = max(self.computed_tokens, 1)
        rows = [{"cause": name, "tokens": n, "share": n / whole} for name, n in self._found.causes.items()]
        return frame_of(rows, self.findings["meta"])

    @property
    def limit(self) -> str | None:
        """What limits the simulated service; None without `gpu` or `timing`."""
        return self._found.serving.limit if self._found.serving else None

    @property
    def serving_levers(self) -> "pandas.DataFrame":
        """What each change to the service would gain, largest first; empty without `gpu` or `timing`."""
        serving = self.findings.get("serving")
        return frame_of(serving["levers"], serving["meta"]) if serving else frame_of([], {})

    @property
    def steps(self) -> "pandas.DataFrame":
        """The changes that together keep `ttft` and `tpot`, in their order; empty without either."""
        serving = self.findings.get("serving", {})
        return frame_of(serving["remedy"]["steps"], serving["meta"]) if "remedy" in serving else frame_of([], {})

    @property
    def loads(self) -> "pandas.DataFrame":
        """Throughput and TTFT at each simulated load; empty without `gpu` or `timing`."""
        serving = self.findings.get("serving")
        return frame_of(serving["load"]["points"], serving["meta"]) if serving else frame_of([], {})

    @cached_property
    def _hit_curve(self) -> HitCurve:
        return hit_curve(self._scenario)

    @property
    def curve(self) -> "pandas.DataFrame":
        return frame_of(map(to_dict, self._hit_curve.curve), self.findings["meta"])

    def plot(self, path: str | Path | None = None, of: str = "curve") -> "Figure":
        """One of the page's plots: curve, ages, occupancy, or with a GPU throughput or ttft. A path saves it."""
        from kvsim.report import figure as style
        from kvsim.report.page import drawings
        from kvsim.text import one_line

        if of not in (named := drawings(self._found, self._hit_curve)):
            raise KvsimError(unknown("plot", of, named))
        with inputs_protected(self.findings["meta"].get("sources", ())), style.figure() as (made, (axes,)):
            named[of](axes)
            axes.set_title(one_line(self._found.meta.trace) + ", simulated" * (of in ("throughput", "ttft")))
            if path:
                style.save(made, path)
        return made

    def to_html(self, path: str | Path) -> None:
        from kvsim.report.page import write_page

        with inputs_protected(self.findings["meta"].get("sources", ())):
            write_page(self._found, self._hit_curve, path)

    def _repr_html_(self) -> str:
        from kvsim.report.page import render

        return render(self._found, self._hit_curve, whole_page=False)

    def __repr__(self) -> str:
        return f"<Diagnosis of {self._found.meta.trace}: {f'limited by {self.limit}' if self.limit else self.regime}>"


@command
def diagnose(
    trace: Sources = None,
    capacity: float | str | None = None,
    ttl: float | None = None,
    *,
    html: Output = None,
    prices: str | Path | None = None,
    costs: PriceOptions,
    target: TargetOptions,
    setup: DiagnosedSetup,
    rules: ReplayOptions,
    loading: LoadOptions,
    work: WorkOptions,
) -> Diagnosis:
    """`kvsim diagnose` as an object that renders in a notebook.

    It has `regime`, `computed_tokens`, `plot()`, `to_html(path)`, and the DataFrames `causes`, `levers`, `ranges`,
    `gaps`, `sessions`, `ages`, `occupancy` and `curve`. It takes one value of each setting of `kvsim.simulate`.
    With `gpu` or `timing`, it also has `limit`, `serving_levers`, `loads`, `steps` and `findings["serving"]`:

        kvsim.diagnose("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=16)
    """
    scenario = diagnosed_scenario(as_trace(trace, loading), rules, setup)
    found = diagnose_all(scenario, ttl, setup, work, costs, target, prices)
    warn(found.warnings)
    diagnosis = Diagnosis(to_dict(found), scenario, found)
    if html:
        with keeping_the_result():
            diagnosis.to_html(html)
    return diagnosis
