"""`evaluate`: checks policies, routers or admission rules, and says whether they beat a baseline."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import EvaluateArguments
from kvsim.api.frames import frame_of
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.errors import KvsimError
from kvsim.evaluation.candidates import Candidacy, find_candidates
from kvsim.evaluation.checks import own_columns
from kvsim.evaluation.replayed import ReplayExtras, ReplayFindings
from kvsim.evaluation.run import Findings, failures, run_evaluation
from kvsim.files import switched_on
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.report.evaluation import provenance_of
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from kvsim.api.aliases import Parts, Sources


@dataclass(frozen=True)
class Evaluation:
    """The result of `kvsim.evaluate`."""

    _findings: Findings

    @property
    def verdicts(self) -> dict[str, str]:
        """Each candidate's verdict: better, worse, mixed, not distinguishable, or invalid if it failed a check.

        Where knowledge of the future may have helped, "better" is followed by "with oracle hints" or "with a side
        file". An offline policy gets "bound" in place of "better".
        """
        return self._findings.summary.verdicts

    @property
    def verdict(self) -> str:
        """The verdict that all candidates share. It is "mixed" if they differ, and "invalid" if any is invalid."""
        return self._findings.summary.verdict

    @property
    def deploy(self) -> list[dict[str, object]]:
        """For each winning `candidate`, the `lines` that run it in a real server, or the `obstacle` to that."""
        return [to_dict(winner) for winner in self._findings.deploy]

    @property
    def meta(self) -> dict[str, object]:
        """The settings of the evaluation, as in `kvsim evaluate --json`."""
        return to_dict(self._findings.meta)

    @property
    def checks(self) -> list[dict[str, object]]:
        """The outcome of each check that the candidates were put through, as in `kvsim evaluate --json`."""
        return [to_dict(check) for check in self._findings.summary.checks]

    @property
    def results(self) -> DataFrame:
        """Each candidate's ratios to the baseline. `gave_up` lists the other measures in which a winner lost."""
        return frame_of(map(to_dict, self._findings.results), self.meta)

    @property
    def rivals(self) -> DataFrame:
        """How the built-in alternatives did on the same trace. After a replay with `no_rivals`, it is empty."""
        return frame_of(map(to_dict, self._findings.rivals), self.meta)

    def plot(self, path: str | Path | None = None) -> Figure:
        """Return a plot of the measure, and of its ratios to the baseline's with intervals. A path also saves it."""
        from kvsim.report.evaluation_plots import plot_evaluation

        with inputs_protected(provenance_of(self._findings).inputs.get("sources", ())):
            return plot_evaluation(self._findings, path)

    def to_dict(self) -> dict[str, Any]:
        """Return what `kvsim evaluate --json` prints."""
        return to_dict(self._findings)

    def __repr__(self) -> str:
        findings = self._findings
        if isinstance(findings, ReplayFindings) and len(findings.scorecards) == 1:
            sizes = "; ".join(f"{size.judged.verdict} at {size.row.capacity_blocks}" for size in findings.results)
            return f"<Evaluation of {findings.meta.policy} on {findings.meta.provenance.trace}: {sizes}>"
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in self.verdicts.items())
        return f"<Evaluation by {findings.criterion.words} on {self.meta['trace']}. {verdicts}>"


def load_candidates(candidates: Parts, arguments: EvaluateArguments) -> Candidacy:
    """Load the candidates and their baseline, and decide whether a replay or a simulation judges them."""
    return find_candidates(
        candidates,
        arguments.baseline,
        arguments.measure,
        arguments.rules,
        arguments.setups,
        arguments.latency,
        arguments.tier,
    )


def answer_evaluate(
    candidacy: Candidacy, source: Sources, arguments: EvaluateArguments, *, keep_curves: bool
) -> Answer[tuple[Trace, Findings]]:
    """Check and judge the candidates. The result is the trace that was read, and the findings.

    A plot takes replays at further cache sizes. `keep_curves` makes them even if no plot was asked for.
    """
    plot_path = None if arguments.no_plot else arguments.plot
    trace = as_trace(source, arguments.loading)
    extras = ReplayExtras(
        curves=keep_curves or bool(plot_path),
        rivals=not arguments.no_rivals,
        reuse=arguments.loading.cache and not switched_on("KVSIM_NO_CACHE"),
    )
    findings = run_evaluation(trace, candidacy, arguments.work, extras)

    def write_plot() -> None:
        if plot_path:
            Evaluation(findings).plot(plot_path)

    return Answer(
        result=(trace, findings), document=findings, warnings=provenance_of(findings).warnings, writers=[write_plot]
    )


@public_function(EvaluateArguments, positional=("capacity",))
def evaluate(candidates: Parts, trace: Sources = None, *, arguments: EvaluateArguments) -> Evaluation:
    """Check eviction policies, routers or admission rules, and say whether each beats a baseline.

    `candidates` is one of them, a list, or a dict that names them. The result has `verdict`, `verdicts`, `plot()`, and
    the DataFrames `results` and `rivals`.

    Routers and admission rules are judged in a simulated engine, whose eviction policy is then set by `eviction`.
    Policies are judged in a replay, unless a setting of `kvsim.simulate` or a measure such as "ttft" is given.
    There they serve every cache, unless `tier` names one, such as "host".
    With `fail_on_worse`, raise KvsimError where the command would fail.

        kvsim.evaluate(["sticky", "dynamo"], "claude-code", gpu="h100", replicas=4, agents=48)
    """
    answer = answer_evaluate(load_candidates(candidates, arguments), trace, arguments, keep_curves=True)
    loaded, findings = answer.result
    # A user's own columns may hold the future. The command's report says so in its text, which Python does not show.
    deliver(answer, [findings.summary.unchecked] if own_columns(loaded) else [])

    evaluation = Evaluation(findings)
    if arguments.fail_on_worse and (failed_names := failures(findings, worse_too=True)):
        raise KvsimError("; ".join(f"{name} is {evaluation.verdicts[name]}" for name in failed_names))
    return evaluation
