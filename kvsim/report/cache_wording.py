"""The sentences and tables of a cache diagnosis, which the terminal and the HTML page share."""

from collections.abc import Callable

from kvsim import text
from kvsim.diagnosis.causes import SessionCost
from kvsim.diagnosis.findings import DiagnosisFindings, LeverSaving
from kvsim.diagnosis.measured.verdicts import UNEXPLAINED
from kvsim.diagnosis.regime import RegimeRange
from kvsim.report.table import Columns, TextTable

# A log may ask for many different cache lifetimes. Only this many are named or drawn.
MAX_LIFETIMES_SHOWN = 4
# A smaller saving would be shown as 0%.
_SMALLEST_SHARE_SHOWN = 0.005

_CAUSES = {
    "new": "new content",
    "broken_prefix": "broken prefix",
    "no_checkpoint": "seen before, but no checkpoint was kept there",
    "expired": "expired by the TTL",
    "overflow": "no room beside the requests in flight",
    "evicted_avoidable": "evicted, but Belady would keep it",
    "evicted_unavoidable": "evicted under any policy",
}
_REGIME_MEANINGS = {
    "overloaded": "the requests in flight alone do not fit in the cache",
    "capacity-bound": "blocks are evicted before they are needed again",
    "ttl-bound": "blocks expire before they are needed again",
    "prefix-bound": "agents rewrite their prompts, so what is cached no longer matches",
}
_REGIME_CURES = {"capacity-bound": "unlimited room", "ttl-bound": "no TTL", "prefix-bound": "stable prefixes"}


def regime_name(verdict: DiagnosisFindings | RegimeRange) -> str:
    """Return the name of what limits the cache. A mixed regime lists its parts."""
    if verdict.regime == "mixed":
        return f"mixed: {' and '.join(verdict.parts)}"
    return verdict.regime


def headline(findings: DiagnosisFindings) -> str:
    """Return the verdict in one line."""
    if findings.regime == UNEXPLAINED:
        return "Verdict: the measurements contradict the replay"
    if findings.ranges:
        return f"Verdict with unlimited room: {regime_name(findings)}"
    return f"Verdict: {regime_name(findings)}"


def summary(findings: DiagnosisFindings) -> str:
    """Return a paragraph on what the verdict means, how LRU does, and what lifting each limit would save."""
    sentences = [] if findings.regime == UNEXPLAINED else [_regime_sentence(findings)]
    if findings.regime == "overloaded":
        overflow_share = text.percent(findings.overflow_blocks / findings.measures.blocks)
        sentences.append(f"{overflow_share} of all blocks find no room beside them.")
    sentences.append(_hit_rate_sentence(findings))
    savings = [
        f"{share:.0%} with {_REGIME_CURES[regime]}"
        for regime, share in findings.saved_share_if_lifted.items()
        if share >= _SMALLEST_SHARE_SHOWN
    ]
    if savings:
        sentences.append(f"The computed tokens would fall by {', by '.join(savings)}.")
    return " ".join(sentences)


def _regime_sentence(findings: DiagnosisFindings) -> str:
    if findings.parts:
        meaning = "; ".join(_REGIME_MEANINGS[part] for part in findings.parts)
        return f"{meaning[0].upper()}{meaning[1:]}."
    if findings.causes.get("no_checkpoint"):
        return "Most of what is computed is new content, or has no checkpoint to resume from."
    return "Most of what is computed is new content."


def _hit_rate_sentence(findings: DiagnosisFindings) -> str:
    if findings.logged_lifetimes_seconds:
        lifetimes = map(text.duration, findings.logged_lifetimes_seconds[:MAX_LIFETIMES_SHOWN])
        ttl = f"the log's own lifetimes ({' or '.join(lifetimes)})"
    elif findings.ttl_seconds is None:
        ttl = "no TTL"
    else:
        ttl = f"a TTL of {text.duration(findings.ttl_seconds)}"
    sentence = (
        f"With {text.size(findings.capacity_blocks, findings.meta)} and {ttl}, LRU hits "
        f"{text.percent(findings.measures.token_hit_rate)} of input tokens "
        f"and computes the other {text.compact(findings.measures.computed_tokens)}"
    )
    if findings.reported_computed_tokens is not None:
        sentence += f" (the log reports {text.compact(findings.reported_computed_tokens)})"
    return f"{sentence}."


def policy_remark(findings: DiagnosisFindings) -> str:
    """Return a remark on how much a better eviction policy could save."""
    belady_is_a_bound = not findings.meta.belady_caveat
    if not findings.policy_could_matter:
        reason = "even Belady would save under 1%" if belady_is_a_bound else "evictions cost under 1%"
        return f"No eviction policy could matter here: {reason}."
    saved_share = text.percent(findings.causes["evicted_avoidable"] / findings.measures.computed_tokens)
    if belady_is_a_bound:
        belady = "Belady, the ideal policy that knows the future,"
    else:
        belady = "Belady, which knows the future but is no bound for a model with checkpoints,"
    remark = f"{belady} would save {saved_share} of the computed tokens."
    if any(lever.lever == "better_policy" for lever in findings.levers):
        return remark
    return f"No online policy that was tried beats LRU here. {remark}"


