"""`kvsim.curve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from kvsim.analysis.curve import HitCurve, hit_curve, parse_rate
from kvsim.api.frames import frame_of, warn
from kvsim.ingest.load import as_trace
from kvsim.overwrite import inputs_protected
from kvsim.plain import to_dict
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import PartialBlock, ReplayOptions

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


def curve(
    trace: Any = None,
    capacities: Any = None,
    *,
    target: float | str | None = None,
    partial_block: PartialBlock = ReplayOptions.partial_block,
    warmup: float | str = ReplayOptions.warmup,
    model: str | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
) -> CurveFrame:
    """`kvsim curve` as a DataFrame with `figure()`: the block hit rates of LRU and Belady by size, with no pins.

    `attrs` has the ceiling, `target_capacity_blocks` (the least size that hits `target`), and the set-up.
    """
    rules = ReplayOptions(
        hold="none",
        partial_block=partial_block,
        warmup=warmup,
        model=model,
        kv_dtype=kv_dtype,
        kv_bytes_per_token=kv_bytes_per_token,
    )
    rate, scenario = None if target is None else parse_rate(target), ReplayScenario.of(as_trace(trace), rules)
    found = hit_curve(scenario, None if capacities is None else scenario.capacities(capacities), rate)
    meta, plain = scenario.provenance(), to_dict(found)
    warn(meta.warnings)
    frame = CurveFrame(frame_of(plain.pop("curve"), {}))
    frame.attrs.update(to_dict(meta) | plain)
    frame._found = found, meta
    return frame
