"""`curve`: LRU's hit rate at every cache size."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsim.analysis.curve import HitCurve, run_curve
from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import CurveArguments
from kvsim.api.keywords import public_function
from kvsim.api.load import as_trace
from kvsim.plain import to_dict
from kvsim.provenance import Provenance

if TYPE_CHECKING:
    from kvsim.api.aliases import Sources
    from kvsim.api.curve_frame import CurveFrame


def answer_curve(trace: Sources, arguments: CurveArguments) -> Answer[tuple[Provenance, HitCurve]]:
    """Compute the hit rates of LRU and Belady by cache size."""
    hit_curve, meta = run_curve(
        as_trace(trace, arguments.loading),
        arguments.rules,
        arguments.capacity,
        arguments.target,
        arguments.loading.seed,
    )

    def write_plot() -> None:
        if arguments.plot:
            from kvsim.report.diagnosis_plots import plot_curve

            plot_curve(hit_curve, meta, arguments.plot)

    return Answer(
        result=(meta, hit_curve),
        document={"meta": meta, **to_dict(hit_curve)},
        warnings=meta.warnings,
        writers=[write_plot],
    )


@public_function(CurveArguments, positional=("capacity",))
def curve(trace: Sources = None, *, arguments: CurveArguments) -> CurveFrame:
    """Return a DataFrame of the block hit rates of LRU and Belady by cache size, with no block pinned.

    The table has `figure()`. Its `attrs` hold the settings, the hit rate of an unlimited cache, and
    `target_capacity_blocks`, the smallest size that reaches `target`.
    """
    from kvsim.api.curve_frame import CurveFrame

    meta, hit_curve = deliver(answer_curve(trace, arguments))
    return CurveFrame.of(meta, hit_curve)