def ttl_remark(findings: DiagnosisFindings) -> str:
    """Return a remark on why a longer lifetime is not advised although blocks expire, or "" if there is none."""
    if not (findings.ttls_not_worth_buying and findings.causes["expired"]):
        return ""
    ttls = " or ".join(map(text.duration, findings.ttls_not_worth_buying))
    return f"The provider sells a TTL of {ttls}, but it is not advised: the bill below has a cheaper choice."


def ranges_table(findings: DiagnosisFindings) -> TextTable:
    """Return the table of which regime holds in each range of cache sizes."""

    def size_range(row: RegimeRange, format_size: Callable[[int], str]) -> str:
        if row.to_blocks is None:
            return f"from {format_size(row.from_blocks)}" if row.from_blocks else "any size"
        if not row.from_blocks:
            return f"under {format_size(row.to_blocks)}"
        return f"{format_size(row.from_blocks)} to {format_size(row.to_blocks)}"

    columns: Columns[RegimeRange] = {
        "blocks": lambda row: size_range(row, text.number),
        "memory": lambda row: size_range(row, lambda blocks: text.memory(blocks, findings.meta)),
        "regime": regime_name,
    }
    return TextTable.of(findings.ranges, columns)


def levers_table(findings: DiagnosisFindings) -> TextTable:
    """Return the table of the changes that would save work."""
    columns: Columns[LeverSaving] = {
        "what to change": lambda lever: lever.saving.words,
        "tokens saved": lambda lever: text.compact(lever.saving.saved_tokens),
        "share of computed": lambda lever: text.percent(lever.saving.saved_share),
    }
    return TextTable.of(findings.levers, columns)


def causes_table(findings: DiagnosisFindings) -> TextTable:
    """Return the table that splits the computed tokens by why they were not cached."""
    labels = dict(_CAUSES)
    if findings.meta.belady_caveat:
        labels["evicted_unavoidable"] = "evicted under Belady too"
    tokens_by_cause = {labels[cause]: tokens for cause, tokens in findings.causes.items()}
    return _shares_table("why tokens were computed", tokens_by_cause)


def gaps_table(findings: DiagnosisFindings) -> TextTable:
    """Return the table that splits the recomputed tokens by how long the agent had been idle."""
    return _shares_table("idle gap before the request", {row.idle_gap: row.recomputed_tokens for row in findings.gaps})


def _shares_table(heading: str, tokens_by_label: dict[str, int]) -> TextTable:
    """Return a table of each label's tokens and its share of all. Labels with no tokens are left out."""
    total_tokens = max(sum(tokens_by_label.values()), 1)
    rows = [
        [label, text.number(tokens), text.percent(tokens / total_tokens)]
        for label, tokens in tokens_by_label.items()
        if tokens
    ]
    return TextTable([heading, "tokens", "share"], rows)


def sessions_table(findings: DiagnosisFindings) -> TextTable:
    """Return the table of the sessions that lose the most tokens."""
    columns: Columns[SessionCost] = {
        "session": lambda row: row.session,
        "requests": lambda row: text.number(row.requests),
        "recomputed": lambda row: text.compact(row.recomputed_tokens),
        "broken prefix": lambda row: text.compact(row.broken_prefix_tokens),
    }
    return TextTable.of(findings.sessions, columns)


def ages_remark(findings: DiagnosisFindings) -> str:
    """Return a remark that compares how long idle blocks survive with how long agents stay idle."""
    eviction_age = findings.age_summary.eviction_age_seconds
    idle_gap = findings.age_summary.idle_gap_seconds
    sentences = []
    if eviction_age:
        sentences.append(
            f"Blocks are evicted after a median of {text.duration(eviction_age.p50)} idle "
            f"(p10 {text.duration(eviction_age.p10)}, p90 {text.duration(eviction_age.p90)})."
        )
        if idle_gap:
            longer_share = text.percent(findings.age_summary.share_of_gaps_over_eviction_age)
            sentences.append(f"{longer_share} of the idle gaps between requests are longer than that.")
        if findings.ttl_seconds is not None:
            sentences.append(f"The TTL is {text.duration(findings.ttl_seconds)}.")
    else:
        sentences.append("Nothing is evicted.")
    if idle_gap:
        sentences.append(
            f"Idle gaps are {text.duration(idle_gap.p50)} at the median and {text.duration(idle_gap.p90)} at p90."
        )
    return " ".join(sentences)
