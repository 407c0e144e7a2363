"""The tables that show where the money in a provider's bill went."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kvsim import text
from kvsim.billing.bill import Bill, SourceBills
from kvsim.billing.spending import ContextSpending, NamedSpending, Spending
from kvsim.report.table import TextTable

Row = TypeVar("Row", NamedSpending, ContextSpending)

PROVIDER_NAMES = {
    "anthropic": "Anthropic",
    "openai": "OpenAI",
    "openai_earlier": "earlier OpenAI models",
    "other": "other makers' models",
}
_NUM_SESSIONS_SHOWN = 5
# A sentence says what reading from the cache cost in contexts longer than this. It is one of the bands' edges.
_LONG_CONTEXT_TOKENS = 100_000


def format_dollars(dollars: float | None) -> text.Numeral:
    """Return dollars to the cent, or to four decimals if they are less than a cent."""
    if dollars is None:
        return text.NULL
    is_under_a_cent = 0.00005 <= abs(dollars) < 0.01
    digits = 4 if is_under_a_cent else 2
    sign = "-" if round(dollars, digits) < 0 else ""
    return text.Numeral(f"{sign}${abs(dollars):,.{digits}f}")


def format_amount(base_price_tokens: float | None, dollars: float | None) -> text.Numeral:
    """Return a cost in dollars if the price is known, and otherwise in input tokens at the base price."""
    if dollars is None and base_price_tokens is not None:
        return text.compact(round(base_price_tokens))
    return format_dollars(dollars)


def _whole(spending: Spending, bill: Bill) -> float:
    """Return a part of a bill in the fullest measure that the whole bill has: with output, in dollars, or neither."""
    if bill.spending.total_dollars is not None:
        return spending.total_dollars or 0
    if bill.spending.spent_dollars is not None:
        return spending.spent_dollars or 0
    return spending.spent_cost or 0


def _share(amount: float | None, bill: Bill) -> text.Numeral:
    """Return an amount, in the unit that `_whole` uses, as a percentage of the bill."""
    whole = _whole(bill.spending, bill)
    return text.percent(amount / whole if amount is not None and whole else None)


def charges_table(bill: Bill) -> TextTable:
    """Return the table of what was paid for reads, writes, uncached input and output, or an empty one."""
    spending = bill.spending
    has_dollars = spending.spent_dollars is not None
    charges = [
        ("cache reads", spending.read_tokens, spending.read_cost, spending.read_dollars),
        ("cache writes", spending.written_tokens, spending.written_cost, spending.written_dollars),
        ("uncached input", spending.uncached_tokens, spending.uncached_cost, spending.uncached_dollars),
        ("output", spending.output_tokens, None, spending.output_dollars),
    ]
    rows: list[list[str]] = [
        [name, text.number(tokens), format_amount(cost, dollars), _share(dollars if has_dollars else cost, bill)]
        for name, tokens, cost, dollars in charges
    ]
    headings = ["paid for", "tokens", "bill" if has_dollars else "base-price tokens", "share"]
    return TextTable(headings, rows if spending.reported_requests else [])


def sessions_table(bill: Bill) -> TextTable:
    """Return the table of the dearest sessions. It is empty if there is only one."""
    sessions = bill.breakdown.by_session[:_NUM_SESSIONS_SHOWN]
    return _breakdown_table(bill, "dearest sessions", sessions if len(sessions) > 1 else [], lambda row: row.name)


def models_table(bill: Bill) -> TextTable:
    """Return the table of each model's spending. It is empty if there is only one."""
    models = bill.breakdown.by_model
    table = _breakdown_table(bill, "model", models if len(models) > 1 else [], lambda row: row.name or "not named")
    if bill.spending.spent_dollars is not None or not bill.requests_by_listed_model:
        return table
    # One model without a price puts the whole bill in tokens, and must not hide what the others cost.
    rows = [
        [*row, format_dollars(model.spending.total_dollars)] for row, model in zip(table.rows, models, strict=False)
    ]
    return TextTable([*table.headings, "dollars, with output"], rows)


def contexts_table(bill: Bill) -> TextTable:
    """Return the table of spending by the length of the prompt. It is empty if all prompts are in one band."""

    def label(band: ContextSpending) -> str:
        if band.up_to_tokens is None:
            return f"over {text.compact(band.over_tokens)}"
        if not band.over_tokens:
            return f"up to {text.compact(band.up_to_tokens)}"
        return f"{text.compact(band.over_tokens)} to {text.compact(band.up_to_tokens)}"

    bands = bill.breakdown.by_context
    return _breakdown_table(bill, "context length", bands if len(bands) > 1 else [], label)


def _breakdown_table(bill: Bill, heading: str, rows: Sequence[Row], label: Callable[[Row], str]) -> TextTable:
    """Return a table with a row for each part of a bill. All its amounts are in the unit of the whole bill."""
    has_dollars = bill.spending.spent_dollars is not None

    def amount(cost: float | None, dollars: float | None) -> str:
        return format_amount(cost, dollars if has_dollars else None)

    columns: dict[str, Callable[[Row], str]] = {
        heading: label,
        "requests": lambda row: text.number(row.spending.reported_requests),
        "reads": lambda row: amount(row.spending.read_cost, row.spending.read_dollars),
        "writes": lambda row: amount(row.spending.written_cost, row.spending.written_dollars),
        "uncached": lambda row: amount(row.spending.uncached_cost, row.spending.uncached_dollars),
    }
    if bill.spending.total_dollars is None:
        columns["all input"] = lambda row: amount(row.spending.spent_cost, row.spending.spent_dollars)
    else:
        columns["output"] = lambda row: format_dollars(row.spending.output_dollars)
        columns["in all"] = lambda row: format_dollars(row.spending.total_dollars)
    columns["share"] = lambda row: _share(_whole(row.spending, bill), bill)
    return TextTable.of(rows, columns)


def long_context_remark(bill: Bill) -> str:
    """Return a sentence on what the cache reads cost in long contexts, or "" if there were none."""
    bands = [band.spending for band in bill.breakdown.by_context if band.over_tokens >= _LONG_CONTEXT_TOKENS]
    dollars = sum(band.read_dollars or 0 for band in bands)
    if not (dollars and bill.spending.read_dollars):
        return ""
    return (
        f"Of the {format_dollars(bill.spending.read_dollars)} for cache reads, {format_dollars(dollars)} is in "
        f"contexts over {_LONG_CONTEXT_TOKENS:,} tokens: every request pays to read its whole context again."
    )


def sources_table(sources: Sequence[SourceBills]) -> TextTable:
    """Return a table with a row for each source and provider. A dash is a sum that is not known in dollars."""
    columns: dict[str, Callable[[tuple[str, Bill]], str]] = {
        "source": lambda row: row[0],
        "provider": lambda row: PROVIDER_NAMES.get(row[1].provider, "unknown"),
        "requests": lambda row: text.number(row[1].requests),
        "reads": lambda row: format_dollars(row[1].spending.read_dollars),
        "writes": lambda row: format_dollars(row[1].spending.written_dollars),
        "uncached": lambda row: format_dollars(row[1].spending.uncached_dollars),
        "output": lambda row: format_dollars(row[1].spending.output_dollars),
        "in all": lambda row: format_dollars(row[1].spending.total_dollars),
    }
    return TextTable.of([(source.source, bill) for source in sources for bill in source.bills], columns)
