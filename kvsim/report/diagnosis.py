"""The terminal output of `kvsim diagnose`."""

from kvsim import text
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.diagnosis.measured.comparison import MeasuredComparison
from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.diagnosis.service.remedy import Remedy
from kvsim.report import cache_wording, measured, service
from kvsim.report.bill import print_bills, reported_remark
from kvsim.report.terminal import say

_LABEL_WIDTH = 10
_MAX_SESSIONS_NAMED = 3
_MAX_SESSION_NAME_LENGTH = 40


def print_diagnosis(findings: DiagnosisFindings) -> None:
    """Print the diagnosis of the whole service if an engine was simulated, and otherwise that of the cache alone.

    Anything that the real server measured comes first.
    """
    if findings.measured:
        _print_comparison(findings.measured)
    if findings.serving:
        _print_service(findings.serving, findings.measured)
        if findings.bills:
            print_bills(findings.meta, findings.bills)
    else:
        _print_cache(findings)


def _print_comparison(comparison: MeasuredComparison) -> None:
    say(measured.headline(comparison))
    measured.figures_table(comparison).print()
    if comparison.scraped:
        say(measured.scrapes_remark(comparison))
    if comparison.explanations:
        say()
        say("What would explain the gap:")
        for explanation in comparison.explanations:
            say(explanation.words, "- ")
    if comparison.short_sessions:
        say()
        say(measured.sessions_remark(comparison))
        measured.sessions_table(comparison).print()
    say()


def _print_service(findings: ServiceFindings, comparison: MeasuredComparison | None) -> None:
    say(f"Verdict: {service.headline(findings).lower()}")
    say(" ".join(service.answer(findings, comparison)))
    say()
    for name, value, meaning in service.key_figures(findings):
        say(f"{name}: {value}. {meaning}", "- ")
    say(service.cliff_remark(findings), "- ")
    say(service.evidence(findings), "- ")
    say()
    if findings.remedy:
        _print_remedy(findings, findings.remedy)
        say()
    service.levers_table(findings).print()
    say()
    _print_lever_notes(findings)
    say()
    say(service.method(findings))
    say(f"{service.setup_line(findings)}.", "Set-up:".ljust(_LABEL_WIDTH))
    for label, assumption in service.assumptions(findings).items():
        say(assumption, f"{label}:".ljust(_LABEL_WIDTH))
    # The command is not wrapped, so that it can be copied.
    print("Repeat:".ljust(_LABEL_WIDTH) + text.one_line(service.simulate_command(findings.flags)))


def _print_remedy(findings: ServiceFindings, remedy: Remedy) -> None:
    """Print the steps that meet the latency target, and the flags that take them."""
    say(service.remedy_remark(findings, remedy))
    if remedy.steps:
        service.remedy_table(remedy).print()
        for line in (*service.remedy_flags(remedy), service.simulate_command(remedy.flags)):
            print(f"  {text.one_line(line)}")


def _print_lever_notes(findings: ServiceFindings) -> None:
    """Print, beside each lever's name, any caution about it and the flags that set it in real engines."""
    label_width = 2 + max(len(lever.lever) for lever in findings.levers)
    for lever in findings.levers:
        flag_lines = [f"{engine}: {flags}" for engine, flags in lever.engine_flags.items()]
        label = lever.lever
        for note in (service.caution(lever), *flag_lines, lever.note, service.also_tried(lever)):
            if note in flag_lines:
                # Flags are not wrapped, so that they can be copied.
                print(label.ljust(label_width) + text.one_line(note))
            elif note:
                say(note, label.ljust(label_width))
            if note:
                label = ""


def _print_cache(findings: DiagnosisFindings) -> None:
    say(cache_wording.headline(findings))
    if findings.measured and not findings.measured.agrees:
        say(measured.caution(findings.measured))
    say(cache_wording.summary(findings))
    for make_table in (cache_wording.ranges_table, cache_wording.levers_table, cache_wording.causes_table):
        table = make_table(findings)
        if table.rows:
            say()
            table.print()
    say()
    for remark in _cache_remarks(findings):
        say(remark, "- ")
    print_bills(findings.meta, findings.bills)


def _cache_remarks(findings: DiagnosisFindings) -> list[str]:
    """Return the bullet points that follow the tables of a cache diagnosis."""
    remarks = [cache_wording.policy_remark(findings), cache_wording.ages_remark(findings)]
    if ttl_remark := cache_wording.ttl_remark(findings):
        remarks.insert(0, ttl_remark)
    gap_shares = [f"{gap} ({share})" for gap, _tokens, share in cache_wording.gaps_table(findings).rows]
    if gap_shares:
        remarks.append(f"Recomputed tokens, by the idle gap before the request: {', '.join(gap_shares)}.")
    sessions = []
    for row in findings.sessions[:_MAX_SESSIONS_NAMED]:
        lost_tokens = row.recomputed_tokens + row.broken_prefix_tokens
        sessions.append(f"{row.session[:_MAX_SESSION_NAME_LENGTH]} ({text.compact(lost_tokens)})")
    if sessions:
        remarks.append(f"Sessions that lose the most tokens: {', '.join(sessions)}.")
    # A bill makes this comparison itself, and so does the table of measured beside simulated.
    if findings.reported and not (findings.bills or findings.measured):
        remarks.append(reported_remark(findings.reported, "with these settings"))
    return remarks
