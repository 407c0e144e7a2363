"""The headings under which `--help` lists the commands and their options.

cloup lays the sections out. It is imported only when help is shown, since importing it would slow every command down.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

# Every command, with a line on when to use it. A line must fit a terminal of 80 columns.
COMMAND_SECTIONS = {
    "Judge a policy": {
        "run": "Compare eviction policies by cache hits alone, with no GPU.",
        "simulate": "See the latency and throughput of a deployment you describe.",
        "evaluate": "Test whether your own policy or rule really beats a baseline.",
    },
    "Diagnose your own traffic": {
        "diagnose": "Find what limits the service you have, and what to change.",
        "bill": "See where an API bill's money went, and what could be saved.",
        "curve": "See the hit rate at every cache size.",
        "explain": "Find out why one request missed the cache.",
    },
    "Plan a deployment": {
        "plan": "Choose what to buy: the cheapest set-up that keeps a latency.",
        "fit": "Size a set-up you have chosen: agents served, or GPUs needed.",
        "calibrate": "Fit the simulated step times to your own logs or benchmarks.",
        "models": "List the built-in models and GPUs.",
    },
    "Write your own": {
        "new-policy": "Write a working eviction policy to start from.",
        "new-router": "Write a working router to start from.",
        "new-admission": "Write a working admission rule to start from.",
    },
    "Work with traces": {
        "inspect": "Check what was read from a trace, and what was assumed.",
        "convert": "Write a trace in a compact form that holds no prompt text.",
        "data": "List or download the public data sets.",
        "cache": "Show or clear what kvsim keeps on disk to save time.",
    },
    "Run experiments": {
        "sweep": "Run a grid of replays or simulations that can be resumed.",
        "repro": "Reproduce the eviction study.",
    },
}

MAIN_OPTIONS = "Main options"
OTHER_OPTIONS = "Other options"

# The options under each heading, by their Python names. A command moves the few that matter most up to MAIN_OPTIONS.
# A new setting need not be added here: it is shown beside the setting that is declared before it.
OPTION_SECTIONS = {
    "Latency targets": "ttft tpot",
    "Load": """developers working_hours headroom agents arrivals speedup max_gap duration warmup_seconds output_tokens
        max_output_tokens""",
    "Prices": "gpu_price input_price api_model prices",
    "Model": "model weight_dtype kv_dtype kv_bytes_per_token prefix_cache_retention_interval",
    "GPUs": "gpu tensor_parallel_size data_parallel_size enable_expert_parallel gpu_memory_utilization timing",
    "Cache and its lower tiers": """capacity policy tier host_policy disk_policy pool_policy write_policy ttl
        output_reuse host_memory host_memory_per_gpu disk shared_pool host_bandwidth disk_bandwidth pool_bandwidth""",
    "Engine": """engine admission max_num_batched_tokens max_num_seqs max_model_len overlong speculative_tokens
        acceptance_length withhold api_server_count renderer_num_workers rust_frontend""",
    "Replicas and prefill workers": """replicas router prefill_replicas prefill_tensor_parallel_size
        prefill_data_parallel_size transfer_bandwidth""",
    "Replaying the cache without an engine": "hold partial_block warmup",
    "Checking against your server": "metrics",
    "Reading the trace": "format columns block_size time_unit duration_unit tokenizer skip_bad_lines cache",
    "Arranging the trace's sessions": "since until sessions stagger window concurrency hints",
    "Output": "as_json html plot no_plot per_request unfinished tier_bounds out aiperf fail_on_worse",
    "Seeds and speed": "seed seeds draws no_rivals jobs compile scheduler",
}


def option_sections(declared_groups: Iterable[Sequence[str]], main_options: Sequence[str]) -> dict[str, list[str]]:
    """Return the names of a command's options under each heading, in the order in which they are shown.

    `declared_groups` has the names in each group of options, in the order of their declaration.
    """
    listed_heading = {name: heading for heading, names in OPTION_SECTIONS.items() for name in names.split()}
    heading_of = {}
    for names in declared_groups:
        heading = OTHER_OPTIONS
        for name in names:
            heading = listed_heading.get(name, heading)
            heading_of[name] = heading

    sections: dict[str, list[str]] = {MAIN_OPTIONS: list(main_options)}
    sections |= {heading: [] for heading in (*OPTION_SECTIONS, OTHER_OPTIONS)}
    for name in dict.fromkeys([*listed_heading, *heading_of]):
        if name in heading_of and name not in main_options:
            sections[heading_of[name]].append(name)
    return sections


class _CloupHelp(click.Command):
    """Shows a command's usage and description, followed by the sections that a subclass returns."""

    def help_sections(self, context: click.Context) -> Mapping[str, Sequence[tuple[str, str]]]:
        """Return the rows under each heading. A row is a flag or a command, and its help."""
        raise NotImplementedError

    def get_help(self, context: click.Context) -> str:
        import cloup

        formatter = cloup.HelpFormatter(width=context.terminal_width, max_width=context.max_content_width)
        self.format_usage(context, formatter)
        self.format_help_text(context, formatter)
        sections = self.help_sections(context).items()
        formatter.write_many_sections([cloup.HelpSection(heading, rows) for heading, rows in sections if rows])
        return formatter.getvalue().rstrip("\n")

    def option_rows(self, context: click.Context) -> dict[str | None, tuple[str, str]]:
        """Return the row of each option, by the option's name."""
        options = (param for param in self.get_params(context) if isinstance(param, click.Option))
        return {option.name: row for option in options if (row := option.get_help_record(context))}


class CommandWithSections(_CloupHelp):
    """A subcommand whose help lists its options under headings. `sections` is what `option_sections` returns."""

    def __init__(self, *args: Any, sections: Mapping[str, Sequence[str]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sections = sections

    def help_sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        rows = self.option_rows(context)
        sections = {heading: [rows.pop(name) for name in names] for heading, names in self.sections.items()}
        # Whatever has no heading, such as --help itself, comes last.
        sections[OTHER_OPTIONS].extend(rows.values())
        return sections


class GroupWithSections(_CloupHelp, click.Group):
    """The main command, whose help lists the subcommands by what they are for, without importing any of them."""

    def help_sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections = {heading: list(commands.items()) for heading, commands in COMMAND_SECTIONS.items()}
        sections["Options"] = list(self.option_rows(context).values())
        return sections
