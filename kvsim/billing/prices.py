"""Providers' cache plans, models' list prices and GPUs' rents, from prices.toml and the user's changes to it."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu
from kvsim.overwrite import will_read
from kvsim.settings import LEAST_DOLLARS, MAX_DOLLARS, MAX_TOKENS
from kvsim.trace.trace import Region, ServiceTier

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=MAX_DOLLARS)]
_Price = Annotated[float, msgspec.Meta(ge=LEAST_DOLLARS, le=MAX_DOLLARS)]
# What a gateway or a cloud puts after a model's name: a date, a revision, or the size of its context.
_DECORATIONS = r"(-\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d\d|-latest|-preview|-v\d(-\d)?|-1m)*"
# In a table of multipliers, this stands for every model that the table does not name.
_ANY_MODEL = "*"
# The tables whose entries a user's file can change field by field.
_NESTED_TABLES = ("plans", "models", "multipliers")


class PricePlan(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """One cache lifetime that a provider sells. Its prices are multiples of an uncached input token's."""

    provider: Literal["anthropic", "openai", "openai_earlier", "other"]
    seconds: _Seconds
    """How long a written prompt lasts."""
    write: _Amount
    read: _Amount | None = None
    """If this is set, it replaces each model's own price for a read."""
    renewal_seconds: _Seconds | None = None
    """If this is set, a read keeps the prompt for only this long, and does not restart the whole lifetime."""
    from_start: bool = True
    """Whether the lifetime counts from a request's start. Otherwise it counts from its end."""


class LongPrompts(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The prices of a whole request whose prompt is `over` so many tokens."""

    over: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    input: _Price
    output: _Amount


class ModelPrice(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A model's `input` and `output` in dollars a million tokens, and a cache `read` as a multiple of `input`."""

    input: _Price
    output: _Amount
    read: _Amount
    long: LongPrompts | None = None


class Prices(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The whole price list. The comments in prices.toml explain each field."""

    as_of: str
    unlisted_read: _Amount
    gpus_as_of: str
    gpus: dict[str, _Price]
    host_gib: _Amount
    plans: dict[str, PricePlan]
    models: dict[str, ModelPrice]
    multipliers: dict[str, dict[str, _Price]]

    def listed_name(self, logged: str) -> str:
        """Return the list's name for a model that a log spells like us.anthropic.claude-opus-4-6-v1:0, or ""."""
        spelling = _hyphenated(logged)
        matches = (name for name in self.models if re.search(f"(^|-){_hyphenated(name)}{_DECORATIONS}$", spelling))
        return max(matches, key=len, default="")

    def multiplier(self, option: str, model: str) -> float | None:
        """Return how many times the standard price a model costs in a service tier or a region. None if unknown."""
        by_model = self.multipliers.get(option, {})
        return by_model.get(model, by_model.get(_ANY_MODEL))


def load_prices(override: str | Path | None = None) -> Prices:
    """Return kvsim's price list, changed by the TOML file `override`, which need hold only what differs."""
    table = tomllib.loads((files("kvsim.billing") / "prices.toml").read_text(encoding="utf-8"))
    try:
        if override:
            will_read(override)
            table = _with_changes(table, tomllib.loads(Path(override).read_text(encoding="utf-8-sig")))
        prices = msgspec.convert(table, Prices)
        _check_multipliers(prices)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise KvsimError(f"{override}: cannot read these prices: {error}") from None
    return prices


def _with_changes(table: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the price list's table with a user's changes merged in, and with dates that say so."""
    merged = table | changes
    # TOML reads an unquoted date as a date, not as text.
    merged["as_of"] = str(changes.get("as_of", f"{table['as_of']}, with your changes"))
    for key in _NESTED_TABLES:
        changed_entries = {name: table[key].get(name, {}) | entry for name, entry in changes.get(key, {}).items()}
        merged[key] = table[key] | changed_entries
    if "gpus" in changes:
        for gpu, rent in changes["gpus"].items():
            _check_rent(gpu, rent)
        merged["gpus"] = table["gpus"] | changes["gpus"]
        merged["gpus_as_of"] = str(changes.get("gpus_as_of", f"{table['gpus_as_of']}, with your changes"))
    return merged


def _check_rent(gpu: str, rent: object) -> None:
    """Raise ValueError, naming the entry, if the GPU is unknown or its rent is no price."""
    try:
        find_gpu(gpu)
        msgspec.convert(rent, _Price)
    except (KvsimError, msgspec.ValidationError) as error:
        raise ValueError(f"gpus.{gpu}: {error}") from None


def _check_multipliers(prices: Prices) -> None:
    """Raise ValueError for a multiplier that no request could ever get, since it must be misspelled."""
    options = [option.name.lower() for option in (*ServiceTier, *Region) if option]
    for option, by_model in prices.multipliers.items():
        if option not in options:
            raise ValueError(f"multipliers.{option}: the tiers and regions are {', '.join(options)}")
        for model in by_model:
            if model != _ANY_MODEL and model not in prices.models:
                raise ValueError(f"multipliers.{option}: {model} is not among the models")


def _hyphenated(name: str) -> str:
    """Return a name in lower case, with a hyphen for all punctuation, so that 4.6 and 4-6 are the same."""
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")
