"""The output of `kvsim evaluate`."""

from collections import defaultdict

from kvsim import text
from kvsim.analysis.criteria import (
    LONGEST_TTFT,
    MEAN_TTFT,
    OF_A_REPLAY,
    OF_AN_ENGINE,
    RECOMPUTE_COST,
    THROUGHPUT,
    TOKEN_HIT_RATE,
    Criterion,
)
from kvsim.analysis.intervals import BETTER, UNDECIDED, WORSE, PairedRatio
from kvsim.evaluation.replayed import EvaluatedSize, ReplayFindings
from kvsim.evaluation.run import Findings
from kvsim.evaluation.served import EngineFindings
from kvsim.evaluation.verdicts import INVALID, MIXED, Scorecard, Tradeoff, Verdicts
from kvsim.provenance import Provenance
from kvsim.report.simulation import hardware_words, latency, print_assumptions, target_words, varied_settings
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say, say_belady_caveat

_HEADLINES = {
    BETTER: "{policy} {beats} {baseline} at {better} of {cases}, and worse at none.",
    WORSE: "{policy} is worse than {baseline} at {worse} of {cases}, and better at none.",
    MIXED: "{policy} {beats} {baseline} at {better} of {cases}, and worse at {worse}.",
    UNDECIDED: "{policy} is not distinguishable from {baseline}.",
    INVALID: "{policy} failed a check, so it gets no verdict.",
}
_STARVING = "{policy} gains on {baseline} only while it starves some requests: see its longest TTFT."
_OF_ONE_SETUP = _HEADLINES | {BETTER: "{policy} {beats} {baseline}.", WORSE: "{policy} is worse than {baseline}."}


def provenance_of(found: Findings) -> Provenance:
    return found.meta.provenance if isinstance(found, ReplayFindings) else found.meta.simulation.provenance


def shown(criterion: Criterion, value: float | None) -> text.Numeral:
    if criterion.unit == "share":
        return text.percent(value, 2)
    if criterion.unit == "times":
        return text.times(value)
    return latency(value) if criterion.unit == "seconds" else text.number(value)


def print_evaluation(found: Findings) -> None:
    replayed = isinstance(found, ReplayFindings)
    if found.criterion != RECOMPUTE_COST:
        say(f"By {'' if replayed else 'simulated '}{found.criterion.words}:")
    for scorecard in found.scorecards:
        _print_headline(scorecard, found.meta.baseline, replayed)
        if isinstance(found, ReplayFindings):
            _print_tradeoffs(found, scorecard.name)
        elif scorecard.outcome != INVALID:
            _print_reservations(found, scorecard.name)
    say()
    if isinstance(found, ReplayFindings):
        (_one_policy if len(found.scorecards) == 1 else _several_policies)(found).print()
        say_belady_caveat(found.meta.provenance)
        _print_checks(found.summary)
        say(f"{provenance_line(found.meta.provenance)}. Intervals are paired, from {found.meta.intervals}.")
    else:
        _in_an_engine(found).print()
        _print_checks(found.summary)
        meta = found.meta.simulation
        say(f"{meta.provenance.trace}, with {hardware_words(meta)}. Intervals are paired, from {found.meta.intervals}.")
        if meta.target.given():
            say(f"Goodput is the requests an hour with {target_words(meta.target)}.")
        print_assumptions(meta, [*found.rivals, *(each.row for each in found.results)])


def _print_headline(scorecard: Scorecard, baseline: str, replayed: bool) -> None:
    helped = (scorecard.advantage or scorecard.offline) and scorecard.outcome in (BETTER, MIXED)
    headlines = _HEADLINES if replayed or len(scorecard.ratios) > 1 else _OF_ONE_SETUP
    starving = scorecard.outcome == MIXED and scorecard.count(MIXED)
    headline = (_STARVING if starving else headlines[scorecard.outcome]).format(
        policy=scorecard.name,
        beats="does better than" if helped else "is better than",
        baseline=baseline,
        better=scorecard.count(BETTER),
        worse=scorecard.count(WORSE),
        cases=f"{len(scorecard.ratios)} {'sizes' if replayed else 'set-ups'}",
    )
    doubt = "That may be owed to knowing the future, so it is no result for a real cache."
    if scorecard.offline:
        say(f"{scorecard.name} reads the future, so it is a bound that no real cache can run. As a bound, {headline}")
    elif helped:
        say(f"With {scorecard.advantage}, {headline} {doubt}")
    else:
        say(headline)
    if scorecard.twin == "lru":
        say("It is LRU in disguise here: every request hits exactly what it hits under LRU.")
    elif scorecard.twin:
        say(f"It is {scorecard.twin} in disguise here: every request is served at exactly the same times.")


def _print_tradeoffs(found: ReplayFindings, candidate: str) -> None:
    for size in found.results:
        if size.row.policy == candidate and size.gave_up:
            losses = "; ".join(_loss(found, each) for each in size.gave_up)
            say(f"{text.capacity(size.row.capacity_blocks)} blocks: It gave up {losses}.", "  ")


