"""The model in coordinates φ where each term's Gram and penalty matrices are both diagonal."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import lapack
from jaxstat._core.pytree import construct_unchecked, pytree, replace, tree_index
from jaxstat._core.tracing import is_concrete
from jaxstat.conjugate._least_squares import solve_stacked_least_squares
from jaxstat.spline._data_summary import run_on_source
from jaxstat.spline._diagnostics import FitDiagnostics, check_diagnostics, compute_diagnostics
from jaxstat.spline._growth import grow_fit, select_terms_to_grow
from jaxstat.spline._lack_of_fit import find_underfit_terms
from jaxstat.spline._prior import PriorLike
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._reduction import ReducedLeastSquares, map_responses, reduce_problem
from jaxstat.spline._smoothing_selection import (
    MAX_SMOOTHING_OFFSET,
    SmoothingEstimate,
    compute_balanced_smoothing,
    optimize_smoothing,
)


@pytree
class DiagonalizedTerm:
    """One term in the coordinates φ and in standardized units."""

    transform: Array
    """Maps φ to θ, with the flat part adjusted to stay orthogonal to the term."""
    design: Array
    """Maps φ to the reduced rows; its columns are orthogonal."""
    data_precision: Array
    """The squared norms of the columns of `design`."""
    prior_precision: Array
    """At τ = 1."""
    prior_mean: Array
    log_tau_scale: Array
    """The log squared scale of the half-Cauchy prior of √τ, at which curves are as large as y."""
    log_tau: Array
    """The fixed value, or the one that maximizes the evidence."""


@pytree
class DiagonalizedModel:
    """The data of the Gibbs sampler and of the NumPyro model. Only `problem` grows with N."""

    terms: tuple[DiagonalizedTerm, ...]
    flat_transform: Array
    """Maps orthonormal coordinates of the flat part to θ."""
    flat_mean: Array
    target: Array
    """The reduced target minus the fit of the flat part."""
    reduced: ReducedLeastSquares
    log_y_variance: Array
    """The log squared scale of the half-Cauchy prior of the noise standard deviation."""
    log_noise: Array
    """The log noise variance of the closed-form fit."""
    fitted_coefficients: Array
    diagnostics: FitDiagnostics
    problem: SplineProblem

    @property
    def log_taus(self) -> Array:
        """Each term's `log_tau`."""
        return jnp.stack([term.log_tau for term in self.terms])


def build_diagonalized_model(problem: SplineProblem) -> DiagonalizedModel:
    """Reduce and diagonalize a problem, or raise `ValueError` if it has several responses."""
    if len(problem.responses.high) > 1:
        raise ValueError("Sampling supports one response: call it separately for each column of y.")
    model = run_on_source(problem.source, _diagonalize_problem, problem)
    check_diagnostics(model.diagnostics, problem)
    return replace(model, problem=problem)


def grow_model(model: DiagonalizedModel, prior: PriorLike) -> DiagonalizedModel:
    """Return `model` on the bases that `spline.fit` grows to. Under tracing it is only flagged."""
    problem, diagnostics = model.problem, model.diagnostics
    origin, scale, coefficients = tree_index(
        (model.reduced.origin, model.reduced.scale, model.fitted_coefficients), None
    )
    is_underfit = find_underfit_terms(problem, origin, scale, coefficients)
    if not is_concrete(is_underfit):
        is_identified = diagnostics.is_identified & ~is_underfit.any()
        return replace(model, diagnostics=replace(diagnostics, is_identified=is_identified))
    if not select_terms_to_grow(problem.bases, diagnostics.edf, is_underfit).any():
        return model
    best_problem = grow_fit(problem, prior).problem
    return model if best_problem is problem else build_diagonalized_model(best_problem)


@jax.jit
@jax.default_matmul_precision("highest")
def _diagonalize_problem(problem: SplineProblem) -> DiagonalizedModel:
    """Return the model without its `problem`."""
    return tree_index(
        map_responses(_diagonalize_response, reduce_problem(lax.stop_gradient(problem))), 0
    )


