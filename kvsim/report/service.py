"""The diagnosis of a service in plain words and tables, shared by the terminal and the page."""

import shlex

from kvsim import text
from kvsim.analysis.load import LoadPoint
from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.diagnosis.service.gains import WORTHWHILE, LeverGain
from kvsim.diagnosis.service.limit import AMPLE
from kvsim.diagnosis.service.remedy import Remedy, RemedyStep
from kvsim.diagnosis.service.trials import SLICES
from kvsim.report.simulation import goal_words, hardware_words, latency, load_words
from kvsim.report.table import Columns, TextTable
from kvsim.serving.config import SIZES
from kvsim.serving.tiers import TIERS

_HEADLINES = {
    "cache": "The cache limits this service",
    "prefill": "Prefill limits this service",
    "decode": "Decode limits this service",
    "routing": "Routing limits this service",
    "nothing": "Nothing limits this service at this load",
}
_REASONS = {
    "cache": "because the GPUs have too little memory to keep every conversation",
    "prefill": "because the GPUs are busy reading new prompts",
    "decode": "because the GPUs are busy writing answers",
    "routing": "because requests are sent to replicas that are busy or lack their conversation",
    "nothing": "and the service keeps up",
}


def seconds(value: float | None) -> text.Numeral:
    if value is None:
        return text.NULL
    return text.Numeral(f"{value:,.0f} s" if value >= 9.95 else f"{value:.2g} s")


def dollars(amount: float) -> str:
    return (
        f"${amount:,.0f}" if amount >= 100 or amount == round(amount) else f"${amount:,.{2 if amount >= 0.1 else 4}f}"
    )


def load_name(found: ServiceFindings, load: float) -> str:
    return text.count(load, "agent") if found.load.unit == "agents" else f"{load:g}× the recorded rate"


def headline(found: ServiceFindings) -> str:
    if found.limit == "nothing" and found.rejections:
        return "This service rejects requests, and keeps up with the rest"
    return _HEADLINES[found.limit]


def set_up(found: ServiceFindings) -> str:
    prefill = found.meta.setup.prefill_replicas
    replicas = f", {found.today.replicas:,} replicas" * (found.today.replicas > 1)
    replicas = f", {prefill:,} prefill and {found.today.replicas:,} decode workers" if prefill else replicas
    return f"{found.meta.provenance.trace}, simulated with {hardware_words(found.meta)}{replicas}"


def _serves_more(lever: LeverGain) -> bool:
    return lever.gain >= WORTHWHILE and lever.gain_low > 0


def recommended(found: ServiceFindings) -> LeverGain | None:
    """The best lever that takes no GPU and that real engines have, if any is clearly better and in no way worse."""
    free = [each for each in found.levers if not (each.extra_replicas or each.kvsim_only or each.worsens)]
    bar = 0.75 * (found.today.measures.p90_ttft_seconds or 0)
    quicker = [each for each in free if (each.p90_ttft_seconds or bar) < bar and each.gain > -WORTHWHILE]
    quickest = min(quicker, key=lambda each: each.p90_ttft_seconds or 0, default=None)
    return None if found.limit == "nothing" else next(filter(_serves_more, free), quickest)


def answer(found: ServiceFindings) -> list[str]:
    """Three sentences: how it is today, the best change that takes no GPU, and what more GPUs would do.

    Any rejections come before them.
    """
    today, best = found.today, recommended(found)
    hardware = text.count(today.gpus, "GPU") if today.gpus else text.count(today.replicas, "replica")
    cost = f" ({dollars(found.dollars_per_hour)} an hour)" if found.dollars_per_hour else ""
    load = load_name(found, found.load.today)
    load = load if today.agents or (found.load.unit == "speedup" and found.load.today != 1) else "the log's own load"
    first = (
        f"With {load} on {hardware}{cost}, one request in ten waits "
        f"{seconds(today.measures.p90_ttft_seconds)} or more for its answer to begin, {_REASONS[found.limit]}."
    )
    if best:
        second = f"With no more GPUs, {best.words} would {_effect(best)}."
    elif found.limit == "nothing" and not found.rejections:
        cliff = found.load.cliff
        room = f"up to about {load_name(found, cliff or found.load.points[-1].load)}{'' if cliff else ' and beyond'}"
        second = f"There is no need to buy anything: throughput grows {room}."
    else:
        second = "No setting of vLLM or SGLang that was tried clearly helps, and nor does host memory."
    more = next(each for each in found.levers if each.lever == "more_replicas")
    extra = f" ({dollars(more.extra_dollars_per_hour)} more an hour)" if more.extra_dollars_per_hour else ""
    added = text.count(more.extra_gpus, "GPU") if more.extra_gpus else text.count(more.extra_replicas, "replica")
    effect = f"not help: it worsens {' and '.join(more.worsens)}" if more.harms else _effect(more)
    third = f"Adding {added}{extra}{' instead' * bool(best)} would {effect}." if more.extra_replicas else more.note
    return [f"{found.rejections}. The figures below leave them out."] * bool(found.rejections) + [first, second, third]


