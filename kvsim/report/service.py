"""The sentences and tables of a service's diagnosis, which the terminal and the HTML page share.

A lever is one change to the service, such as more host memory, that was simulated to see what it gains.
"""

from kvsim import text
from kvsim.analysis.load import LoadPoint
from kvsim.diagnosis.measured.comparison import MeasuredComparison
from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.diagnosis.service.gains import LeverGain
from kvsim.diagnosis.service.limit import AMPLE
from kvsim.diagnosis.service.recommendation import serves_more
from kvsim.diagnosis.service.remedy import Remedy, RemedyStep
from kvsim.diagnosis.service.trials import SLICES
from kvsim.launch import shell
from kvsim.launch.engines import ENGINES
from kvsim.report import measured
from kvsim.report.simulation_wording import allowance_note, describe_hardware, describe_latency_target, describe_load
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import output_reuse_words
from kvsim.report.units import dollars, latency, rough_seconds
from kvsim.serving.config import SIZES
from kvsim.serving.tiers import TIERS

# A smaller share would be shown as 0%.
_SMALLEST_SHARE_SHOWN = 0.005

_HEADLINES = {
    "cache": "The cache limits this service",
    "prefill": "Prefill limits this service",
    "decode": "Decode limits this service",
    "routing": "Routing limits this service",
    "nothing": "Nothing limits this service at this load",
    "unexplained": "The measurements contradict the simulation",
}
_REASONS = {
    "cache": "because the GPUs have too little memory to keep every conversation",
    "prefill": "because the GPUs are busy reading new prompts",
    "decode": "because the GPUs are busy writing answers",
    "routing": "because requests are sent to replicas that are busy or lack their conversation",
    "nothing": "and the service keeps up",
}


def headline(findings: ServiceFindings) -> str:
    """Return what limits the service, in one line."""
    if findings.limit == "nothing" and findings.rejections:
        return "This service rejects requests, and keeps up with the rest"
    return _HEADLINES[findings.limit]


def setup_line(findings: ServiceFindings) -> str:
    """Return one line that names the trace and the simulated hardware."""
    line = f"{findings.meta.provenance.trace}, simulated with {describe_hardware(findings.meta)}"
    num_replicas = findings.today.replicas
    if num_prefill_workers := findings.meta.setup.prefill_replicas:
        return f"{line}, {num_prefill_workers:,} prefill and {num_replicas:,} decode workers"
    if num_replicas > 1:
        return f"{line}, {num_replicas:,} replicas"
    return line


def answer(findings: ServiceFindings, comparison: MeasuredComparison | None) -> list[str]:
    """Return three sentences: how the service does today, the best change without GPUs, and what more GPUs would do.

    If requests are rejected, a sentence on that comes first. So does a caution if measurements disagree, and if
    they contradict the verdict, that caution is all that is said.
    """
    if comparison and comparison.withheld_verdict:
        return [measured.caution(comparison)]
    lever = findings.recommended
    sentences = [
        _today_sentence(findings),
        _best_change_sentence(findings, lever),
        _more_gpus_sentence(findings, is_alternative=lever is not None),
    ]
    if findings.rejections:
        sentences.insert(0, f"{findings.rejections}. The figures below leave them out.")
    if comparison and not comparison.agrees:
        sentences.insert(0, measured.caution(comparison))
    return sentences


def _name_load(findings: ServiceFindings, load: float) -> str:
    """Return a load with its unit, such as "16 agents" or "2× the recorded rate"."""
    if findings.load.unit == "agents":
        return text.count(load, "agent")
    return f"{load:g}× the recorded rate"


def _today_sentence(findings: ServiceFindings) -> str:
    today = findings.today
    hardware = text.count(today.gpus, "GPU") if today.gpus else text.count(today.replicas, "replica")
    if findings.dollars_per_hour:
        hardware += f" ({dollars(findings.dollars_per_hour)} an hour)"
    is_sped_up = findings.load.unit == "speedup" and findings.load.today != 1
    load = _name_load(findings, findings.load.today) if today.agents or is_sped_up else "the log's own load"
    wait = rough_seconds(today.measures.p90_ttft_seconds)
    return (
        f"With {load} on {hardware}, one request in ten waits {wait} or more for its answer to begin, "
        f"{_REASONS[findings.limit]}."
    )


