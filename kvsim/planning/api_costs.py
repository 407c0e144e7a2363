"""What the requests that a plan serves would cost on an API."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.billing.bill import cost_on_an_api
from kvsim.billing.prices import Prices
from kvsim.errors import KvsimError
from kvsim.models.presets import preset_name
from kvsim.replay.measures import ReplayScenario
from kvsim.serving.workload.workload import Workload
from kvsim.specs import split_list, unknown_name_message
from kvsim.trace.trace import Trace


def own_api(prices: Prices, model: str) -> str:
    """Return the name under which a planned model's own API is listed, or "" if it has no price."""
    return prices.listed_name(model) or prices.listed_name(preset_name(model))


def api_models(prices: Prices, given: str | None, planned: Sequence[str], trace: Trace) -> list[str]:
    """Return the APIs to compare with: those `given`, or else the planned models' own and the log's most used."""
    if given:
        for name in split_list(given):
            if not prices.listed_name(name):
                raise KvsimError(unknown_name_message("--api-model", name, prices.models) + "; --prices adds one")
        return list(dict.fromkeys(map(prices.listed_name, split_list(given))))
    by_use = np.argsort(-np.bincount(trace.model, minlength=len(trace.model_names)), kind="stable")
    logged = next(filter(None, (prices.listed_name(trace.model_names[model]) for model in by_use)), "")
    return list(dict.fromkeys(filter(None, [*(own_api(prices, model) for model in planned), logged])))


@dataclass(frozen=True, kw_only=True)
class ApiCost:
    """A month on one API."""

    model: str
    cache_plan: str
    token_hit_rate: float | None
    requests_per_month: float
    input_dollars_per_month: float
    output_dollars_per_month: float
    dollars_per_month: float
    dollars_per_developer: float | None
    break_even_developers: int | None = None
    """As `break_even_team` gives it. None for chat, which has no developers, and after Ctrl-C."""

    @classmethod
    def of(
        cls, workload: Workload, prices: Prices, model: str, requests_per_month: float, developers: int | None
    ) -> "ApiCost":
        """Price that many requests like the workload's, under the provider's cheapest cache plan."""
        scenario = ReplayScenario.of(workload.trace).at_a_provider()
        cheapest, output_dollars = cost_on_an_api(scenario, prices, model)
        # A compaction's summary is paid for, but is not one of the user's requests.
        plays_per_month = requests_per_month / int(np.count_nonzero(~workload.trace.is_summary))
        input_dollars_per_month = (cheapest.dollars or 0) * plays_per_month
        output_dollars_per_month = output_dollars * plays_per_month
        dollars_per_month = input_dollars_per_month + output_dollars_per_month
        return cls(
            model=model,
            cache_plan=cheapest.plan,
            token_hit_rate=cheapest.token_hit_rate,
            requests_per_month=requests_per_month,
            input_dollars_per_month=input_dollars_per_month,
            output_dollars_per_month=output_dollars_per_month,
            dollars_per_month=dollars_per_month,
            dollars_per_developer=dollars_per_month / developers if developers else None,
        )
