"""A diagnosis in plain words and tables, shared by the terminal and the page."""

from collections.abc import Callable

from kvsim import text
from kvsim.diagnosis.causes import SessionCost
from kvsim.diagnosis.findings import DiagnosisFindings, LeverSaving
from kvsim.diagnosis.regime import RegimeRange
from kvsim.report.table import Columns, TextTable

CAUSES = {
    "new": "new content",
    "broken_prefix": "broken prefix",
    "no_checkpoint": "seen before, but no checkpoint was kept there",
    "expired": "expired by the TTL",
    "overflow": "overflow of requests in flight",
    "evicted_avoidable": "evicted, but Belady would keep it",
    "evicted_unavoidable": "evicted under any policy",
}
_MEANINGS = {
    "overloaded": "the requests in flight alone do not fit",
    "capacity-bound": "blocks are evicted before they are needed again",
    "ttl-bound": "blocks expire before they are needed again",
    "prefix-bound": "agents rewrite their prompts, so what is cached no longer matches",
}
_LIFTED = {"capacity-bound": "unlimited room", "ttl-bound": "no TTL", "prefix-bound": "stable prefixes"}


def regime_name(found: DiagnosisFindings | RegimeRange) -> str:
    return f"mixed: {' and '.join(found.parts)}" if found.regime == "mixed" else found.regime


def headline(found: DiagnosisFindings) -> str:
    name = regime_name(found)
    return f"Verdict with unlimited room: {name}" if found.ranges else f"Verdict: {name}"


def summary(found: DiagnosisFindings) -> str:
    unavoidable = "new content" + ", or has no checkpoint to resume from" * bool(found.causes.get("no_checkpoint"))
    meaning = "; ".join(_MEANINGS[part] for part in found.parts) or f"most of what is computed is {unavoidable}"
    ttl = "no TTL" if found.ttl_seconds is None else f"a TTL of {text.duration(found.ttl_seconds)}"
    if found.logged_lifetimes_seconds:
        ttl = f"the log's own lifetimes ({' or '.join(map(text.duration, found.logged_lifetimes_seconds[:4]))})"
    computed, logged = text.compact(found.measures.computed_tokens), found.reported_computed_tokens
    sentences = [
        f"{meaning[0].upper()}{meaning[1:]}.",
        f"With {text.size(found.capacity_blocks, found.meta)} and {ttl}, LRU hits "
        f"{text.percent(found.measures.token_hit_rate)} of input tokens "
        f"and computes {computed} of them{'' if logged is None else f' (the log reports {text.compact(logged)})'}.",
    ]
    if found.regime == "overloaded":
        share = text.percent(found.overflow_blocks / found.measures.blocks)
        sentences.insert(1, f"{share} of all blocks find no room beside them.")
    savings = [
        f"{share:.0%} with {_LIFTED[name]}" for name, share in found.saved_share_if_lifted.items() if share >= 0.005
    ]
    if savings:
        sentences.append(f"The computed tokens would fall by {', by '.join(savings)}.")
    return " ".join(sentences)


def policy_remark(found: DiagnosisFindings) -> str:
    hybrid = bool(found.meta.belady_caveat)
    if not found.policy_could_matter:
        why = "evictions cost under 1%" if hybrid else "even Belady would save under 1%"
        return f"No eviction policy could matter here: {why}."
    saved = text.percent(found.causes["evicted_avoidable"] / found.measures.computed_tokens)
    none = not any(lever.lever == "better_policy" for lever in found.levers)
    role = "which knows the future but is no bound for a model with checkpoints" if hybrid else "the offline bound"
    return "No online policy that was tried beats LRU here. " * none + f"Belady, {role}, would save {saved}."


def ranges_table(found: DiagnosisFindings) -> TextTable:
    def span(row: RegimeRange, show: Callable[[int], str]) -> str:
        low, high = row.from_blocks, row.to_blocks
        if high is None:
            return f"from {show(low)}" if low else "any size"
        return f"{show(low)} to {show(high)}" if low else f"under {show(high)}"

    columns: Columns[RegimeRange] = {
        "blocks": lambda row: span(row, text.number),
        "memory": lambda row: span(row, lambda blocks: text.memory(blocks, found.meta)),
        "regime": regime_name,
    }
    return TextTable.of(found.ranges, columns)


def levers_table(found: DiagnosisFindings) -> TextTable:
    columns: Columns[LeverSaving] = {
        "what to change": lambda lever: lever.saving.words,
        "tokens saved": lambda lever: text.compact(lever.saving.saved_tokens),
        "of computed": lambda lever: text.percent(lever.saving.saved_share),
    }
    return TextTable.of(found.levers, columns)


def _shares_table(heading: str, amounts: dict[str, int]) -> TextTable:
    whole = max(sum(amounts.values()), 1)
    rows = [[name, text.number(tokens), text.percent(tokens / whole)] for name, tokens in amounts.items() if tokens]
    return TextTable([heading, "tokens", "share"], rows)


def causes_table(found: DiagnosisFindings) -> TextTable:
    words = CAUSES | ({"evicted_unavoidable": "evicted under Belady too"} if found.meta.belady_caveat else {})
    return _shares_table("why tokens were computed", {words[name]: tokens for name, tokens in found.causes.items()})


def gaps_table(found: DiagnosisFindings) -> TextTable:
    return _shares_table("idle gap before", {row.idle_gap: row.recomputed_tokens for row in found.gaps})


def sessions_table(found: DiagnosisFindings) -> TextTable:
    columns: Columns[SessionCost] = {
        "session": lambda row: row.session,
        "requests": lambda row: text.number(row.requests),
        "recomputed": lambda row: text.compact(row.recomputed_tokens),
        "broken prefix": lambda row: text.compact(row.broken_prefix_tokens),
    }
    return TextTable.of(found.sessions, columns)


def ages_remark(found: DiagnosisFindings) -> str:
    age, gap, ttl = found.age_summary.eviction_age_seconds, found.age_summary.idle_gap_seconds, found.ttl_seconds
    gaps = f"Idle gaps are {text.duration(gap.p50)} at the median and {text.duration(gap.p90)} at p90." if gap else ""
    if not age:
        return f"Nothing is evicted. {gaps}".strip()
    low, middle, high = map(text.duration, (age.p10, age.p50, age.p90))
    evicted = f"Blocks are evicted after {middle} idle (p10 {low}, p90 {high})"
    evicted += "" if ttl is None else f", against a TTL of {text.duration(ttl)}"
    return evicted + (
        f"; {text.percent(found.age_summary.share_of_gaps_over_eviction_age)} of gaps are longer. {gaps}"
        if gap
        else "."
    )
