"""`kvsim.evaluate`, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.analysis.evaluation.candidates import find_candidates
from kvsim.analysis.evaluation.checks import own_columns
from kvsim.analysis.evaluation.replayed import ReplayFindings
from kvsim.analysis.evaluation.run import run_evaluation
from kvsim.analysis.evaluation.served import EngineFindings
from kvsim.api.frames import frame_of, warn
from kvsim.api.simulate import setups_of
from kvsim.ingest.load import as_trace
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.settings import DEFAULT_POLICY, Hold, IntervalOptions, PartialBlock, ReplayOptions, WorkOptions

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Evaluation:
    """`verdicts` has one for each candidate: better, worse, mixed, not distinguishable, or invalid if a check failed.

    `verdict` is the one that they share, or else mixed; it is invalid if any is. Where the future may have helped,
    "better" is followed by "with oracle hints" or "with a side file". `meta`, `checks` and the lists of rows are
    plain data, as in `kvsim evaluate --json`.
    """

    verdict: str
    meta: dict[str, Any]
    checks: list[dict[str, Any]]
    same_as_lru: bool
    rows: list[dict[str, Any]]
    rival_rows: list[dict[str, Any]]
    curve_rows: list[dict[str, Any]]
    _found: ReplayFindings | EngineFindings

    @property
    def verdicts(self) -> dict[str, str]:
        return self._found.summary.verdicts

    @property
    def results(self) -> "pandas.DataFrame":
        return frame_of(self.rows, self.meta)

    @property
    def rivals(self) -> "pandas.DataFrame":
        return frame_of(self.rival_rows, self.meta)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The measure, and its ratios to the baseline's with their intervals. It is saved if there is a path."""
        from kvsim.report.evaluation_plots import plot_evaluation

        with inputs_protected(self.meta.get("sources", ())):
            return plot_evaluation(self._found, path)

    def to_dict(self) -> dict[str, Any]:
        return {"meta": self.meta, **to_dict(self._found.summary), "results": self.rows, "rivals": self.rival_rows}

    def __repr__(self) -> str:
        found = self._found
        if isinstance(found, ReplayFindings) and len(found.scorecards) == 1:
            sizes = "; ".join(f"{size.judged.verdict} at {size.row.capacity_blocks}" for size in found.results)
            return f"<Evaluation of {found.meta.policy} on {found.meta.provenance.trace}: {sizes}>"
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in self.verdicts.items())
        return f"<Evaluation by {found.criterion.words} on {self.meta['trace']}. {verdicts}>"


def evaluate(
    policy: Any,
    trace: Any = None,
    capacities: Any = None,
    *,
    baseline: Any = DEFAULT_POLICY,
    measure: str | None = None,
    draws: int = IntervalOptions.draws,
    hold: Hold = ReplayOptions.hold,
    partial_block: PartialBlock = ReplayOptions.partial_block,
    warmup: float | str = ReplayOptions.warmup,
    model: str | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    seed: int = WorkOptions.seed,
    compile: bool | None = None,
    jobs: int | None = None,
    eviction: Any = None,
    **settings: Any,
) -> Evaluation:
    """`kvsim evaluate` as an object, with `verdict`, `verdicts`, the DataFrames `results` and `rivals`, and `plot()`.

    `policy` is one candidate, a list of them or a dict that names them: eviction policies, routers or admission
    rules. For the last two the default `baseline` is round-robin or fcfs. They are judged in an engine, as policies
    are with a `measure` such as "ttft" or "throughput", or with any of the `settings` of `simulate`. `eviction` is
    the engine's policy while a rule is judged.

        kvsim.evaluate(["sticky", "dynamo"], "claude-code", gpu="h100", replicas=4, agents=48)
    """
    rules = ReplayOptions(
        hold=hold,
        partial_block=partial_block,
        warmup=warmup,
        model=model,
        kv_dtype=kv_dtype,
        kv_bytes_per_token=kv_bytes_per_token,
    )
    work = IntervalOptions(draws=draws, seed=seed, compile=compile, jobs=jobs)
    capacities = settings.pop("capacity", None) if capacities is None else capacities
    candidacy = find_candidates(
        policy, baseline, measure, rules, setups_of(settings | {"policy": eviction}, "evaluate")
    )
    trace = as_trace(trace)
    found = run_evaluation(trace, candidacy, capacities, work)
    plain, summary = to_dict(found), found.summary
    warn(plain["meta"]["warnings"] + [summary.unchecked] * bool(own_columns(trace)))
    curves = [to_dict(row) for row in found.curves] if isinstance(found, ReplayFindings) else []
    tables = plain["results"], plain["rivals"], curves
    return Evaluation(summary.verdict, plain["meta"], plain["checks"], summary.same_as_lru, *tables, found)
