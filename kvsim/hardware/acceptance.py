"""Estimates how many tokens a request gains in each step of speculative decoding.

That number is the acceptance length: the drafts that are accepted, plus the one token that every step produces.
"""

import re
from functools import cache
from importlib.resources import files
from pathlib import PurePath

import msgspec
import numpy as np

from kvsim.errors import KvsimError
from kvsim.models.config import Model, preset_name

_MAX_DRAFTS = 64


class Acceptance(msgspec.Struct, frozen=True):
    """The chances that a model accepts its drafts. Each draft is less likely to be accepted than the one before."""

    first: float
    """The chance that the first draft is accepted."""
    decay: float
    """Draft i, counted from 0, is accepted with the chance `first * decay**i`, if all earlier drafts were."""

    def length(self, drafts: int) -> float:
        """Return the mean acceptance length with this many drafts in each step."""
        chances = self.first * self.decay ** np.arange(drafts)
        return 1 + float(np.cumprod(chances).sum())


@cache
def fitted_acceptances() -> dict[str, Acceptance]:
    """Return the acceptance chances of each model family that was measured, by the family's name."""
    return msgspec.toml.decode((files("kvsim.hardware") / "acceptance.toml").read_bytes(), type=dict[str, Acceptance])


def family_of(model_name: str | None) -> str:
    """Return a model's name without its quantization: "glm-5.2" for "models/GLM-5.2-FP8/config.json"."""
    path = PurePath(model_name or "")
    if path.suffix == ".json":
        path = path.parent
    return re.sub(r"-(nvfp4|fp8|bf16)$", "", preset_name(str(path)))


def default_acceptance_length(model_name: str | None, speculative_tokens: int) -> float:
    """Return the model's measured acceptance length, or the median over all measured models if it has none."""
    fitted = fitted_acceptances()
    family = family_of(model_name)
    acceptances = [fitted[family]] if family in fitted else fitted.values()
    lengths = [acceptance.length(speculative_tokens) for acceptance in acceptances]
    return round(float(np.median(lengths)), 2)


def choose_acceptance_length(model: Model, drafts: int, stated_length: float | None) -> tuple[float | None, list[str]]:
    """Return the acceptance length to simulate, and a phrase for each assumption behind it.

    The length is None if `drafts` is 0. Raise if the options are out of range, or if the model has no way to draft.
    """
    _check_options(drafts, stated_length)
    if not drafts:
        return None, []

    assert model.shape
    was_measured = family_of(model.name) in fitted_acceptances()
    assumptions = []
    if not model.shape.draft_layers:
        if not was_measured:
            raise KvsimError(
                f"--speculative-tokens needs drafting layers, and {model.name} has none (num_nextn_predict_layers). "
                "kvsim knows no separate draft model for it either. To simulate your own draft model, give --timing "
                "and --capacity"
            )
        assumptions.append("a separate draft model of one dense layer")
    elif not model.shape.ships_drafts:
        assumptions.append("drafting layers as in the model's config, though its published checkpoint lacks them")
    if stated_length is not None:
        return stated_length, assumptions

    length = default_acceptance_length(model.name, drafts)
    origin = "this model's average" if was_measured else f"the median of {len(fitted_acceptances())} other models"
    assumptions.append(f"--acceptance-length {length:g}, {origin} on coding prompts")
    return length, assumptions


def _check_options(drafts: int, stated_length: float | None) -> None:
    """Raise unless `--speculative-tokens` and `--acceptance-length` are in range and agree with each other."""
    if not (isinstance(drafts, int) and 0 <= drafts <= _MAX_DRAFTS):
        raise KvsimError(f"--speculative-tokens must be a whole number from 0 to {_MAX_DRAFTS}, not {drafts}")
    if stated_length is None:
        return
    if not drafts:
        raise KvsimError("--acceptance-length needs --speculative-tokens")
    if not 1 <= stated_length <= drafts + 1:
        raise KvsimError(
            f"--acceptance-length must be from 1 to {drafts + 1}, one more than the drafts; not {stated_length}"
        )