def _best_change_sentence(findings: ServiceFindings, lever: LeverGain | None) -> str:
    if lever:
        return f"With no more GPUs, {lever.words} would {_describe_effect(lever)}."
    if findings.limit != "nothing" or findings.rejections:
        return "Neither host memory nor any setting of vLLM or SGLang that was tried clearly helps."
    if findings.load.cliff:
        extent = _name_load(findings, findings.load.cliff)
    else:
        extent = f"{_name_load(findings, findings.load.points[-1].load)} and beyond"
    return f"There is no need to buy anything: throughput grows up to about {extent}."


def _more_gpus_sentence(findings: ServiceFindings, is_alternative: bool) -> str:
    """Return what more replicas would do. `is_alternative` says that another change was recommended just before."""
    lever = next(lever for lever in findings.levers if lever.lever == "more_replicas")
    if not lever.extra_replicas:
        return lever.note
    added = text.count(lever.extra_gpus, "GPU") if lever.extra_gpus else text.count(lever.extra_replicas, "replica")
    if lever.extra_dollars_per_hour:
        added += f" ({dollars(lever.extra_dollars_per_hour)} more an hour)"
    if is_alternative:
        added += " instead"
    if lever.harms:
        return f"Adding {added} would not help: it worsens {' and '.join(lever.worsens)}."
    return f"Adding {added} would {_describe_effect(lever)}."


def _describe_effect(lever: LeverGain) -> str:
    """Return what a lever does to the wait and to throughput, as the rest of a sentence after "would"."""
    wait = f"make that wait {rough_seconds(lever.p90_ttft_seconds)}"
    if not serves_more(lever):
        return f"{wait}, with no clear gain in throughput"
    if lever.gain >= 1:
        return f"{wait} and serve {1 + lever.gain:.1f} times as many requests"
    return f"{wait} and serve {lever.gain:.0%} more requests"


def key_figures(findings: ServiceFindings) -> list[tuple[str, str, str]]:
    """Return today's main figures, each as a name, a value, and a sentence that explains the value."""
    today = findings.today.measures
    decode_share = max(today.busy_share - today.prefill_share - today.loading_share, 0)
    gpu_work = [f"{today.prefill_share:.0%} reading prompts (prefill)"]
    if today.loading_share >= _SMALLEST_SHARE_SHOWN:
        gpu_work.append(f"{today.loading_share:.0%} loading the cache")
    gpu_work.append(f"{decode_share:.0%} writing answers (decode)")
    figures = [
        (
            "Requests served",
            f"{text.number(today.requests_per_hour)} an hour",
            f"{text.percent(today.token_hit_rate, 0)} of prompt tokens come from the cache.",
        ),
        (
            "Time to first token (TTFT)",
            f"{rough_seconds(today.mean_ttft_seconds)} on average",
            f"That is {rough_seconds(today.mean_wait_seconds)} waiting to start and "
            f"{rough_seconds(findings.mean_compute_seconds)} computing. "
            f"Half of the requests take under {rough_seconds(today.p50_ttft_seconds)}.",
        ),
        ("GPU time", f"{today.busy_share:.0%} busy", f"{', '.join(gpu_work)}."),
    ]
    if findings.dollars_per_hour:
        hourly_cost = dollars(findings.dollars_per_hour)
        cost_per_thousand = dollars(1000 * findings.dollars_per_hour / today.requests_per_hour)
        figures.append(("GPU cost", f"{hourly_cost} an hour", f"That is {cost_per_thousand} a thousand requests."))
    return figures


def cliff_remark(findings: ServiceFindings) -> str:
    """Return where the cliff is, which is the load past which throughput stops growing, and how near today's is."""
    curve = findings.load
    if curve.cliff is None:
        return f"No cliff is near: throughput still grows at {_name_load(findings, curve.points[-1].load)}."
    consequence = "throughput falls" if curve.collapses else "throughput levels off and waits grow"
    load_over_cliff = curve.today / curve.cliff
    if load_over_cliff == 1:
        position = "right at the cliff"
    elif load_over_cliff >= 1.5:
        position = f"{load_over_cliff:.1f} times that"
    else:
        position = f"{load_over_cliff:.0%} of that"
    cliff = _name_load(findings, curve.cliff)
    return f"The cliff is at about {cliff}: past it, {consequence}. Today's load is {position}."


