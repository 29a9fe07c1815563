"""Coordinates in which the weighted columns are orthonormal, so float32 normal equations work."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import (
    ExactDoubleWord,
    call_with_x64,
    multiply_double_word,
    narrow_float64,
    project_rows,
    to_float64,
)
from jaxstat._core.pytree import pytree

# A direction is dropped if its standard deviation is within this many rounding errors of zero.
ROUNDING_ERROR_FACTOR = 16
# A combination of standardized columns with a smaller standard deviation, such as the difference
# of two timestamps, is treated as a separate variable, which a relative penalty standardizes.
COLLINEAR_STD = 0.005


@pytree
class Whitening:
    """The affine map `row -> transform @ (row - center)`."""

    center: DoubleWord
    transform: Array | DoubleWord
    """`DoubleWord` for `ExactDoubleWord` rows; products with it are then in float64."""
    is_retained: Array
    """Whether the rows vary in each direction. The coordinates of the others are zero."""
    penalty_transform: Array
    """Maps coefficients of the whitened coordinates to those that are penalized."""
    total_weight: Array

    def __call__(self, rows: DoubleWord) -> Array:
        """Return the `(1 + D, N)` design matrix: a constant, then the whitened `(D, N)` rows."""
        values = project_rows(self.transform, rows, self.center)
        return jnp.concatenate([jnp.ones_like(values[:1]), values])

    def compute_slopes(self, coefficients: Array) -> Array | DoubleWord:
        """Convert `(K, D)` coefficients of the whitened coordinates to those of the columns."""
        if isinstance(self.transform, DoubleWord):
            return multiply_double_word(coefficients, self.transform)
        return coefficients @ self.transform


class ColumnMoments(NamedTuple):
    mean: DoubleWord
    std: Array
    centered: Array
    """`(D, N)`: the rows minus `mean`."""


def compute_column_moments(rows: DoubleWord, weights: Array) -> ColumnMoments:
    """Return the weighted means and standard deviations of the columns of `(D, N)` rows."""
    rows, origin, max_deviation = compute_origin_and_range(rows, weights)
    fractions = (weights / weights.sum())[None]
    scale = jnp.where(max_deviation > 0, max_deviation, 1)[:, None]
    mean = origin + (fractions * (rows - origin[:, None])).sum(1)
    centered = rows - mean[:, None]
    variances = (fractions * (centered / scale) ** 2).sum(1)
    std = max_deviation * jnp.sqrt(jnp.where(max_deviation > 0, variances, 1))
    return ColumnMoments(mean, std, centered)


def compute_whitening(
    rows: DoubleWord, weights: Array, sqrt_penalty: Array, is_relative: bool = False
) -> Whitening:
    """Whiten the covariance plus `diag(sqrt_penalty**2) / weights.sum()`.

    The solution does not depend on the coordinates, so they have no gradient.

    Args:
        is_relative: whether `sqrt_penalty` is proportional to the columns' standard deviations.
    """
    function = functools.partial(_whiten, is_relative=is_relative)
    if isinstance(rows, ExactDoubleWord):
        function = functools.partial(_whiten_in_float64, function)
    # Run sequentially, a batch of fits stores one copy of the rows instead of one per fit.
    sequential = jax.custom_batching.sequential_vmap(lambda *arguments: function(*arguments))
    return sequential(*lax.stop_gradient((rows, weights, sqrt_penalty)))


def _whiten_in_float64(
    function: Callable[..., Whitening], rows: DoubleWord, weights: Array, sqrt_penalty: Array
) -> Whitening:
    def compute(rows: DoubleWord, weights: Array, sqrt_penalty: Array) -> Whitening:
        dtype, float64_rows = weights.dtype, DoubleWord(to_float64(rows), None)
        result = function(float64_rows, weights.astype(np.float64), sqrt_penalty.astype(np.float64))
        return Whitening(
            narrow_float64(result.center.rounded(), dtype),
            narrow_float64(jnp.asarray(result.transform), dtype),
            result.is_retained,
            result.penalty_transform.astype(dtype),
            result.total_weight.astype(dtype),
        )

    return call_with_x64(compute, rows, weights, sqrt_penalty)


def _whiten(rows: DoubleWord, weights: Array, sqrt_penalty: Array, is_relative: bool) -> Whitening:
    total_weight, eps = weights.sum(), jnp.finfo(weights.dtype).eps
    mean, std, centered = compute_column_moments(rows, weights)
    sqrt_penalty = sqrt_penalty / jnp.sqrt(total_weight)
    scale = std if is_relative else jnp.hypot(std, sqrt_penalty)
    inverse_scale = jnp.where(std > 0, 1 / scale, 0)
    standardized = centered * inverse_scale[:, None] * jnp.sqrt(weights / total_weight)[None]
    sqrt_penalty = sqrt_penalty * inverse_scale
    # A relative penalty is a multiple of the identity here, so it preserves the singular vectors.
    penalty_rows = jnp.diag(0 * sqrt_penalty if is_relative else sqrt_penalty)
    stacked = jnp.concatenate([standardized.T, penalty_rows])
    _, singular_values, vectors = lapack.svd(lapack.compute_qr_factor(stacked))

    # Input in the working precision has rounding errors in proportion to its magnitude.
    offsets = jnp.abs(mean.high) * inverse_scale if rows.low is None else 0 * inverse_scale
    magnitudes = jnp.linalg.norm(vectors * (1 + offsets / ROUNDING_ERROR_FACTOR)[None], axis=1)
    noise_floor = ROUNDING_ERROR_FACTOR * eps * jnp.maximum(singular_values[0], magnitudes)
    penalty_factors = jnp.ones_like(singular_values)
    if is_relative:
        is_collinear = (singular_values > noise_floor) & (singular_values < COLLINEAR_STD)
        penalty_factors = jnp.where(is_collinear, singular_values, 1)
        singular_values = jnp.hypot(singular_values, sqrt_penalty.max() * penalty_factors)
    is_retained = singular_values > noise_floor
    inverse_values = jnp.where(is_retained, 1 / singular_values, 0)
    transform = inverse_values[:, None] * vectors * inverse_scale[None]
    penalty_transform = penalty_factors[:, None] * transform
    return Whitening(mean, transform, is_retained, penalty_transform, total_weight)
