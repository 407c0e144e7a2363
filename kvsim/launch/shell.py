"""Writes commands and comments as lines for a shell. Whatever a name holds, it stays one word on one line."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kvsim import text

# Addresses are written in capitals, for the reader to fill in. This is that of the machine on which a line is run.
THIS_HOST = "THIS_HOST"


class Repeated(list[object]):
    """The values of a flag that is written again before each of them."""


# Maps each flag to its value. True is a switch, a dict is written as JSON, and a list as several words. A flag whose
# value is None or False is left out.
FlagValues = dict[str, object]


@dataclass(frozen=True, kw_only=True)
class ShellCommand:
    """One command. Its flags are kept apart, so that two commands can be compared."""

    program: tuple[str, ...]
    """The words before the first flag."""
    flags: FlagValues = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        words = [*self._assignments(), *map(quote, self.program), *self._written_flags().values()]
        return " ".join(words)

    def changes_from(self, before: "ShellCommand") -> str:
        """Return the variables and flags that turn an earlier command into this one, or "" if they are the same."""
        old_flags = before._written_flags()
        new_flags = self._written_flags()
        words = [assignment for assignment in self._assignments() if assignment not in before._assignments()]
        words += [written for flag, written in new_flags.items() if written != old_flags.get(flag)]
        if dropped := [flag for flag in old_flags if flag not in new_flags]:
            words.append(f"(without {' '.join(dropped)})")
        return " ".join(words)

    def _assignments(self) -> list[str]:
        return [f"{name}={quote(value)}" for name, value in self.environment.items()]

    def _written_flags(self) -> dict[str, str]:
        """Return each flag that is in use, as it is written together with its value."""
        return {
            flag: _write_flag(flag, value)
            for flag, value in self.flags.items()
            if value is not None and value is not False
        }


def _write_flag(flag: str, value: object) -> str:
    if value is True:
        return flag
    if isinstance(value, Repeated):
        return " ".join(_write_flag(flag, one_value) for one_value in value)
    if isinstance(value, list):
        return " ".join([flag, *map(quote, value)])
    return f"{flag} {quote(_compact_json(value) if isinstance(value, dict) else str(value))}"


def quote(word: str) -> str:
    """Return a word as bash must be given it. Line breaks and control characters are written as escapes."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = "".join(
        chr(byte) if byte < 128 and chr(byte).isprintable() and chr(byte) not in "'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{escaped}'"


def join(words: Iterable[str]) -> str:
    """Return the words as one line for a shell."""
    return " ".join(map(quote, words))


def comment(sentence: str) -> str:
    """Return a comment. A line break in it is escaped, since what followed would be run as a command."""
    return f"# {text.one_line(sentence)}"


def write_json_file(name: str, content: Mapping[str, object]) -> str:
    """Return a line that writes a JSON file in the current folder."""
    return f"echo {quote(_compact_json(content))} > {quote(name)}"


def _compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