def evidence(findings: ServiceFindings) -> str:
    """Return how long an answer takes today and with each limit lifted. The verdict rests on these times."""
    times = findings.answer_seconds
    alternatives = []
    if times.best_router is not None:
        alternatives.append(f"{rough_seconds(times.best_router)} with the best router")
    alternatives.append(f"{rough_seconds(times.unlimited_cache)} with an unlimited cache")
    return (
        f"An answer of average length takes {rough_seconds(times.today)} in all. It would take "
        f"{', '.join(alternatives)}, and {rough_seconds(times.ample_gpus)} with such a cache "
        f"and {AMPLE} times the GPUs."
    )


def requirements(findings: ServiceFindings, lever: LeverGain) -> str:
    """Return what one needs to use a lever, such as "a setting" or "8 GPUs, $16 an hour"."""
    if lever.flags == findings.flags:
        return "no change"
    if lever.needs_plugin:
        return "kvsim's plug-in"
    if lever.kvsim_only:
        return "new engine code"
    needs = []
    if lever.extra_gpus:
        needs.append(text.count(lever.extra_gpus, "GPU"))
    elif lever.extra_replicas:
        needs.append(text.count(lever.extra_replicas, "replica"))
    if lever.extra_dollars_per_hour:
        needs.append(f"{dollars(lever.extra_dollars_per_hour)} an hour")
    if lever.extra_host_gib:
        needs.append(f"{text.number(lever.extra_host_gib)} GiB of RAM")
    if needs:
        return ", ".join(needs)
    return "RAM" if lever.needs_host_memory else "a setting"


def gain(lever: LeverGain) -> text.Numeral:
    """Return a lever's gain in throughput, as a signed percentage."""
    return text.Numeral(f"{lever.gain:+z,.0%}")


def gain_interval(lever: LeverGain) -> text.Numeral:
    """Return the 95% interval of a lever's gain in throughput."""
    return text.Numeral(f"{lever.gain_low:+z,.0%} to {lever.gain_high:+z,.0%}")


def caution(lever: LeverGain) -> str:
    """Return a warning if the lever does harm, and otherwise ""."""
    return f"Not recommended: it worsens {' and '.join(lever.worsens)}." if lever.harms else ""


def also_tried(lever: LeverGain) -> str:
    """Return a sentence that lists the lever's other simulated settings, or "" if there were none."""
    trials = [f"{trial.setting} ({text.number(trial.requests_per_hour)} an hour)" for trial in lever.also_tried]
    return f"Also tried: {'; '.join(trials)}." if trials else ""


def levers_table(findings: ServiceFindings) -> TextTable:
    """Return the table of what each lever gains and what it needs."""

    def label(lever: LeverGain) -> str:
        words = lever.words.removeprefix("the ")
        if lever.kvsim_only:
            words += " (kvsim only)"
        if lever.harms:
            words += " (slower)"
        return words

    columns: Columns[LeverGain] = {
        "what to change": label,
        "requests/h": lambda lever: text.number(lever.requests_per_hour),
        "gain": gain,
        "95% interval": gain_interval,
        "TTFT mean": lambda lever: rough_seconds(lever.mean_ttft_seconds),
        "p90": lambda lever: rough_seconds(lever.p90_ttft_seconds),
        "needs": lambda lever: requirements(findings, lever),
    }
    return TextTable.of(findings.levers, columns)


def remedy_remark(findings: ServiceFindings, remedy: Remedy) -> str:
    """Return whether the latency target can be met, and how that was tested."""
    return f"{_remedy_verdict(findings, remedy)} {allowance_note(remedy.allowance)}"


def _remedy_verdict(findings: ServiceFindings, remedy: Remedy) -> str:
    """Return whether the latency target can be met, and with how many steps and GPUs."""
    target = describe_latency_target(remedy.ttft_seconds, remedy.tpot_seconds)
    if remedy.is_met_today:
        return f"Today's set-up keeps {target}."
    if remedy.is_missed_as_measured:
        return f"The server was measured to miss {target}. The simulation keeps it, and so cannot say what would help."
    if findings.rejections:
        return f"No change keeps {target} while requests are rejected."
    if not remedy.is_met:
        remark = f"Nothing that was tried keeps {target}; `kvsim plan` also tries other GPUs and layouts."
        return f"{remark} These steps come nearest." if remedy.steps else remark
    steps = text.count(len(remedy.steps), "step")
    purchase = _describe_purchase(remedy.steps[-1], findings.gpu_price)
    keeping = "In the simulation alone, keeping" if findings.limit == "unexplained" else "Keeping"
    return f"{keeping} {target} takes {steps}, and {purchase}. Each row includes the steps above it."


