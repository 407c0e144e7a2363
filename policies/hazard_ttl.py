"""Give each request a TTL of its own, from the reuse model that `adaptive` learns. It is meant for unlimited room.

Source: kvsim's own.

`patience` is the number of seconds for which it is worth holding a block to gain one hit. When a request is released,
it gets the lifetime that maximises (expected hits - expected seconds held / `patience`). The model treats a request's
previously seen blocks and its new blocks separately, and the larger of the two parts decides.
"""

from kvsim import Request
from kvsim.policies._hazard_model import BIN_EDGES, BINS_PER_KNOT, NEW, NUM_BINS, SEEN
from kvsim.policies.adaptive import Adaptive


class HazardTTL(Adaptive):
    def __init__(self, patience: float = 10_000.0) -> None:
        if patience <= 0:
            raise ValueError("patience must be above 0")
        super().__init__()
        self.patience = float(patience)

    def lifetime(self, request: Request) -> float:
        if not self.remembers(request.index):
            return self.patience
        record = self.records[request.index & self.ring_mask]
        num_seen_blocks = record.new_from - record.num_reused
        num_new_blocks = record.num_kept - record.new_from
        case = self.case(record, SEEN if num_seen_blocks > num_new_blocks else NEW)

        best_lifetime = 0.0
        best_profit = 0.0
        profit = 0.0
        still_idle = 1.0  # the probability that the blocks have not been reused yet
        lower_effect = 0.0
        upper_effect = self.model.effect(case, 0)
        for age_bin in range(NUM_BINS):
            if age_bin % BINS_PER_KNOT == 0:
                lower_effect = upper_effect
                upper_effect = self.model.effect(case, age_bin // BINS_PER_KNOT + 1)
            hazard = self.model.hazard(case, age_bin, lower_effect, upper_effect)
            seconds_held = (1 - hazard / 2) * (BIN_EDGES[age_bin + 1] - BIN_EDGES[age_bin])
            profit += still_idle * (hazard - seconds_held / self.patience)
            still_idle *= 1 - hazard
            if profit > best_profit:
                best_lifetime = BIN_EDGES[age_bin + 1]
                best_profit = profit
        return best_lifetime
