"""`diagnose`: what limits a service or a cache, and what to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.analysis.curve import HitCurve, hit_curve
from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import DiagnoseArguments
from kvsim.api.frames import frame_of
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.diagnosis.findings import DiagnosisFindings, diagnose_all, diagnosed_scenario
from kvsim.diagnosis.measured.verdicts import UNEXPLAINED
from kvsim.errors import KvsimError
from kvsim.ingest.scrapes import read_scrapes
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.replay.measures import ReplayScenario
from kvsim.specs import unknown_name_message
from kvsim.text import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from kvsim.api.aliases import Sources

_SIMULATED_PLOTS = ("throughput", "ttft")


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis:
    """The result of `kvsim.diagnose`. Each DataFrame is a view of a part of `findings`."""

    findings: dict[str, Any]
    """What `kvsim diagnose --json` prints."""
    _scenario: ReplayScenario
    _result: DiagnosisFindings

    @property
    def regime(self) -> str:
        """The name of the situation that the cache is in, which says what kind of change can help it."""
        return self._result.regime

    @property
    def computed_tokens(self) -> int:
        """The number of prompt tokens that missed the cache."""
        return self._result.measures.computed_tokens

    @property
    def causes(self) -> DataFrame:
        """The computed tokens, by the reason that they missed the cache."""
        total_tokens = max(self.computed_tokens, 1)
        rows = [
            {"cause": cause, "tokens": tokens, "share": tokens / total_tokens}
            for cause, tokens in self._result.causes.items()
        ]
        return frame_of(rows, self.findings["meta"])

    @property
    def levers(self) -> DataFrame:
        """What each change to the cache would save, largest first."""
        return self._table("levers")

    @property
    def gaps(self) -> DataFrame:
        """The recomputed tokens, by how long their session was idle before them."""
        return self._table("gaps")

    @property
    def sessions(self) -> DataFrame:
        """The sessions that cost most."""
        return self._table("sessions")

    @property
    def ranges(self) -> DataFrame:
        """Which regime holds at which cache sizes. It is empty if a capacity was given."""
        return self._table("ranges")

    @property
    def ages(self) -> DataFrame:
        """For each age, the share of evicted blocks and the share of idle gaps that were no older."""
        return self._table("ages")

    @property
    def occupancy(self) -> DataFrame:
        """The peak numbers of cached blocks and of pinned blocks over time."""
        return self._table("occupancy")

    @property
    def curve(self) -> DataFrame:
        """The hit rates of LRU and Belady by cache size."""
        return frame_of(map(to_dict, self._hit_curve.curve), self.findings["meta"])

    @property
    def limit(self) -> str | None:
        """What limits the simulated service. It is None without `gpu` or `timing`."""
        return self._result.serving.limit if self._result.serving else None

    @property
    def serving_levers(self) -> DataFrame:
        """What each change to the service would gain, largest first. It is empty without `gpu` or `timing`."""
        serving = self.findings.get("serving")
        return frame_of(serving["levers"], serving["meta"]) if serving else frame_of([], {})

    @property
    def steps(self) -> DataFrame:
        """The changes that together keep `ttft` and `tpot`, in order. It is empty if neither was given."""
        serving = self.findings.get("serving", {})
        return frame_of(serving["remedy"]["steps"], serving["meta"]) if "remedy" in serving else frame_of([], {})

    @property
    def loads(self) -> DataFrame:
        """Throughput and TTFT at each simulated load. It is empty without `gpu` or `timing`."""
        serving = self.findings.get("serving")
        return frame_of(serving["load"]["points"], serving["meta"]) if serving else frame_of([], {})

    @property
    def measured(self) -> DataFrame:
        """Each figure that the real server measured, beside the simulated one. It is empty if there is none."""
        return frame_of(self.findings.get("measured", {}).get("figures", []), self.findings["meta"])

    @property
    def short_sessions(self) -> DataFrame:
        """The sessions whose reported hits fall short of what their prompts allow."""
        return frame_of(self.findings.get("measured", {}).get("short_sessions", []), self.findings["meta"])

    def plot(self, path: str | Path | None = None, of: str = "curve") -> Figure:
        """Return one of the page's plots. A path also saves it.

        `of` is "curve", "ages" or "occupancy", or for a simulated service "throughput" or "ttft".
        """
        from kvsim.report import figure as style
        from kvsim.report.page import drawings

        draw_functions = drawings(self._result, self._hit_curve)
        if of not in draw_functions:
            raise KvsimError(unknown_name_message("plot", of, draw_functions))
        title = one_line(self._result.meta.trace)
        if of in _SIMULATED_PLOTS:
            title += ", simulated"
        with inputs_protected(self.findings["meta"].get("sources", ())), style.figure() as (figure, (axes,)):
            draw_functions[of](axes)
            axes.set_title(title)
            if path:
                style.save(figure, path)
        return figure

    def to_html(self, path: str | Path) -> None:
        """Write the report as a self-contained web page."""
        from kvsim.report.page import write_page

        with inputs_protected(self.findings["meta"].get("sources", ())):
            write_page(self._result, self._hit_curve, path)

    def _table(self, key: str) -> DataFrame:
        return frame_of(self.findings[key], self.findings["meta"])

    @cached_property
    def _hit_curve(self) -> HitCurve:
        return hit_curve(self._scenario)

    def _repr_html_(self) -> str:
        from kvsim.report.page import render

        return render(self._result, self._hit_curve, whole_page=False)

    def __repr__(self) -> str:
        verdict = f"limited by {self.limit}" if self.limit else self.regime
        if self.limit == UNEXPLAINED:
            verdict = self.limit
        return f"<Diagnosis of {self._result.meta.trace}: {verdict}>"


def _scrape_paths(metrics: str | Path | Sequence[str | Path]) -> Sequence[str | Path]:
    """Return the files of `metrics`. On the command line they are one string, with commas between them."""
    if isinstance(metrics, Path):
        return [metrics]
    return metrics.split(",") if isinstance(metrics, str) else metrics


def answer_diagnose(trace: Sources, arguments: DiagnoseArguments) -> Answer[tuple[ReplayScenario, DiagnosisFindings]]:
    """Diagnose the cache, and also the simulated service if the options describe one."""
    metrics = read_scrapes(_scrape_paths(arguments.metrics)) if arguments.metrics else None
    scenario = diagnosed_scenario(as_trace(trace, arguments.loading), arguments.rules, arguments.setup)
    findings = diagnose_all(
        scenario,
        arguments.ttl,
        arguments.setup,
        arguments.work,
        arguments.costs,
        arguments.latency,
        arguments.prices,
        metrics,
    )

    def write_html() -> None:
        if arguments.html:
            from kvsim.report.page import write_page

            write_page(findings, hit_curve(scenario), arguments.html)

    return Answer(result=(scenario, findings), document=findings, warnings=findings.warnings, writers=[write_html])


@public_function(DiagnoseArguments, positional=("capacity", "ttl"))
def diagnose(trace: Sources = None, *, arguments: DiagnoseArguments) -> Diagnosis:
    """Find what limits a service or a cache, and what to change. A notebook shows the result as the report's page.

    The result has `regime`, `computed_tokens`, `plot()`, `to_html(path)`, and the DataFrames `causes`, `levers`,
    `ranges`, `gaps`, `sessions`, `ages`, `occupancy` and `curve`. With `gpu` or `timing` the service is simulated, with
    one value of each setting of `kvsim.simulate`. That adds `limit`, `serving_levers`, `loads` and `steps`.
    If the log has measurements, or `metrics` names scrapes of the server, see `measured` and `short_sessions`.

        kvsim.diagnose("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=16)
    """
    scenario, findings = deliver(answer_diagnose(trace, arguments))
    return Diagnosis(findings=to_dict(findings), _scenario=scenario, _result=findings)
