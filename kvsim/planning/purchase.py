"""What is bought for a design, and what that costs a month."""

from dataclasses import dataclass, replace

from kvsim.analysis.design_search.design import Design
from kvsim.analysis.design_search.judge import SimulatingJudge
from kvsim.analysis.design_search.space import DesignSpace
from kvsim.planning.costs import Rent
from kvsim.serving.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class Purchaser:
    """Prices the designs of one space. With `spare_replica`, it adds one worker of each kind, so that one may fail."""

    space: DesignSpace
    rent: Rent
    spare_replica: bool

    @property
    def judge(self) -> SimulatingJudge:
        return SimulatingJudge(self.space, self.dollars_per_month)

    def bought(self, design: Design) -> Scenario:
        return self.space.scenario(self._with_spares(design) if self.spare_replica else design)

    def gpus(self, design: Design) -> int:
        return self.bought(design).gpus or 0

    def dollars_per_month(self, design: Design) -> float:
        return self.rent.monthly(self.bought(design))

    @staticmethod
    def _with_spares(design: Design) -> Design:
        sized = design.sized_setup()
        prefill_workers = sized.prefill_replicas + 1 if sized.prefill_replicas else 0
        replicas = sized.replicas + 1
        if design.prefill_share:
            workers = replicas + prefill_workers
            return replace(design, workers=workers, prefill_share=prefill_workers / workers)
        layout = replace(design.layout, setup=replace(design.layout.setup, prefill_replicas=prefill_workers))
        return replace(design, layout=layout, workers=replicas)
