"""Providers' cache plans, models' list prices and GPUs' rents, from prices.toml and the user's changes to it."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu
from kvsim.overwrite import will_read
from kvsim.settings import LEAST_DOLLARS, MOST_DOLLARS, MOST_TOKENS

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=MOST_DOLLARS)]
_Price = Annotated[float, msgspec.Meta(ge=LEAST_DOLLARS, le=MOST_DOLLARS)]
# What a gateway or a cloud puts after a model's name: a date, a revision, or the size of its context.
_DECORATIONS = r"(-\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d\d|-latest|-preview|-v\d(-\d)?|-1m)*"


class PricePlan(msgspec.Struct, forbid_unknown_fields=True):
    """A plan's own `read` outranks every model's."""

    provider: Literal["anthropic", "openai", "openai_earlier", "other"]
    seconds: _Seconds
    write: _Amount
    read: _Amount | None = None
    renewal_seconds: _Seconds | None = None
    from_start: bool = True


class LongPrompts(msgspec.Struct, forbid_unknown_fields=True):
    """The prices of a whole request whose prompt is `over` so many tokens."""

    over: Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
    input: _Price
    output: _Amount


class ModelPrice(msgspec.Struct, forbid_unknown_fields=True):
    """Dollars for a million tokens, and a cache read as a multiple of the input price."""

    input: _Price
    output: _Amount
    read: _Amount
    long: LongPrompts | None = None


class Prices(msgspec.Struct, forbid_unknown_fields=True):
    as_of: str
    unlisted_read: _Amount
    gpus_as_of: str
    gpus: dict[str, _Price]
    host_gib: _Amount
    plans: dict[str, PricePlan]
    models: dict[str, ModelPrice]

    def listed_name(self, logged: str) -> str:
        """The list's name for a model as a log spells it, such as us.anthropic.claude-opus-4-6-v1:0; else empty."""
        words = _words(logged)
        fitting = (name for name in self.models if re.search(f"(^|-){_words(name)}{_DECORATIONS}$", words))
        return max(fitting, key=len, default="")


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")


def _check_rent(gpu: str, price: object) -> None:
    try:
        find_gpu(gpu)
        msgspec.convert(price, _Price)
    except (KvsimError, msgspec.ValidationError) as error:
        raise ValueError(f"gpus.{gpu}: {error}") from None


def load_prices(override: str | Path | None = None) -> Prices:
    """The user's file need hold only what differs."""
    data = tomllib.loads((files("kvsim.billing") / "prices.toml").read_text(encoding="utf-8"))
    try:
        if override:
            will_read(override)
            own = tomllib.loads(Path(override).read_text(encoding="utf-8-sig"))
            own["as_of"] = str(own.get("as_of", f"{data['as_of']}, with your changes"))
            for table in ("plans", "models"):
                changed = {name: data[table].get(name, {}) | each for name, each in own.get(table, {}).items()}
                own[table] = data[table] | changed
            if "gpus" in own:
                own["gpus_as_of"] = str(own.get("gpus_as_of", f"{data['gpus_as_of']}, with your changes"))
                for name, price in own["gpus"].items():
                    _check_rent(name, price)
                own["gpus"] = data["gpus"] | own["gpus"]
            data |= own
        return msgspec.convert(data, Prices)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise KvsimError(f"{override}: cannot read these prices: {error}") from None
