"""Validate the data of a figure, and convert it to float64 NumPy arrays."""

from typing import NamedTuple

import numpy as np

from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.arrays import validate_data

NUM_GRID_POINTS = 400
MAX_SCATTER_POINTS = 20_000


class NamedColumns(NamedTuple):
    """`(N, D)` rows, which may contain NaN, and a name for each column."""

    rows: np.ndarray
    names: list[str]


def validate_columns(x: DataLike, name: str = "x") -> NamedColumns:
    """Return `x` with its column names, or with names that are derived from `name`."""
    rows = np.asarray(validate_data(x, name=name, allow_nan=True)[0], np.float64)
    series_name = getattr(x, "name", None)
    names = getattr(x, "columns", None if series_name in (None, "") else [series_name])
    if names is None:
        names = [name] if rows.shape[1] == 1 else [f"{name}[{j}]" for j in range(rows.shape[1])]
    return NamedColumns(rows, list(map(str, names)))


def validate_xy(x: DataLike, y: DataLike, num_model_columns: int = 1) -> NamedColumns:
    """Return a single column `x` and its response `y` as two columns."""
    if num_model_columns != 1:
        raise ValueError(
            f"This figure shows one column, but the model has {num_model_columns}. For an additive "
            "model, use plot.term."
        )
    inputs, responses = validate_columns(x), validate_columns(y, "y")
    if inputs.rows.shape != responses.rows.shape or inputs.rows.shape[1] != 1:
        raise ValueError(
            f"x and y must be single columns of equal length, but have shapes {inputs.rows.shape} "
            f"and {responses.rows.shape}."
        )
    return NamedColumns(np.c_[inputs.rows, responses.rows], inputs.names + responses.names)


def validate_index(label: int | str, names: list[str], parameter: str = "column") -> int:
    """Return the index of `label`, which is an index or one of `names`."""
    if isinstance(label, str) and label in names:
        return names.index(label)
    if isinstance(label, str) or validate_integer(parameter, label, 0) >= len(names):
        raise ValueError(f"{parameter} must be one of {names} or its index, not {label!r}.")
    return int(label)


def validate_curve(predictions: ArrayLike, num_batch_axes: int = 0) -> np.ndarray:
    """Return predictions of a single numeric response as `(*batch, N)`."""
    values = np.asarray(predictions)
    if values.dtype.kind != "f" or values.shape[num_batch_axes + 1 :] not in ((), (1,)):
        raise ValueError("This figure needs a regression with one response.")
    return values.reshape(values.shape[: num_batch_axes + 1]).astype(np.float64)


def make_grid(values: np.ndarray, margin: float = 0.0) -> np.ndarray:
    """Return equally spaced points over the range of `values`, extended by a relative `margin`."""
    low, high = np.nanmin(values), np.nanmax(values)
    return np.linspace(low - margin * (high - low), high + margin * (high - low), NUM_GRID_POINTS)


def subsample_rows(rows: np.ndarray) -> np.ndarray:
    """Return at most `MAX_SCATTER_POINTS` rows, chosen with a fixed seed."""
    if len(rows) <= MAX_SCATTER_POINTS:
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), MAX_SCATTER_POINTS, replace=False)]