def _describe_purchase(last_step: RemedyStep, gpu_price: float | None) -> str:
    if not last_step.extra_replicas:
        return "no more GPUs"
    if last_step.extra_gpus:
        purchase = text.count(last_step.extra_gpus, "more GPU")
        if gpu_price:
            purchase += f" ({dollars(last_step.extra_gpus * gpu_price)} an hour)"
    else:
        purchase = text.count(last_step.extra_replicas, "more replica")
    return f"{purchase}, since no combination of settings and host memory is enough"


def remedy_table(remedy: Remedy) -> TextTable:
    """Return the table of latency and throughput after each step of the remedy."""

    def label(step: RemedyStep) -> str:
        words = step.words.removeprefix("the ")
        return f"{words} (may change quality)" if step.may_change_quality else words

    columns: Columns[RemedyStep] = {
        "step": label,
        "TTFT mean": lambda step: rough_seconds(step.mean_ttft_seconds),
        "p90": lambda step: rough_seconds(step.p90_ttft_seconds),
        "TPOT p90": lambda step: latency(step.p90_tpot_seconds),
        "requests/h": lambda step: text.number(step.requests_per_hour),
    }
    return TextTable.of(remedy.steps, columns)


def remedy_flags(remedy: Remedy) -> list[str]:
    """Return a line of flags for each step and each real engine that can take it."""
    return [f"{engine}: {flags}" for step in remedy.steps for engine, flags in step.engine_flags.items()]


def load_table(findings: ServiceFindings) -> TextTable:
    """Return the table of throughput, TTFT and hit rate at each simulated load."""
    columns: Columns[LoadPoint] = {
        findings.load.unit: lambda point: text.number(point.load),
        "requests an hour": lambda point: text.number(point.requests_per_hour),
        "TTFT, median": lambda point: rough_seconds(point.p50_ttft_seconds),
        "TTFT, p90": lambda point: rough_seconds(point.p90_ttft_seconds),
        "cache hits": lambda point: text.percent(point.token_hit_rate, 0),
    }
    return TextTable.of(findings.load.points, columns)


def method(findings: ServiceFindings) -> str:
    """Return a note on how the levers' gains and intervals were computed, and which releases their flags are for."""
    note = (
        "Each change is simulated alone on the same work, so gains do not add up. Each interval comes from "
        f"comparing {SLICES} successive parts of the simulation with and without the change."
    )
    if not findings.today.agents:
        note += " The log fixes how many requests arrive, so if the service keeps up, judge a change by its TTFT."
    releases = " and ".join(f"{engine.NAME} {engine.VERSION}" for engine in ENGINES.values())
    return f"{note} Flags are for {releases}."


def assumptions(findings: ServiceFindings) -> dict[str, str]:
    """Return what the simulations assumed, as a sentence for each topic."""
    meta = findings.meta
    trace_size = f"{meta.provenance.requests:,} requests in {meta.provenance.sessions:,} sessions"
    if findings.gpu_price:
        price = f"{dollars(findings.gpu_price)} a GPU-hour, as given; host memory is not priced"
    else:
        price = "none was given, so no costs are shown; --gpu-price adds them"
    by_topic = {
        "Times": f"all are simulated. {meta.timing}".rstrip(". "),
        "Engine": _describe_engine(findings),
        "Load": f"{trace_size}; {describe_load(meta, [findings.today])}",
        "Price": price,
        "Defaults": "; ".join(meta.assumptions),
    }
    return {topic: f"{assumption}." for topic, assumption in by_topic.items() if assumption}


def _describe_engine(findings: ServiceFindings) -> str:
    provenance = findings.meta.provenance
    settings = findings.today.settings
    parts = [f"each replica caches {text.size(findings.today.capacity_blocks, provenance)}"]
    for tier in TIERS:
        tier_blocks = settings[SIZES[tier.setting]]
        if tier_blocks != 0:
            parts.append(f"{tier.words} of {text.size(tier_blocks, provenance)}")
    parts.append(output_reuse_words(provenance))
    parts.append(f"{settings['policy']} eviction")
    parts.append(f"{settings['admission']} admission")
    if any(lever.lever == "router" for lever in findings.levers):
        parts.append(f"the {settings['router']} router")
    return ", ".join(parts)


def simulate_command(flags: list[str]) -> str:
    """Return the `kvsim simulate` command that repeats a simulation."""
    return f"kvsim simulate TRACE {shell.join(flags)}"
