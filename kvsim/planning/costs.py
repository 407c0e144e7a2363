"""Works out what a deployment's GPUs and host memory cost by the month."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvsim.analysis.levers.changes import host_gib
from kvsim.billing.prices import Prices
from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu, gpu_presets
from kvsim.planning.demand import HOURS_A_MONTH
from kvsim.serving.scenario import Scenario
from kvsim.settings import LEAST_DOLLARS, MAX_DOLLARS

# What `--gpu-price` accepts: one price, "2.5,3.2" in the order of `--gpu`, "h100=2.5,h200=3.2", or a mapping.
GpuPrices = float | str | Mapping[str, float] | None


@dataclass(frozen=True, kw_only=True)
class Rent:
    """The hourly prices from which a deployment's monthly cost is worked out."""

    gpus: Mapping[str, float]
    """Dollars an hour for one GPU, for each kind that is searched."""
    gpus_as_of: str
    """The date of the price list."""
    gpus_given: list[str]
    """The GPUs whose price the user gave."""
    host_gib: float
    """Dollars an hour for a GiB of host memory."""
    hours_per_month: int = HOURS_A_MONTH

    @classmethod
    def of(cls, prices: Prices, gpus: Sequence[str], given: GpuPrices) -> "Rent":
        """Look up the prices of `gpus` or, if that is empty, of every GPU that has one. `given` overrides the list."""
        given_prices = {_preset_name(name): price for name, price in _parse_prices(given, gpus).items()}
        all_prices = {_preset_name(name): price for name, price in prices.gpus.items()} | given_prices
        names = list(dict.fromkeys(map(_preset_name, gpus))) or list(all_prices)
        if unpriced := [name for name in names if name not in all_prices]:
            raise KvsimError(f"{unpriced[0]} has no price: give its dollars an hour as --gpu-price {unpriced[0]}=N")
        if unused := [name for name in given_prices if name not in names]:
            raise KvsimError(f"--gpu-price names {unused[0]}, which --gpu does not list")
        return cls(
            gpus={name: all_prices[name] for name in names},
            gpus_as_of=prices.gpus_as_of,
            gpus_given=list(given_prices),
            host_gib=prices.host_gib,
        )

    def monthly(self, scenario: Scenario) -> float:
        """Return what a deployment's GPUs and host memory cost, in dollars a month."""
        gpu_dollars = (scenario.gpus or 0) * self.gpus[str(scenario.setup.gpu)]
        memory_dollars = round(host_gib(scenario) or 0) * self.host_gib
        return self.hours_per_month * (gpu_dollars + memory_dollars)


def _preset_name(name: str) -> str:
    """Return the usual name of a GPU preset, however the user spelled it. Any other name is returned as it is."""
    gpu = find_gpu(name)
    return next((preset_name for preset_name, preset in gpu_presets().items() if preset == gpu), name)


def _parse_prices(given: GpuPrices, gpus: Sequence[str]) -> dict[str, float]:
    """Return the user's prices by the name of the GPU. Prices without names go with `gpus`, in order."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        names = list(given)
        amounts = [str(price) for price in given.values()]
    else:
        entries = [entry.strip().rpartition("=") for entry in str(given).split(",")]
        names = [name for name, _, _ in entries]
        amounts = [amount for _, _, amount in entries]
    if not any(names) and len(amounts) == len(gpus):
        names = list(gpus)
    if not all(names):
        raise KvsimError("--gpu-price needs a price for each of --gpu, or their names: h100=2.5,h200=3.2")

    problem = f"--gpu-price is in dollars an hour, above 0 and at most {MAX_DOLLARS:,}; not {given}"
    try:
        prices = {name.strip(): float(amount) for name, amount in zip(names, amounts, strict=True)}
    except ValueError:
        raise KvsimError(problem) from None
    if not all(LEAST_DOLLARS <= price <= MAX_DOLLARS for price in prices.values()):
        raise KvsimError(problem)
    return prices


def price_words(given: GpuPrices) -> str | None:
    """Return the user's prices as `--gpu-price` takes them, or None if there are none."""
    if isinstance(given, Mapping):
        return ",".join(f"{name}={price}" for name, price in given.items())
    return None if given is None else str(given)
