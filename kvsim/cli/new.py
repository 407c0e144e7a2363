"""`kvsim new-policy`, `new-router` and `new-admission`, which copy a template from `starters/`."""

import re
import shlex
import sys
from pathlib import Path

import click

from kvsim.errors import KvsimError
from kvsim.files import write_text


@click.command("new-policy")
@click.argument("name")
def new_policy(name: str) -> None:
    """Write a working eviction policy to start from, as NAME.py."""
    _write_starter("policy", name, "evaluate {}")


@click.command("new-router")
@click.argument("name")
def new_router(name: str) -> None:
    """Write a working router to start from, as NAME.py."""
    _write_starter("router", name, "simulate --replicas 4 --agents 48 --router round-robin,{}")


@click.command("new-admission")
@click.argument("name")
def new_admission(name: str) -> None:
    """Write a working admission rule to start from, as NAME.py."""
    _write_starter("admission", name, "simulate --agents 8,32 --admission fcfs,{}")


def _write_starter(kind: str, name: str, next_command: str) -> None:
    """Write the template of that kind, and suggest `next_command`, in which {} stands for the new file."""
    from importlib.resources import files

    from jinja2 import Template

    path = Path(name if name.endswith(".py") else f"{name}.py")
    if not re.fullmatch(r"[A-Za-z][\w-]*", path.stem):
        raise KvsimError(f"a name is letters, digits, - and _, starting with a letter: not {path.stem!r}")
    if path.stem in (*sys.stdlib_module_names, "kvsim"):
        raise KvsimError(f"{path} would shadow the module {path.stem}; choose another name")
    if path.exists():
        raise KvsimError(f"{path} exists already, and is left as it is")
    class_name = "".join(part.capitalize() for part in re.split("[-_]", path.stem))
    source = (files("kvsim.cli") / "starters" / f"{kind}.py.jinja").read_text("utf-8")
    template = Template(source, keep_trailing_newline=True)
    write_text(path, template.render(name=path.stem, class_name=class_name, path=path.name))
    click.echo(f"Wrote {path}. Next: kvsim {next_command.format(shlex.quote(str(path)))}")
