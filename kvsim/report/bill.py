"""The sentences and tables about an API provider's bill, for `kvsim bill` and `kvsim diagnose`."""

from kvsim import text
from kvsim.billing.bill import Bill, BillChange, MissCause, PlanCost, ReportedRates
from kvsim.provenance import Provenance
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say

_PROVIDERS = {
    "anthropic": "Anthropic",
    "openai": "OpenAI",
    "openai_earlier": "earlier OpenAI models",
    "other": "other makers' models",
}
_MISS_CAUSES = {
    "new": "new content",
    "expiry": "expiry",
    "compaction": "compaction",
    "changed_model": "a changed model",
    "changed_prefix": "a changed prefix",
    "never_written": "sent before, but not written to the cache",
    "unexplained": "unexplained",
}


def print_bills(meta: Provenance, bills: list[Bill], lead: bool = False) -> None:
    """Print each provider's bill, and then what was replayed.

    Pass `lead` if nothing was printed before, to leave out the empty line at the top.
    """
    for index, bill in enumerate(bills):
        if index > 0 or not lead:
            say()
        say(bill_headline(bill))
        for table in (bill_table(bill), misses_table(bill)):
            if table.rows:
                say()
                table.print()
        say()
        say(bill_remark(bill))
    say()
    say(provenance_line(meta))


def _amount(base_price_tokens: float, dollars: float | None) -> text.Numeral:
    """Return a cost in dollars if the price is known, and otherwise in input tokens at the base price."""
    if dollars is None:
        return text.compact(round(base_price_tokens))
    is_under_a_cent = 0.00005 <= abs(dollars) < 0.01
    digits = 4 if is_under_a_cent else 2
    sign = "-" if round(dollars, digits) < 0 else ""
    return text.Numeral(f"{sign}${abs(dollars):,.{digits}f}")


def bill_headline(bill: Bill) -> str:
    """Return what the log says was spent on input, or why that is unknown."""
    spending = bill.spending
    provider = _PROVIDERS.get(bill.provider)
    if spending.spent_cost is None:
        reason = f"reports no cache hits from {provider}" if provider else "names no provider whose prices kvsim has"
        return (
            f"The log {reason}, so what was spent is unknown. In a replay, its {bill.requests:,} requests would cost:"
        )
    spent: str = _amount(spending.spent_cost, spending.spent_dollars)
    if spending.spent_dollars is None:
        spent += " base-price tokens"
    requests = f"{bill.requests:,} requests"
    if spending.reported_requests < bill.requests:
        requests = f"{spending.reported_requests:,} of {requests}"
    return (
        f"The log says that {spent} went on input to {provider}, in {requests}: "
        f"{text.compact(spending.read_tokens)} tokens read from the cache, "
        f"{text.compact(spending.written_tokens)} written to it, and {text.compact(spending.uncached_tokens)} uncached."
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
    """Return the share of the spending that a change saves: in dollars if known, since models differ in price."""
    saved = change.saved_cost if change.saved_dollars is None else change.saved_dollars
    spent = bill.spending.spent_dollars or bill.spending.spent_cost or 1
    # Rounding error must not look like a saving, and adding zero turns -0.0 into 0.0.
    return round(saved / spent, 9) + 0.0


def bill_table(bill: Bill) -> TextTable:
    """Return the table of what each cache option would cost, compared with the real spending if that is known."""
    if bill.spending.spent_cost:
        change_columns: Columns[BillChange] = {
            "if every request had used": lambda row: row.change,
            "token hit rate": lambda row: text.percent(row.token_hit_rate),
            "bill": lambda row: _amount(row.cost, row.dollars),
            "saved": lambda row: _amount(row.saved_cost, row.saved_dollars),
            "share saved": lambda row: text.percent(_share_saved(bill, row)),
        }
        return TextTable.of(bill.spending.changes, change_columns)
    option_columns: Columns[PlanCost] = {
        "cache option": lambda row: row.plan,
        "token hit rate": lambda row: text.percent(row.token_hit_rate),
        "bill": lambda row: _amount(row.cost, row.dollars),
        "against no caching": lambda row: text.times(row.cost_vs_uncached),
        "due to expiry": lambda row: text.percent(row.expiry_cost / max(row.cost, 1)),
    }
    return TextTable.of(bill.plans, option_columns)


def misses_table(bill: Bill) -> TextTable:
    """Return the table that splits the provider's cache misses by cause."""
    misses = [row for row in bill.spending.misses if row.tokens]
    missed_tokens = sum(row.tokens for row in misses)

    def saving(row: MissCause) -> str:
        return text.NULL if row.cause == "new" else _amount(row.extra_cost, row.extra_dollars)

    columns: Columns[MissCause] = {
        "why the provider missed": lambda row: _MISS_CAUSES[row.cause],
        "tokens": lambda row: text.number(row.tokens),
        "share": lambda row: text.percent(row.tokens / missed_tokens),
        "a hit would have saved": saving,
    }
    return TextTable.of(misses, columns)


def bill_remark(bill: Bill) -> str:
    """Return the paragraph under the tables: the cheapest cache option, and what the prices assume."""
    spending = bill.spending
    cheapest = next((change for change in spending.changes if change.change == bill.cheapest), None)
    if cheapest and _share_saved(bill, cheapest) <= 0:
        sentences = ["No cache option is cheaper than what the log used."]
    else:
        sentences = [f"Cheapest: {bill.cheapest}."]
    if bill.reported:
        sentences.append(reported_remark(bill.reported, "with its own lifetimes"))
    if any(row.cause == "unexplained" and row.tokens for row in spending.misses):
        sentences.append(
            "A miss is unexplained if the prompt should still have been cached and the log shows no change to it. "
            "Either it was edited without getting shorter, or the provider lost it."
        )
    if spending.assumed_written_tokens:
        sentences.append(
            f"The log does not say whether {text.compact(spending.assumed_written_tokens)} tokens were written to "
            "the cache; they are counted as written."
        )
    if bill.requests_by_listed_model:
        sentences.append(f"Priced as {', '.join(bill.requests_by_listed_model)}.")
    if bill.long_prompt_requests:
        sentences.append(f"{bill.long_prompt_requests:,} requests pay the higher price of long prompts.")
    if bill.unlisted_requests:
        sentences.append(
            f"{bill.unlisted_requests:,} requests name no model on the price list, so their cache reads get the "
            "usual discount; --prices FILE adds a model."
        )
    if bill.plans[0].dollars is None:
        sentences.append("Bills are in input tokens at the base price; --input-price gives dollars.")
    sentences.append(f"Output tokens are not included. Prices as of {bill.prices_as_of}.")
    return " ".join(sentences)
