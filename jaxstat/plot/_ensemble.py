"""Figures of bootstraps, bags, stacks and model averages."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxstat._core.table import flatten_by_name, list_element_names
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import check_type, validate_integer
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.ensemble import Average, Bag, Decomposition, Stack, Subsets
from jaxstat.plot._axes import (
    BLUE,
    LIGHT_BLUE,
    RED,
    add_legend,
    draw_points,
    get_color,
    prepare_axes,
)
from jaxstat.plot._data import (
    make_grid,
    subsample_rows,
    validate_curve,
    validate_index,
    validate_xy,
)
from jaxstat.resample import BootstrapResult


def bootstrap(
    result: BootstrapResult,
    *,
    row: int | str = 0,
    level: float = 0.95,
    method: Literal["bca", "percentile", "basic"] = "bca",
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of one scalar's bootstrap replicates, with its estimate and interval.

    Args:
        result: a bootstrap.
        row: the scalar's index or name in `result.summary()`.
        level: the confidence level of the interval.
        method: the interval method, as in `result.interval`.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("result", result, BootstrapResult)
    table = result.summary(level, method)
    index = validate_index(row, list(table.rows), "row")
    leaves = flatten_by_name(result.replicates, "").values()
    replicates = np.hstack([np.reshape(a, (len(a), -1)) for a in leaves], dtype=float)[:, index]
    estimate, _, _, lower, upper, *_ = (column[index] for column in table.columns.values())
    ax = prepare_axes(ax, table.rows[index], "resamples")
    ax.hist(replicates[np.isfinite(replicates)], 50, color=LIGHT_BLUE)
    estimate_line = ax.axvline(estimate, color="black")
    bound_lines = [ax.axvline(bound, color=RED, linestyle="--") for bound in (lower, upper)]
    labels = "estimate", f"{100 * float(level):g}% interval, {method}"
    return add_legend(ax, [estimate_line, bound_lines[0]], labels)


def members(
    bag: Bag, x: DataLike, y: DataLike, *, num_members: int = 20, ax: Axes | None = None
) -> Axes:
    """Plot the curves of a bag's members and their mean, for a regression on one column.

    Args:
        bag: a result of `ensemble.bag`.
        x: the column.
        y: the response.
        num_members: the maximum number of members to show.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("bag", bag, Bag)
    points, labels = validate_xy(x, y, bag.num_columns)
    grid, num_members = make_grid(points[:, 0]), validate_integer("num_members", num_members)
    curves = validate_curve(bag.predict_members(grid), 1)
    ax = prepare_axes(ax, *labels)
    draw_points(ax, subsample_rows(points))
    lines = ax.plot(grid, curves[:num_members].T, color=LIGHT_BLUE, alpha=0.5, linewidth=0.6)
    (mean_line,) = ax.plot(grid, curves.mean(0), color=RED, linewidth=2.5)
    return add_legend(
        ax, [lines[0], mean_line], [f"{len(lines)} members", f"mean of {len(curves)}"]
    )


