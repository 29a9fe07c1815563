"""Weighted quantiles. Their sort does not depend on the weights, so resamples share it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.indexing import take_unchecked
from jaxstat._core.numerics.sorting import compute_sort_keys, interpolate_linear
from jaxstat._core.tracing import get_float_dtype, is_concrete, is_eager, is_on_host
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import (
    check_values,
    validate_float_array,
    validate_sample_weight,
)


def quantile(
    x: DataLike, q: ArrayLike, sample_weight: ArrayLike | None = None
) -> HostOrDeviceArray:
    """Compute weighted quantiles of each column of `x`.

    Args:
        x: the data, with the rows on its first axis. NaN in a row of positive weight gives NaN.
        q: levels between 0 and 1.
        sample_weight: integer weights give NumPy's default quantiles of the repeated rows. Weights
            with a mean below 1 are first scaled to mean 1.

    Returns:
        An array with the axes of `q`, followed by those of one row of `x`.

    Raises:
        ValueError: if `x` is empty, or a level is outside [0, 1].
    """
    values, levels = validate_float_array("x", x), validate_float_array("q", q)
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"x must have at least one row; got shape {values.shape}.")
    check_values("q", levels, lambda p: (p >= 0) & (p <= 1), "between 0 and 1")
    weights, orders = validate_sample_weight(sample_weight, len(values)), None
    if is_on_host(values) and is_eager():  # On a CPU NumPy sorts several times faster than XLA.
        orders = np.argsort(np.asarray(values).reshape(len(values), -1).T).astype(np.int32)
    quantiles, iqr = _compute_quantiles(DoubleWord.split(values), levels, weights, orders)
    return quantiles.export(iqr) if is_concrete(quantiles) else quantiles.rounded()


def median(x: DataLike, sample_weight: ArrayLike | None = None) -> HostOrDeviceArray:
    """Compute the weighted median of each column of `x`, which is `quantile` at 0.5."""
    return quantile(x, 0.5, sample_weight)


@jax.jit
def _compute_quantiles(
    values: DoubleWord, levels: Array, weights: Array | None, orders: Array | None
) -> tuple[DoubleWord, Array]:
    """Also return each column's interquartile range, which determines the output precision."""
    (num_rows, *column_shape), dtype = values.high.shape, get_float_dtype()
    weights = jnp.ones(num_rows, dtype) if weights is None else weights.astype(dtype)
    columns = jax.tree.map(lambda word: word.reshape(num_rows, -1).T, values)

    def process_column(column: DoubleWord, order: Array | None) -> tuple[DoubleWord, Array]:
        if column.low is not None:
            column = DoubleWord(column.high, jnp.where(jnp.isfinite(column.high), column.low, 0))
        if order is None:
            keys = [compute_sort_keys(lax.stop_gradient(word)) for word in jax.tree.leaves(column)]
            order = lax.sort([*keys, jnp.arange(num_rows, dtype=np.int32)], num_keys=len(keys))[-1]
        ranks, fraction = _find_bracketing_ranks(take_unchecked(weights, order), levels.ravel())
        lower, upper = column[order[ranks[0]]], column[order[ranks[1]]]
        has_nan = (jnp.isnan(column.high) & (weights > 0)).any()
        high = jnp.where(has_nan, jnp.nan, interpolate_linear(lower.high, upper.high, fraction))
        rounded = DoubleWord(high, None)
        if column.low is None:
            return rounded, jnp.asarray(jnp.inf, high.dtype)
        # The rounding errors of the two order statistics and of their interpolation.
        low = interpolate_linear(lower - rounded, upper - rounded, fraction)
        iqr = column[order[3 * num_rows // 4]] - column[order[num_rows // 4]]
        return DoubleWord(high, jnp.where(jnp.isfinite(high), low, 0)), iqr

    quantiles, iqr = jax.vmap(process_column, out_axes=-1)(columns, orders)
    quantiles = jax.tree.map(lambda word: word.reshape((*levels.shape, *column_shape)), quantiles)
    return quantiles, iqr.reshape([1] * levels.ndim + column_shape)


def _find_bracketing_ranks(sorted_weights: Array, levels: Array) -> tuple[Array, Array]:
    """Return the two ranks around each quantile, `(2, Q)`, and the interpolation fractions.

    The search first finds a block of rows and then a row in it, as XLA's prefix sums are slow.
    """
    block_size = 16 * max(math.isqrt(len(sorted_weights)) // 16, 1)
    blocks = jnp.pad(sorted_weights, (0, -len(sorted_weights) % block_size)).reshape(-1, block_size)
    block_ends = jnp.cumsum(blocks.sum(1))
    num_copies = jnp.maximum(block_ends[-1], (sorted_weights > 0).sum())
    positions = levels.astype(sorted_weights.dtype) * (num_copies - 1)
    copy_ranks = jnp.floor(positions)
    targets = (jnp.stack([copy_ranks, copy_ranks + 1]) + 0.5) * (block_ends[-1] / num_copies)

    def search_prefix_sums(prefix_sums: Array, weights: Array, target: Array) -> Array:
        # Despite rounding error, the result must be an index of positive weight.
        indices = jnp.arange(len(weights))
        first_above = jnp.where((prefix_sums > target) & (weights > 0), indices, len(weights)).min()
        return jnp.minimum(first_above, jnp.where(weights > 0, indices, 0).max())

    def find_rank(target: Array) -> Array:
        block = search_prefix_sums(block_ends, blocks.sum(1), target)
        prefix_sums = jnp.pad(block_ends, (1, 0))[block] + jnp.cumsum(blocks[block])
        return block * block_size + search_prefix_sums(prefix_sums, blocks[block], target)

    return jax.vmap(jax.vmap(find_rank))(targets), positions - copy_ranks
