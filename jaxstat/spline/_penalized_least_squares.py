"""The posterior of the coefficients at fixed smoothing, and its derivatives.

A term's smoothing is ρⱼ = log(σ² / τⱼ). Values come from a QR factorization, which float32 needs.
That has no derivative where the data leaves coefficients undetermined, so `attach_derivatives`
takes derivatives from the normal equations instead, whitened by the solution.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.numerics import lapack
from jaxstat.conjugate._least_squares import (
    get_gram_tolerance,
    keep_tangent_only,
    solve_stacked_least_squares,
)
from jaxstat.spline._reduction import ReducedLeastSquares


class PenalizedSolution(NamedTuple):
    """A posterior in the coordinates θ and in standardized units."""

    mean: Array
    factor: Array
    """The covariance is the noise variance times `factor @ factorᵀ`."""
    sum_of_squares: Array
    """The squared residuals plus the penalty."""
    log_determinant: Array
    """Half the log determinant of the precision."""
    penalty_residuals: Array
    """The scaled penalty factor times the uncentered `mean`."""
    whitened_penalty: Array
    """The scaled penalty factor times `factor`."""
    pivots: Array
    """The diagonal of the QR factorization's R."""


def _scale_penalty(reduced: ReducedLeastSquares, smoothing: Array) -> Array:
    return reduced.penalty.repeat_by_row(jnp.exp(smoothing / 2))[:, None] * reduced.penalty.factor


def solve_penalized(
    reduced: ReducedLeastSquares, smoothing: Float[Array, " terms"]
) -> PenalizedSolution:
    """Return the solution at `smoothing`, without derivatives."""
    reduced, smoothing = lax.stop_gradient((reduced, smoothing))
    design, penalty = reduced.design, _scale_penalty(reduced, smoothing)
    # The flat part is fitted first, or its rounding errors would be penalized as roughness.
    orthonormal, upper = lapack.qr(design[:, : reduced.penalty.num_flat])
    flat_mean = lapack.solve_triangular(upper, reduced.target @ orthonormal)
    flat_mean = jnp.pad(flat_mean, (0, len(penalty)))
    residuals = reduced.target - design @ flat_mean
    qr = solve_stacked_least_squares(
        penalty, -penalty @ reduced.origin_coordinates, design, residuals
    )
    mean = flat_mean + lapack.solve_triangular(qr.upper, qr.projected_target)
    penalty_residuals = penalty @ (mean + reduced.origin_coordinates)
    data_squares = reduced.min_sum_of_squares + ((reduced.target - design @ mean) ** 2).sum()
    return PenalizedSolution(
        mean=mean,
        factor=lapack.solve_triangular(qr.upper, jnp.eye(len(mean))),
        sum_of_squares=data_squares + (penalty_residuals**2).sum(),
        log_determinant=qr.compute_log_determinant(),
        penalty_residuals=penalty_residuals,
        whitened_penalty=qr.orthonormal[: len(penalty)],
        pivots=jnp.diagonal(qr.upper),
    )


def attach_derivatives(
    solution: PenalizedSolution, reduced: ReducedLeastSquares, smoothing: Float[Array, " terms"]
) -> PenalizedSolution:
    """Return the values of `solution`, with their derivatives by the data and the smoothing."""
    transform, penalty = reduced.penalty.transform, _scale_penalty(reduced, smoothing)
    statistics = reduced.statistics.recenter(transform @ solution.mean)
    whitening, whitened_penalty = transform @ solution.factor, penalty @ solution.factor
    penalty_residuals = penalty @ (solution.mean + reduced.origin_coordinates)
    precision_change = keep_tangent_only(
        whitening.T @ statistics.gram @ whitening + whitened_penalty.T @ whitened_penalty
    )
    score = keep_tangent_only(
        whitening.T @ statistics.residual_cross_product - whitened_penalty.T @ penalty_residuals
    )
    squares_change = keep_tangent_only(
        statistics.residual_sum_of_squares + (penalty_residuals**2).sum()
    )
    # Second-order series of the inverse square root and log determinant of I + precision_change.
    squared_change = precision_change @ precision_change
    correction = 3 * squared_change / 8 - precision_change / 2
    log_determinant_change = jnp.trace(precision_change - squared_change / 2) / 2
    step = score - precision_change @ score
    whitened_penalty = solution.whitened_penalty + keep_tangent_only(whitened_penalty)
    penalty_residuals = solution.penalty_residuals + keep_tangent_only(penalty_residuals)
    return solution._replace(
        mean=solution.mean + solution.factor @ step,
        factor=solution.factor + solution.factor @ correction,
        sum_of_squares=solution.sum_of_squares + squares_change - score @ step,
        log_determinant=solution.log_determinant + log_determinant_change,
        penalty_residuals=penalty_residuals + whitened_penalty @ step,
        whitened_penalty=whitened_penalty + whitened_penalty @ correction,
    )


def compute_residual_dof(reduced: ReducedLeastSquares) -> Float[Array, ""]:
    """Return the total weight minus the number of directions that have a flat prior."""
    dof = reduced.total_weight - reduced.penalty.num_flat
    if reduced.log_taus is None:
        return dof
    return dof - (jnp.isinf(reduced.log_taus) * np.array(reduced.penalty.ranks)).sum()


def compute_log_evidence(
    solution: PenalizedSolution,
    reduced: ReducedLeastSquares,
    smoothing: Float[Array, " terms"],
    log_noise: Float[Array, ""],
) -> Float[Array, ""]:
    """Return the log marginal likelihood in standardized units."""
    penalty, is_proper = reduced.penalty, jnp.isfinite(smoothing)
    log_normalizers = np.array(penalty.ranks) * jnp.where(is_proper, smoothing, 0) / 2
    log_normalizer = jnp.where(is_proper, log_normalizers + penalty.log_determinants, 0).sum()
    deviance = solution.sum_of_squares * jnp.exp(-log_noise)
    deviance += compute_residual_dof(reduced) * (log_noise + math.log(2 * math.pi))
    return log_normalizer - solution.log_determinant - deviance / 2


class PenaltySpectrum(NamedTuple):
    """Rows of a solution's penalty, rotated so that scaling them has a diagonal effect."""

    prior_fractions: Array
    """The fraction of each direction's posterior precision that comes from these rows."""
    whitened_penalty: Array
    penalty_residuals: Array


def compute_penalty_spectrum(
    whitened_penalty: Float[Array, "rank coordinates"], penalty_residuals: Float[Array, " rank"]
) -> PenaltySpectrum:
    """Diagonalize some rows of the fields of a `PenalizedSolution` that have these names."""
    fractions, rotation = lapack.eigh(whitened_penalty @ whitened_penalty.T)
    # A fraction within rounding error of 1 means that the data is uninformative.
    is_informed = fractions <= 1 - get_gram_tolerance()
    rotation = jnp.where(is_informed[None], rotation, 0)
    fractions = jnp.where(is_informed, jnp.maximum(fractions, 0), 1)
    return PenaltySpectrum(fractions, rotation.T @ whitened_penalty, penalty_residuals @ rotation)
