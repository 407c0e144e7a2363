"""Reads a call's service tier and region, which multiply its price."""

import re
from collections.abc import Sequence
from functools import lru_cache

from kvsim.ingest.formats.calls import Call
from kvsim.ingest.records.row import Row
from kvsim.trace.trace import Provider, Region, ServiceTier

_TIERS = {
    **dict.fromkeys(["", "standard", "standard_only", "default", "auto", "on_demand"], ServiceTier.STANDARD),
    # "fast" is OpenAI's other name for its priority tier.
    **dict.fromkeys(["priority", "fast"], ServiceTier.PRIORITY),
    "ultrafast": ServiceTier.ULTRAFAST,
    "flex": ServiceTier.FLEX,
    "batch": ServiceTier.BATCH,
}
_REGIONS = {"": Region.GLOBAL, "global": Region.GLOBAL, "not_available": Region.GLOBAL, "us": Region.US}
# Bedrock puts the region before the maker, as in eu.anthropic.claude-opus-4-6. LiteLLM writes azure/eu/gpt-5.
_IN_A_CLOUD_REGION = re.compile(r"(^|/)(us|eu|apac|au|jp)\.(anthropic|openai)\.|(^|/)azure/(us|eu)/")
_IN_A_GOVERNMENT_CLOUD = re.compile(r"(^|/)us-gov[.-]")


def service_tier_named(name: str, provider: int) -> ServiceTier:
    """Return the tier that a provider means by a name in lower case."""
    if name == "fast" and provider == Provider.ANTHROPIC:
        return ServiceTier.FAST
    return _TIERS.get(name, ServiceTier.OTHER_TIER)


def region_named(name: str) -> Region:
    """Return the region for a value of Anthropic's `inference_geo`, in lower case."""
    return _REGIONS.get(name, Region.OTHER_REGION)


@lru_cache(maxsize=1024)
def region_in_model_name(model: str) -> Region:
    """Return the region that a cloud's name for a model implies."""
    if _IN_A_GOVERNMENT_CLOUD.search(model.lower()):
        return Region.GOVERNMENT_CLOUD
    return Region.CLOUD_REGION if _IN_A_CLOUD_REGION.search(model.lower()) else Region.GLOBAL


def read_billing_terms(call: Call, rows: Sequence[Row]) -> None:
    """Set the call's service tier and region. Each field is taken from the first of the rows that has it.

    A provider charges for the service that it gave, so its answer must come before the request.
    """
    if _first_word(rows, "speed") == "fast":
        call.service_tier = service_tier_named("fast", call.provider)
    else:
        call.service_tier = service_tier_named(_first_word(rows, "service_tier"), call.provider)
    call.region = region_named(_first_word(rows, "inference_geo"))


def _first_word(rows: Sequence[Row], name: str) -> str:
    for row in rows:
        if word := row.keyword(name):
            return word
    return ""
