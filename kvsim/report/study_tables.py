"""The tables of the experiments' pages, each with a heading and a note on how to read it.

Each `_section` function takes a table's rows and returns paragraphs of Markdown.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kvsim import text
from kvsim.analysis.intervals import UNDECIDED
from kvsim.plain import to_dict
from kvsim.report.simulation_wording import TIER_BOUNDS_NOTE
from kvsim.report.table import Columns, TextTable
from kvsim.report.units import latency
from kvsim.study.ablation import AblationRow
from kvsim.study.hints import HintRow
from kvsim.study.leaderboard import Standing, mean_gap_closed
from kvsim.study.levers import GOODPUT_TTFT_SECONDS, NOTHING, TREATMENTS, LeverRow
from kvsim.study.tiers import TierRow

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Row = TypeVar("Row")
Key = TypeVar("Key")

GAP_CLOSED_NOTE = "A gap closed of 0 is as good as LRU, 1 is as good as Belady, and below 0 is worse than LRU."


def group_by(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Return the rows that share each key, with the keys in the order in which they first appear."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _plain_section(heading: str, note: str, rows: Sequence["DataclassInstance"]) -> list[str]:
    """Show the rows as they are, with a column for each field."""
    headings = [field.replace("_", " ") for field in to_dict(rows[0])]
    cells = [[_format_field(field, value) for field, value in to_dict(row).items()] for row in rows]
    return [f"## {heading}", note, TextTable(headings, cells).markdown()]


def _format_field(field: str, value: float | str | None) -> str:
    """Return a value in the format that its field's name calls for."""
    if isinstance(value, str):
        return value
    if field == "capacity_blocks":
        return text.capacity(value)
    if field == "gap_closed":
        return text.decimal(value)
    if field.endswith(("_vs_lru", "_vs_fixed")):
        return text.times(value)
    if field.endswith(("share", "rate")):
        return text.percent(value)
    return text.number(value)


def _ablation_section(rows: list[AblationRow]) -> list[str]:
    without_lru = [row for row in rows if row.policy != "lru"]
    return [
        "## Recompute cost against LRU",
        "Recompute cost is the work of computing again what had been cached. Each figure is a multiple of LRU's, so "
        "lower is better. Its 95% interval is in brackets, and it is bold if that interval excludes 1.",
        _ablation_table(without_lru, _format_cost_ratio),
        "## Block hit rate",
        "Each figure is the share of all requested blocks that were in the cache. Belady knows the future, so it "
        "shows how much there is to gain.",
        _ablation_table(rows, lambda row: text.percent(row.block_hit_rate, 2)),
        "## How often each policy lost to LRU",
        "The trace was resampled to get the intervals. Each figure is the share of those samples in which the policy "
        "cost more than LRU.",
        _ablation_table(without_lru, lambda row: text.percent(row.intervals.share_of_draws_worse, 0)),
    ]


def _ablation_table(rows: list[AblationRow], format_cell: Callable[[AblationRow], str]) -> str:
    """Return a table with a row for each cache size and a column for each policy."""
    policies = list(group_by(rows, lambda row: row.policy))
    rows_by_size = group_by(rows, lambda row: (row.scope, row.capacity_blocks))
    cells = [
        [scope, text.capacity(size), *map(format_cell, size_rows)] for (scope, size), size_rows in rows_by_size.items()
    ]
    return TextTable(["scope", "blocks", *policies], cells).markdown()


def _format_cost_ratio(row: AblationRow) -> str:
    intervals = row.intervals
    cell: str = text.NULL
    if intervals.cost_ratio is not None:
        cell = f"{text.times(intervals.cost_ratio)} [{intervals.cost_ratio_low:.3f}, {intervals.cost_ratio_high:.3f}]"
    return text.Numeral(cell if intervals.verdict == UNDECIDED else f"**{cell}**")


def _standings_section(heading: str, note: str, rows: list[Standing]) -> list[str]:
    """Show a row for each policy, best first, and a column for each cache size."""

    def format_score(row: Standing) -> str:
        return text.Numeral(f"{text.decimal(row.score.gap_closed)} ({text.times(row.score.recompute_cost_vs_lru)})")

    sizes = [f"{text.capacity(size)} blocks" for size in group_by(rows, lambda row: row.score.capacity_blocks)]
    rows_by_policy = group_by(rows, lambda row: row.policy)
    means = {policy: mean_gap_closed(policy_rows) for policy, policy_rows in rows_by_policy.items()}
    cells = [
        [policy, text.decimal(means[policy]), *map(format_score, rows_by_policy[policy])]
        for policy in sorted(means, key=lambda policy: -means[policy])
    ]
    return [f"## {heading}", note, TextTable(["policy", "mean", *sizes], cells).markdown()]


