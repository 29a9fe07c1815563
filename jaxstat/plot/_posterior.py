"""Figures of conjugate distributions, spline posteriors and a Gibbs sampler's path."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from jax import Array
from matplotlib.axes import Axes
from scipy import stats

from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import check_type, require_key, validate_integer
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat._core.validation.input_schema import match_input
from jaxstat.conjugate import BetaBernoulli
from jaxstat.plot._axes import (
    BLUE,
    GRAY,
    RED,
    add_legend,
    draw_points,
    get_sequential_colors,
    prepare_axes,
)
from jaxstat.plot._data import (
    make_grid,
    subsample_rows,
    validate_columns,
    validate_curve,
    validate_index,
    validate_xy,
)
from jaxstat.spline._predictions import Predictions

BandKind = Literal["curve", "observation", "simultaneous"]


def beliefs(beliefs: BetaBernoulli | Sequence[BetaBernoulli], *, ax: Axes | None = None) -> Axes:
    """Plot the densities of a sequence of beta distributions, such as a prior and its updates.

    Args:
        beliefs: the distributions, drawn from light to dark.
        ax: the axes to draw on and return; by default new ones.
    """
    distributions = list(beliefs) if isinstance(beliefs, Sequence) else [beliefs]
    for distribution in distributions:
        check_type("Each element of beliefs", distribution, BetaBernoulli)
    ax, lines, labels = prepare_axes(ax, "success probability", "density"), [], []
    colors = get_sequential_colors(len(distributions))
    for distribution, color in zip(distributions, colors, strict=True):
        a, b = float(distribution.a), float(distribution.b)
        quantiles = stats.beta.ppf(np.linspace(0.01, 0.99, 99), a, b)
        grid = np.union1d(np.linspace(0.001, 0.999, 400), quantiles)
        grid = grid if min(a, b) >= 1 else grid.clip(0.001, 0.999)  # The density is unbounded.
        lines += ax.plot(grid, stats.beta.pdf(grid, a, b), color=color)
        labels.append(f"Beta({a:g}, {b:g})")
    ax.set(xlim=(0, 1), ylim=(0, None))
    return add_legend(ax, lines, labels)


def band(
    fit: Predictions,
    x: DataLike,
    y: DataLike,
    *,
    level: float = 0.95,
    kind: BandKind = "curve",
    ax: Axes | None = None,
) -> Axes:
    """Plot a spline of one column with its credible band, over the data.

    Args:
        fit: a result of `spline.fit` or `spline.gibbs`.
        x: the column.
        y: the response.
        level: the probability of the band.
        kind: the kind of band, as in `fit.interval`.
        ax: the axes to draw on and return; by default new ones.
    """
    _check_spline(fit)
    points, labels = validate_xy(x, y, len(fit.bases))
    return _draw_band(ax, fit, make_grid(points[:, 0]), level, kind, labels, subsample_rows(points))


def term(
    fit: Predictions,
    x: DataLike,
    column: int | str,
    *,
    level: float = 0.95,
    kind: BandKind = "curve",
    ax: Axes | None = None,
) -> Axes:
    """Plot one term of an additive model, with its credible band and a rug of the column's values.

    Args:
        fit: a result of `spline.fit` or `spline.gibbs`.
        x: all the columns of the model.
        column: the index or name of the term's column.
        level: the probability of the band.
        kind: the kind of band, as in `fit.interval`.
        ax: the axes to draw on and return; by default new ones.
    """
    _check_spline(fit)
    rows, names = validate_columns(match_input(x, fit))
    if len(names) != len(fit.bases):
        raise ValueError(f"x has {len(names)} columns, but the fit has {len(fit.bases)}.")
    index = validate_index(column, names)
    values, labels = rows[:, index], [names[index], f"effect of {names[index]}"]
    ax = _draw_band(ax, fit.term(index), make_grid(values), level, kind, labels, np.empty((0, 2)))
    transform = ax.get_xaxis_transform()
    ax.vlines(subsample_rows(values), 0, 0.03, GRAY, transform=transform, linewidths=0.5)
    return ax


@require_key
def curves(
    key: Array,
    fit: Predictions,
    x: DataLike,
    y: DataLike,
    *,
    num_samples: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot curves that are sampled from the posterior of a spline of one column, over the data.

    Args:
        key: a random key.
        fit: a result of `spline.fit` or `spline.gibbs`.
        x: the column.
        y: the response.
        num_samples: the number of curves.
        ax: the axes to draw on and return; by default new ones.
    """
    _check_spline(fit)
    points, labels = validate_xy(x, y, len(fit.bases))
    grid = make_grid(points[:, 0])
    samples = validate_curve(fit.sample(key, grid, num_samples), 1)
    ax = prepare_axes(ax, *labels)
    draw_points(ax, subsample_rows(points))
    ax.plot(grid, samples.T, color=BLUE, alpha=0.4, linewidth=0.7)
    return ax


def gibbs_path(
    draws: dict[str, ArrayLike],
    log_density: Callable[[np.ndarray, np.ndarray], ArrayLike],
    *,
    num_steps: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot the coordinate-wise path of the first chain, over the contours of its target.

    Args:
        draws: two variables' unthinned `(chain, draw)` arrays, in the order of their updates.
        log_density: the unnormalized target, as a function of two arrays of values.
        num_steps: the number of sweeps to show.
        ax: the axes to draw on and return; by default new ones.
    """
    if not isinstance(draws, dict) or len(draws) != 2:
        raise ValueError("draws must be a dict of two variables, in the order of their updates.")
    x, y = (np.asarray(validate_float_array(str(name), draws[name]), float) for name in draws)
    if x.ndim != 2 or x.shape != y.shape:
        raise ValueError(f"Both variables must be (chain, draw), not {x.shape} and {y.shape}.")
    path = np.s_[0, : validate_integer("num_steps", num_steps) + 1]
    grids = (make_grid(np.r_[np.quantile(a, [0.002, 0.998]), a[path]], 0.1)[::4] for a in (x, y))
    x_grid, y_grid = np.meshgrid(*grids)
    log_densities = np.asarray(log_density(x_grid, y_grid), float)
    ax = prepare_axes(ax, *map(str, draws))
    # For a normal target, these contours are at Mahalanobis distances of 3 to 0.5.
    levels = np.nanmax(log_densities) - np.arange(3, 0, -0.5) ** 2 / 2
    ax.contour(x_grid, y_grid, log_densities, levels, colors=GRAY, linewidths=0.7, linestyles="-")
    lines = ax.step(x[path], y[path], where="post", color=BLUE, linewidth=1)
    lines += ax.plot(x[path], y[path], "o", color=RED, markersize=4)
    return add_legend(ax, lines, ["conditional updates", "draws"])


def _check_spline(fit: object) -> None:
    if not isinstance(fit, Predictions):
        raise ValueError(
            f"fit must come from spline.fit or spline.gibbs, not {type(fit).__name__}."
        )


def _draw_band(
    ax: Axes | None,
    fit: Predictions,
    grid: np.ndarray,
    level: float,
    kind: BandKind,
    axis_labels: list[str],
    points: np.ndarray,
) -> Axes:
    mean, lower, upper = map(validate_curve, (fit.predict(grid), *fit.interval(grid, level, kind)))
    ax = prepare_axes(ax, *axis_labels)
    draw_points(ax, points)
    area = ax.fill_between(grid, lower, upper, color=BLUE, alpha=0.25, linewidth=0)
    handles = *ax.plot(grid, mean, color=BLUE), area
    return add_legend(ax, handles, ["posterior mean", f"{100 * float(level):g}% {kind} band"])
