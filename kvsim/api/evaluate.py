"""`kvsim.evaluate`, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.api.command import Output, Part, Parts, command
from kvsim.api.frames import frame_of, keeping_the_result, warn
from kvsim.api.load import Sources, as_trace
from kvsim.errors import KvsimError
from kvsim.evaluation.candidates import find_candidates
from kvsim.evaluation.checks import own_columns
from kvsim.evaluation.replayed import ReplayFindings
from kvsim.evaluation.run import Findings, failures, run_evaluation
from kvsim.groups import EvaluatedSetups, GoodputTarget
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.report.evaluation import provenance_of
from kvsim.settings import IntervalOptions, LoadOptions, ReplayOptions, Sizes

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Evaluation:
    """`verdicts` has one for each candidate: better, worse, mixed, not distinguishable, or invalid if a check failed.

    `verdict` is the one that they share, or else mixed; it is invalid if any is. Where the future may have helped,
    "better" is followed by "with oracle hints" or "with a side file", and for an offline policy it is "bound". In
    `results`, `gave_up` lists the measures in which a winner lost. `meta` and `checks` are
    plain data, as in `kvsim evaluate --json`.
    """

    _found: Findings

    @property
    def verdict(self) -> str:
        return self._found.summary.verdict

    @property
    def verdicts(self) -> dict[str, str]:
        return self._found.summary.verdicts

    @property
    def meta(self) -> dict[str, object]:
        return to_dict(self._found.meta)

    @property
    def checks(self) -> list[dict[str, object]]:
        return list(map(to_dict, self._found.summary.checks))

    @property
    def results(self) -> "pandas.DataFrame":
        return frame_of(map(to_dict, self._found.results), self.meta)

    @property
    def rivals(self) -> "pandas.DataFrame":
        return frame_of(map(to_dict, self._found.rivals), self.meta)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The measure, and its ratios to the baseline's with their intervals. It is saved if there is a path."""
        from kvsim.report.evaluation_plots import plot_evaluation

        with inputs_protected(provenance_of(self._found).inputs.get("sources", ())):
            return plot_evaluation(self._found, path)

    def to_dict(self) -> dict[str, Any]:
        return to_dict(self._found)

    def __repr__(self) -> str:
        found = self._found
        if isinstance(found, ReplayFindings) and len(found.scorecards) == 1:
            sizes = "; ".join(f"{size.judged.verdict} at {size.row.capacity_blocks}" for size in found.results)
            return f"<Evaluation of {found.meta.policy} on {found.meta.provenance.trace}: {sizes}>"
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in self.verdicts.items())
        return f"<Evaluation by {found.criterion.words} on {self.meta['trace']}. {verdicts}>"


@command
def evaluate(
    candidates: Parts,
    trace: Sources = None,
    capacity: Sizes | None = None,
    *,
    baseline: Part | None = None,
    measure: str | None = None,
    plot: Output = None,
    no_plot: bool = False,
    fail_on_worse: bool = False,
    setups: EvaluatedSetups,
    target: GoodputTarget,
    rules: ReplayOptions,
    loading: LoadOptions,
    work: IntervalOptions,
) -> Evaluation:
    """`kvsim evaluate` as an object, with `verdict`, `verdicts`, the DataFrames `results` and `rivals`, and `plot()`.

    `candidates` are one, a list or a dict that names them: eviction policies, routers or admission
    rules. For the last two the default `baseline` is round-robin or fcfs. They are judged in an engine, as policies
    are with a `measure` such as "ttft" or "throughput", or with any setting of `simulate`. `eviction`, or
    `policy`, is the engine's policy while a rule is judged. `fail_on_worse` raises where the command would fail.

        kvsim.evaluate(["sticky", "dynamo"], "claude-code", gpu="h100", replicas=4, agents=48)
    """
    candidacy = find_candidates(candidates, baseline, measure, rules, setups, target)
    trace = as_trace(trace, loading)
    evaluation = Evaluation(found := run_evaluation(trace, candidacy, work))
    warn(provenance_of(found).warnings + [found.summary.unchecked] * bool(own_columns(trace)))
    if plot and not no_plot:
        with keeping_the_result():
            evaluation.plot(plot)
    if fail_on_worse and (failed := failures(found, worse_too=True)):
        raise KvsimError("; ".join(f"{name} is {evaluation.verdicts[name]}" for name in failed))
    return evaluation
