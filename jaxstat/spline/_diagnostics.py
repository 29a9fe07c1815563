"""The scalar results of a fit, and the errors and warnings that follow from them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.pytree import pytree
from jaxstat._core.tracing import is_concrete
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.spline._penalized_least_squares import compute_log_evidence, compute_residual_dof
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._reduction import ReducedLeastSquares
from jaxstat.spline._smoothing_selection import SmoothingEstimate


@pytree
class FitDiagnostics:
    """One response's results other than its curves, in the data's units."""

    sqrt_taus: Array
    edf: Array
    log_evidence: Array
    converged: Array
    """Whether the search for the hyperparameters converged."""
    is_identified: Array
    """Whether the data determines every direction that has a flat prior."""
    residual_dof: Array


def compute_diagnostics(
    estimate: SmoothingEstimate, reduced: ReducedLeastSquares
) -> FitDiagnostics:
    """Return the diagnostics of one response."""
    solution, penalty, dof = estimate.solution, reduced.penalty, compute_residual_dof(reduced)
    log_taus = reduced.log_taus
    if log_taus is None:
        log_taus = estimate.log_noise - estimate.smoothing
    is_finite = jnp.isfinite(log_taus)
    sqrt_taus = reduced.scale * jnp.exp(jnp.where(is_finite, log_taus, 0) / 2)
    log_evidence = compute_log_evidence(solution, reduced, estimate.smoothing, estimate.log_noise)
    is_flat = jnp.concatenate([jnp.ones(penalty.num_flat, bool), penalty.repeat_by_row(~is_finite)])
    # A pivot that is small relative to its column of the design is rounding error.
    min_pivots = jnp.finfo(log_evidence.dtype).eps ** 0.5 * jnp.linalg.norm(reduced.design, axis=0)
    return FitDiagnostics(
        sqrt_taus=jnp.where(is_finite, sqrt_taus, jnp.inf),
        edf=len(solution.mean) - (solution.whitened_penalty**2).sum(),
        log_evidence=log_evidence - dof * jnp.log(reduced.scale),
        converged=estimate.converged,
        is_identified=(~is_flat | (jnp.abs(solution.pivots) > min_pivots)).all(),
        residual_dof=dof,
    )


def check_diagnostics(diagnostics: FitDiagnostics, problem: SplineProblem) -> None:
    """Raise `ValueError` for an improper posterior, and warn if the search did not converge."""
    if not is_concrete(diagnostics):
        return
    diagnostics = jax.device_get(diagnostics)
    if problem.noise_stds is None and np.min(diagnostics.residual_dof) <= 0:
        raise ValueError(
            "Too few rows to estimate the noise variance: the directions with a flat prior leave "
            "no residual degrees of freedom. Pass noise_variance, a finite tau or more rows. "
            "sample_weight holds frequencies, so it must not be scaled to sum to 1."
        )
    if not np.all(diagnostics.is_identified):
        raise ValueError(
            "The data does not determine the directions that have a flat prior. Either a column of "
            "x is constant or collinear with the others, or tau is infinite and some basis "
            "functions have too few distinct x. Drop the column, or use a finite tau or a smaller "
            "num_basis."
        )
    if not np.all(diagnostics.converged & np.isfinite(np.asarray(diagnostics.log_evidence))):
        warn_convergence(
            "The search for tau and noise_variance did not converge; pass one of them."
        )
