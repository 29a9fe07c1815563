"""Reduction of the data to a least-squares problem whose size does not depend on N."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution import RowPartition
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import construct_unchecked, pytree, replace
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.conjugate._least_squares import (
    RegressionStatistics,
    compress_statistics,
    get_gram_tolerance,
)
from jaxstat.spline._data_summary import mask_partition
from jaxstat.spline._prior import PenaltyStructure
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._statistics import compute_pilot_coefficients, compute_statistics


@pytree
class ReducedLeastSquares:
    """One response's problem, in the standardized units (y - `origin`) / `scale`."""

    statistics: RegressionStatistics
    """Differentiable, which the three fields below are not."""
    design: Array
    """One row per basis function, in the coordinates θ of `penalty`."""
    target: Array
    min_sum_of_squares: Array
    """The residual sum of squares of the unpenalized fit."""
    total_weight: Array
    origin: DoubleWord
    scale: Array
    log_noise: Array | None
    """The log noise variance if it is fixed; for one per row, of their geometric mean."""
    log_taus: Array | None
    """None to estimate them."""
    origin_coordinates: Array
    """The θ of `origin`, for a prior that shrinks the curve to zero."""
    penalty: PenaltyStructure


def _make_response_axes(is_design_shared: bool) -> ReducedLeastSquares:
    """Return the `vmap` axes of reduced problems, so that the responses share what they can."""
    axis = None if is_design_shared else 0
    statistics = construct_unchecked(
        RegressionStatistics,
        count=axis,
        gram=axis,
        residual_cross_product=0,
        residual_sum_of_squares=0,
        reference_coefficients=0,
    )
    axes = {field.name: 0 for field in dataclasses.fields(ReducedLeastSquares)}
    shared = {"statistics": statistics, "design": axis, "total_weight": axis, "penalty": None}
    return construct_unchecked(ReducedLeastSquares, **axes | shared)


def map_responses[Result](
    function: Callable[..., Result], reduced: ReducedLeastSquares, *arrays: object
) -> Result:
    """Return `function(reduced, *arrays)` for each response of `reduce_problem`'s result."""
    axes = _make_response_axes(is_design_shared=reduced.design.ndim == 2)
    return jax.vmap(function, (axes, *[0] * len(arrays)))(reduced, *arrays)


@jax.default_matmul_precision("highest")
def reduce_problem(problem: SplineProblem) -> ReducedLeastSquares:
    """Return the reduced problems of all the responses, for `map_responses`."""
    weights = None if problem.weights is None else problem.weights.astype(get_float_dtype())
    rows = compute_origin_and_range(problem.rows, weights)[0]
    if weights is not None:
        # Traced weights are not validated, so a negative one makes `converged` false.
        weights = jnp.where(weights < 0, jnp.nan, weights)
    noise_stds = None if problem.noise_stds is None else jnp.asarray(problem.noise_stds)
    is_noise_shared = noise_stds is None or len(noise_stds) == 1
    if noise_stds is not None and is_noise_shared:
        noise_stds = noise_stds[0]
    return jax.vmap(
        functools.partial(_reduce_response, replace(problem, rows=rows, weights=weights)),
        in_axes=(0, None if is_noise_shared else 0, 0),
        out_axes=_make_response_axes(is_noise_shared or not problem.has_row_noise),
    )(problem.responses, noise_stds, jnp.arange(len(problem.responses.high)))


