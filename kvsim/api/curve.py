"""`kvsim.curve`."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas

from kvsim.analysis.curve import HitCurve, run_curve
from kvsim.api.command import Output, command
from kvsim.api.frames import frame_of, keeping_the_result, warn
from kvsim.api.load import Sources, as_trace
from kvsim.groups import CurveRules
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.provenance import Provenance
from kvsim.settings import LoadOptions, Sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CurveFrame(pandas.DataFrame):
    """The rows of `kvsim curve`. What is derived from it is a plain DataFrame."""

    _metadata = ["_found"]  # noqa: RUF012
    _found: tuple[HitCurve, Provenance]

    def figure(self, path: str | Path | None = None) -> "Figure":
        """LRU at every size, with Belady and the ceiling. It is saved if there is a path."""
        from kvsim.report.diagnosis_plots import plot_curve

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_curve(*self._found, path)


@command
def curve(
    trace: Sources = None,
    capacity: Sizes | None = None,
    *,
    target: float | str | None = None,
    plot: Output = None,
    rules: CurveRules,
    loading: LoadOptions,
) -> CurveFrame:
    """`kvsim curve` as a DataFrame with `figure()`: the block hit rates of LRU and Belady by size, with no pins.

    `attrs` has the ceiling, `target_capacity_blocks` (the least size that hits `target`), and the set-up.
    """
    found, meta = run_curve(as_trace(trace, loading), rules, capacity, target, loading.seed)
    plain = to_dict(found)
    warn(meta.warnings)
    frame = CurveFrame(frame_of(plain.pop("curve"), {}))
    frame.attrs.update(to_dict(meta) | plain)
    frame._found = found, meta
    if plot:
        with keeping_the_result():
            frame.figure(plot)
    return frame
