"""What GPUs and host memory cost by the month."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvsim.analysis.levers.changes import host_gib
from kvsim.billing.prices import Prices
from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu, gpu_presets
from kvsim.planning.demand import HOURS_A_MONTH
from kvsim.serving.scenario import Scenario
from kvsim.settings import LEAST_DOLLARS, MOST_DOLLARS

GpuPrices = float | str | Mapping[str, float] | None


@dataclass(frozen=True)
class Rent:
    """Dollars an hour: for each GPU that is searched, and for a GiB of host memory."""

    gpus: Mapping[str, float]
    gpus_as_of: str
    gpus_given: list[str]
    host_gib: float
    hours_per_month: int = HOURS_A_MONTH

    @classmethod
    def of(cls, prices: Prices, gpus: Sequence[str], given: GpuPrices) -> "Rent":
        """With no `gpus`, of all that have a price."""
        stated = {_key(name): price for name, price in _stated(given, gpus).items()}
        known = {_key(name): price for name, price in prices.gpus.items()} | stated
        names = list(dict.fromkeys(map(_key, gpus))) or list(known)
        if unpriced := [name for name in names if name not in known]:
            raise KvsimError(f"{unpriced[0]} has no price: give its dollars an hour as --gpu-price {unpriced[0]}=N")
        if unused := [name for name in stated if name not in names]:
            raise KvsimError(f"--gpu-price names {unused[0]}, which --gpu does not list")
        return cls({name: known[name] for name in names}, prices.gpus_as_of, list(stated), prices.host_gib)

    def monthly(self, scenario: Scenario) -> float:
        gpus = (scenario.gpus or 0) * self.gpus[str(scenario.setup.gpu)]
        return self.hours_per_month * (gpus + round(host_gib(scenario) or 0) * self.host_gib)


def _key(name: str) -> str:
    """A preset's own name, however it was spelled."""
    gpu = find_gpu(name)
    return next((key for key, preset in gpu_presets().items() if preset == gpu), name)


def _stated(given: GpuPrices, gpus: Sequence[str]) -> dict[str, float]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = [(name, str(price)) for name, price in given.items()]
    else:
        pairs = [word.strip().rpartition("=")[::2] for word in str(given).split(",")]
    if not any(name for name, _ in pairs) and len(pairs) == len(gpus):
        pairs = [(name, price) for name, (_, price) in zip(gpus, pairs, strict=True)]
    if not all(name for name, _ in pairs):
        raise KvsimError("--gpu-price needs a price for each of --gpu, or their names: h100=2.5,h200=3.2")
    try:
        prices = {name.strip(): float(price) for name, price in pairs}
        if all(LEAST_DOLLARS <= price <= MOST_DOLLARS for price in prices.values()):
            return prices
    except ValueError:
        pass
    raise KvsimError(f"--gpu-price is in dollars an hour, above 0 and at most {MOST_DOLLARS:,}; not {given}")


def price_words(given: GpuPrices) -> str | None:
    """As the command line takes them."""
    if isinstance(given, Mapping):
        return ",".join(f"{name}={price}" for name, price in given.items())
    return None if given is None else str(given)