def _diagonalize_response(reduced: ReducedLeastSquares) -> DiagonalizedModel:
    estimate, num_flat = optimize_smoothing(reduced), reduced.penalty.num_flat
    flat_design, flat_upper = lapack.qr(reduced.design[:, :num_flat])
    flat_mean = reduced.target @ flat_design
    # The first flat direction, if there is one, is the intercept.
    uncentered = reduced.target + reduced.design @ reduced.origin_coordinates
    deviations = uncentered - flat_design[:, :1] @ flat_mean[:1]
    sum_of_squares = reduced.min_sum_of_squares + deviations @ deviations
    log_y_variance = jnp.log(sum_of_squares / reduced.statistics.count)
    terms = [
        _diagonalize_term(reduced, estimate, log_y_variance, term)
        for term in range(len(reduced.penalty.ranks))
    ]
    num_penalized = reduced.design.shape[1] - num_flat
    return construct_unchecked(
        DiagonalizedModel,
        terms=tuple(terms),
        flat_transform=jnp.pad(lapack.inv(flat_upper), ((0, num_penalized), (0, 0))),
        flat_mean=flat_mean,
        target=reduced.target - flat_design @ flat_mean,
        reduced=reduced,
        log_y_variance=log_y_variance,
        log_noise=estimate.log_noise,
        fitted_coefficients=reduced.penalty.transform @ estimate.solution.mean,
        diagnostics=compute_diagnostics(estimate, reduced),
        problem=None,
    )


def _diagonalize_term(
    reduced: ReducedLeastSquares, estimate: SmoothingEstimate, log_y_variance: Array, term: int
) -> DiagonalizedTerm:
    """Return the generalized SVD of one term's design and penalty factor."""
    penalty = reduced.penalty
    num_flat, rank, rows = penalty.num_flat, penalty.ranks[term], penalty.get_term_rows(term)
    columns = slice(num_flat + rows.start, num_flat + rows.stop)
    factor = penalty.factor[rows, columns]
    # The decomposition is most accurate near the smoothing at which it is computed: the estimate,
    # unless that shrinks the term to zero.
    min_smoothing = compute_balanced_smoothing(reduced)[term] - MAX_SMOOTHING_OFFSET
    max_smoothing = jnp.log(reduced.statistics.count * penalty.variances[term] / 10)
    smoothing = jnp.clip(estimate.smoothing[term], min_smoothing, max_smoothing)
    scaled_factor = jnp.exp(smoothing / 2) * jnp.pad(factor, ((0, 0), (num_flat, 0)))
    active_columns = np.r_[:num_flat, columns]
    qr = solve_stacked_least_squares(
        scaled_factor, jnp.zeros(rank), reduced.design[:, active_columns], reduced.target
    )
    rotation = lapack.svd(qr.orthonormal[:rank, num_flat:])[2].T
    design = qr.orthonormal[rank:, num_flat:] @ rotation
    transform = lapack.solve_triangular(qr.upper, jnp.pad(rotation, ((num_flat, 0), (0, 0))))
    rotated_factor = factor @ transform[num_flat:]
    prior_precision = (rotated_factor**2).sum(0)
    initial_smoothing = smoothing if reduced.log_taus is None else estimate.smoothing[term]
    return DiagonalizedTerm(
        transform=jnp.zeros((reduced.design.shape[1], rank)).at[active_columns].set(transform),
        design=design,
        data_precision=(design**2).sum(0),
        prior_precision=prior_precision,
        prior_mean=-(factor @ reduced.origin_coordinates[columns])
        @ rotated_factor
        / prior_precision,
        log_tau_scale=log_y_variance - jnp.log(penalty.variances[term]),
        log_tau=estimate.log_noise - initial_smoothing,
    )