def out_of_bag(bag: Bag, x: DataLike, y: DataLike, *, ax: Axes | None = None) -> Axes:
    """Plot the out-of-bag error against the number of members.

    Args:
        bag: a result of `ensemble.bag`.
        x: its training rows.
        y: its training responses or labels.
        ax: the axes to draw on and return; by default new ones.
    """
    check_type("bag", bag, Bag)
    errors = bag.out_of_bag_errors(x, y)
    metric = "misclassification rate" if bag._is_classifier else "mean squared error"
    ax = prepare_axes(ax, "members", f"out-of-bag {metric}")
    ax.plot(np.arange(1, len(errors) + 1), errors, color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def bias_variance(
    decompositions: Decomposition | Mapping[str, Decomposition], *, ax: Axes | None = None
) -> Axes:
    """Plot the mean terms of each squared error as a stacked bar.

    Args:
        decompositions: a result of `ensemble.bias_variance`, or a dict of them by name.
        ax: the axes to draw on and return; by default new ones.
    """
    results = decompositions if isinstance(decompositions, Mapping) else {"": decompositions}
    for result in results.values():
        check_type("Each decomposition", result, Decomposition)
    labels = {"noise": "noise", "bias_squared": "bias²", "variance": "variance"}
    if any(result.noise is None for result in results.values()):
        labels = {"bias_and_noise": "bias² + noise", "variance": "variance"}
    ax = _prepare_bar_axes(ax, list(results), "squared error", "learner")
    left, bars = np.zeros(len(results)), []
    for field, color in zip(labels, (LIGHT_BLUE, RED, BLUE)[-len(labels) :], strict=True):
        widths = np.array([np.nanmean(getattr(result, field)) for result in results.values()])
        bars.append(ax.barh(range(len(results)), widths, left=left, color=color))
        left = left + widths
    return add_legend(ax, bars, list(labels.values()))


def weights(
    model: Stack | Average | Subsets | Mapping[str, float] | ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """Plot model weights, or the inclusion probabilities of `Subsets`, as bars.

    Args:
        model: a stack, an average, subsets, or a dict or list of weights.
        ax: the axes to draw on and return; by default new ones.
    """
    if isinstance(model, Subsets):
        names, values = list(model.table.rows), np.asarray(model.inclusion)
        ax = _prepare_bar_axes(ax, names, "inclusion probability", "column")
    else:
        names, values = _get_named_weights(model)
        ax = _prepare_bar_axes(ax, names, "weight", "model")
    ax.bar_label(ax.barh(range(len(names)), values, color=BLUE), fmt="%.2f", padding=2)
    ax.margins(x=0.2)
    return ax


def blend(model: Stack | Average, x: DataLike, y: DataLike, *, ax: Axes | None = None) -> Axes:
    """Plot the curves of an ensemble's models and their weighted sum, for one column.

    Args:
        model: a stack or an average.
        x: the column.
        y: the response.
        ax: the axes to draw on and return; by default new ones.
    """
    if not isinstance(model, Stack | Average):
        raise ValueError(f"model must be a stack or an average, not a {type(model).__name__}.")
    points, axis_labels = validate_xy(x, y, getattr(model, "num_columns", 1))
    grid, (names, values) = make_grid(points[:, 0]), _get_named_weights(model)
    if isinstance(model, Stack):
        predictions = [member.predict(grid) for member in model.members]
    else:
        predictions = model._call_models("predict", grid)
    *curves, combined_curve = map(validate_curve, [*predictions, model.predict(grid)])
    ax = prepare_axes(ax, *axis_labels)
    draw_points(ax, subsample_rows(points))
    lines = []
    for index, curve in enumerate(curves):
        lines += ax.plot(grid, curve, color=get_color(index), linewidth=1)
    lines += ax.plot(grid, combined_curve, color="black", linewidth=2.5, zorder=1.5)
    labels = [f"{name}, weight {value:.2f}" for name, value in zip(names, values, strict=True)]
    return add_legend(ax, lines, [*labels, "weighted sum"])


def _prepare_bar_axes(ax: Axes | None, names: list[str], xlabel: str, ylabel: str) -> Axes:
    ax = prepare_axes(ax, xlabel, ylabel)
    ax.set_yticks(range(len(names)), list(map(str, names)), parse_math=False, usetex=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def _get_named_weights(model: object) -> tuple[list[str], np.ndarray]:
    if isinstance(model, Stack | Average):
        return list(model.table.rows[: len(model.weights)]), np.asarray(model.weights, float)
    if hasattr(model, "items"):
        names, values = zip(*model.items(), strict=True)
        return list(names), np.asarray(validate_float_array("model", values), float)
    array = np.asarray(validate_float_array("model", model), float)
    if array.ndim != 1:
        raise ValueError(
            "model must be a stack, an average, subsets, or a dict or list of weights."
        )
    return list_element_names("model", array.shape), array