def _print_reservations(found: EngineFindings, candidate: str) -> None:
    """What a win cost, and whether a constant cap would have done as well."""
    varied = varied_settings(found.meta.simulation, found.rivals)
    for each in (each for each in found.results if each.candidate == candidate):
        where = "".join(f"{name} {show(each.row)}: " for name, show in varied.items())
        if each.gave_up:
            say(f"{where}It gave up {'; '.join(_loss(found, loss) for loss in each.gave_up)}.", "  ")
        if ratio := each.against_best_cap:
            figures = f"{text.times(ratio.ratio)} ({_interval(ratio)})"
            say(f"{where}Against {each.best_cap}, the best cap on other seeds: {ratio.verdict}, {figures}.", "  ")


def criterion_of(found: Findings, loss: Tradeoff) -> Criterion:
    """Return the measure in which a winner lost. A replay and an engine each have their own `hit-rate`."""
    return (OF_A_REPLAY if isinstance(found, ReplayFindings) else OF_AN_ENGINE)[loss.measure]


def _loss(found: Findings, loss: Tradeoff) -> str:
    criterion = criterion_of(found, loss)
    own, other = (shown(criterion, value) for value in (loss.judged.value, loss.judged.baseline_value))
    ratio = "" if loss.judged.ratio is None else f" ({text.times(loss.judged.ratio)})"
    return f"{criterion.words}, {own} against {other}{ratio}"


def _interval(ratio: PairedRatio) -> text.Numeral:
    return text.Numeral(f"{text.decimal(ratio.ratio_low)} to {text.decimal(ratio.ratio_high)}")


def _one_policy(found: ReplayFindings) -> TextTable:
    sizes, baseline, criterion = found.results, found.meta.baseline, found.criterion
    lines: Columns[EvaluatedSize] = {
        "verdict": lambda size: size.judged.verdict,
        f"{criterion.words} vs {baseline}": lambda size: text.times(size.judged.ratio),
        "  95% interval": lambda size: _interval(size.judged),
        "block hit rate": lambda size: text.percent(size.row.measures.block_hit_rate, 2),
        f"  under {baseline}": lambda size: text.percent(size.baseline_block_hit_rate, 2),
        "gap closed": lambda size: text.decimal(size.row.gap_closed),
        "p99 computed tokens": lambda size: text.number(size.row.measures.p99_computed_tokens),
        f"  under {baseline} ": lambda size: text.number(size.baseline_p99_computed_tokens),
        "own time a request": lambda size: f"{size.policy_microseconds_per_request:,.1f} µs",
        "rank among built-ins": lambda size: f"{size.rank} of {size.ranked}",
        "  best built-in": lambda size: size.best_builtin,
    }
    headings = [f"{text.capacity(size.row.capacity_blocks)} blocks" for size in sizes]
    body = [[text.one_line(name), *map(show, sizes)] for name, show in lines.items()]
    pressures = [["pressure", *(size.pressure or "" for size in sizes)]] if sizes[0].pressure else []
    return TextTable(["", *headings], pressures + body)


def _several_policies(found: ReplayFindings) -> TextTable:
    columns: Columns[EvaluatedSize] = {
        "blocks": lambda size: text.capacity(size.row.capacity_blocks),
        "policy": lambda size: size.row.policy,
        found.criterion.words: lambda size: shown(found.criterion, size.judged.value),
        text.one_line(f"vs {found.meta.baseline}"): lambda size: text.times(size.judged.ratio),
        "95% interval": lambda size: _interval(size.judged),
        "gap closed": lambda size: text.decimal(size.row.gap_closed),
        "rank": lambda size: text.Numeral(f"{size.rank} of {size.ranked}"),
        "verdict": lambda size: size.judged.verdict,
    }
    return TextTable.of(found.results, columns, grouped=True)


def _in_an_engine(found: EngineFindings) -> TextTable:
    """The baseline's row opens each set-up. A gain in one measure may be paid for in another, so several are shown."""
    varied, count = varied_settings(found.meta.simulation, found.rivals), len(found.scorecards)
    others = [each for each in (THROUGHPUT, MEAN_TTFT, LONGEST_TTFT, TOKEN_HIT_RATE) if each != found.criterion]
    rows = []
    for case, baseline in enumerate(found.rivals):
        entries = [(each.candidate, each.row, each.judged) for each in found.results[case * count : (case + 1) * count]]
        for name, row, ratio in [(found.meta.baseline, baseline, None), *entries]:
            first, *figures = (shown(each, each.of(row.measures)) for each in (found.criterion, *others))
            against = [text.times(ratio.ratio), _interval(ratio), ratio.verdict] if ratio else [""] * 3
            rows.append([*(show(row) for show in varied.values()), text.one_line(name), first, *against, *figures])
    judged = [found.criterion.words, "ratio", "95% interval", "verdict"]
    return TextTable([*varied, found.meta.part, *judged, *(each.words for each in others)], rows, grouped=bool(varied))


def _print_checks(summary: Verdicts) -> None:
    alike = defaultdict(list)
    for check in summary.checks:
        alike[check.check, check.passed, check.detail].append(check.candidate)
    say()
    for (name, passed, detail), candidates in alike.items():
        whose = "" if len(candidates) == len(summary.verdicts) else f" ({', '.join(candidates)})"
        mark = {True: "ok", False: "FAILED", None: "n/a"}[passed]
        say(f"{name}{whose}: {detail}", f"{mark:<7}")
    say(summary.unchecked, " " * 7)
    say()
