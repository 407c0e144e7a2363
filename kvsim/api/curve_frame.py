"""The DataFrame that `kvsim.curve` returns."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas

from kvsim.analysis.curve import HitCurve
from kvsim.api.frames import frame_of
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.provenance import Provenance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CurveFrame(pandas.DataFrame):
    """The rows of `kvsim curve`. A filtered or copied table is a plain DataFrame, without `figure`."""

    _metadata = ["_provenance", "_hit_curve"]  # noqa: RUF012
    _provenance: Provenance
    _hit_curve: HitCurve

    @classmethod
    def of(cls, meta: Provenance, hit_curve: HitCurve) -> Self:
        """Return the table of a curve, with a row for each cache size."""
        figures = to_dict(hit_curve)
        frame = cls(frame_of(figures.pop("curve"), {}))
        frame.attrs.update(to_dict(meta) | figures)
        frame._provenance = meta
        frame._hit_curve = hit_curve
        return frame

    def figure(self, path: str | Path | None = None) -> "Figure":
        """Return a plot of LRU's hit rate by size, beside Belady's and an unlimited cache's. A path also saves it."""
        from kvsim.report.diagnosis_plots import plot_curve

        with inputs_protected(self.attrs.get("sources", ())):
            return plot_curve(self._hit_curve, self._provenance, path)
