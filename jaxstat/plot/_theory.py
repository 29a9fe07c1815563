"""Heat maps of the formulas in `theory`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from jaxstat import theory
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.plot._axes import add_legend, prepare_axes


def variance_of_mean(
    sigma: float = 0.2, *, num_members: Sequence[int] = range(5, 31), ax: Axes | None = None
) -> Axes:
    """Plot `theory.variance_of_mean` against the number of members and their correlation.

    Args:
        sigma: each member's standard deviation.
        num_members: the ensemble sizes to show.
        ax: the axes to draw on and return; by default new ones.
    """
    sizes, correlations = np.asarray(num_members), np.linspace(0, 1, 51)
    variances = theory.variance_of_mean(sigma, correlations[:, None], sizes[None])
    ax = prepare_axes(ax, "members", "mean correlation")
    label = f"variance of the mean, for sigma = {float(sigma):g}"
    _draw_heat_map(ax, sizes, correlations, variances, label)
    return ax


def vote_accuracy(
    num_classes: int = 2,
    *,
    num_members: Sequence[int] = range(1, 101),
    p: tuple[float, float] = (0.2, 0.8),
    ax: Axes | None = None,
) -> Axes:
    """Plot `theory.vote_accuracy`, with the curve of `theory.vote_threshold`.

    Args:
        num_classes: the number of classes.
        num_members: the numbers of voters to show.
        p: the range of a single voter's accuracy.
        ax: the axes to draw on and return; by default new ones.
    """
    sizes, voter_accuracies = np.asarray(num_members), np.linspace(*p, 121)
    accuracies = theory.vote_accuracy(voter_accuracies[:, None], sizes[None], num_classes)
    thresholds = np.asarray(theory.vote_threshold(voter_accuracies, num_classes))
    ax = prepare_axes(ax, "voters", "accuracy of one voter")
    _draw_heat_map(ax, sizes, voter_accuracies, accuracies, "accuracy of the vote")
    ax.set_xlim(ax.get_xlim())
    thresholds = np.where(np.isfinite(thresholds), thresholds, np.nan)
    lines = ax.plot(thresholds, voter_accuracies, color="black")
    return add_legend(ax, lines, ["approximate number of voters required"], loc="lower right")


def _draw_heat_map(
    ax: Axes, x: np.ndarray, y: np.ndarray, values: HostOrDeviceArray, label: str
) -> None:
    cells = ax.pcolormesh(x, y, np.asarray(values), cmap="viridis", rasterized=True)
    ax.figure.colorbar(cells, ax=ax, label=label)
