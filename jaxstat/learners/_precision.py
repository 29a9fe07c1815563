"""Estimate the precision that a learner requires, from a sample of the rows on the host."""

from typing import Literal, NamedTuple

import numpy as np

from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.input_schema import MAX_ROUNDING_ERROR

# Below this standard deviation, a combination of standardized columns loses 3 of 7 digits.
MIN_FLOAT32_STD = 1e-3
# Rounding error is material above this fraction of a column's standard deviation, for a spline
# with about 20 knots,
MAX_SMOOTH_ERROR = MAX_ROUNDING_ERROR / 5
# or if it nearly merges more than this fraction of the adjacent values in a sample of this size.
MAX_MERGED_FRACTION, SAMPLE_SIZE = 0.1, 256


class Precision(NamedTuple):
    """The precision in which a learner requires its rows."""

    requires_exact_rows: bool = False
    """Whether the rows must be `ExactDoubleWord`."""
    requires_float64: bool = False
    """Whether its predictor must reject rows that JAX has rounded to float32."""


def has_extra_precision(rows: HostOrDeviceArray) -> bool:
    """Whether `rows` are on the host, in a wider type than the working precision."""
    return isinstance(rows, np.ndarray) and rows.itemsize > get_float_dtype().itemsize


def _find_used_rows(rows: np.ndarray, weights: HostOrDeviceArray | None) -> np.ndarray:
    """Return the indices of the rows that may have positive weight."""
    if weights is None:
        return np.arange(len(rows))
    return np.flatnonzero(weights if is_concrete(weights) else np.isfinite(rows).all(1))


def _sample_indices(indices: np.ndarray, num_samples: int) -> np.ndarray:
    """Return about `num_samples` of `indices`, at golden-ratio positions, which avoid aliasing."""
    if len(indices) <= num_samples:
        return indices
    return indices[(np.arange(num_samples) * (5**0.5 - 1) / 2 % 1 * len(indices)).astype(int)]


def get_ordinal_precision(rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Precision:
    """Return the precision for a model that only compares values of `(N, D)` rows."""
    if not has_extra_precision(rows):
        return Precision()
    return Precision(True, _has_merged_values(*_sample_sorted_columns(np.asarray(rows), weights)))


def get_smooth_precision(rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Precision:
    """Return the precision for a model that is smooth in each column of `(N, D)` rows."""
    if not has_extra_precision(rows):
        return Precision()
    values, errors = _sample_sorted_columns(np.asarray(rows), weights)
    stds = (values - values[:, :1]).std(1)
    is_coarse = (errors.mean(1) > MAX_SMOOTH_ERROR * stds) & (stds > 0)
    return Precision(False, bool(is_coarse.any()) or _has_merged_values(values, errors))


def _sample_sorted_columns(
    rows: np.ndarray, weights: HostOrDeviceArray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a `(D, S)` sample with each column sorted, and its absolute errors in float32."""
    values = np.sort(rows[_sample_indices(_find_used_rows(rows, weights), SAMPLE_SIZE)].T)
    with np.errstate(over="ignore"):
        return values, np.abs(values.astype(np.float32) - values)


def _has_merged_values(values: np.ndarray, errors: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        spacings = values[:, 1:] - values[:, :-1]
        is_merged = (spacings > 0) & (spacings < 4 * (errors[:, 1:] + errors[:, :-1]))
    return bool((is_merged.sum(1) > MAX_MERGED_FRACTION * (spacings > 0).sum(1)).any())


class Collinearity(NamedTuple):
    """A summary of the linear combinations of the standardized columns."""

    min_std: float = 1.0
    """The smallest standard deviation of any combination that is not constant."""
    requires_float64: bool = False
    """Whether rounding the rows to float32 changes any combination materially."""


def measure_collinearity(
    rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
) -> Collinearity:
    """Analyze a sample of `(N, D)` host rows in float64."""
    if not isinstance(rows, np.ndarray):
        return Collinearity()
    used = _find_used_rows(rows, weights)
    indices = _sample_indices(used, 64 + 4 * rows.shape[1])
    is_subsample = len(indices) < len(used)
    if is_subsample:
        indices = np.concatenate([indices, _find_extreme_rows(rows, used)])
    sample = rows[indices].astype(np.float64, copy=False)
    centered = sample - sample[0]
    centered -= centered.mean(0)
    stds = np.sqrt((centered**2).mean(0))
    if not len(columns := np.flatnonzero(stds > 0)):
        return Collinearity()
    sample, stds = sample[:, columns], stds[columns]
    singular_values, vectors = _compute_svd(centered[:, columns] / (stds * len(sample) ** 0.5))
    magnitudes = 16 + np.abs(sample[0]) / stds
    noise_floor = 4 * np.finfo(rows.dtype).eps * np.linalg.norm(vectors * magnitudes, axis=1)
    is_resolved, directions = singular_values > noise_floor, vectors / stds
    min_std = singular_values.min(where=is_resolved, initial=1)
    if is_subsample and not is_resolved.all():
        # A combination that is constant in the sample may vary in a few other rows.
        null_space = np.zeros((rows.shape[1], (~is_resolved).sum()))
        null_space[columns] = directions[~is_resolved].T
        with np.errstate(all="ignore"):  # Unused rows may contain any value.
            residuals = (rows @ null_space)[used] - rows[used[0]] @ null_space
        residual_stds = np.linalg.svd(residuals, compute_uv=False) / len(used) ** 0.5
        is_varying = residual_stds > noise_floor[~is_resolved].max()
        min_std = residual_stds.min(where=is_varying, initial=min_std)
    rounding_errors = np.sqrt(((sample.astype(np.float32) - sample) ** 2).mean(0))
    errors = np.abs(directions[is_resolved]) * rounding_errors / singular_values[is_resolved, None]
    return Collinearity(float(min_std), bool((errors > MAX_ROUNDING_ERROR).any()))


def _find_extreme_rows(rows: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Return the `used` rows at or after the minimum and the maximum of all values.

    One outlying row, such as a sentinel value in two columns, makes those columns collinear.
    """
    values = rows.ravel("K")
    order: Literal["C", "F"] = "F" if rows.strides[0] < rows.strides[1] else "C"
    extremes = np.unravel_index([values.argmin(), values.argmax()], rows.shape, order)[0]
    return used[np.minimum(np.searchsorted(used, extremes), len(used) - 1)]


def _compute_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values and right singular vectors, from the Gram matrix if possible."""
    if len(matrix) > matrix.shape[1]:
        eigenvalues, vectors = np.linalg.eigh(matrix.T @ matrix)
        if eigenvalues[0] > MIN_FLOAT32_STD**2:
            return np.sqrt(eigenvalues), vectors.T
    _, singular_values, vectors = np.linalg.svd(matrix, full_matrices=False)
    return singular_values, vectors


def get_linear_precision(rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Precision:
    """Return the precision for a model that is linear in `(N, D)` rows."""
    if not has_extra_precision(rows):
        return Precision()
    min_std, requires_float64 = measure_collinearity(rows, weights)
    return Precision(min_std < MIN_FLOAT32_STD, requires_float64)
