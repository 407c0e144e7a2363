"""The output of `kvsim evaluate`."""

from collections import defaultdict

from kvsim import text
from kvsim.analysis.criteria import (
    ENGINE_CRITERIA,
    LONGEST_TTFT,
    MEAN_TTFT,
    RECOMPUTE_COST,
    REPLAY_CRITERIA,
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
from kvsim.report.simulation import print_assumptions
from kvsim.report.simulation_wording import describe_hardware, goodput_note, varied_settings
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import print_commands, provenance_line, say, say_belady_caveat
from kvsim.report.units import latency
from kvsim.serving.run import SimulationRow

_CHECK_MARKS = {True: "ok", False: "FAILED", None: "n/a"}
_CHECK_MARK_WIDTH = 7


def provenance_of(findings: Findings) -> Provenance:
    """Return the description of the trace, whether the candidates were judged in a replay or in an engine."""
    if isinstance(findings, ReplayFindings):
        return findings.meta.provenance
    return findings.meta.simulation.provenance


def criterion_of(findings: Findings, tradeoff: Tradeoff) -> Criterion:
    """Return the measure in which a winner lost. A replay and an engine each have their own `hit-rate`."""
    criteria = REPLAY_CRITERIA if isinstance(findings, ReplayFindings) else ENGINE_CRITERIA
    return criteria[tradeoff.measure]


def print_evaluation(findings: Findings) -> None:
    """Print a verdict on each candidate, the figures behind it, the results of the checks, and how to deploy it."""
    if isinstance(findings, ReplayFindings):
        _print_replay_evaluation(findings)
    else:
        _print_engine_evaluation(findings)
    for winner in findings.deploy:
        say()
        if winner.obstacle:
            say(f"There is no line that deploys {winner.candidate}. {winner.obstacle}")
        else:
            say(f"To deploy {winner.candidate}:")
            print_commands(winner.lines)


def _print_replay_evaluation(findings: ReplayFindings) -> None:
    meta = findings.meta
    if findings.criterion != RECOMPUTE_COST:
        say(f"By {findings.criterion.words}:")
    for scorecard in findings.scorecards:
        _print_verdict(scorecard, meta.baseline, is_replay=True)
        for size in findings.results:
            if size.row.policy == scorecard.name and size.gave_up:
                losses = "; ".join(_describe_tradeoff(findings, tradeoff) for tradeoff in size.gave_up)
                say(f"{text.capacity(size.row.capacity_blocks)} blocks: It gave up {losses}.", "  ")
    say()
    if len(findings.scorecards) == 1:
        _one_policy_table(findings).print()
    else:
        _several_policies_table(findings).print()
    say_belady_caveat(meta.provenance)
    _print_checks(findings.summary)
    say(f"{provenance_line(meta.provenance)}. Intervals are paired, from {meta.intervals}.")


def _print_engine_evaluation(findings: EngineFindings) -> None:
    simulation = findings.meta.simulation
    say(f"By simulated {findings.criterion.words}:")
    for scorecard in findings.scorecards:
        _print_verdict(scorecard, findings.meta.baseline, is_replay=False)
        if scorecard.outcome != INVALID:
            _print_reservations(findings, scorecard.name)
    say()
    _engine_table(findings).print()
    _print_checks(findings.summary)
    say(
        f"{simulation.provenance.trace}, with {describe_hardware(simulation)}. "
        f"Intervals are paired, from {findings.meta.intervals}."
    )
    if simulation.target.given():
        say(goodput_note(simulation.target))
    print_assumptions(simulation, [*findings.rivals, *(result.row for result in findings.results)])


def _print_verdict(scorecard: Scorecard, baseline: str, is_replay: bool) -> None:
    """Print one candidate's verdict, with a warning if it knew the future or merely copies a built-in rule."""
    verdict = _verdict_sentence(scorecard, baseline, is_replay)
    if scorecard.offline:
        say(f"{scorecard.name} reads the future, so it is a bound that no real cache can run. As a bound, {verdict}")
    elif scorecard.advantage and scorecard.outcome in (BETTER, MIXED):
        say(
            f"With {scorecard.advantage}, {verdict} "
            "The gain may come from knowing the future, so it says nothing about a real cache."
        )
    else:
        say(verdict)
    if scorecard.twin == "lru":
        say("It is LRU in disguise here: every request hits exactly what it hits under LRU.")
    elif scorecard.twin:
        say(f"It is {scorecard.twin} in disguise here: every request is served at exactly the same times.")


def _verdict_sentence(scorecard: Scorecard, baseline: str, is_replay: bool) -> str:
    """Return a sentence such as "mine.py is better than lru at 2 of 3 sizes, and worse at none"."""
    name = scorecard.name
    if scorecard.outcome == INVALID:
        return f"{name} failed a check, so it gets no verdict."
    if scorecard.outcome == UNDECIDED:
        return f"{name} is not distinguishable from {baseline}."
    if scorecard.outcome == MIXED and scorecard.count(MIXED):
        return f"{name} gains on {baseline} only while it starves some requests: see its longest TTFT."

    # "Is better than" is kept for a fair win, so that it cannot be quoted for one that needed the future.
    beats = "does better than" if scorecard.advantage or scorecard.offline else "is better than"
    if not is_replay and len(scorecard.ratios) == 1:
        if scorecard.outcome == BETTER:
            return f"{name} {beats} {baseline}."
        if scorecard.outcome == WORSE:
            return f"{name} is worse than {baseline}."
    cases = f"{len(scorecard.ratios)} {'sizes' if is_replay else 'set-ups'}"
    num_worse = scorecard.count(WORSE)
    if scorecard.outcome == WORSE:
        return f"{name} is worse than {baseline} at {num_worse} of {cases}, and better at none."
    return f"{name} {beats} {baseline} at {scorecard.count(BETTER)} of {cases}, and worse at {num_worse or 'none'}."


def _print_reservations(findings: EngineFindings, candidate: str) -> None:
    """Print what a candidate gave up for its wins, and whether a constant cap would have done as well."""
    varied = varied_settings(findings.meta.simulation, findings.rivals)
    for result in findings.results:
        if result.candidate != candidate:
            continue
        setup = "".join(f"{heading} {format_cell(result.row)}: " for heading, format_cell in varied.items())
        if result.gave_up:
            losses = "; ".join(_describe_tradeoff(findings, tradeoff) for tradeoff in result.gave_up)
            say(f"{setup}It gave up {losses}.", "  ")
        if ratio := result.against_best_cap:
            figures = f"{text.times(ratio.ratio)} ({_format_interval(ratio)})"
            say(f"{setup}Against {result.best_cap}, the best cap on other seeds: {ratio.verdict}, {figures}.", "  ")


def _describe_tradeoff(findings: Findings, tradeoff: Tradeoff) -> str:
    """Return the measure that got worse, with the candidate's value and the baseline's."""
    criterion = criterion_of(findings, tradeoff)
    judged = tradeoff.judged
    value = _format_value(criterion, judged.value)
    description = f"{criterion.words}, {value} against {_format_value(criterion, judged.baseline_value)}"
    if judged.ratio is not None:
        description += f" ({text.times(judged.ratio)})"
    return description


def _format_value(criterion: Criterion, value: float | None) -> text.Numeral:
    if criterion.unit == "share":
        return text.percent(value, 2)
    if criterion.unit == "times":
        return text.times(value)
    if criterion.unit == "seconds":
        return latency(value)
    return text.number(value)


def _format_interval(ratio: PairedRatio) -> text.Numeral:
    return text.Numeral(f"{text.decimal(ratio.ratio_low)} to {text.decimal(ratio.ratio_high)}")


def _one_policy_table(findings: ReplayFindings) -> TextTable:
    """Return the table for a single candidate, with a column for each cache size and a row for each measure."""
    sizes = findings.results
    baseline = text.one_line(findings.meta.baseline)
    rows: list[list[str]] = []
    if sizes[0].pressure:
        rows.append(["pressure", *(size.pressure or "" for size in sizes)])
    rows += [
        ["verdict", *(size.judged.verdict for size in sizes)],
        [f"{findings.criterion.words} vs {baseline}", *(text.times(size.judged.ratio) for size in sizes)],
        ["  95% interval", *(_format_interval(size.judged) for size in sizes)],
        ["block hit rate", *(text.percent(size.row.measures.block_hit_rate, 2) for size in sizes)],
        [f"  under {baseline}", *(text.percent(size.baseline_block_hit_rate, 2) for size in sizes)],
        ["gap closed", *(text.decimal(size.row.gap_closed) for size in sizes)],
        ["p99 computed tokens", *(text.number(size.row.measures.p99_computed_tokens) for size in sizes)],
        [f"  under {baseline}", *(text.number(size.baseline_p99_computed_tokens) for size in sizes)],
        ["policy time per request", *(f"{size.policy_microseconds_per_request:,.1f} µs" for size in sizes)],
    ]
    if findings.rivals:
        rows.append(["rank among built-ins", *(f"{size.rank} of {size.ranked}" for size in sizes)])
        rows.append(["  best built-in", *(size.best_builtin or "" for size in sizes)])
    headings = [f"{text.capacity(size.row.capacity_blocks)} blocks" for size in sizes]
    return TextTable(["", *headings], rows)


def _several_policies_table(findings: ReplayFindings) -> TextTable:
    """Return the table for several candidates, with a row for each at each cache size."""
    columns: Columns[EvaluatedSize] = {
        "blocks": lambda size: text.capacity(size.row.capacity_blocks),
        "policy": lambda size: size.row.policy,
        findings.criterion.words: lambda size: _format_value(findings.criterion, size.judged.value),
        text.one_line(f"vs {findings.meta.baseline}"): lambda size: text.times(size.judged.ratio),
        "95% interval": lambda size: _format_interval(size.judged),
        "gap closed": lambda size: text.decimal(size.row.gap_closed),
        "rank": lambda size: text.Numeral(f"{size.rank} of {size.ranked}"),
        "verdict": lambda size: size.judged.verdict,
    }
    if not findings.rivals:
        columns = {heading: format_cell for heading, format_cell in columns.items() if heading != "rank"}
    return TextTable.of(findings.results, columns, grouped=True)


def _engine_table(findings: EngineFindings) -> TextTable:
    """Return the table for an engine: for each set-up, the baseline's row and then each candidate's.

    A gain in one measure may be paid for in another, so a few more are shown beside the one that is judged.
    """
    criterion = findings.criterion
    varied = varied_settings(findings.meta.simulation, findings.rivals)
    other_criteria = [other for other in (THROUGHPUT, MEAN_TTFT, LONGEST_TTFT, TOKEN_HIT_RATE) if other != criterion]

    def cells(name: str, row: SimulationRow, ratio: PairedRatio | None) -> list[str]:
        settings = [format_cell(row) for format_cell in varied.values()]
        value = _format_value(criterion, criterion.of(row.measures))
        comparison = [text.times(ratio.ratio), _format_interval(ratio), ratio.verdict] if ratio else ["", "", ""]
        other_values = [_format_value(other, other.of(row.measures)) for other in other_criteria]
        return [*settings, text.one_line(name), value, *comparison, *other_values]

    # The results are ordered by set-up, and within a set-up by candidate.
    num_candidates = len(findings.scorecards)
    rows = []
    for setup_index, baseline_row in enumerate(findings.rivals):
        rows.append(cells(findings.meta.baseline, baseline_row, None))
        start = setup_index * num_candidates
        for result in findings.results[start : start + num_candidates]:
            rows.append(cells(result.candidate, result.row, result.judged))
    headings = [*varied, findings.meta.part.replace("_", " "), criterion.words, "ratio", "95% interval", "verdict"]
    headings += [other.words for other in other_criteria]
    return TextTable(headings, rows, grouped=bool(varied))


def _print_checks(summary: Verdicts) -> None:
    """Print each check's result. Candidates with the same result share a line."""
    candidates_by_result = defaultdict(list)
    for check in summary.checks:
        candidates_by_result[check.check, check.passed, check.detail].append(check.candidate)
    say()
    for (name, passed, detail), candidates in candidates_by_result.items():
        applies_to_all = len(candidates) == len(summary.verdicts)
        subject = name if applies_to_all else f"{name} ({', '.join(candidates)})"
        say(f"{subject}: {detail}", _CHECK_MARKS[passed].ljust(_CHECK_MARK_WIDTH))
    say(summary.unchecked, " " * _CHECK_MARK_WIDTH)
    say()
