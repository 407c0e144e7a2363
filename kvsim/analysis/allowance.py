"""The allowance for bias: how much slower than simulated steps are made whenever a target is tested.

kvsim's step times have been too short on real servers, which is the dangerous side for a purchase.
"""

from dataclasses import dataclass

from kvsim.hardware.coverage import Phase
from kvsim.hardware.evidence import formula_bias
from kvsim.serving.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """How many times longer than simulated the real steps of each phase typically take. Neither is below 1."""

    prefill_bias: float
    decode_bias: float


def allowance_for(scenario: Scenario) -> Allowance:
    """Return the allowance with which this scenario must keep a target."""
    return Allowance(prefill_bias=_bias(scenario, "prefill"), decode_bias=_bias(scenario, "decode"))


def _bias(scenario: Scenario, phase: Phase) -> float:
    """Return the formula's bias in a phase, or 1 if the user's own timing file covers that phase on this layout."""
    hardware = scenario.hardware_of(phase)
    is_measured = hardware.coverage and hardware.coverage.of_phase(phase)
    # A timing file that does not say what it measured is taken at its word.
    is_taken_on_trust = hardware.timing and not hardware.timing.coverage
    if is_measured or is_taken_on_trust or not hardware.deployment:
        return 1.0
    return round(formula_bias(phase, hardware.deployment.placement, scenario.engine.prefill is not None), 3)
