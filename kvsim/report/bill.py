"""Prints an API provider's bill, for `kvsim bill` and `kvsim diagnose`."""

from collections.abc import Iterable

from kvsim import text
from kvsim.billing.bill import Bill, BillFindings, PlanCost, ReportedRates, price_warnings
from kvsim.billing.changes import BillChange
from kvsim.billing.misses import MissCause
from kvsim.provenance import Provenance
from kvsim.report import spending as spending_report
from kvsim.report.spending import PROVIDER_NAMES, format_amount, format_dollars
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say

_MISS_CAUSES = {
    "new": "new content",
    "expiry": "expiry",
    "compaction": "compaction",
    "changed_model": "a changed model",
    "changed_prefix": "a changed prefix",
    "changed_speed": "fast mode turned on or off",
    "edited_history": "an edit near the conversation's start",
    "never_written": "sent before, but not written to the cache",
    "unexplained": "unexplained",
}
_NOTES_ON_CAUSES = {
    "edited_history": "An edit is inferred where a request read its tools and system prompt, but none of its "
    "conversation, within the lifetime.",
    "unexplained": "A miss is unexplained if the prompt should still have been cached and the log shows no change to "
    "it. Either it was edited without getting shorter, or the provider lost it.",
}


def print_bill_findings(findings: BillFindings) -> None:
    """Print where each provider's money went, and then what its cache plans would have saved."""
    if findings.by_source:
        spending_report.sources_table(findings.by_source).print()
        say()
    for bill in findings.bills:
        say(bill_headline(bill))
        _print_tables(
            [
                spending_report.charges_table(bill),
                spending_report.sessions_table(bill),
                spending_report.models_table(bill),
                spending_report.contexts_table(bill),
            ]
        )
        if remark := spending_report.long_context_remark(bill):
            say()
            say(remark)
        _print_tables([_cache_options_table(bill), _misses_table(bill)])
        say()
        say(bill_remark(bill))
        say()
    say(provenance_line(findings.meta))


def print_bills(meta: Provenance, bills: list[Bill]) -> None:
    """Print each provider's bill in short, to end a diagnosis, and then what was replayed."""
    for bill in bills:
        say()
        say(bill_headline(bill))
        _print_tables(summary_tables(bill))
        say()
        say(bill_remark(bill))
    say()
    say(provenance_line(meta))


def summary_tables(bill: Bill) -> list[TextTable]:
    """Return the tables that a diagnosis shows of a bill. Some may be empty."""
    return [spending_report.charges_table(bill), _cache_options_table(bill), _misses_table(bill)]


def _print_tables(tables: Iterable[TextTable]) -> None:
    for table in tables:
        if table.rows:
            say()
            table.print()


def bill_headline(bill: Bill) -> str:
    """Return the opening of a bill. A missing price comes first, since it puts every amount in doubt."""
    return " ".join([*price_warnings([bill]), _spending_sentence(bill)])


def _spending_sentence(bill: Bill) -> str:
    """Return what the log says was spent, or why that is unknown."""
    spending = bill.spending
    provider = PROVIDER_NAMES.get(bill.provider)
    requests = text.count(bill.requests, "request")
    if not spending.reported_requests:
        reason = f"reports no cache hits from {provider}" if provider else "names no provider whose prices kvsim has"
        output = f"The output costs {format_dollars(spending.output_dollars)}. " if spending.output_dollars else ""
        return (
            f"The log {reason}, so what was spent is unknown. {output}In a replay, the input of its {requests} "
            "would cost:"
        )
    if spending.reported_requests < bill.requests:
        requests = f"{spending.reported_requests:,} of {requests}"
    spent: str = format_amount(spending.spent_cost, spending.spent_dollars)
    if spending.spent_dollars is None:
        spent += " base-price tokens"
    if spending.total_dollars is None:
        return f"The log says that {spent} went on input to {provider}, in {requests}."
    return (
        f"The log says that {spent} went on input to {provider}, and {format_dollars(spending.output_dollars)} on "
        f"output: {format_dollars(spending.total_dollars)} in all, for {requests}."
    )


def reported_remark(rates: ReportedRates | None, replayed_with: str) -> str:
    """Return a sentence that compares the log's hit rate with the replay's, or "" if the log reports none.

    `replayed_with` says how the log was replayed, as in "with its own lifetimes".
    """
    if not rates:
        return ""
    return (
        f"The log reports hits on {text.percent(rates.reported_token_hit_rate)} of input tokens; "
        f"replayed {replayed_with}, kvsim finds {text.percent(rates.replayed_token_hit_rate)}."
    )