def _hints_section(rows: list[HintRow]) -> list[str]:
    def with_margin(value: float, margin: float) -> str:
        return text.Numeral(f"{text.decimal(value)} ± {margin:.3f}")

    columns: Columns[HintRow] = {
        "policy": lambda row: row.policy,
        "hints": lambda row: row.hints,
        "sigma": lambda row: text.number(row.sigma),
        "requests with a hint": lambda row: text.percent(row.share, 0),
        "gap closed": lambda row: with_margin(row.gap_closed, row.gap_closed_margin),
        "gain over no hints": lambda row: with_margin(row.gain, row.gain_margin) if row.share else text.NULL,
    }
    return [
        "## Gap closed with each quality of hints",
        "Sigma is the size of the hints' error: 0 is exact, and at 1 a third of the hints are off by more than a "
        f"factor of 2.7. {GAP_CLOSED_NOTE} Hints clearly help where the gain is larger than the 95% margin after it.",
        TextTable.of(rows, columns).markdown(),
    ]


def _levers_section(rows: list[LeverRow]) -> list[str]:
    ratio_columns: Columns[LeverRow] = {
        "change": lambda row: row.change,
        "compared with": lambda row: row.against,
        "throughput": lambda row: text.Numeral(row.throughput),
        "p90 TTFT": lambda row: text.Numeral(row.ttft),
    }
    figure_columns: Columns[LeverRow] = {
        "change": lambda row: row.change,
        "agents": lambda row: text.number(row.agents),
        "token hits": lambda row: text.percent(row.token_hit_rate),
        "requests an hour": lambda row: text.number(row.simulated_requests_per_hour),
        "goodput": lambda row: text.number(row.simulated_goodput_per_hour),
        "p90 TTFT": lambda row: latency(row.simulated_p90_ttft_seconds),
        "mean start wait": lambda row: latency(row.simulated_mean_start_wait_seconds),
        "p99 turn wait": lambda row: latency(row.simulated_p99_turn_wait_seconds),
    }
    treatments = [[treatment.name, treatment.description, treatment.arm] for treatment in TREATMENTS]
    rows_by_load = group_by(rows, lambda row: row.load)

    paragraphs = [
        "## The changes",
        'These are the names that the plot and the tables use. The "component" arm is a better eviction policy, and '
        'the "interface" arm changes what the cache is told or given. The "control" should gain nothing, and '
        '"nothing" marks a baseline.',
        TextTable(["change", "what it is", "arm"], treatments).markdown(),
        "## What each change gains",
        "Each figure is a multiple of the one for the set-up that it is compared with, and its 95% interval is in "
        "brackets. For throughput, higher is better. For the time to first token (TTFT), lower is better.",
    ]
    for load, load_rows in rows_by_load.items():
        changes = [row for row in load_rows if row.arm != NOTHING]
        paragraphs += [f"### {load.capitalize()}", TextTable.of(changes, ratio_columns).markdown()]
    paragraphs += [
        "## The figures behind those ratios",
        f"Goodput is the requests an hour whose TTFT is at most {GOODPUT_TTFT_SECONDS} s. Start wait is how long a "
        "session waits to be admitted, and turn wait is how long each of its later requests waits. An admission rule "
        "gains throughput by making someone wait, so read these two columns beside its gain.",
    ]
    for load, load_rows in rows_by_load.items():
        paragraphs += [f"### Figures {load}", TextTable.of(load_rows, figure_columns).markdown()]
    return paragraphs


def _tiers_section(rows: list[TierRow]) -> list[str]:
    columns: Columns[TierRow] = {
        "host policy": lambda row: row.host_policy,
        "write policy": lambda row: row.write_policy,
        "requests an hour": lambda row: text.number(row.simulated_requests_per_hour),
        "against LRU": lambda row: text.Numeral(row.throughput),
        "token hits": lambda row: text.percent(row.token_hit_rate),
        "held": lambda row: text.percent(row.held_share),
        "Belady": lambda row: text.percent(row.belady_share),
    }
    paragraphs = ["## The figures", f"Intervals of 95% are in brackets. {TIER_BOUNDS_NOTE} Those two are for one seed."]
    for agents, load_rows in group_by(rows, lambda row: row.agents).items():
        paragraphs += [f"### {agents} agents", TextTable.of(load_rows, columns).markdown()]
    return paragraphs


