"""The axes, colors, legends and scatter plots that the figures share."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container

from jaxstat._core.validation.arguments import check_type

# Okabe and Ito's palette, which is distinguishable under the common color vision deficiencies.
COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"
BLUE, RED, LIGHT_BLUE, GRAY = COLORS[0], COLORS[1], COLORS[5], "#8C8C8C"
MARKERS = "osD^vP"


def prepare_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label `ax`, or new axes. Call it after validation, so that an error opens no figure."""
    if ax is None:
        ax = plt.subplots(layout="constrained")[1]
    check_type("ax", ax, Axes)
    # Here and in other labels, user-defined names must not be parsed as mathematics or TeX.
    ax.set_xlabel(xlabel, parse_math=False, usetex=False)
    ax.set_ylabel(ylabel, parse_math=False, usetex=False)
    return ax


def get_color(index: int) -> str:
    """Return the color of an unordered category."""
    return COLORS[index % len(COLORS)]


def get_sequential_colors(num_colors: int) -> np.ndarray:
    """Return RGBA colors from light to dark."""
    return colormaps["viridis"](np.linspace(0.85, 0, num_colors) if num_colors > 1 else [0.0])


def add_legend(
    ax: Axes, handles: Sequence[Artist | Container], labels: Sequence[str], loc: str | None = None
) -> Axes:
    """Add a legend with literal `labels`, and return `ax`."""
    # Matplotlib would drop a label that starts with an underscore, so they are set afterward.
    legend = ax.legend(handles, ["x"] * len(handles), fontsize="small", loc=loc)  # type: ignore
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False, usetex=False)
    return ax


def draw_points(ax: Axes, points: np.ndarray, color: str | np.ndarray = GRAY) -> None:
    """Draw `(N, 2)` points, with smaller markers for larger N."""
    marker_area = np.clip(3000 / max(len(points), 1), 1, 16)
    ax.scatter(points[:, 0], points[:, 1], s=marker_area, linewidths=0, color=color)
