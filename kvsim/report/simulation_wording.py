"""Describes a simulation's settings, hardware, load and target, for every report and plot that shows one."""

from collections.abc import Callable, Sequence
from functools import partial

from kvsim import text
from kvsim.analysis.allowance import Allowance
from kvsim.report.units import latency, value_range
from kvsim.serving.config import SIZES, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.summary import SimulationSummary
from kvsim.settings import TargetOptions

TIER_BOUNDS_NOTE = (
    "Of the blocks that a prompt brought to a tier again, held is the share that was still there, or under write-back "
    "on the GPU. No policy could hold more than Belady's of the same prompts in the same order. That does not bound "
    "throughput or latency, since another policy would change the order."
)
# Maps each column's heading to a function that formats a simulation's cell in that column.
SimulationColumns = dict[str, Callable[[SimulationRow], str]]


def setting_columns(meta: SimulationSummary) -> SimulationColumns:
    """Return a column for each setting that can be given a list of values, such as agents or policy."""
    columns: SimulationColumns = {}
    for setting in Setup.declared():
        if setting.lists:
            heading = "cache" if setting.name == "capacity" else setting.name.replace("_", " ")
            columns[heading] = partial(_format_setting, meta, setting.name)
    return columns


def varied_settings(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> SimulationColumns:
    """Return a column for each setting whose value differs between the rows."""
    return {
        heading: format_cell
        for heading, format_cell in setting_columns(meta).items()
        if len({format_cell(row) for row in rows}) > 1
    }


def _format_setting(meta: SimulationSummary, name: str, row: SimulationRow) -> str:
    if name not in SIZES:
        value = row.settings[name]
        return value if isinstance(value, str) else text.number(value)
    blocks = row.settings[SIZES[name]]
    if name == "capacity" and not meta.provenance.slot_bytes_per_token:
        return text.capacity(blocks)
    return text.Numeral("none") if blocks == 0 else text.memory(blocks, meta.provenance)


def describe_latency_target(ttft_seconds: float | None, tpot_seconds: float | None) -> str:
    """Return the target of a whole service, such as "mean and p90 TTFT within 5 s"."""
    limits = {"mean and p90 TTFT": ttft_seconds, "p90 TPOT": tpot_seconds}
    return " and ".join(f"{name} within {latency(limit)}" for name, limit in limits.items() if limit)


def allowance_note(allowance: Allowance) -> str:
    """Return the sentence that says how much slower than simulated steps were made to test the target."""
    biases = {"prefill": allowance.prefill_bias, "decode": allowance.decode_bias}
    slowed = {phase: f"{bias - 1:.0%} longer" for phase, bias in biases.items() if bias > 1}
    if not slowed:
        return "The target is tested with your timing file's step times as they are, with no allowance for bias."
    if allowance.prefill_bias == allowance.decode_bias:
        steps = f"steps that take {slowed['prefill']}"
    else:
        steps = " and ".join(f"{phase} steps that take {longer}" for phase, longer in slowed.items())
    return f"The target is tested with {steps} than simulated, as they typically do on real servers."


def goodput_note(target: TargetOptions) -> str:
    """Return the sentence that says which requests count towards goodput."""
    limits = {"TTFT": target.ttft, "TPOT": target.tpot}
    conditions = " and ".join(f"a {name} of at most {latency(limit)}" for name, limit in limits.items() if limit)
    return f"Goodput is the requests an hour with {conditions}."


def describe_hardware(meta: SimulationSummary) -> str:
    """Return what one replica is, such as "llama-3.1-70b on 8 × h100, expert parallelism"."""
    setup = meta.setup
    replica = _describe_gpus(setup, setup.tensor_parallel_size, setup.data_parallel_size)
    parts = [f"{meta.provenance.model} on {replica}" if meta.provenance.model else replica]
    if setup.enable_expert_parallel:
        parts.append("expert parallelism")
    if setup.engine == "sglang":
        parts.append("SGLang")
    if setup.speculative_tokens > 0:
        parts.append(text.count(setup.speculative_tokens, "draft token"))
    if setup.prefill_replicas:
        prefill_worker = _describe_gpus(setup, setup.prefill_tensor_parallel_size, setup.prefill_data_parallel_size)
        parts.append("prefill workers" if prefill_worker == replica else f"prefill workers on {prefill_worker}")
    return ", ".join(parts)


def _describe_gpus(setup: Setup, tensor_parallel_size: int | None, data_parallel_size: int | None) -> str:
    """Return the GPUs of one worker, such as "8 × h100 in 2 ranks"."""
    num_ranks = data_parallel_size or 1
    num_gpus = (tensor_parallel_size or 1) * num_ranks
    gpus = f"{num_gpus} × {setup.gpu}" if setup.gpu else "the given step times"
    return f"{gpus} in {num_ranks} ranks" if num_ranks > 1 else gpus


def simulation_title(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    """Return the trace and the hardware. The total of replicas and GPUs is added if all rows have the same."""
    title = f"{meta.provenance.trace}, simulated with {describe_hardware(meta)}"
    first = rows[0]
    is_same_size = all(row.replicas == first.replicas and row.gpus == first.gpus for row in rows)
    if is_same_size and (first.replicas > 1 or meta.setup.prefill_replicas):
        title += f"; {text.count(first.replicas, 'replica')}"
        if first.gpus:
            title += f", {first.gpus:,} GPUs in all"
    return title


def describe_load(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    """Return how requests arrived: as the trace has them, or from a fixed number of agents."""
    if rows[0].agents:
        return _describe_agents(meta, rows)
    setup = meta.setup
    arrivals = "each agent waits for its answers" if setup.arrivals == "closed" else "recorded arrivals"
    if setup.max_gap is not None:
        arrivals += f", with pauses of at most {setup.max_gap:g} s"
    if setup.speedup != 1:
        arrivals += f", at {setup.speedup:g} times the speed"
    return f"{arrivals}; {meta.provenance.session_starts}"


def _describe_agents(meta: SimulationSummary, rows: Sequence[SimulationRow]) -> str:
    def time_range(seconds: list[float]) -> str:
        return value_range(text.duration(min(seconds)), text.duration(max(seconds)))

    first_seed = meta.provenance.seed
    num_seeds = rows[0].intervals.get("seeds")
    seeds = f"seeds {first_seed} to {first_seed + num_seeds - 1}" if num_seeds else f"seed {first_seed}"
    duration = time_range([row.duration_seconds or 0 for row in rows])
    warmup = time_range([row.warmup_seconds or 0 for row in rows])
    return (
        f"agents play random sessions ({seeds}) with pauses of at most {meta.setup.max_gap:g} s, "
        f"for {duration} after a warm-up of {warmup}"
    )
