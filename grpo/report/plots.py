"""Line and bar charts in one matplotlib style, sized for one column of a paper."""

import base64
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# The Okabe-Ito palette, which is colorblind-safe. The markers distinguish curves in grayscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
MAX_POINTS = 400
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # TrueType, since publishers reject the default Type 3 fonts
    "svg.hashsalt": "grpo",
    "text.parse_math": False,  # labels contain user-supplied text
}


@dataclass(frozen=True)
class Curve:
    """One line of a chart, with an optional band from `low` to `high`."""

    label: str
    x: Any  # [points], like `y`, `low` and `high`
    y: Any
    low: Any = None
    high: Any = None
    divergence_points: Sequence[tuple[float, float]] = ()  # the (x, y) of a cross for each run that diverged


class Chart(ABC):
    """A matplotlib figure that can be saved or embedded in a page."""

    @abstractmethod
    def build_figure(self) -> Figure: ...

    def to_data_url(self) -> str:
        """Return the chart as SVG for an <img> element, in which no script can run."""
        svg = io.BytesIO()
        self.save(svg, "svg")
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    def save(self, target: Path | io.BytesIO, file_format: str) -> None:
        """Write the chart as "svg" or "pdf", without a timestamp so that the output is reproducible."""
        metadata = {"Date" if file_format == "svg" else "CreationDate": None}
        with rc_context(STYLE):
            self.build_figure().savefig(target, format=file_format, metadata=metadata)


@dataclass(frozen=True)
class BarChart(Chart):
    """Horizontal bars with error bars."""

    x_label: str  # names the metric
    y_label: str
    bars: Sequence[tuple[Any, ...]]  # each is (name, value, low, high)
    is_percent: bool = False

    def build_figure(self) -> Figure:
        figure = Figure((3.6, 0.9 + 0.22 * len(self.bars)), layout="constrained")
        axes, (names, *columns) = figure.subplots(), zip(*self.bars, strict=True)
        values, low, high = map(np.array, columns)
        errors = np.maximum(0, [values - low, high - values])
        axes.barh(range(len(names)), values, 0.65, xerr=errors, color=COLORS[5], error_kw={"linewidth": 0.9})
        axes.set_yticks(range(len(names)), [name if len(name) <= 24 else name[:23] + "…" for name in names])
        axes.set(xlabel=self.x_label, ylabel=self.y_label, ylim=(len(names) - 0.4, -0.6))
        if values.min() >= 0:
            axes.set_xlim(left=0)
        axes.grid(axis="y", visible=False)
        if self.is_percent:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        return figure


@dataclass(frozen=True)
class LineChart(Chart):
    """Curves on shared axes."""

    x_label: str
    y_label: str
    curves: Sequence[Curve | None]  # a None skips a color, so that colors match between charts
    is_percent: bool = False
    is_log_scale: bool = False
    y_min: float = -np.inf  # for a metric whose outliers would compress the other values
    threshold: float | None = None  # drawn as a dotted horizontal line

    def build_figure(self) -> Figure:
        labels = [curve.label for curve in self.curves if curve and curve.label]
        column_count = max(1, min(len(labels), 46 // (max(map(len, labels), default=0) + 8)))
        figure = Figure((3.6, 2.5 + 0.17 * math.ceil(len(labels) / column_count)), layout="constrained")
        axes = figure.subplots()
        self._draw_curves(axes)
        self._format_axes(axes)
        if labels:
            figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=column_count)
        return figure

    def _draw_curves(self, axes: Any) -> None:
        styles = cycle(product(("-", "--", ":", "-."), zip(COLORS, MARKERS, strict=True)))
        for curve, (line_style, (color, marker)) in zip(self.curves, styles, strict=False):
            if curve is None:
                continue
            x, y = _downsample_points(curve.x), _downsample_points(curve.y)
            axes.plot(x, y, line_style, color=color, marker=marker if len(x) < 16 else None, label=curve.label)
            if curve.low is not None:
                low, high = _downsample_points(curve.low), _downsample_points(curve.high)
                axes.fill_between(x, low, high, color=color, alpha=0.16, linewidth=0)
            for point in curve.divergence_points:
                axes.plot(*point, "x", color=color, markersize=7, clip_on=False)

    def _format_axes(self, axes: Any) -> None:
        axes.set(xlabel=self.x_label, ylabel=self.y_label, yscale="log" if self.is_log_scale else "linear")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if self.is_log_scale:  # the default tick labels need mathtext, which STYLE disables
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(axes.get_ylim())) < 0.7 else "")
        if self.is_percent:
            axes.set_ylim(0, min(1.02, max(0.01, axes.get_ylim()[1])))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.get_ylim()[0] < self.y_min:
            upper_edges = (curve.y if curve.high is None else curve.high for curve in self.curves if curve)
            y_max = max(np.nanmax(_downsample_points(values)) for values in upper_edges)
            axes.set_ylim(self.y_min, max(y_max, 0) + 0.05)
        if self.threshold is not None:
            axes.axhline(self.threshold, color="#777777", linestyle=":", linewidth=0.9)


def _downsample_points(values: Any) -> Any:
    """Return at most MAX_POINTS values, by averaging consecutive ones."""
    values = np.ma.masked_invalid(np.asarray(values, dtype=float))
    if len(values) <= MAX_POINTS:
        return values
    return np.array([np.ma.filled(chunk.mean(), np.nan) for chunk in np.array_split(values, MAX_POINTS)])
