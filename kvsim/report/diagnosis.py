"""The terminal output of `kvsim diagnose`."""

from kvsim import text
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.report import service, wording
from kvsim.report.bill import print_bills, reported_remark
from kvsim.report.terminal import say


def print_diagnosis(found: DiagnosisFindings) -> None:
    if found.serving:
        _print_service(found.serving)
        if found.bills:
            print_bills(found.meta, found.bills)
    else:
        _print_cache(found)


def _print_service(found: ServiceFindings) -> None:
    say(f"Verdict: {service.headline(found).lower()}")
    say(" ".join(service.answer(found)))
    say()
    for name, value, meaning in service.figures(found):
        say(f"{name}: {value}. {meaning}", "- ")
    say(service.cliff_remark(found), "- ")
    say(service.evidence(found), "- ")
    say()
    if remedy := found.remedy:
        say(service.remedy_remark(found, remedy))
        if remedy.steps:
            service.remedy_table(remedy).print()
            for line in (*service.remedy_flags(remedy), service.command(remedy.flags)):
                print(f"  {text.one_line(line)}")
        say()
    service.levers_table(found).print()
    say()
    width = 2 + max(len(lever.lever) for lever in found.levers)
    for lever in found.levers:
        lines = [f"{engine}: {flags}" for engine, flags in lever.engine_flags.items()]
        for index, line in enumerate(
            filter(None, [service.caution(lever), *lines, lever.note, service.also_tried(lever)])
        ):
            say(line, ("" if index else lever.lever).ljust(width))
    say()
    say(service.method(found))
    for name, words in {"Set-up": f"{service.set_up(found)}.", **service.assumptions(found)}.items():
        say(words, f"{name}:".ljust(10))
    print(f"Repeat:   {text.one_line(service.command(found.flags))}")


def _print_cache(found: DiagnosisFindings) -> None:
    say(wording.headline(found))
    say(wording.summary(found))
    tables = wording.ranges_table(found), wording.levers_table(found), wording.causes_table(found)
    for table in (table for table in tables if table.rows):
        say()
        table.print()
    say()
    remarks = [wording.policy_remark(found), wording.ages_remark(found)]
    if gaps := wording.gaps_table(found).rows:
        remarks.append(
            f"Recomputed tokens by the idle gap before: {', '.join(f'{gap} {share}' for gap, _, share in gaps)}."
        )
    if found.sessions:
        costs = ((row.session[:40], row.recomputed_tokens + row.broken_prefix_tokens) for row in found.sessions[:3])
        remarks.append(
            f"Sessions that lose most: {', '.join(f'{name} ({text.compact(lost)})' for name, lost in costs)}."
        )
    remarks += [] if found.bills else [reported_remark(found.reported, "like this")]
    for remark in filter(None, remarks):
        say(remark, "- ")
    print_bills(found.meta, found.bills)
