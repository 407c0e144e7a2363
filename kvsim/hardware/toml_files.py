"""Reads a user's TOML file, such as a GPU's data sheet or a timing file, with errors that name the file and the key."""

import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from kvsim.errors import KvsimError
from kvsim.overwrite import will_read
from kvsim.specs import unknown_name_message

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def read_toml(path: str | Path, *schemas: type[_Struct], newest_version: int | None = None) -> _Struct:
    """Return the file's contents as whichever of `schemas` has the most keys in common with it.

    Give `newest_version` for a format with a `version` key. A file from a later kvsim is then refused for its version,
    and not for some key that this kvsim does not know.
    """
    will_read(path)
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if newest_version and table.get("version", 1) not in range(1, newest_version + 1):
            raise KvsimError(
                f"{path} is of version {table['version']!r}, and this kvsim reads versions 1 to {newest_version}"
            )
        schema = max(schemas, key=lambda schema: len(table.keys() & schema.__struct_fields__))
        for key in table:
            if key not in schema.__struct_fields__:
                raise KvsimError(f"{path}: {unknown_name_message('key', key, schema.__struct_fields__)}")
        # TOML reads 8e9 as a float, which a strict conversion would refuse for an integer field.
        return msgspec.convert(table, schema, strict=False)
    except OSError as error:
        raise KvsimError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.ValidationError as error:
        # msgspec writes a key as `$.key`.
        raise KvsimError(f"{path}: {str(error).replace('`$.', '`')}") from None
    except (ValueError, RecursionError) as error:
        raise KvsimError(f"{path}: not a TOML file in UTF-8 ({error})") from None
