"""How many tokens a step gains by speculation."""

import re
from functools import cache
from importlib.resources import files
from pathlib import PurePath

import msgspec
import numpy as np

from kvsim.errors import KvsimError
from kvsim.models.config import Model, preset_name

_MOST_DRAFTS = 64


class Acceptance(msgspec.Struct, frozen=True):
    first: float
    """The chance that the first draft is accepted."""
    decay: float
    """The chance of each further one, given those before it, over that of the one before."""

    def length(self, drafts: int) -> float:
        return 1 + float(np.cumprod(self.first * self.decay ** np.arange(drafts)).sum())


@cache
def fitted_acceptances() -> dict[str, Acceptance]:
    return msgspec.toml.decode((files("kvsim.hardware") / "acceptance.toml").read_bytes(), type=dict[str, Acceptance])


def family_of(model_name: str | None) -> str:
    """The name that a model's checkpoints share, whatever their type of weights."""
    path = PurePath(model_name or "")
    return re.sub(r"-(nvfp4|fp8|bf16)$", "", preset_name(str(path.parent if path.suffix == ".json" else path)))


def default_acceptance_length(model_name: str | None, speculative_tokens: int) -> float:
    """The model's own where it was measured, else the median of those that were."""
    fitted, family = fitted_acceptances(), family_of(model_name)
    curves = [fitted[family]] if family in fitted else fitted.values()
    return round(float(np.median([each.length(speculative_tokens) for each in curves])), 2)


def acceptance_of(model: Model, drafts: int, stated: float | None) -> tuple[float | None, list[str]]:
    """The acceptance length, and what was assumed."""
    if not (isinstance(drafts, int) and 0 <= drafts <= _MOST_DRAFTS):
        raise KvsimError(f"--speculative-tokens must be a whole number from 0 to {_MOST_DRAFTS}, not {drafts}")
    if not drafts:
        if stated is not None:
            raise KvsimError("--acceptance-length needs --speculative-tokens")
        return None, []
    if stated is not None and not 1 <= stated <= drafts + 1:
        raise KvsimError(f"--acceptance-length must be from 1 to {drafts + 1}, one more than the drafts; not {stated}")
    assert model.shape
    measured, assumed = family_of(model.name) in fitted_acceptances(), []
    if not model.shape.draft_layers:
        if not measured:
            raise KvsimError(
                f"--speculative-tokens needs drafting layers, and {model.name} has none (num_nextn_predict_layers), "
                "nor a measured draft model. For one of your own, give --timing and --capacity"
            )
        assumed.append("a separate draft model of one dense layer")
    elif not model.shape.ships_drafts:
        assumed.append("drafting layers as in the model's config, though its published checkpoint lacks them")
    if stated is None:
        stated = default_acceptance_length(model.name, drafts)
        whose = "this model's" if measured else f"the median of {len(fitted_acceptances())} other models"
        assumed.append(f"--acceptance-length {stated:g}, {whose} on coding prompts")
    return stated, assumed
