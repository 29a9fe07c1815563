"""Figures of mixtures."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator

from jaxstat import mixture
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arguments import check_type, validate_integer
from jaxstat._core.validation.arrays import validate_level, validate_sample_weight
from jaxstat._core.validation.input_schema import match_input
from jaxstat.mixture import Fit, GaussianMixture, Posterior, Selection
from jaxstat.plot._axes import (
    BLUE,
    MARKERS,
    RED,
    add_legend,
    draw_points,
    get_color,
    get_sequential_colors,
    prepare_axes,
)
from jaxstat.plot._data import make_grid, subsample_rows, validate_columns, validate_index

NUM_ELLIPSE_DRAWS = 30


def density(
    model: GaussianMixture | Fit | Posterior,
    x: DataLike,
    *,
    column: int | str = 0,
    level: float = 0.95,
    sample_weight: DataLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one column's marginal density over its histogram.

    Args:
        model: a mixture, shown with its components, or a posterior, shown with a credible band.
        x: the data.
        column: the column's index or name.
        level: the probability of a posterior's band.
        sample_weight: the weights of the histogram.
        ax: the axes to draw on and return; by default new ones.
    """
    model, rows, names = _validate_model_and_data(model, x)
    column = validate_index(column, names)
    points = _make_marginal_grid(rows, column)
    grid, densities = points[:, column], np.exp(np.asarray(model.log_prob(points), float))
    if isinstance(model, Posterior):
        lower, upper = model.density_interval(points, level)
        ax = _draw_histogram(ax, rows[:, column], names[column], sample_weight)
        area = ax.fill_between(grid, lower, upper, color=BLUE, alpha=0.3, linewidth=0)
        labels = "posterior mean", f"{100 * float(level):g}% band"
        return add_legend(ax, [*ax.plot(grid, densities, color=BLUE), area], labels)
    ax = _draw_histogram(ax, rows[:, column], names[column], sample_weight)
    component_densities = densities[:, None] * np.asarray(model.responsibilities(points))
    component_lines = ax.plot(grid, component_densities, "--", color=RED)
    handles = *ax.plot(grid, densities, color=BLUE), component_lines[0]
    return add_legend(ax, handles, ["mixture", "components"])


