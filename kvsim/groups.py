"""How a command takes its options, on the command line and in Python alike.

A parameter that is annotated with a group of options stands for all of that group's flags, or keywords. As
`list[Setup]` it gets every combination of their lists, and as `Setup` it refuses a list. As `Stated[Setup]` it also
learns which options were given.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple, get_args, get_origin

from kvsim.errors import KvsimError
from kvsim.files import check_writable
from kvsim.overwrite import will_write
from kvsim.serving.config import Setup
from kvsim.settings import Option, Options, PriceOptions, ReplayOptions, Stated, TargetOptions, WorkOptions


@dataclass(frozen=True, eq=False)
class Taking:
    """A part of a group. `helps` are for flags that mean more to this command."""

    without: Collection[str] = ()
    only: Collection[str] = ()
    helps: Mapping[str, str] = field(default_factory=dict)


CalibratedSetup = Annotated[
    Setup,
    Taking(
        only=(
            *("model", "kv_dtype", "kv_bytes_per_token", "gpu", "tensor_parallel_size", "weight_dtype"),
            *("gpu_memory_utilization", "capacity", "max_num_batched_tokens", "max_num_seqs", "max_model_len"),
            *("engine", "data_parallel_size", "enable_expert_parallel", "speculative_tokens", "acceptance_length"),
            *("replicas", "prefill_replicas", "prefill_tensor_parallel_size", "prefill_data_parallel_size"),
        )
    ),
]
DiagnosedSetup = Annotated[
    Setup, Taking(helps={"capacity": "Like 50000, 2M-tokens or 80GiB.  [default: the GPU's, or every size]"})
]
EvaluatedSetups = Annotated[
    list[Setup],
    Taking(
        helps={
            "capacity": "Sizes.  [default: heavy, medium and light pressure, or the GPU's]",
            "policy": "The engine's eviction policy, while a rule is judged.",
        }
    ),
]
FittedSetup = Annotated[
    Setup,
    Taking(
        without=("arrivals", "speedup"),
        helps={
            "agents": "Find the replicas that this many agents need.",
            "router": "A name or a file.  [default: the best of those that real services offer]",
            "max_gap": "Cap an agent's pauses.  [default: 300]",
        },
    ),
]
GoodputTarget = Annotated[
    TargetOptions,
    Taking(
        helps={
            "ttft": "Count as goodput the requests whose first token came within this.",
            "tpot": "And whose later tokens took at most this each.",
        }
    ),
]
PlannedTarget = Annotated[
    TargetOptions,
    Taking(
        helps={
            "ttft": "The most that the mean and the p90 time to the first token may be.  [default: 5]",
            "tpot": "The most that p90 time for each later token may be.  [default: 0.05]",
        }
    ),
]
PinnedSetup = Annotated[
    Stated[Setup],
    Taking(
        without=("model", "gpu"),
        helps={
            "agents": "The agents at work at the busy hour.  [default: from --developers, or the log's]",
            "tensor_parallel_size": "GPUs in a rank.",
            "router": "A name or a file.",
        },
    ),
]
CurveRules = Annotated[ReplayOptions, Taking(without=["hold"])]
GpuPrice = Annotated[PriceOptions, Taking(only=["gpu_price"])]
InputPrice = Annotated[PriceOptions, Taking(only=["input_price"])]
OneJob = Annotated[WorkOptions, Taking(without=["jobs"])]
UnseededWork = Annotated[WorkOptions, Taking(without=["seed"])]


class Group(NamedTuple):
    """One such parameter."""

    parameter: str
    kind: type[Options]
    wrapper: object
    """`list`, `Stated` or None."""
    declared: list[Option]

    def build(self, given: Mapping[str, object], command: str) -> Options | list[Options] | Stated[Options]:
        found = self.kind.combinations({each.name: given.get(each.name) for each in self.declared})
        if self.wrapper is list:
            return found
        for each in (each for each in self.declared if each.lists):
            if (count := len({getattr(options, each.name) for options in found})) > 1:
                advice = "`kvsim simulate` compares several"
                raise KvsimError(f"{command} takes one value of {each.flag}, and this lists {count}; {advice}")
        names = frozenset(each.name for each in self.declared if given.get(each.name) is not None)
        return Stated(found[0], names) if self.wrapper else found[0]


def groups_of(function: Callable[..., object]) -> list[Group]:
    groups = []
    for parameter, kind in function.__annotations__.items():
        kind, part = get_args(kind) if get_origin(kind) is Annotated else (kind, Taking())
        wrapper = get_origin(kind)
        kind = get_args(kind)[0] if wrapper in (list, Stated) else kind
        if isinstance(kind, type) and issubclass(kind, Options):
            names = set(part.only or (each.name for each in kind.declared())) - set(part.without)
            declared = [each._replace(help=part.helps.get(each.name, each.help)) for each in kind.declared()]
            groups.append(Group(parameter, kind, wrapper, [each for each in declared if each.name in names]))
    return groups


def options_of(groups: Collection[Group]) -> dict[str, Option]:
    """Groups may share an option, such as the seed or the model. Each of them then gets its value."""
    return {each.name: each for group in groups for each in group.declared}


def gathered(groups: Collection[Group], given: Mapping[str, object], command: str) -> dict[str, object]:
    """The arguments for the command's function."""
    options = options_of(groups)
    own = {name: value for name, value in given.items() if name not in options}
    return own | {group.parameter: group.build(given, command) for group in groups}


def declare_output(option: str, path: str | Path | None) -> None:
    """Refuse an output that is an input, or that cannot be written. Call it before any work, so that none is wasted."""
    will_write(path)
    if path:
        check_writable(path)
    # A file that is there may turn out to be an input, which is the graver mistake to name.
    if path and option == "plot" and not os.path.isfile(os.path.realpath(path)):
        from kvsim.report.figure import plot_format

        plot_format(path)