def _share_saved(bill: Bill, change: BillChange) -> float:
    """Return the share of the input's cost that a change saves: in dollars if known, since models differ in price."""
    saved = change.saved_cost if change.saved_dollars is None else change.saved_dollars
    spent = bill.spending.spent_dollars or bill.spending.spent_cost or 1
    # Rounding error must not look like a saving, and adding zero turns -0.0 into 0.0.
    return round(saved / spent, 9) + 0.0


def _cache_options_table(bill: Bill) -> TextTable:
    """Return the table of what each cache option would cost, compared with the real spending if that is known."""
    if bill.spending.spent_cost:
        change_columns: Columns[BillChange] = {
            "if every request had used": lambda row: row.change,
            "token hit rate": lambda row: text.percent(row.token_hit_rate),
            "input bill": lambda row: format_amount(row.cost, row.dollars),
            "saved": lambda row: format_amount(row.saved_cost, row.saved_dollars),
            "share saved": lambda row: text.percent(_share_saved(bill, row)),
        }
        return TextTable.of(bill.changes, change_columns)
    option_columns: Columns[PlanCost] = {
        "cache option": lambda row: row.plan,
        "token hit rate": lambda row: text.percent(row.token_hit_rate),
        "input bill": lambda row: format_amount(row.cost, row.dollars),
        "against no caching": lambda row: text.times(row.cost_vs_uncached),
        "due to expiry": lambda row: text.percent(row.expiry_cost / max(row.cost, 1)),
    }
    return TextTable.of(bill.plans, option_columns)


def _misses_table(bill: Bill) -> TextTable:
    """Return the table that splits the provider's cache misses by cause."""
    misses = [row for row in bill.misses if row.tokens]
    missed_tokens = sum(row.tokens for row in misses)

    def saving(row: MissCause) -> str:
        return text.NULL if row.cause == "new" else format_amount(row.extra_cost, row.extra_dollars)

    columns: Columns[MissCause] = {
        "why the provider missed": lambda row: _MISS_CAUSES[row.cause],
        "tokens": lambda row: text.number(row.tokens),
        "share": lambda row: text.percent(row.tokens / missed_tokens),
        "a hit would have saved": saving,
    }
    return TextTable.of(misses, columns)


def bill_remark(bill: Bill) -> str:
    """Return the paragraph under the tables: the cheapest cache option, and what the figures assume."""
    cheapest = next((change for change in bill.changes if change.change == bill.cheapest), None)
    if cheapest and _share_saved(bill, cheapest) <= 0:
        sentences = ["No cache option is cheaper than what the log used."]
    else:
        sentences = [f"Cheapest: {bill.cheapest}."]
    if bill.reported:
        sentences.append(reported_remark(bill.reported, "with its own lifetimes"))
    sentences += [_NOTES_ON_CAUSES[row.cause] for row in bill.misses if row.tokens and row.cause in _NOTES_ON_CAUSES]
    if bill.assumed_written_tokens:
        sentences.append(
            f"The log does not say whether {text.compact(bill.assumed_written_tokens)} tokens were written to "
            "the cache; they are counted as written."
        )
    if bill.changes and bill.provider in ("openai_earlier", "other"):
        sentences.append("These models cache by themselves, so every miss is counted as a write.")
    return " ".join([*sentences, *_sentences_on_prices(bill)])


def _sentences_on_prices(bill: Bill) -> list[str]:
    """Return the sentences that say which prices were used, and which were missing."""
    sentences = []
    if bill.requests_by_listed_model:
        sentences.append(f"Priced as {', '.join(bill.requests_by_listed_model)}.")
    if bill.long_prompt_requests:
        sentences.append(
            f"The higher price of long prompts applies to {text.count(bill.long_prompt_requests, 'request')}."
        )
    sentences += [
        f"{text.count(row.requests, 'request')} used {row.words}, at {row.multiplier:g} times the price."
        for row in bill.multipliers
        if row.multiplier is not None
    ]
    if bill.unlisted_requests:
        sentences.append(
            f"{bill.unlisted_requests:,} requests name no model on the price list, so their cache reads get the "
            "usual discount and their output has no price; --prices FILE adds a model."
        )
    if bill.plans[0].dollars is None:
        sentences.append("Bills are in input tokens at the base price; --input-price gives dollars.")
    sentences.append(f"Prices as of {bill.prices_as_of}.")
    return sentences
