"""The pass over the data, which never stores the full design matrix."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution import RowPartition, RowSource, reduce_rows
from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes, round_up_to_simd_width
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import get_device, get_float_dtype
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type
from jaxstat._core.validation.arrays import validate_data
from jaxstat.conjugate._least_squares import RegressionStatistics
from jaxstat.spline._basis import BSpline, evaluate_local_bases, get_basis_sizes
from jaxstat.spline._de_boor import LocalBasis, densify_design, multiply_design

# The longest sequential sum on a CPU. Tied rows have identical rounding errors, which in a longer
# sum would accumulate into spurious information.
CPU_CHUNK_ROWS = 128
# The minimum number of rows in each product of a GPU's batch, which is summed as a tree.
GPU_CHUNK_ROWS = 512
# The size of the subsample for the pilot fit and for the default knots.
PILOT_ROWS = 8192


class ValidatedPairs(NamedTuple):
    """`(N, J)` predictors, `(N, Y)` responses and their weights."""

    x: HostOrDeviceArray
    y: HostOrDeviceArray
    weights: HostOrDeviceArray | None


def statistics(
    basis: BSpline, x: DataLike, y: DataLike, *, sample_weight: DataLike | None = None
) -> RegressionStatistics:
    """Compute the sufficient statistics of the regression of one response on a basis.

    Args:
        basis: the B-spline basis.
        x: `(N,)`.
        y: `(N,)`.
        sample_weight: `(N,)` frequency weights.

    Returns:
        Statistics that support `+` and a scalar `*`, and that `LinearRegression` accepts.

    Raises:
        ValueError: if `x` or `y` is not one finite column.
    """
    check_type("basis", basis, BSpline)
    data = validate_pairs(x, y, sample_weight)
    if data.x.shape[1] != 1 or data.y.shape[1] != 1:
        raise ValueError(f"x and y must be one column each; got {np.shape(x)} and {np.shape(y)}.")
    rows, responses = DoubleWord.split(data.x.T), DoubleWord.split(data.y.T)
    platform = get_device(data.x).platform
    return _compute_uncentered_statistics(basis, rows, responses, data.weights, platform)


def validate_pairs(
    x: DataLike,
    y: DataLike,
    sample_weight: DataLike | None,
    validate_rows: Callable[
        ..., tuple[HostOrDeviceArray, HostOrDeviceArray | None]
    ] = validate_data,
) -> ValidatedPairs:
    """Validate `x` and `y` with `validate_rows`, and require equal numbers of rows."""
    rows, weights = validate_rows(x, sample_weight)
    if np.shape(y)[:1] != (len(rows),):
        raise ValueError(f"x has {len(rows)} rows, but y has shape {np.shape(y)}.")
    return ValidatedPairs(rows, validate_rows(y, sample_weight, name="y")[0], weights)


def compute_statistics(
    bases: tuple[BSpline, ...],
    source: RowSource,
    reference_coefficients: Array,
    platform: str,
    prepare: Callable[[RowPartition], RowPartition] | None = None,
) -> RegressionStatistics:
    """Return the statistics of `source`, whose tables after `prepare` are x and one response."""
    sizes, num_functions = get_basis_sizes(bases), len(reference_coefficients)
    # A CPU is faster with a scatter-add by knot interval, which on a GPU causes contention.
    use_scatter = platform == "cpu" and len(bases) == 1
    sum_products = _sum_dense_products if platform == "cpu" else _sum_batched_products
    sum_products = _sum_products_by_interval if use_scatter else sum_products
    # A CPU's block fits its cache. A GPU's is large enough to amortize the kernel launches.
    max_rows = min(2**18 // num_functions, 2**15) if platform == "cpu" else 2**24 // num_functions
    _, block_rows = compute_batch_sizes(source.num_rows, max(CPU_CHUNK_ROWS, max_rows))

    def sum_block(
        index: Array, block: tuple[DoubleWord, Array], weights: Array
    ) -> tuple[Array, ...]:
        block_x, block_y = block
        local_bases = evaluate_local_bases(bases, block_x)
        residuals = block_y - multiply_design(local_bases, sizes, reference_coefficients)
        gram, cross_product = sum_products(sizes, local_bases, weights, residuals)
        return weights.sum(), gram, cross_product, (weights * residuals**2).sum()

    sums = reduce_rows(sum_block, source, round_up_to_simd_width(block_rows), prepare=prepare)
    total_weight, gram, cross_product, sum_of_squares = (value.rounded() for value in sums)
    if use_scatter:
        num_intervals, order = cross_product.shape
        indices = np.arange(num_intervals)[:, None] + np.arange(order)
        gram = jnp.zeros((num_functions,) * 2).at[indices[:, :, None], indices[:, None]].add(gram)
        cross_product = jnp.zeros(num_functions).at[indices].add(cross_product)
    return RegressionStatistics(
        total_weight, gram, cross_product, sum_of_squares, reference_coefficients
    )


def _sum_products_by_interval(
    sizes: tuple[int, ...], local_bases: list[LocalBasis], weights: Array, residuals: Array
) -> tuple[Array, Array]:
    """Return each knot interval's blocks of HᵀWH and HᵀWr, for a single basis."""
    ((intervals, local_values),) = local_bases
    num_rows, order = len(intervals), len(local_values)
    num_intervals, num_chunks = sizes[0] - order + 1, -(-num_rows // CPU_CHUNK_ROWS)
    segments = intervals + num_intervals * (jnp.arange(num_rows) // CPU_CHUNK_ROWS)
    values = jnp.stack(local_values, 1)

    def sum_by_interval(terms: Array) -> Array:
        sums = jax.ops.segment_sum(terms, segments, num_chunks * num_intervals)
        return sums.reshape(num_chunks, num_intervals, -1).sum(0)

    left, right = np.divmod(np.arange(order**2), order)
    gram = sum_by_interval(weights[:, None] * values[:, left] * values[:, right])
    cross_product = sum_by_interval((weights * residuals)[:, None] * values)
    return gram.reshape(num_intervals, order, order), cross_product


def _sum_dense_products(
    sizes: tuple[int, ...], local_bases: list[LocalBasis], weights: Array, residuals: Array
) -> tuple[Array, Array]:
    """Return HᵀWH and HᵀWr by matrix products."""
    design = densify_design(local_bases, sizes)
    weighted = design * weights[None]
    gram = jnp.matmul(weighted, design.T, precision="highest")
    return gram, jnp.matmul(weighted, residuals, precision="highest")


def _sum_batched_products(
    sizes: tuple[int, ...], local_bases: list[LocalBasis], weights: Array, residuals: Array
) -> tuple[Array, Array]:
    """Return HᵀWH and HᵀWr with one product per chunk of rows, so no sequential sum is long."""
    # The chunks' Gram matrices take at most about a quarter of the design matrix's memory.
    chunk_rows = round_up_to_simd_width(min(max(GPU_CHUNK_ROWS, 4 * sum(sizes)), len(weights)))
    chunks = jax.tree.map(
        lambda leaf: jnp.pad(leaf, (0, -len(leaf) % chunk_rows)).reshape(-1, chunk_rows),
        (local_bases, weights, residuals),
    )
    grams, cross_products = jax.vmap(functools.partial(_sum_dense_products, sizes))(*chunks)
    return grams.sum(0), cross_products.sum(0)


def compute_pilot_coefficients(
    bases: tuple[BSpline, ...], data: RowPartition, platform: str
) -> Array:
    """Return an approximate fit to a subsample, whose residuals avoid cancellation in the pass."""
    bases, data = lax.stop_gradient((bases, data))
    if data.num_rows > PILOT_ROWS:
        indices = sample_systematic_indices(data.weights, data.num_rows, PILOT_ROWS)
        data = RowPartition(tree_index(data.tables, (..., indices)))
    coefficients = jnp.zeros(sum(get_basis_sizes(bases)))
    pilot = compute_statistics(bases, data, coefficients, platform)
    # The ridge keeps poorly determined coefficients small; iterating removes its bias elsewhere.
    ridge = 1e-4 * jnp.diagonal(pilot.gram).max() * jnp.eye(len(coefficients))
    inverse = lapack.inv(pilot.gram + ridge)
    for _ in range(4):
        cross_product = pilot.recenter(coefficients).residual_cross_product
        coefficients += jnp.matmul(inverse, cross_product, precision="highest")
    return coefficients


@functools.partial(jax.jit, static_argnames="platform")
def _compute_uncentered_statistics(
    basis: BSpline, rows: DoubleWord, responses: DoubleWord, weights: Array | None, platform: str
) -> RegressionStatistics:
    weights = None if weights is None else weights.astype(get_float_dtype())
    responses, origin, _ = compute_origin_and_range(responses, weights)
    level = origin.high[0]
    rows, y = compute_origin_and_range(rows, weights)[0], responses[0] - DoubleWord(level, None)
    data = RowPartition((rows, y), weights=weights)
    # The functions sum to one, so a constant is added to all their coefficients.
    pilot = compute_pilot_coefficients((basis,), data, platform)
    reference = lax.optimization_barrier(pilot + level)
    centered = compute_statistics((basis,), data, reference - level, platform)
    return replace(centered, reference_coefficients=reference)