def responsibilities(
    model: GaussianMixture | Fit | Posterior,
    x: DataLike,
    *,
    columns: Sequence[int | str] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Plot the rows in the components' colors, mixed in proportion to their responsibilities.

    Args:
        model: a mixture or a posterior.
        x: the data. For a single column, each responsibility is plotted against it.
        columns: the indices or names of two columns.
        ax: the axes to draw on and return; by default new ones.
    """
    model, rows, names = _validate_model_and_data(model, x)
    rows = subsample_rows(rows)
    probabilities = np.asarray(model.responsibilities(rows), float)
    colors = list(map(get_color, range(probabilities.shape[1])))
    if len(names) == 1:
        ax = prepare_axes(ax, names[0], "responsibility")
        for values, color in zip(probabilities.T, colors, strict=True):
            draw_points(ax, np.c_[rows, values], color)
    else:
        indices = _validate_column_pair(columns, names)
        ax = prepare_axes(ax, *(names[index] for index in indices))
        draw_points(ax, rows[:, indices], (probabilities @ to_rgba_array(colors)).clip(0, 1))
    handles = [ax.scatter([], [], s=16, color=color) for color in colors]
    return add_legend(ax, handles, [f"component {k}" for k in range(len(handles))])


def ellipses(
    model: GaussianMixture | Fit | Posterior,
    x: DataLike,
    *,
    columns: Sequence[int | str] = (0, 1),
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot each component's probability ellipse in two columns, over the data.

    Args:
        model: a mixture, or a posterior, of which 30 draws are shown.
        x: the data.
        columns: the indices or names of two columns.
        level: the probability inside each ellipse.
        ax: the axes to draw on and return; by default new ones.
    """
    model, rows, names = _validate_model_and_data(model, x)
    indices, is_posterior = _validate_column_pair(columns, names), isinstance(model, Posterior)
    draws = model._subsample_draws(NUM_ELLIPSE_DRAWS) if isinstance(model, Posterior) else model
    outlines = _compute_ellipses(draws, indices, float(validate_level(level)))
    ax = prepare_axes(ax, *(names[index] for index in indices))
    draw_points(ax, subsample_rows(rows)[:, indices])
    alpha, linewidth = (0.4, 0.6) if is_posterior else (None, None)
    handles = [
        ax.plot(xs, ys, color=get_color(k), alpha=alpha, linewidth=linewidth)[0]
        for k, (xs, ys) in enumerate(outlines.transpose(1, 2, 3, 0))
    ]
    weights = np.asarray(draws.weights).reshape(-1, draws.num_components).mean(0)
    labels = [f"component {k}, weight {weight:.2f}" for k, weight in enumerate(weights)]
    return add_legend(ax, handles, labels)


def em_densities(
    x: DataLike,
    start: GaussianMixture,
    *,
    steps: Iterable[int] = (0, 1, 3, 10, 30),
    column: int | str = 0,
    sample_weight: DataLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one column's marginal density after several numbers of EM steps.

    Args:
        x: the data.
        start: the initial mixture.
        steps: the numbers of steps to show.
        column: the column's index or name.
        sample_weight: the row weights.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("start", start, GaussianMixture)
    _, rows, names = _validate_model_and_data(start, x)
    column = validate_index(column, names)
    steps = sorted({validate_integer("steps", step, 0) for step in steps})
    model, points, curves = start, _make_marginal_grid(rows, column), []
    for step in range(steps[-1] + 1):
        if step:
            fit = mixture.em(rows, model, sample_weight=sample_weight, max_steps=1, tolerance=0)
            model = fit.model
        if step in steps:
            curves.append(np.exp(model.log_prob(points)))
    ax, lines = _draw_histogram(ax, rows[:, column], names[column], sample_weight), []
    for curve, color in zip(curves, get_sequential_colors(len(steps)), strict=True):
        lines += ax.plot(points[:, column], curve, color=color)
    return add_legend(ax, lines, [f"step {step}" for step in steps])


def em_trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the objective after each EM step: the log-likelihood, plus any log prior.

    Args:
        fit: a result of `mixture.em` or `mixture.fit`.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("fit", fit, Fit)
    ax = prepare_axes(ax, "EM step", "log-likelihood")
    ax.plot(np.arange(1, len(fit.trace) + 1), fit.trace, ".-", color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def selection(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Plot the criterion against the number of components, for each covariance type.

    Args:
        selection: a result of `mixture.select`.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("selection", selection, Selection)
    table, criterion = selection.table, selection.criterion
    if criterion == "evidence":
        scores, ylabel, is_unreliable = (
            table["log_evidence"],
            "log evidence",
            ~table["evidence_converged"],
        )
    else:
        scores, is_unreliable = table[criterion], table["collapsed"]
        ylabel = f"{criterion.upper()}, lower is better"
    ax, sizes = prepare_axes(ax, "number of components", ylabel), table["num_components"]
    handles, labels = [], list(dict.fromkeys(table["covariance"]))
    for index, covariance in enumerate(labels):
        mask = table["covariance"] == covariance
        handles += ax.plot(sizes[mask], scores[mask], color=get_color(index), marker=MARKERS[index])
    is_chosen = np.array([candidate == selection.chosen for candidate in selection.fits])
    for label, mask, marker in (("chosen", is_chosen, "o"), ("unreliable", is_unreliable, "x")):
        if mask.any():
            handles += ax.plot(
                sizes[mask], scores[mask], marker, markersize=14, color="black", fillstyle="none"
            )
            labels.append(label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return add_legend(ax, handles, labels)


def _validate_model_and_data(
    model: GaussianMixture | Fit | Posterior, x: DataLike
) -> tuple[GaussianMixture | Posterior, np.ndarray, list[str]]:
    """Return an unbatched mixture or a posterior, with the rows and column names of `x`."""
    model = model.model if isinstance(model, Fit) else model
    is_unbatched = isinstance(model, GaussianMixture) and model.log_weights.ndim == 1
    if not is_unbatched and not isinstance(model, Posterior):
        raise ValueError(
            "model must be one mixture, its Fit, a Posterior or an estimator's model_."
        )
    draws = model.draws if isinstance(model, Posterior) else model
    rows, names = validate_columns(match_input(x, draws))
    if len(names) != draws.dim:
        raise ValueError(f"x has {len(names)} columns, but the model has {draws.dim}.")
    return model, rows, names


def _validate_column_pair(columns: Sequence[int | str], names: list[str]) -> list[int]:
    if np.asarray(columns, object).shape != (2,) or len(names) < 2:
        raise ValueError("This figure needs two columns of x, and columns must name them.")
    return [validate_index(column, names) for column in columns]


def _make_marginal_grid(rows: np.ndarray, column: int) -> np.ndarray:
    """Return rows with a grid in `column` and NaN elsewhere, which marginalizes the others."""
    grid = make_grid(rows[:, column], 0.1)
    return np.where(np.arange(rows.shape[1]) == column, grid[:, None], np.nan)


def _compute_ellipses(draws: GaussianMixture, indices: list[int], level: float) -> np.ndarray:
    """Return the outlines in two columns as `(draws, components, 2, points)`."""
    shape = -1, draws.num_components, draws.dim
    means = np.asarray(draws.means, float).reshape(shape)[..., indices]
    covariances = np.asarray(draws.covariances, float).reshape(*shape, draws.dim)
    covariances = covariances[..., indices, :][..., indices]
    # Unlike a Cholesky factorization, this form allows a singular covariance.
    stds = np.sqrt(np.diagonal(covariances, 0, -2, -1))
    phases = np.arccos(np.clip(covariances[..., 0, 1] / stds.prod(-1), -1, 1))
    angles = np.linspace(0, 2 * np.pi, 100) + np.stack([phases, -phases], -1)[..., None] / 2
    radius = np.sqrt(-2 * np.log1p(-level))
    return means[..., None] + radius * stds[..., None] * np.cos(angles)


def _draw_histogram(
    ax: Axes | None, values: np.ndarray, name: str, sample_weight: DataLike | None
) -> Axes:
    weights, is_observed = validate_sample_weight(sample_weight, len(values)), ~np.isnan(values)
    weights = None if weights is None else np.asarray(weights)[is_observed]
    num_bins = int(np.clip(2 * is_observed.sum() ** 0.5, 10, 100))
    ax = prepare_axes(ax, name, "density")
    ax.hist(values[is_observed], num_bins, weights=weights, density=True, color="#D9D9D9")
    return ax
