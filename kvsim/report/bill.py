"""A provider's bill in words and tables, for `kvsim bill`, `kvsim diagnose` and the page."""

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
_MISSES = {
    "new": "new content",
    "expiry": "expiry",
    "compaction": "compaction",
    "changed_model": "a changed model",
    "changed_prefix": "a changed prefix",
    "never_written": "sent before, but not written to the cache",
    "unexplained": "unexplained",
}


def print_bills(meta: Provenance, bills: list[Bill], lead: bool = False) -> None:
    """`lead` is for output that starts here."""
    for index, bill in enumerate(bills):
        if index or not lead:
            say()
        say(bill_headline(bill))
        for table in (table for table in (bill_table(bill), misses_table(bill)) if table.rows):
            say()
            table.print()
        say()
        say(bill_remark(bill))
    say()
    say(provenance_line(meta))


def _amount(cost: float, dollars: float | None) -> text.Numeral:
    if dollars is None:
        return text.compact(round(cost))
    digits = 4 if 0.00005 <= abs(dollars) < 0.01 else 2
    return text.Numeral(f"{'-' * (round(dollars, digits) < 0)}${abs(dollars):,.{digits}f}")


def bill_headline(bill: Bill) -> str:
    spending, provider = bill.spending, _PROVIDERS.get(bill.provider)
    if spending.spent_cost is None:
        lacks = f"reports no cache hits from {provider}" if provider else "names no provider that has prices here"
        return f"The log {lacks}, so what was spent is unknown. Replayed, {bill.requests:,} requests would cost:"
    spent = _amount(spending.spent_cost, spending.spent_dollars) + " base-price tokens" * (
        spending.spent_dollars is None
    )
    some = f"{spending.reported_requests:,} of " * (spending.reported_requests < bill.requests)
    read, written, uncached = map(
        text.compact, (spending.read_tokens, spending.written_tokens, spending.uncached_tokens)
    )
    return (
        f"The log says that {spent} went on input to {provider}, in {some}{bill.requests:,} requests: "
        f"{read} tokens read from the cache, {written} written to it, and {uncached} uncached."
    )


def reported_remark(rates: ReportedRates | None, replayed_with: str) -> str:
    if not rates:
        return ""
    reported, ours = text.percent(rates.reported_token_hit_rate), text.percent(rates.replayed_token_hit_rate)
    return f"The log reports hits on {reported} of input tokens; replayed {replayed_with}, kvsim finds {ours}."


def _share_saved(bill: Bill, change: BillChange) -> float:
    """Models differ in price, so dollars outrank tokens."""
    saved = change.saved_cost if change.saved_dollars is None else change.saved_dollars
    return round(saved / (bill.spending.spent_dollars or bill.spending.spent_cost or 1), 9) + 0.0


def bill_table(bill: Bill) -> TextTable:
    if bill.spending.spent_cost:
        changes: Columns[BillChange] = {
            "had every request used": lambda row: row.change,
            "token hit rate": lambda row: text.percent(row.token_hit_rate),
            "bill": lambda row: _amount(row.cost, row.dollars),
            "saved": lambda row: _amount(row.saved_cost, row.saved_dollars),
            "of the spending": lambda row: text.percent(_share_saved(bill, row)),
        }
        return TextTable.of(bill.spending.changes, changes)
    columns: Columns[PlanCost] = {
        "plan": lambda row: row.plan,
        "token hit rate": lambda row: text.percent(row.token_hit_rate),
        "bill": lambda row: _amount(row.cost, row.dollars),
        "against no caching": lambda row: text.times(row.cost_vs_uncached),
        "due to expiry": lambda row: text.percent(row.expiry_cost / max(row.cost, 1)),
    }
    return TextTable.of(bill.plans, columns)


def misses_table(bill: Bill) -> TextTable:
    misses = [row for row in bill.spending.misses if row.tokens]
    columns: Columns[MissCause] = {
        "why the provider missed": lambda row: _MISSES[row.cause],
        "tokens": lambda row: text.number(row.tokens),
        "share": lambda row: text.percent(row.tokens / sum(each.tokens for each in misses)),
        "a hit would have saved": lambda row: (
            text.NULL if row.cause == "new" else _amount(row.extra_cost, row.extra_dollars)
        ),
    }
    return TextTable.of(misses, columns)


def bill_remark(bill: Bill) -> str:
    spending = bill.spending
    best = next((each for each in spending.changes if each.change == bill.cheapest), None)
    saves = not best or _share_saved(bill, best) > 0
    sentences = [
        f"Cheapest: {bill.cheapest}." if saves else "No plan is cheaper than what the log used.",
        reported_remark(bill.reported, "with its own lifetimes"),
    ]
    if any(row.cause == "unexplained" and row.tokens for row in spending.misses):
        sentences.append(
            "An unexplained miss came within the lifetime, with no change that the log shows: the prompt was edited "
            "without shrinking, or the provider lost it."
        )
    if assumed := spending.assumed_written_tokens:
        sentences.append(f"The log does not say whether {text.compact(assumed)} tokens were written; they count so.")
    if bill.requests_by_listed_model:
        sentences.append(f"Priced as {', '.join(bill.requests_by_listed_model)}.")
    if bill.long_prompt_requests:
        sentences.append(f"{bill.long_prompt_requests:,} requests pay the higher price of long prompts.")
    if bill.unlisted_requests:
        sentences.append(
            f"{bill.unlisted_requests:,} requests name no model on the price list, and get the usual price of a read; "
            "--prices FILE adds a model."
        )
    if bill.plans[0].dollars is None:
        sentences.append("Bills are in input tokens at the base price; --input-price gives dollars.")
    return " ".join(filter(None, [*sentences, f"Output is left out. Prices as of {bill.prices_as_of}."]))