def _reduce_response(
    problem: SplineProblem, y: DoubleWord, noise_stds: Array | None, response_index: Array
) -> ReducedLeastSquares:
    bases, rows, weights, penalty = problem.bases, problem.rows, problem.weights, problem.penalty
    responses, origins, max_distances = compute_origin_and_range(y[None], weights)
    origin = origins[0]
    constant_scale = jnp.where(origin.high != 0, 1e-6 * jnp.abs(origin.high), 1)
    scale = jnp.where(max_distances[0] > 0, max_distances[0], constant_scale)
    total_weight = jnp.asarray(len(y.high), scale.dtype) if weights is None else weights.sum()

    log_noise = None
    if noise_stds is not None:
        log_variances = 2 * jnp.log(noise_stds)
        mean_log_variance = log_variances[0]
        if problem.has_row_noise:
            mean_log_variance = jnp.average(log_variances, weights=weights)
            precisions = jnp.exp(mean_log_variance - log_variances)
            weights = precisions if weights is None else precisions * weights
        log_noise = mean_log_variance - 2 * jnp.log(scale)

    if problem.summary is None:
        data = RowPartition((rows, (responses[0] - origin) / scale), weights=weights)
        pilot = compute_pilot_coefficients(bases, data, problem.platform)
        statistics = compute_statistics(bases, data, pilot, problem.platform)
    else:
        total_weight = problem.summary.total_weight
        statistics = _compute_source_statistics(problem, response_index, origin, scale)

    level, origin_coordinates = jnp.zeros_like(scale), jnp.zeros(penalty.transform.shape[1])
    if penalty.constant_coordinates is not None:
        origin_coordinates = penalty.constant_coordinates * origin.rounded() / scale
    elif penalty.num_flat == 0:
        # The prior's support has no constant function, so y cannot be centered.
        level, origin = origin.rounded() / scale, jax.tree.map(jnp.zeros_like, origin)
        reference = statistics.reference_coefficients + level
        statistics = replace(statistics, reference_coefficients=reference)

    compressed = compress_statistics(lax.stop_gradient(statistics), get_gram_tolerance())
    # Counting rounding error as noise keeps the noise variance of an exact fit above zero.
    rounding_variance = (jnp.finfo(scale.dtype).eps * (4 + jnp.abs(level))) ** 2
    rounding_squares = lax.stop_gradient(statistics.count) * rounding_variance
    design = compressed.design @ lax.stop_gradient(penalty.transform)
    # Each flat direction of a dropped term gets one observation of zero, in the rows of `design`
    # that the term's functions left empty, which come first.
    is_dropped = _find_dropped_flat_directions(problem)
    is_assigned_row = jnp.arange(1, len(design) + 1)[:, None] == is_dropped.cumsum()[None]
    return ReducedLeastSquares(
        statistics=statistics,
        design=design + (is_dropped[None] & is_assigned_row),
        target=compressed.target,
        min_sum_of_squares=compressed.min_sum_of_squares + rounding_squares,
        total_weight=total_weight + is_dropped.sum(),
        origin=origin,
        scale=scale,
        log_noise=log_noise,
        log_taus=None if problem.sqrt_taus is None else _standardize_taus(problem.sqrt_taus, scale),
        origin_coordinates=origin_coordinates,
        penalty=penalty,
    )


def _standardize_taus(sqrt_taus: HostOrDeviceArray, scale: Array) -> Array:
    """Return each log τ in standardized units, finite unless τ is infinite."""
    float_info = jnp.finfo(scale.dtype)
    log_taus = 2 * jnp.log(jnp.clip(sqrt_taus, float_info.tiny, float_info.max))
    return jnp.where(jnp.isinf(sqrt_taus), jnp.inf, log_taus - 2 * jnp.log(scale))


def _find_dropped_flat_directions(problem: SplineProblem) -> Array:
    """Return, for each entry of θ, whether it has a flat prior and no effect on the curve."""
    penalty = problem.penalty
    is_unpenalized = jnp.full(sum(penalty.ranks), False)
    if problem.sqrt_taus is not None:
        is_unpenalized = penalty.repeat_by_row(jnp.isinf(problem.sqrt_taus))
    is_flat = jnp.pad(is_unpenalized, (penalty.num_flat, 0), constant_values=1)
    return ~penalty.transform.any(0) & is_flat


def _compute_source_statistics(
    problem: SplineProblem, response_index: Array, origin: DoubleWord, scale: Array
) -> RegressionStatistics:
    """Return the statistics of one standardized response in `problem.source`."""
    source, summary = problem.source, problem.summary
    assert source is not None
    assert summary is not None

    def standardize_partition(partition: RowPartition) -> RowPartition:
        (rows, responses), weights = partition.tables, partition.weights
        if source.is_weighted:
            rows, responses = mask_partition(partition, (summary.x_extremes, summary.y_extremes))
        if summary.mean_noise_stds is not None:
            index = response_index if len(summary.mean_noise_stds) > 1 else 0
            weights *= (summary.mean_noise_stds[index] / partition.metadata[index]) ** 2
        y = (responses[response_index] - origin) / scale
        return replace(partition, tables=(rows, y), weights=weights)

    sample = RowPartition((summary.x_sample, (summary.y_sample[response_index] - origin) / scale))
    pilot = compute_pilot_coefficients(problem.bases, sample, problem.platform)
    return compute_statistics(problem.bases, source, pilot, problem.platform, standardize_partition)
