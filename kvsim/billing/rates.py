"""What each request's tokens cost, given its model, the length of its prompt, its service tier and its region.

Costs are counted in *base-price tokens*: 1 is the price of one uncached input token of the request's model, in a short
prompt at the standard tier. That needs no price in dollars, so it also serves for a model that is not listed.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kvsim.billing.prices import PricePlan, Prices
from kvsim.trace.trace import Region, ServiceTier, Trace

# Any other option is a service tier, and goes by its name.
_TIERS_AND_REGIONS = {
    "fast": "fast mode",
    "other_tier": "a service tier that kvsim does not know",
    "us": "US-only inference",
    "cloud_region": "a cloud's regional endpoint",
    "government_cloud": "a government cloud",
    "other_region": "a region that kvsim does not know",
}


class Amount(NamedTuple):
    """A sum of money in base-price tokens, and in dollars if every model that it covers has a price."""

    cost: float
    dollars: float | None


@dataclass(frozen=True, kw_only=True)
class Multiplier:
    """Some requests that were made in a service tier or a region with a price of its own."""

    option: str
    """The tier's or the region's name in prices.toml, such as "fast" or "us"."""
    multiplier: float | None
    """How many times the standard price they pay. None if the list does not say, and then they pay the standard."""
    requests: int

    @property
    def words(self) -> str:
        """Return what a report calls the tier or the region."""
        return _TIERS_AND_REGIONS.get(self.option, f"the {self.option} tier")


@dataclass(frozen=True, eq=False, kw_only=True)
class Rates:
    """The prices that apply to each request of a trace. All the arrays are by request."""

    base_price: np.ndarray
    """The dollars that a million base-price tokens cost, or NaN."""
    input_rate: np.ndarray
    """The base-price tokens that an uncached input token costs. Reads and writes are multiples of this."""
    output_rate: np.ndarray
    """The base-price tokens that an output token costs, or NaN if the model is not listed."""
    model_read_price: np.ndarray
    """The price of a cache read at the request's model, as a multiple of an uncached token's."""
    is_long_prompt: np.ndarray
    multipliers: list[Multiplier]

    @classmethod
    def of(cls, trace: Trace, prices: Prices, input_price: float | None) -> Self:
        """Look up each request's prices. An `input_price`, in dollars a million tokens, replaces every base price."""
        base_price = np.full(len(trace), np.nan)
        input_rate = np.ones(len(trace))
        output_rate = np.full(len(trace), np.nan)
        model_read_price = np.full(len(trace), prices.unlisted_read)
        is_long_prompt = np.full(len(trace), False)
        for model_number in np.unique(trace.model):
            model = prices.models.get(prices.listed_name(trace.model_names[model_number]))
            if model is None:
                continue
            uses_model = trace.model == model_number
            base_price[uses_model] = model.input
            output_rate[uses_model] = model.output / model.input
            model_read_price[uses_model] = model.read
            if model.long:
                is_long = uses_model & (trace.input_tokens > model.long.over)
                input_rate[is_long] = model.long.input / model.input
                output_rate[is_long] = model.long.output / model.input
                is_long_prompt |= is_long
        if input_price:
            base_price[:] = input_price
        multiplier, multipliers = _tier_and_region_multipliers(trace, prices)
        return cls(
            base_price=base_price,
            input_rate=input_rate * multiplier,
            output_rate=output_rate * multiplier,
            model_read_price=model_read_price,
            is_long_prompt=is_long_prompt,
            multipliers=multipliers,
        )

    def read_price(self, plan: PricePlan) -> np.ndarray:
        """Return the price of each request's cache reads under a plan, as a multiple of an uncached token's."""
        return self.model_read_price if plan.read is None else np.full_like(self.model_read_price, plan.read)

    def input_amount(self, weighted_tokens: np.ndarray, requests: np.ndarray) -> Amount:
        """Return what the requests with these indexes pay for input.

        `weighted_tokens` has every request's tokens times their price, such as 0.1 for a read or 1.25 for a write.
        """
        costs = weighted_tokens[requests] * self.input_rate[requests]
        return Amount(cost=float(costs.sum()), dollars=self._dollars(costs, requests))

    def output_dollars(self, output_tokens: np.ndarray, requests: np.ndarray) -> float | None:
        """Return what some requests' output costs, or None if one of them has a model that is not listed."""
        return self._dollars(output_tokens[requests] * self.output_rate[requests], requests)

    def _dollars(self, costs: np.ndarray, requests: np.ndarray) -> float | None:
        """Return the sum of some requests' costs in dollars, or None if a cost or a price is unknown."""
        dollars = float((costs * self.base_price[requests]).sum()) / 1e6
        return None if math.isnan(dollars) else dollars


def _tier_and_region_multipliers(trace: Trace, prices: Prices) -> tuple[np.ndarray, list[Multiplier]]:
    """Return the factor by which each request's tier and region multiply its prices, and a summary of the factors."""
    multiplier = np.ones(len(trace))
    requests: Counter[tuple[str, float | None]] = Counter()
    for options, column in ((ServiceTier, trace.service_tier), (Region, trace.region)):
        # In both columns, 0 is the standard.
        for option_number in np.unique(column[column != 0]).tolist():
            option = options(option_number).name.lower()
            has_option = column == option_number
            for model_number in np.unique(trace.model[has_option]):
                applies = has_option & (trace.model == model_number)
                factor = prices.multiplier(option, prices.listed_name(trace.model_names[model_number]))
                requests[option, factor] += int(applies.sum())
                if factor is not None:
                    multiplier[applies] *= factor
    summary = [
        Multiplier(option=option, multiplier=factor, requests=count) for (option, factor), count in requests.items()
    ]
    return multiplier, summary