# For each table, by the name of its CSV file: the function that turns its rows into a section of the page.
SECTIONS: dict[str, Callable[[Any], list[str]]] = {
    "validate": partial(
        _plain_section,
        "Hit rate by cache size",
        "Each row is one cache size, with the share of requested blocks that were in the cache. Belady knows the "
        "future, so no policy can hit more.",
    ),
    "validate-fast25": partial(
        _plain_section,
        "Beside Mooncake's FAST'25 paper",
        "Each row has kvsim's figure and then the paper's. The maximum cache ratio is the paper's name for the token "
        "hit rate of an unlimited cache.",
    ),
    "characterize": partial(
        _plain_section,
        "This trace beside the published study's",
        'The column "ours" is this trace, and "study agentx" is the AgentX trace that the published study used. An '
        "idle gap lasts from the end of an agent's request to the arrival of its next one. A duty cycle is the share "
        "of a session's span during which it has a request in flight.",
    ),
    "gap": partial(
        _plain_section,
        "Computed tokens by idle gap",
        "Each row covers the requests that came after an idle gap of that length. Recomputed tokens had been in the "
        "cache before, while first-time tokens are those that an unlimited cache would compute too. Within a scope, "
        "each of their shares sums to 100%. The last column has the published study's shares of recomputed tokens, "
        "which sum to only 78%.",
    ),
    "ablation": _ablation_section,
    "ablation-ttl": partial(
        _plain_section,
        "How often the 300 s TTL fired",
        'A TTL equals LRU only if it never fires. "Times fired" counts the requests that had blocks expire, and '
        '"expired share" is out of all blocks that left the cache. The last column counts the requests that hit fewer '
        "blocks than under LRU.",
    ),
    "hints": _hints_section,
    "hints-held-out": partial(
        _plain_section,
        "On sessions that were not used to design `adaptive`",
        "This repeats the main cases on every third session alone, to check that the gain does not come from tuning. "
        "Fewer sessions are a lighter load, so compare these rows with each other.",
    ),
    "levers": _levers_section,
    "tiers": _tiers_section,
    "lifetimes": partial(
        _plain_section,
        "Memory held and tokens recomputed",
        "Each row is one setting of a rule, with the memory that it holds, in block-seconds, and the tokens that it "
        'recomputes. Lower is better for both. "Seconds" is the length of a fixed TTL. For a '
        "hazard-chosen TTL, it is how long the rule thinks it worth holding a block for one hit. For the offline "
        "best, which knows the future, it is the longest pause through which a block is kept. The last column "
        "compares a hazard-chosen TTL with the fixed one that holds as much memory.",
    ),
    "checkpoints": partial(
        _plain_section,
        "Each way of keeping checkpoints",
        "A retention interval adds a checkpoint every so many tokens, and 0 adds none. "
        '"Checkpoints share" is the part of the cache that checkpoints take, on average. The last column compares all '
        "computed tokens, new content included, with those of LRU with no interval, so below 1 is better.",
    ),
    "leaderboard": partial(
        _standings_section,
        "All policies, best first",
        f"Each cell has the gap closed at that cache size. {GAP_CLOSED_NOTE} In brackets is the recompute cost as a "
        "multiple of LRU's, where lower is better.",
    ),
    "leaderboard-signals": partial(
        _standings_section,
        "`adaptive` with signals switched off",
        "Each row takes away one of the things that `adaptive` notices about a request, or all of them. The further a "
        "row falls below plain `adaptive`, the more that signal matters. The cells read as in the table above.",
    ),
    "leaderboard-held-out": partial(
        _plain_section,
        "`adaptive` on data that was not used to design it",
        "If `adaptive` gained only because it was tuned to this trace, the gap closed would fall to about 0 here.",
    ),
    "leaderboard-sizes": partial(
        _plain_section,
        "`adaptive` from 1,000 to 512,000 blocks",
        "This checks whether `adaptive` does harm at any size. The last column compares all computed tokens, new "
        "content included, with LRU's, so above 1 is worse than LRU.",
    ),
}
