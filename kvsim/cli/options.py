"""Makes click's options from the declarations in `kvsim.settings`."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import click

from kvsim.overwrite import will_write
from kvsim.settings import LoadOptions, Option, Options, ReplayOptions
from kvsim.specs import split_list

if TYPE_CHECKING:
    from kvsim.replay.measures import ReplayScenario

Decorator = Callable[[Any], Any]
_SHORT_FLAGS = {"jobs": ["-j"]}


def group(parameter: str, kind: type[Options], without: Collection[str] = (), **helps: str) -> Decorator:
    """Give a command a flag for each field of `kind`, and hand it their values as one object, named `parameter`.

    If any field takes lists, it gets a list of such objects. `helps` are for flags that mean more to this command.
    """
    declared = [each._replace(help=helps.get(each.name, each.help)) for each in kind.declared()]
    declared = [each for each in declared if each.name not in without]

    def decorate(command: Any) -> Any:
        # A flag that two groups share belongs to the one that is nearer the command.
        taken = {each.name for each in getattr(command, "__click_params__", ())}
        own = [each for each in declared if each.name not in taken]

        @functools.wraps(command)
        def gather(**given: Any) -> Any:
            table = {each.name: given[each.name] for each in declared}
            options = kind.combinations(table) if any(each.lists for each in declared) else kind(**table)
            for each in own:
                del given[each.name]
            return command(**given, **{parameter: options})

        return functools.reduce(lambda inner, each: _flag(each)(inner), reversed(own), gather)

    return decorate


def _flag(option: Option) -> Decorator:
    declare = functools.partial(click.option, help=option.help, metavar=option.metavar)
    if option.types == (bool,):
        flag = option.flag if option.default is False else f"{option.flag}/--no-{option.flag[2:]}"
        return declare(flag, option.name, is_flag=True, default=option.default)
    names = option.flag, *_SHORT_FLAGS.get(option.name, ()), option.name
    kind = _value_type(option)
    if not (option.lists or option.is_table):
        return declare(*names, type=kind, default=option.default, show_default=option.default is not None)

    def gather(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> object:
        if not texts:
            return option.default
        if option.lists:
            if values := split_list(",".join(texts)):
                return tuple(kind.convert(value, flag, context) for value in values)
            raise click.BadParameter("it lists nothing")
        pairs = [pair.partition("=") for pair in ",".join(texts).split(",")]
        if not all(value for _, _, value in pairs):
            raise click.BadParameter(f"write it as {option.metavar}. {option.help}")
        return {key.strip(): kind.convert(value.strip(), flag, context) for key, _, value in pairs}

    shown = f"  [default: {option.default}]" if option.default else ""
    return declare(*names, multiple=True, callback=gather, help=option.help + shown, metavar=option.metavar or "LIST")


def _value_type(option: Option) -> click.ParamType:
    if option.choices:
        return click.Choice(option.choices)
    if str in option.types:
        return click.STRING
    if option.least is None:
        return click.FLOAT if float in option.types else click.INT
    return (click.FloatRange if float in option.types else click.IntRange)(option.least)


def output(*names: str, **details: Any) -> Decorator:
    """An option that names a file to write. Every such option is made here, so that none can replace an input."""

    def declare(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
        will_write(path)
        return path

    return click.option(*names, callback=declare, **details)


def reading(command: Any) -> Any:
    """The command receives `traces` and `loading`."""
    return click.argument("traces", nargs=-1, metavar="[TRACE]...")(group("loading", LoadOptions)(command))


rules = group("rules", ReplayOptions)
prices = click.option("--prices", metavar="FILE.toml", help="Override the providers' cache prices.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def load_scenario(traces: tuple[str, ...], loading: LoadOptions, rules: ReplayOptions) -> "ReplayScenario":
    from kvsim.ingest.load import load_trace
    from kvsim.replay.measures import ReplayScenario

    return ReplayScenario.of(load_trace(traces, loading), rules)
