"""The closed-form posterior on fixed bases: a pass over the rows, then a solve per response."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.checksum import compute_checksum
from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.pytree import replace
from jaxstat.spline._basis import compute_design_matrix
from jaxstat.spline._curve_distribution import CurveDistribution, compute_basis_means
from jaxstat.spline._data_summary import run_on_source
from jaxstat.spline._diagnostics import FitDiagnostics, compute_diagnostics
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._reduction import ReducedLeastSquares, map_responses, reduce_problem
from jaxstat.spline._smoothing_selection import SmoothingEstimate, optimize_smoothing


class FlatPrior(NamedTuple):
    """A normalization of the improper prior that does not depend on the basis."""

    log_jacobian: Array
    """Makes the density 1 in the level, and in each linear term's change across the data."""
    directions: Array
    """Zeros for the level; for a linear term, its column's range and mean minus minimum."""


class ReducedData(NamedTuple):
    """Everything that a fit needs from the rows."""

    least_squares: ReducedLeastSquares
    flat_prior: FlatPrior
    row_noise_stds: Array | None
    checksum: Array | None


class ResponseFit(NamedTuple):
    """The fields of a `Fit` that have an axis for the responses."""

    distribution: CurveDistribution
    diagnostics: FitDiagnostics


def fit_problem(problem: SplineProblem) -> Fit:
    """Return the fit on the bases of `problem`.

    The solver is a separate program, so a new number of rows compiles only the data pass.
    """
    data = run_on_source(problem.source, reduce_data, problem)
    log_jacobian, first_basis_size = data.flat_prior.log_jacobian, problem.bases[0].num_basis
    return build_fit(
        problem, data, _fit_responses(data.least_squares, log_jacobian, first_basis_size)
    )


@jax.jit
def reduce_data(problem: SplineProblem) -> ReducedData:
    """Run the pass over the rows."""
    row_noise_stds = None
    if problem.noise_stds is not None and problem.has_row_noise:
        row_noise_stds = jnp.broadcast_to(problem.noise_stds, problem.responses.high.shape)
    if problem.summary is None:
        checksum = compute_checksum(problem.responses.high, problem.weights)
    else:
        checksum = problem.summary.checksum
    return ReducedData(
        reduce_problem(problem), _normalize_flat_prior(problem), row_noise_stds, checksum
    )


@functools.partial(jax.jit, static_argnames="first_basis_size")
@jax.default_matmul_precision("highest")
def _fit_responses(
    least_squares: ReducedLeastSquares, log_jacobian: Array, first_basis_size: int
) -> ResponseFit:
    def fit_response(reduced: ReducedLeastSquares) -> ResponseFit:
        estimate = optimize_smoothing(reduced)
        return summarize_estimate(estimate, reduced, log_jacobian, first_basis_size)

    return map_responses(fit_response, least_squares)


def summarize_estimate(
    estimate: SmoothingEstimate,
    reduced: ReducedLeastSquares,
    log_jacobian: Array,
    first_basis_size: int,
) -> ResponseFit:
    """Return one response's posterior in B-spline coefficients, and its diagnostics."""
    transform, noise_std = reduced.penalty.transform, jnp.exp(estimate.log_noise / 2)
    distribution = CurveDistribution(
        origin=reduced.origin,
        scale=reduced.scale,
        mean=transform @ estimate.solution.mean,
        factor=noise_std * transform @ estimate.solution.factor,
        noise_std=noise_std[None],
        basis_means=compute_basis_means(reduced.statistics.gram, first_basis_size),
        is_sampled=False,
    )
    diagnostics = compute_diagnostics(estimate, reduced)
    log_evidence = diagnostics.log_evidence + log_jacobian
    return ResponseFit(distribution, replace(diagnostics, log_evidence=log_evidence))


def build_fit(problem: SplineProblem, data: ReducedData, responses: ResponseFit) -> Fit:
    """Return the `Fit` that holds the results of all the responses."""
    return Fit(
        bases=problem.bases,
        distribution=responses.distribution,
        diagnostics=responses.diagnostics,
        flat_directions=data.flat_prior.directions,
        row_noise_stds=data.row_noise_stds,
        checksum=data.checksum,
        is_single_response=problem.is_single_response,
        has_noise_variance=not problem.has_row_noise,
    )


@jax.default_matmul_precision("highest")
def _normalize_flat_prior(problem: SplineProblem) -> FlatPrior:
    num_flat, weights = problem.penalty.num_flat, problem.weights
    flat_transform = problem.penalty.transform[:, :num_flat]
    rows, origin, _ = compute_origin_and_range(problem.rows, weights)
    values, is_used = rows - origin[:, None], None if weights is None else (weights > 0)[None]
    lower, upper = values.min(1, where=is_used, initial=0), values.max(1, where=is_used, initial=0)
    # The first vertex has every column at its minimum, and each other one column at its maximum.
    is_upper = np.eye(len(lower), len(lower) + 1, 1, bool)
    vertices = origin[:, None] + jnp.where(is_upper, upper[:, None], lower[:, None])
    curves = flat_transform.T @ compute_design_matrix(problem.bases, vertices)
    changes = jnp.abs(curves[1:, 1:] - curves[1:, :1])
    is_dropped = ~flat_transform[:, 1:].any(0)
    log_changes = jnp.log(jnp.where(is_dropped, 1, changes.max(1)))

    means = jnp.average(values, 1, weights) if problem.summary is None else problem.summary.x_means
    directions = jnp.stack([upper - lower, means - lower], 1)[changes.argmax(1)]
    return FlatPrior(
        log_jacobian=jnp.log(curves[:1, 0]).sum() + log_changes.sum(),
        directions=lax.stop_gradient(jnp.pad(directions, ((min(num_flat, 1), 0), (0, 0)))),
    )