def _effect(lever: LeverGain) -> str:
    amount = f"{1 + lever.gain:.1f} times as many" if lever.gain >= 1 else f"{lever.gain:.0%} more"
    served = f"{amount} requests" if _serves_more(lever) else "no clear gain in throughput"
    return (
        f"make that wait {seconds(lever.p90_ttft_seconds)}{' and serve' if _serves_more(lever) else ', with'} {served}"
    )


def figures(found: ServiceFindings) -> list[tuple[str, str, str]]:
    """Each has a name, a value and what it means."""
    today = found.today.measures
    wait, compute = seconds(today.mean_wait_seconds), seconds(found.mean_compute_seconds)
    rows = [
        (
            "Requests served",
            f"{text.number(today.requests_per_hour)} an hour",
            f"{text.percent(today.token_hit_rate, 0)} of prompt tokens come from the cache.",
        ),
        (
            "Time to first token (TTFT)",
            f"{seconds(today.mean_ttft_seconds)} on average",
            f"That is {wait} waiting to start and {compute} computing. "
            f"Half take under {seconds(today.p50_ttft_seconds)}.",
        ),
        (
            "GPU time",
            f"{today.busy_share:.0%} busy",
            f"{today.prefill_share:.0%} reading prompts (prefill), "
            + f"{today.loading_share:.0%} loading the cache, " * (today.loading_share >= 0.005)
            + f"{max(today.busy_share - today.prefill_share - today.loading_share, 0):.0%} writing answers (decode).",
        ),
    ]
    if found.dollars_per_hour:
        each = dollars(1000 * found.dollars_per_hour / today.requests_per_hour)
        rows.append(("GPU cost", f"{dollars(found.dollars_per_hour)} an hour", f"That is {each} a thousand requests."))
    return rows


def cliff_remark(found: ServiceFindings) -> str:
    curve = found.load
    if curve.cliff is None:
        return f"No cliff is near: throughput still grows at {load_name(found, curve.points[-1].load)}."
    past = "throughput falls" if curve.collapses else "throughput levels off and waits grow"
    share = curve.today / curve.cliff
    where = "at it" if share == 1 else f"{share:.1f} times that" if share >= 1.5 else f"{share:.0%} of that"
    return f"The cliff is at about {load_name(found, curve.cliff)}: past it, {past}. Today's load is {where}."


def evidence(found: ServiceFindings) -> str:
    times = found.answer_seconds
    routed = "" if times.best_router is None else f"{seconds(times.best_router)} with the best router, "
    return (
        f"An answer of average length takes {seconds(times.today)} in all. It would take {routed}"
        f"{seconds(times.unlimited_cache)} with an unlimited cache, and {seconds(times.ample_gpus)} with such a cache "
        f"and {AMPLE} times the GPUs."
    )


def takes(found: ServiceFindings, lever: LeverGain) -> str:
    if lever.flags == found.flags:
        return "no change"
    if lever.kvsim_only:
        return "new engine code"
    needs = [text.count(lever.extra_gpus, "GPU")] if lever.extra_gpus else []
    needs += [text.count(lever.extra_replicas, "replica")] if lever.extra_replicas and not needs else []
    needs += [f"{dollars(lever.extra_dollars_per_hour)} an hour"] if lever.extra_dollars_per_hour else []
    needs += [f"{text.number(lever.extra_host_gib)} GiB of RAM"] if lever.extra_host_gib else []
    return ", ".join(needs) or ("RAM" if lever.needs_host_memory else "a setting")


def gain(lever: LeverGain) -> text.Numeral:
    return text.Numeral(f"{lever.gain:+z,.0%}")


def interval(lever: LeverGain) -> text.Numeral:
    return text.Numeral(f"{lever.gain_low:+z,.0%} to {lever.gain_high:+z,.0%}")


def caution(lever: LeverGain) -> str:
    return f"Not recommended: it worsens {' and '.join(lever.worsens)}." if lever.harms else ""


def also_tried(lever: LeverGain) -> str:
    tried = "; ".join(f"{each.setting} ({text.number(each.requests_per_hour)} an hour)" for each in lever.also_tried)
    return f"Also tried: {tried}." if tried else ""


