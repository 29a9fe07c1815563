"""The arithmetic of `LinearRegression`, on plain arrays of one precision."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.data.checksum import compute_checksum
from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.numerics.special import compute_student_t_log_density, log_rising_factorial
from jaxstat._core.pytree import replace
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.conjugate._least_squares import (
    CompressedRows,
    RegressionStatistics,
    compress_statistics,
    keep_tangent_only,
    solve_stacked_least_squares,
)

# More rows are first reduced to a triangular matrix that has the same least-squares solution.
MAX_STACKED_ROWS = 4096


class RegressionParameters(NamedTuple):
    """The fields of a `LinearRegression` that define its distribution."""

    upper: Array
    projected_target: Array
    noise_scale: Array
    dof: Array | None


class RegressionRows(NamedTuple):
    """Validated data."""

    x: HostOrDeviceArray
    y: HostOrDeviceArray
    weights: HostOrDeviceArray | None


class RegressionUpdate(NamedTuple):
    """A posterior, and the log evidence and checksum of the data that gave it."""

    posterior: RegressionParameters
    log_evidence: Array
    checksum: Array


class _LeastSquaresUpdate(NamedTuple):
    upper: Array
    projected_target: Array
    sum_of_squares: Array
    total_weight: Array


@jax.jit
def factorize_prior(
    mean: Array, covariance: Array, noise_variance: Array, is_noise_known: Array
) -> RegressionParameters:
    """Return the square-root information form of a prior, without its `dof`."""
    # Factoring in reverse gives covariance = F Fᵀ with F upper, so that its inverse is upper too.
    factor = lapack.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    noise_scale = jnp.sqrt(noise_variance)
    upper = lapack.solve_triangular(factor, jnp.eye(len(mean)))
    upper *= jnp.where(is_noise_known, noise_scale, 1)
    return RegressionParameters(upper, linalg.dot(upper, mean[:, None])[:, 0], noise_scale, None)


@jax.jit
def compute_mean_and_covariance(parameters: RegressionParameters) -> tuple[Array, Array]:
    """Return the `mean` and `covariance` of a `LinearRegression`, which may be batched."""
    factor = linalg.inverse(parameters.upper.mT).mT
    scale = parameters.noise_scale[..., None, None] if parameters.dof is None else 1
    return linalg.matvec(factor, parameters.projected_target), linalg.compute_gram_matrix(
        factor * scale
    )


def _mask_unused_rows(data: RegressionRows) -> RegressionRows:
    """Zero the extreme rows of weight zero. The others stay, for the gradient by their weights."""
    x, y = data.x, data.y
    weights = jnp.ones_like(y) if data.weights is None else data.weights
    is_kept = (weights != 0) | (jnp.abs(x) < MAX_WHITENED_DISTANCE).all(1) & (
        jnp.abs(y) < MAX_WHITENED_DISTANCE
    )
    return RegressionRows(jnp.where(is_kept[:, None], x, 0), jnp.where(is_kept, y, 0), weights)


def _compress_rows(data: RegressionRows) -> CompressedRows:
    assert data.weights is not None
    augmented = jnp.sqrt(data.weights)[:, None] * jnp.c_[data.x, data.y]
    augmented = (
        lapack.compute_qr_factor(augmented) if len(augmented) > MAX_STACKED_ROWS else augmented
    )
    return CompressedRows(augmented[:, :-1], augmented[:, -1], jnp.zeros(()))


def _whiten_statistics(
    data: RegressionRows | RegressionStatistics, mean: Array, factor: Array
) -> RegressionStatistics:
    """Return the statistics of the design `x @ factor` for the residuals `y - x @ mean`."""
    zeros = jnp.zeros_like(mean)
    if isinstance(data, RegressionStatistics):
        centered = data.recenter(mean)
        return replace(
            centered,
            gram=factor.T @ centered.gram @ factor,
            residual_cross_product=centered.residual_cross_product @ factor,
            reference_coefficients=zeros,
        )
    weights = jnp.asarray(data.weights)
    whitened, residuals = data.x @ factor, data.y - data.x @ mean
    weighted = whitened.T * weights[None]
    return RegressionStatistics(
        weights.sum(), weighted @ whitened, weighted @ residuals, weights @ residuals**2, zeros
    )


@jax.default_matmul_precision("highest")
def _solve_least_squares(
    prior: RegressionParameters, data: RegressionRows | RegressionStatistics, gram_tolerance: Array
) -> _LeastSquaresUpdate:
    if isinstance(data, RegressionStatistics):
        rows = compress_statistics(lax.stop_gradient(data), gram_tolerance)
    else:
        data = _mask_unused_rows(data)
        rows = _compress_rows(lax.stop_gradient(data))
    constant_prior = lax.stop_gradient(prior)
    solution = solve_stacked_least_squares(
        constant_prior.upper, constant_prior.projected_target, rows.design, rows.target
    )

    # The QR factorization has no derivative at a zero weight or a zero column, so the derivatives
    # come from the normal equations, whitened by the solution.
    identity = jnp.eye(len(solution.upper))
    factor = lapack.solve_triangular(solution.upper, identity)
    mean = factor @ solution.projected_target
    statistics = _whiten_statistics(data, mean, factor)
    prior_design, prior_residuals = (
        prior.upper @ factor,
        prior.projected_target - prior.upper @ mean,
    )
    precision = keep_tangent_only(statistics.gram + prior_design.T @ prior_design)
    score = keep_tangent_only(statistics.residual_cross_product + prior_residuals @ prior_design)
    cholesky_factor = lapack.cholesky(identity + precision)
    step = lapack.solve_triangular(cholesky_factor, score, lower=True)
    sum_of_squares = (
        rows.min_sum_of_squares
        + (solution.residuals**2).sum()
        + keep_tangent_only(statistics.residual_sum_of_squares + prior_residuals @ prior_residuals)
        - step @ step
    )
    return _LeastSquaresUpdate(
        upper=cholesky_factor.T @ solution.upper,
        projected_target=solution.projected_target @ cholesky_factor + step,
        sum_of_squares=sum_of_squares,
        total_weight=statistics.count,
    )


@jax.jit
def update_regression(
    prior: RegressionParameters,
    checksum: Array,
    data: RegressionRows | RegressionStatistics,
    gram_tolerance: Array,
) -> RegressionUpdate:
    """Condition `prior` on `data`, and add the checksum of the responses to `checksum`."""
    update = _solve_least_squares(prior, data, gram_tolerance)
    total_weight, noise_scale, dof = update.total_weight, prior.noise_scale, prior.dof
    scaled_squares = update.sum_of_squares / noise_scale**2
    log_evidence = jnp.log(jnp.abs(jnp.diagonal(prior.upper) / jnp.diagonal(update.upper))).sum()
    log_evidence -= total_weight * jnp.log(noise_scale * math.sqrt(2 * math.pi))
    if dof is None:
        log_evidence -= scaled_squares / 2
    else:
        log_evidence += (
            log_rising_factorial(dof / 2, total_weight / 2) + total_weight * math.log(2) / 2
        )
        dof += total_weight
        log_evidence -= dof / 2 * jnp.log1p(scaled_squares)
        noise_scale *= jnp.sqrt(1 + scaled_squares)
    if isinstance(data, RegressionStatistics):
        checksum += jnp.nan
    else:
        checksum += compute_checksum(data.y[None], data.weights)
    posterior = RegressionParameters(update.upper, update.projected_target, noise_scale, dof)
    return RegressionUpdate(posterior, log_evidence, checksum)


def _compute_mean_and_leverage(
    parameters: RegressionParameters, x: HostOrDeviceArray
) -> tuple[Array, Array]:
    """Return the mean of xβ, and its variance divided by the noise variance."""
    whitened = lapack.solve_triangular(parameters.upper, x.T, trans=1)
    return (parameters.projected_target[:, None] * whitened).sum(0), (whitened**2).sum(0)


@jax.jit
def predict_mean_and_std(parameters: RegressionParameters, x: Array) -> tuple[Array, Array]:
    """Return the mean and standard deviation of xβ."""
    mean, leverage = _compute_mean_and_leverage(parameters, x)
    if parameters.dof is not None:
        leverage = jnp.where(leverage > 0, leverage / jnp.maximum(parameters.dof - 2, 0), 0)
    return mean, parameters.noise_scale * jnp.sqrt(leverage)


@jax.jit
def compute_log_predictive(parameters: RegressionParameters, data: RegressionRows) -> Array:
    """Return the log predictive density of each row: a normal or a Student t."""
    mean, leverage = _compute_mean_and_leverage(parameters, data.x)
    scale = parameters.noise_scale * jnp.sqrt(1 + leverage)
    squared_distance = ((data.y - mean) / scale) ** 2
    if parameters.dof is None:
        return -squared_distance / 2 - jnp.log(scale * math.sqrt(2 * math.pi))
    return compute_student_t_log_density(squared_distance, parameters.dof, 1) - jnp.log(scale)


@jax.jit
def transform_normals(parameters: RegressionParameters, normals: Array, noise_stds: Array) -> Array:
    """Return coefficient draws, from `(P, draws)` standard normals and each draw's noise level."""
    target = parameters.projected_target[:, None] + noise_stds[None] * normals
    return lapack.solve_triangular(parameters.upper, target).T
