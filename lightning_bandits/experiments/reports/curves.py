"""Plots of cumulative regret or clicks: the mean over seeds, in a band of one standard error."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from lightning_bandits.io.files import replacing
from lightning_bandits.io.text import for_plot

Curve = tuple[np.ndarray, np.ndarray]
"""Round numbers, and the (S, rows) totals reached by then."""


def thin(curve: Curve, points: int = 500) -> Curve:
    rounds, totals = curve
    kept = np.unique(np.linspace(0, len(rounds) - 1, points).round().astype(int))
    return rounds[kept], totals[:, kept]


def growth_exponent(curve: Curve) -> float | None:
    """The slope of log mean regret against log T over the last nine tenths of the rounds."""
    rounds, mean = curve[0], curve[1].mean(0)
    late = (rounds >= rounds[-1] / 10) & (mean > 0)
    return float(np.polyfit(np.log(rounds[late]), np.log(mean[late]), 1)[0]) if late.sum() > 1 else None


def plot_curves(path: Path, curves: Mapping[str, Curve], measure: str, title: str, root: bool = False) -> None:
    """With `root`, the axis is sqrt(T), on which regret of order sqrt(T) is a straight line."""
    figure = Figure(figsize=(7, 4.2), dpi=130, layout="constrained")
    axes, lines, labels = figure.subplots(), [], []
    for position, (name, curve) in enumerate(curves.items()):
        rounds, totals = thin(curve)
        x, totals = np.r_[0, np.sqrt(rounds) if root else rounds], np.pad(totals, ((0, 0), (1, 0)))
        mean = totals.mean(0)
        lines += axes.plot(x, mean, linewidth=1.6, linestyle="-" if position < 10 else "--")
        if len(totals) > 1:
            band = totals.std(0, ddof=1) / np.sqrt(len(totals))
            axes.fill_between(x, mean - band, mean + band, color=lines[-1].get_color(), alpha=0.22, linewidth=0)
        exponent = growth_exponent((rounds, totals[:, 1:])) if root else None
        labels.append(for_plot(name) + ("" if exponent is None else f", exponent {exponent:.2f}"))
    seeds = f"mean of {len(totals)} seeds ± one standard error" if len(totals) > 1 else "one seed"
    unit = "events" if measure == "clicks" else "rounds"
    axes.set(title=f"{for_plot(title)} ({seeds})", ylabel=f"cumulative {measure}", xlim=(0, None))
    axes.set_xlabel(f"square root of {unit}" if root else unit)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.locator_params(axis="x", nbins=6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(lines, labels, frameon=False)
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(scratch, format="png")