def levers_table(found: ServiceFindings) -> TextTable:
    columns: Columns[LeverGain] = {
        "what to change": lambda lever: (
            lever.words.removeprefix("the ") + " (kvsim only)" * lever.kvsim_only + " (slower)" * lever.harms
        ),
        "requests/h": lambda lever: text.number(lever.requests_per_hour),
        "gain": gain,
        "95% interval": interval,
        "TTFT mean": lambda lever: seconds(lever.mean_ttft_seconds),
        "p90": lambda lever: seconds(lever.p90_ttft_seconds),
        "takes": lambda lever: takes(found, lever),
    }
    return TextTable.of(found.levers, columns)


def remedy_remark(found: ServiceFindings, remedy: Remedy) -> str:
    goal = goal_words(remedy.ttft_seconds, remedy.tpot_seconds)
    if remedy.is_met_today:
        return f"Today's set-up keeps {goal}."
    if found.rejections:
        return f"No change keeps {goal} while requests are rejected."
    if not remedy.is_met:
        nearest = " These steps come nearest." * bool(remedy.steps)
        return f"Nothing that was tried keeps {goal}; `kvsim plan` also tries other GPUs and layouts.{nearest}"
    last, steps = remedy.steps[-1], text.count(len(remedy.steps), "step")
    added = (
        text.count(last.extra_gpus, "more GPU") if last.extra_gpus else text.count(last.extra_replicas, "more replica")
    )
    cost = f" ({dollars(last.extra_gpus * found.gpu_price)} an hour)" if last.extra_gpus and found.gpu_price else ""
    buys = (
        f"{added}{cost}, since no combination of settings and host memory is enough"
        if last.extra_replicas
        else "no more GPUs"
    )
    return f"To keep {goal} takes {steps}, and {buys}. Each row includes those above it."


def remedy_table(remedy: Remedy) -> TextTable:
    columns: Columns[RemedyStep] = {
        "step": lambda step: step.words.removeprefix("the ") + " (may change quality)" * step.may_change_quality,
        "TTFT mean": lambda step: seconds(step.mean_ttft_seconds),
        "p90": lambda step: seconds(step.p90_ttft_seconds),
        "TPOT p90": lambda step: latency(step.p90_tpot_seconds),
        "requests/h": lambda step: text.number(step.requests_per_hour),
    }
    return TextTable.of(remedy.steps, columns)


def remedy_flags(remedy: Remedy) -> list[str]:
    return [f"{name}: {flags}" for step in remedy.steps for name, flags in step.engine_flags.items()]


def load_table(found: ServiceFindings) -> TextTable:
    columns: Columns[LoadPoint] = {
        found.load.unit: lambda point: text.number(point.load),
        "requests an hour": lambda point: text.number(point.requests_per_hour),
        "TTFT, median": lambda point: seconds(point.p50_ttft_seconds),
        "TTFT, p90": lambda point: seconds(point.p90_ttft_seconds),
        "cache hits": lambda point: text.percent(point.token_hit_rate, 0),
    }
    return TextTable.of(found.load.points, columns)


def method(found: ServiceFindings) -> str:
    fixed = "" if found.today.agents else " The log fixes the requests, so where the service keeps up, compare TTFT."
    return (
        "Each change is simulated alone on the same work, so gains do not add up. "
        f"Intervals pair {SLICES} successive parts of the runs.{fixed}"
    )


def assumptions(found: ServiceFindings) -> dict[str, str]:
    meta, today, provenance = found.meta, found.today, found.meta.provenance
    tiers = {kind.words: today.settings[SIZES[kind.setting]] for kind in TIERS}
    engine = [
        f"each replica caches {text.size(today.capacity_blocks, provenance)}",
        *(f"{name} of {text.size(blocks, provenance)}" for name, blocks in tiers.items() if blocks != 0),
        f"{today.settings['policy']} eviction",
        f"{today.settings['admission']} admission",
        *([f"the {today.settings['router']} router"] if any(each.lever == "router" for each in found.levers) else []),
    ]
    price = f"{dollars(found.gpu_price)} a GPU-hour, as given; host memory is not priced" if found.gpu_price else ""
    rows = {
        "Times": f"all are simulated. {meta.timing}".rstrip(". "),
        "Engine": ", ".join(engine),
        "Load": f"{provenance.requests:,} requests in {provenance.sessions:,} sessions; {load_words(meta, [today])}",
        "Price": price or "none was given, so there are no dollars; --gpu-price adds them",
        "Defaults": "; ".join(meta.assumptions),
    }
    return {name: f"{words}." for name, words in rows.items() if words}


def command(flags: list[str]) -> str:
    return f"kvsim simulate TRACE {shlex.join(flags)}"
